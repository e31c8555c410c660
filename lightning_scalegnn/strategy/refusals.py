"""Options that cannot work, refused by name before any rank starts to wait."""

import inspect
from typing import Any

import torch

from lightning_scalegnn.strategy.launchers import ChildLauncher


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"`{name}` is {value!r}, but must be one of {', '.join(map(repr, choices))}.")


def check_device(device: Any, backend: str | None) -> None:
    if not isinstance(device, torch.device) or device.type not in ("cpu", "cuda"):
        raise ValueError(f'ScaleGNNStrategy runs on CPUs and CUDA GPUs, not on {device}. Pass `accelerator="cpu"`.')
    if backend == "nccl" and device.type == "cpu":
        raise ValueError('`process_group_backend="nccl"` needs GPUs, but the accelerator is the CPU. Use "gloo".')


def check_callbacks(trainer: Any, lightning: Any) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, lightning.callbacks.BatchSizeFinder) and trainer.world_size > 1:
            raise ValueError(
                "`Tuner.scale_batch_size` and `BatchSizeFinder` need `devices=1`: a rank that runs out of memory "
                "alone would leave the others waiting."
            )
        is_tuner = isinstance(callback, lightning.callbacks.LearningRateFinder) and callback._early_exit
        if is_tuner and isinstance(trainer.strategy.launcher, ChildLauncher):
            raise ValueError(
                "`Tuner.lr_find` cannot return its result from forked or spawned ranks. Use `devices=1`, the "
                '`LearningRateFinder` callback, or `start_method="popen"`.'
            )


def check_own_loader(trainer: Any) -> None:
    stage = trainer.state.stage.dataloader_prefix
    step = {"train": "training_step", "val": "validation_step"}.get(stage, f"{stage}_step")
    if "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step)).parameters:
        raise ValueError(
            f"`{step}` takes `dataloader_iter`, so the batches of your own loader would never be sharded. Take "
            "`batch` instead, or use ScaleGNNDataModule."
        )
