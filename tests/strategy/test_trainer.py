"""The Trainer's options mean under the strategy what they mean on one device."""

import csv
import logging
import time
import warnings
from datetime import timedelta

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch_geometric.nn as gnn
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning_utilities.core import rank_zero
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.optim.swa_utils import get_ema_avg_fn
from torch_geometric.loader import DataLoader

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import QUIET, Classifier, Residual, Steps, assert_same

GRID = (1, 2, 1)


def samples():
    return ScaleGNNDataModule(graphs.directed(), batch_size=25)


def fit(grid, build=Classifier, options=dict, package=L, fits=1):
    torch.manual_seed(0)
    module, trainer = build(), trainer_on(grid, package=package, **options())
    for _ in range(fits):
        trainer.fit(module, datamodule=samples())
        trainer.fit_loop.max_epochs += 1
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"losses": module.losses, "metrics": metrics, "weights": module.state_dict(), "steps": trainer.global_step}


def assert_as_on_one_device(*args, tolerance=1e-4, **kwargs):
    [expected] = ranks.run(1, fit, None, *args, **kwargs)
    assert expected["losses"]
    assert_same(ranks.run(2, fit, GRID, *args, **kwargs), expected, tolerance)


OPTIONS = {
    "clipping by norm": lambda: {"gradient_clip_val": 0.1},
    "clipping by value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "fast_dev_run": lambda: {"fast_dev_run": 2},
    "limits": lambda: {"limit_train_batches": 0.7, "limit_val_batches": 0},
    "val_check_interval": lambda: {"val_check_interval": 2, "num_sanity_val_steps": 2},
    "overfit_batches": lambda: {"overfit_batches": 1},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "barebones": lambda: {"barebones": True},
    "detect_anomaly": lambda: {"detect_anomaly": True, "max_epochs": 1},
    "profiler, bar and summary": lambda: {
        "profiler": "simple",
        "enable_progress_bar": True,
        "enable_model_summary": True,
    },
    "early stopping": lambda: {"max_epochs": 9, "callbacks": callbacks.EarlyStopping("val_loss", 9.0, patience=1)},
    "timer": lambda: {"max_time": timedelta(0), "min_steps": 2},
    "moving average": lambda: {"callbacks": callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.5))},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option_acts_as_on_one_device(name):
    assert_as_on_one_device(options=OPTIONS[name])


@pytest.mark.long
@pytest.mark.parametrize("profiler", ["advanced", "pytorch"])
def test_profilers_change_nothing(profiler, tmp_path):
    assert_as_on_one_device(options=lambda: {"profiler": profiler, "default_root_dir": tmp_path})


def test_stochastic_weight_averaging_refits_batch_norm():
    assert_as_on_one_device(
        lambda: Classifier(Residual(norm=nn.BatchNorm1d)),
        lambda: {"max_epochs": 3, "callbacks": callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)},
    )


class Skipping(Classifier):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return None if index == 1 else loss


class TwoOptimizers(Classifier):
    def __init__(self, is_bare=False):
        super().__init__()
        self.automatic_optimization, self.is_bare = False, is_bare

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                loss = super().training_step(batch, index)
                optimizer.zero_grad()
                loss.backward() if self.is_bare else self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.2, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net.convs, self.net.last)]


class Scheduled(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        plateau = ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}, {"scheduler": plateau, "monitor": "val_loss"}]


class SecondOrder(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=2)


class Iterating(Classifier):
    def training_step(self, dataloader_iter):
        batch, index, _ = next(dataloader_iter)
        return super().training_step(batch, index)


class CompiledPart(Classifier):
    def __init__(self):
        super().__init__()
        self.net.last.compile(backend="eager")


MODULES = {
    "a step that returns None": Skipping,
    "manual optimisation": TwoOptimizers,
    "a bare backward": lambda: TwoOptimizers(is_bare=True),
    "schedulers": Scheduled,
    "an optimizer with a closure": SecondOrder,
    "dataloader_iter": Iterating,
    "a compiled part": pytest.param(CompiledPart, marks=pytest.mark.long),
}


@pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)
def test_module_trains_as_on_one_device(build):
    assert_as_on_one_device(build)


def test_a_second_fit_continues():
    assert_as_on_one_device(fits=2)


class Standalone(Steps, pytorch_lightning.LightningModule):
    pass


def test_pytorch_lightning_takes_the_same_classes():
    assert_as_on_one_device(Standalone, package=pytorch_lightning)


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_both_packages_know_the_name(package):
    assert isinstance(package.Trainer(strategy="scalegnn", devices=2, **QUIET).strategy, ScaleGNNStrategy)


class Doubles(Classifier):
    def forward(self, batch):
        is_plain = not isinstance(self.trainer.strategy, ScaleGNNStrategy)  # Lightning does not cast a `Data`.
        return self.net(batch.x.double() if is_plain else batch.x, batch.edge_index)


def test_64_true_casts_the_batch():
    assert_as_on_one_device(Doubles, lambda: {"precision": "64-true"}, tolerance=1e-10)


def test_bf16_mixed_stays_near_one_device():
    """bf16 keeps under three digits."""
    expected, got = (
        ranks.run(size, fit, grid, options=lambda: {"precision": "bf16-mixed"})[0]["losses"]
        for size, grid in [(1, None), (2, GRID)]
    )
    assert got == pytest.approx(expected, abs=0.05)


