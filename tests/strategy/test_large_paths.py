"""With every size threshold lowered, the Trainer's options still give the numbers of plain Lightning."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as gnn
from lightning.pytorch import callbacks
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.shards import on_ranks
from support.thresholds import lowered
from support.trainers import trainer_on
from support.training import Classifier, Embedded, Residual, assert_same


def messages(inputs, outputs):
    return gnn.EdgeConv(nn.Sequential(nn.Linear(2 * inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs)), "mean")


SAMPLES = {"batch_size": 40}
# What builds the module, the DataModule's options, the strategy's, and the grid.
JOBS = {
    "GCN": (Classifier, SAMPLES, {}, (2, 1, 1)),
    "GCN on one rank": (Classifier, SAMPLES, {}, (1, 1, 1)),
    "GCN on four ranks": (Classifier, {}, {}, (1, 2, 2)),
    "batch norms": (lambda: Classifier(Residual(gnn.SAGEConv, nn.BatchNorm1d)), SAMPLES, {}, (1, 1, 2)),
    "attention": (lambda: Classifier(Residual(gnn.GATv2Conv)), {}, {}, (1, 2, 1)),
    "messages": (lambda: Classifier(Residual(messages)), SAMPLES, {}, (2, 1, 1)),
    "a table": (Embedded, SAMPLES, {}, (2, 1, 1)),
    "neighbourhoods": (
        lambda: Classifier(Residual(gnn.SAGEConv)),
        {"batch_size": 16, "num_neighbors": [3, 2]},
        {},
        (2, 1, 1),
    ),
    "a budget": (Classifier, {}, {"memory_budget": 30_000}, (2, 1, 1)),
}
OPTIONS = {
    "defaults": dict,
    "simple profiler": lambda: {"profiler": "simple"},
    "advanced profiler": lambda: {"profiler": "advanced"},
    "pytorch profiler": lambda: {"profiler": "pytorch"},
    "64-true": lambda: {"precision": "64-true"},
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "bf16-true": lambda: {"precision": "bf16-true"},
    "clipping by norm": lambda: {"gradient_clip_val": 0.1},
    "clipping by value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulation": lambda: {"accumulate_grad_batches": 2},
    "sync_batchnorm": lambda: {"sync_batchnorm": True},
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "deterministic": lambda: {"deterministic": True},
    "no inference mode": lambda: {"inference_mode": False, "num_sanity_val_steps": 2},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 1},
    "moving average": lambda: {"callbacks": callbacks.WeightAveraging()},
    "a checkpoint": dict,
}
QUICK = {
    "GCN": ["simple profiler", "deterministic"],
    "batch norms": ["bf16-mixed"],
    "attention": ["clipping by norm"],
    "messages": ["accumulation"],
    "a table": ["a checkpoint"],
}


def outcome(job, option, folder, is_plain):
    build, loading, strategy, grid = JOBS[job]

    def start(**more):
        torch.manual_seed(0)
        module, options = build(), OPTIONS[option]() | more
        data = graphs.directed()
        if is_plain:  # Plain Lightning casts the module, but not a `Data`.
            data.x = data.x.to({"64-true": torch.float64, "bf16-true": torch.bfloat16}.get(option, torch.float32))
            options.pop("sync_batchnorm", None)
        trainer = trainer_on(None if is_plain else grid, strategy, default_root_dir=folder, **options)
        return module, trainer, ScaleGNNDataModule(data, **loading)

    try:
        with lowered():
            module, trainer, datamodule = start()
            trainer.fit(module, datamodule=datamodule)
            if option == "a checkpoint":
                trainer.save_checkpoint(path := Path(folder, f"{is_plain}.ckpt"))
                module, trainer, datamodule = start(max_epochs=3)
                trainer.fit(module, datamodule=datamodule, ckpt_path=path)
            [metrics] = trainer.test(module, datamodule=datamodule, verbose=False)
            predictions = trainer.predict(module, datamodule=datamodule)
    finally:
        torch.use_deterministic_algorithms(False)
    assert module.losses
    return module.losses, metrics["test_loss"], module.state_dict(), predictions


@pytest.mark.parametrize(
    ("job", "option"),
    [
        pytest.param(job, option, marks=() if option in QUICK.get(job, ()) else pytest.mark.long)
        for job in JOBS
        for option in OPTIONS
    ],
)
def test_option_acts_as_on_one_device(job, option):
    with tempfile.TemporaryDirectory() as folder:
        got = ranks.run(math.prod(JOBS[job][3]), outcome, job, option, folder, False)
        [expected] = ranks.run(1, outcome, job, option, folder, True)
    # bf16 has eight bits, and fused kernels round less often than torch.
    assert_same(got, expected, 0.1 if "bf16" in option else 1e-4)


def test_torchs_profiler_holds_no_record_of_a_message_that_may_outlive_it():
    """Ending such a record writes to freed memory, which crashes the process some time later."""

    def recorded(grid):
        received = [torch.empty(3), torch.empty(3)]
        with torch.profiler.profile() as profiler:
            grid.replica.start_exchange([torch.ones(3)] * 2, received, "test")()
            received[0].sin()
        return {event.name for event in profiler.events()}

    for names in on_ranks((2, 1, 1), recorded):
        assert "aten::sin" in names and not any(name.startswith("gloo:") for name in names)
