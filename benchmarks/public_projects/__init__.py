"""Drivers that run public projects' own models on generated data. They need the environment of `make test-projects`.

A driver is one module with these names:

    PACKAGE: The Lightning package of the project's module, `"lightning.pytorch"` or `"pytorch_lightning"`.
    SMALL, FULL: The sizes for the tests and for the benchmark.
    OPTIONS: Keywords for `ScaleGNNStrategy`.
    TRAINER: Keywords for the Trainer.
    module(size): The LightningModule. It depends only on torch's seed.
    loader(size, count, stage): A `DataLoader` of `count` batches, for `"fit"`, `"validate"` or `"predict"`.
"""

import importlib
import os
from typing import Any

NAMES = ["nequip", "schnetpack", "neural_lam", "chemprop", "relbench"]

# Some of the projects import loggers and hubs that would otherwise call their servers.
os.environ.update(WANDB_MODE="disabled", MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_OFFLINE="1")


def driver(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def trainer(project: Any, strategy: Any = "auto", **options: Any) -> Any:
    """A quiet Trainer of the project's Lightning package, for one epoch on all ranks of this process's group."""
    defaults = {
        "accelerator": "cpu",
        "devices": 1 if strategy == "auto" else int(os.environ.get("WORLD_SIZE", 1)),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "num_sanity_val_steps": 0,
    }
    return importlib.import_module(project.PACKAGE).Trainer(strategy=strategy, **defaults | project.TRAINER | options)
