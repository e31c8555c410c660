"""The promise on a GPU. One GPU is enough for all of these."""

import os
import time
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.sampling.holdings import Holdings
from support import graphs, ranks
from support.jobs import SCRIPTS
from support.training import QUIET, Classifier, Residual, assert_same, seed_each_rank_differently

pytestmark = pytest.mark.gpu

MODULES = {
    "gcn": Classifier,
    "sage with batch norm": lambda: Classifier(Residual(gnn.SAGEConv, nn.BatchNorm1d)),
    "gat": lambda: Classifier(Residual(gnn.GATConv)),
}


def fit(grid, build, batch_size=25, backend="gloo", **options):
    """All ranks use the first GPU. NCCL allows that only if it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank {os.environ.get('RANK', 0)}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    warnings.filterwarnings("error", "The Triton kernel")  # Its torch form would pass in its place.
    seed_each_rank_differently()
    module, size = build(), int(os.environ.get("WORLD_SIZE", 1))
    if grid is None:
        options |= {"devices": 1}
    else:
        devices = [torch.device("cuda", 0)] * size
        strategy = ScaleGNNStrategy(grid, strict=True, process_group_backend=backend, parallel_devices=devices)
        options |= {"strategy": strategy}
    trainer = L.Trainer(**QUIET | {"accelerator": "cuda", "max_epochs": 2} | options)
    datamodule = ScaleGNNDataModule(graphs.directed(), batch_size)
    trainer.fit(module, datamodule=datamodule)
    [scores] = trainer.test(module, datamodule=datamodule, verbose=False)
    [predictions] = trainer.predict(module, datamodule=datamodule)
    return {"losses": module.losses, "scores": scores, "weights": module.state_dict(), "out": predictions.cpu()}


@pytest.mark.parametrize("batch_size", [None, 25])
@pytest.mark.parametrize("name", MODULES)
def test_one_gpu_equals_plain_pyg(name, batch_size):
    [expected] = ranks.run(1, fit, None, MODULES[name], batch_size)
    assert_same(ranks.run(1, fit, (1, 1, 1), MODULES[name], batch_size), expected)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("room", ["0", "7000"])
def test_features_in_pinned_memory_give_the_same_losses(room, is_stored, tmp_path):
    def losses(**variables):
        warnings.filterwarnings("error", "The Triton kernel")
        torch.manual_seed(0)
        module = Classifier()
        trainer = L.Trainer(**QUIET | {"accelerator": "cuda"}, strategy="scalegnn", devices=1, max_epochs=2)
        with mock.patch.dict(os.environ, variables):
            trainer.fit(module, datamodule=ScaleGNNDataModule(source, 25))
        return module.losses, Holdings.of_process(torch.device("cuda", 0)).pinned_bytes

    source = graphs.directed()
    if is_stored:
        source = write_store(source_of_data(source), tmp_path / "store", progress=False).path
    [(expected, _)] = ranks.run(1, losses)
    [(got, pinned_bytes)] = ranks.run(1, lambda: losses(SCALEGNN_RESIDENT=room))
    assert pinned_bytes > 0 and got == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("grid", "backend"), [((2, 2, 1), "nccl"), ((1, 2, 2), "nccl"), ((2, 1, 2), "gloo")])
@pytest.mark.parametrize("name", MODULES)
def test_ranks_that_share_a_gpu_equal_plain_pyg(name, grid, backend):
    assert_same(ranks.run(4, fit, grid, MODULES[name], backend=backend), ranks.run(1, fit, None, MODULES[name])[0])


@pytest.mark.parametrize(("fault", "cause"), [("raise", "the planted fault"), ("kill", "Rank 1 was killed")])
def test_a_fault_under_nccl_ends_every_process(job, fault, cause):
    job.start_as_slurm(fault, "--cuda", script=SCRIPTS / "on_device.py", is_warm=False)
    assert job.exit_code(0) != 0 and job.exit_code(1) != 0 and cause in job.output(), job.output()
    assert time.time() - float((job.folder / "fault").read_text()) < 60


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize(("size", "grid"), [(1, (1, 1, 1)), (2, (1, 2, 1))])
def test_mixed_precision_stays_near_plain_pyg(precision, size, grid):
    """Half precision keeps about three digits."""
    [expected] = ranks.run(1, fit, None, Classifier, precision=precision)
    for got in ranks.run(size, fit, grid, Classifier, precision=precision):
        assert got["losses"] == pytest.approx(expected["losses"], abs=0.05)


def test_dropout_does_not_depend_on_the_grid():
    def build():
        return Classifier(Residual(dropout=0.3))

    assert_same(ranks.run(2, fit, (2, 1, 1), build), ranks.run(1, fit, (1, 1, 1), build)[0])
