"""Options that cannot work, refused by name before any rank starts to wait."""

import inspect
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
from lightning.fabric.plugins import ClusterEnvironment

from lightning_scalegnn.comm.mpi import library
from lightning_scalegnn.strategy.launch.rendezvous import DEVICE_TYPES


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"`{name}` is {value!r}, but must be one of {', '.join(map(repr, choices))}.")


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"`timeout` is {timeout!r}, but must be a `timedelta`, such as `timedelta(minutes=5)`.")
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"`timeout` is {timeout!r}, but must be longer than zero, such as `timedelta(minutes=5)`.")


def check_device(device: object, backend: str | None) -> None:
    # MPS has no float64, XLA compiles again for each sample's shapes, and `meta` has no values.
    if not isinstance(device, torch.device) or device.type in ("mps", "xla", "meta"):
        raise ValueError(f'ScaleGNNStrategy runs on CPUs and CUDA GPUs, not on {device}. Pass `accelerator="cpu"`.')
    if backend == "nccl" and device.type == "cpu":
        raise ValueError('`process_group_backend="nccl"` needs GPUs, but the accelerator is the CPU. Use "gloo".')
    if backend in DEVICE_TYPES and device.type not in DEVICE_TYPES[backend]:
        raise ValueError(f'`process_group_backend="{backend}"` cannot send from {device}. Use "gloo".')


def check_callbacks(trainer: Any, lightning: ModuleType, in_children: bool) -> None:
    """`in_children`: the ranks are forked or spawned for this call of the Trainer."""
    for callback in trainer.callbacks:
        if isinstance(callback, lightning.callbacks.BatchSizeFinder):
            raise ValueError(
                "`Tuner.scale_batch_size` and `BatchSizeFinder` need `devices=1`: a rank that runs out of memory "
                "alone would leave the others waiting."
            )
        if isinstance(callback, lightning.callbacks.LearningRateFinder) and callback._early_exit and in_children:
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


def check_mpi(environment: ClusterEnvironment | None) -> None:
    library.load()
    if environment and environment.world_size() > 1 and not environment.creates_processes_externally:
        raise ValueError(
            f'With `process_group_backend="mpi"` MPI starts the ranks. Run `mpiexec -n {environment.world_size()} '
            "python` on the script, or use another back end."
        )
