"""`check` passes modules that keep the promise, and says what is wrong with those that do not."""

import copy
import inspect
import multiprocessing
import os
import random
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.loader import DataLoader

from lightning_scalegnn import ScaleGNNDataModule, check
from lightning_scalegnn.checking.report import largest_differences
from support import ROOT, graphs
from support.training import Classifier, Residual, Steps

GRID = (2, 1, 1)


def checked(module, datamodule=None, grid=GRID, **options):
    return check(module, datamodule or ScaleGNNDataModule(graphs.directed(), 40), grid, steps=2, **options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


class WithAdam(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def test_a_plain_module_passes_and_nothing_of_the_users_changes(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Before a batch norm, a bias has only noise for a gradient, which Adam turns into whole steps.
    module, data = WithAdam(Residual(norm=nn.BatchNorm1d)).share_memory(), graphs.directed()

    def state():
        generators = torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]
        return copy.deepcopy((module.state_dict(), data.to_dict(), generators))

    before, children = state(), multiprocessing.active_children()
    report = checked(module, ScaleGNNDataModule(data, 40), (1, 2, 2))

    assert report.passed and report and report.gathers == []
    (differences,) = report.differences.values()
    assert list(differences) == ["losses", "gradients", "weights", "metrics", "predictions"]
    assert str(report) in capsys.readouterr().out and "PASSED" in str(report)
    assert_close(state(), before, rtol=0, atol=0)
    assert module.losses == [] and module._trainer is None
    assert set(multiprocessing.active_children()) <= set(children) and list(tmp_path.iterdir()) == []


class Noisy(Classifier):
    def forward(self, batch):
        return self.net(batch.x + torch.randn_like(batch.x), batch.edge_index)


def test_dropout_noise_and_rescale_are_compared_off_with_plain_pyg_and_on_with_one_rank():
    report = checked(Noisy(Residual(dropout=0.5)), ScaleGNNDataModule(graphs.directed(), 40, rescale=True))
    assert report.passed
    assert list(report.differences) == [
        "Grid (2, 1, 1) against one rank, with random operations and rescale on",
        "Grid (2, 1, 1) against plain PyG, with random operations and rescale off",
    ]


class DependsOnRanks(Classifier):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (1 + 0.01 * (self.trainer.strategy.world_size - 1))


def test_a_module_that_differs_by_one_per_cent_fails():
    report = checked(DependsOnRanks())
    (differences,) = report.differences.values()
    assert not report and report.error is None and "FAILED" in str(report)
    assert differences["losses"].relative == pytest.approx(0.01, rel=0.01)
    assert differences["gradients"].relative == pytest.approx(0.01, rel=0.05)


class ReducesInStep(Classifier):
    def training_step(self, batch, index):
        if self.global_rank == 0:
            batch.x.mean()
        return super().training_step(batch, index)


class ReducesInHook(Classifier):
    def on_train_batch_end(self, outputs, batch, index):
        if self.global_rank == 0:
            batch.x.mean()


@pytest.mark.parametrize("kind", [ReducesInStep, ReducesInHook])
def test_a_reduction_on_one_rank_is_named_by_its_line(kind):
    report = checked(kind())
    assert not report.passed and "out of step" in report.error
    assert f"test_check.py:{line_of(kind, 'batch.x.mean()')}" in report.error


class Gathers(Steps, pl.LightningModule):
    def forward(self, batch):
        return super().forward(batch) + torch.linalg.svdvals(batch.x)[0] / 100


class OwnData(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader([graphs.directed(seed=seed) for seed in range(4)], batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader([graphs.directed()])


def test_a_gather_is_listed_with_pytorch_lightning_and_the_users_own_data_in_a_notebook(monkeypatch):
    monkeypatch.setattr(pl.trainer.connectors.accelerator_connector, "_IS_INTERACTIVE", True)
    report = checked(Gathers(), OwnData())
    assert report.passed
    assert [(Path(g.filename).name, g.lineno) for g in report.gathers] == [
        ("test_check.py", line_of(Gathers, "svdvals"))
    ]


@pytest.mark.parametrize(
    ("fault", "message", "seconds"),
    [
        (lambda: 1 / 0, "Rank 1 raised ZeroDivisionError", 600),
        (lambda: os._exit(3), "stopped", 600),
        (lambda: threading.Event().wait(), "did not finish within 2 s", 2),
    ],
)
def test_a_rank_that_raises_dies_or_hangs_fails_the_check(fault, message, seconds):
    class Faulty(Classifier):
        def on_fit_start(self):
            if self.global_rank == 1:
                fault()

    report = checked(Faulty(), timeout=timedelta(seconds=seconds))
    assert not report.passed and message in report.error


@pytest.mark.parametrize("got", [{}, {"a": torch.ones(3)}, {"a": torch.tensor([1, torch.nan])}])
def test_a_missing_misshapen_or_nan_value_on_any_rank_is_an_infinite_difference(got):
    expected = {"weights": {"a": torch.ones(2)}}
    assert largest_differences([expected, {"weights": got}], expected)["weights"].relative == float("inf")


@pytest.mark.parametrize("grid", ["auto", (2, 2), (0, 1, 1)])
def test_a_bad_grid_is_refused(grid):
    with pytest.raises(ValueError, match=r"[Gg]rid"):
        checked(Classifier(), grid=grid)


@pytest.mark.long
def test_attention_dropout_passes():
    assert checked(Classifier(Residual(lambda *sizes: gnn.GATConv(*sizes, dropout=0.5))), grid=(2, 2, 2))


@pytest.mark.long
def test_a_script_needs_no_main_guard_even_after_training_on_its_own_ranks(tmp_path):
    (tmp_path / "script.py").write_text(
        "import lightning as L, torch\nfrom support import graphs, training\n"
        "from lightning_scalegnn import ScaleGNNDataModule, check\n"
        "torch.ones(2000, 2000).exp().sum()\n"
        "module, data = training.Classifier(), ScaleGNNDataModule(graphs.directed())\n"
        "trainer = L.Trainer(strategy='scalegnn', devices=2, max_epochs=1, **training.QUIET)\n"
        "trainer.fit(module, datamodule=data)\n"
        "if trainer.is_global_zero:\n"
        "    assert check(module, data, (1, 1, 3))\n"
        "trainer.test(module, datamodule=data)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0 and done.stdout.count("PASSED") == 1, done.stdout + done.stderr