def test_overfit_batches_repeats_the_sample():
    def run():
        seen = []
        record = callbacks.LambdaCallback(on_train_batch_start=lambda *args: seen.append(args[2].n_id.tolist()))
        fit(GRID, options=lambda: {"overfit_batches": 1, "callbacks": record})
        return seen

    first, second = ranks.run(2, run)[0]
    assert first == second


def test_logger_monitor_and_best_checkpoint_match_one_device(tmp_path):
    def run(grid, folder):
        torch.manual_seed(0)
        watchers = [callbacks.LearningRateMonitor(), callbacks.ModelCheckpoint(monitor="val_loss", save_last=True)]
        options = {"logger": CSVLogger(folder), "log_every_n_steps": 1, "enable_checkpointing": True}
        trainer = trainer_on(grid, callbacks=watchers, **options)
        trainer.fit(Scheduled(), datamodule=samples())
        trainer.test(datamodule=samples(), ckpt_path="best", verbose=False)
        trainer.strategy.barrier()
        [table] = folder.glob("*/*/metrics.csv")
        rows = csv.DictReader(table.read_text().splitlines())
        return [{name: float(value) for name, value in row.items() if value} for row in rows]

    assert_same(ranks.run(2, run, GRID, tmp_path / "grid"), ranks.run(1, run, None, tmp_path / "plain")[0])


def test_should_stop_on_one_rank_stops_all():
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_rank == 1 or None  # Lightning takes any truth value.

    outcomes = ranks.run(2, fit, GRID, options=lambda: {"callbacks": callbacks.LambdaCallback(on_train_batch_end=stop)})
    assert [outcome["steps"] for outcome in outcomes] == [1, 1]


def test_ranks_whose_clocks_differ_validate_together():
    def run():
        def wind_clock(trainer, *_):
            trainer._last_val_time = time.monotonic() - 7200 * (trainer.global_rank == 1 and trainer.global_step == 2)

        steps = []
        hooks = callbacks.LambdaCallback(
            on_train_batch_end=wind_clock, on_validation_start=lambda trainer, _: steps.append(trainer.global_step)
        )
        fit(GRID, options=lambda: {"val_check_interval": timedelta(hours=1), "callbacks": hooks})
        return steps

    assert ranks.run(2, run) == [[2], [2]]


class Tunable(Classifier):
    lr = 0.1


def test_lr_find_sees_the_losses_of_one_device(tmp_path):
    def run(grid):
        torch.manual_seed(0)
        module, trainer = Tunable(), trainer_on(grid, default_root_dir=tmp_path)
        losses = Tuner(trainer).lr_find(module, datamodule=samples(), num_training=5, max_lr=0.1, update_attr=False)
        trainer.fit(module, datamodule=samples())
        return losses.results["loss"], module.losses

    assert_same(ranks.run(2, run, GRID), ranks.run(1, run, None)[0])


REFUSED = {
    "scale_batch_size": lambda: Tuner(trainer_on(GRID)).scale_batch_size(Classifier(), datamodule=samples()),
    "dataloader_iter": lambda: trainer_on(GRID, limit_val_batches=0).fit(Iterating(), DataLoader([graphs.directed()])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_by_name(name):
    def run():
        with pytest.raises((ValueError, RuntimeError), match=name):
            REFUSED[name]()

    ranks.run(2, run)


def report(build, datamodule, **strategy):
    """What a rank prints and warns of."""
    lines, logger = [], rank_zero.log
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(logger, "handlers", [handler])
        logger.setLevel(logging.INFO)
        trainer_on(GRID, strategy).fit(build(), datamodule=datamodule)
        logger.setLevel(logging.NOTSET)
    lines += [str(warning.message) for warning in caught]
    return [line for line in lines if "ScaleGNN" in line or "neighbours" in line]


def test_rank_zero_reports_grid_tiers_and_neighbours_once():
    def build():
        kinds = iter([gnn.GCNConv, gnn.FeaStConv])
        return Classifier(Residual(lambda *sizes: next(kinds)(*sizes)))

    first, second = ranks.run(2, report, build, ScaleGNNDataModule(graphs.directed(), batch_size=17))
    expected = ["trains on the grid (1, 2, 1)", "evaluates on the grid (1, 2, 1)"]
    expected += ["GCNConv, fused", "FeaStConv, general", "keeps about 1.6", "`batch_size=23`"]
    assert [sum(text in line for line in first) for text in expected] == [1] * 6, first
    assert second == []


def test_the_report_names_the_tier_that_a_layer_took():
    class Typed(Classifier):
        def rows(self, batch, split):
            return self.net(batch.x_dict, batch.edge_index_dict)["user"], batch["user"].y

    def build():
        return Typed(gnn.HGTConv(-1, graphs.CLASSES, graphs.shop().metadata()))

    first, _ = ranks.run(2, report, build, ScaleGNNDataModule(graphs.shop()), strict=False)
    assert [line for line in first if "layers" in line] == ["ScaleGNN layers net: HGTConv, fused tier."]
    gathering = Classifier(gnn.SuperGATConv(graphs.FEATURES, graphs.CLASSES))
    first, _ = ranks.run(2, report, lambda: gathering, ScaleGNNDataModule(graphs.directed()), strict=False)
    assert [line for line in first if "layers" in line] == ["ScaleGNN layers net: SuperGATConv, gather tier."]
