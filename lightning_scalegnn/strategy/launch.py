"""Connects the ranks."""

import atexit
import os
from datetime import timedelta
from typing import Any

import lightning.fabric.utilities.rank_zero
import lightning_fabric.utilities.rank_zero
import lightning_utilities.core.rank_zero
import torch
import torch.distributed as dist

BACKENDS = ("gloo", "nccl")


def announce_rank(rank: int) -> None:
    """Tell both Lightning packages whether `rank_zero_only` functions run here."""
    for module in (
        lightning_utilities.core.rank_zero,
        lightning.fabric.utilities.rank_zero,
        lightning_fabric.utilities.rank_zero,
    ):
        module.rank_zero_only.rank = rank


def join_process_group(environment: Any, device: torch.device, backend: str | None, timeout: timedelta | None) -> None:
    if not dist.is_initialized():
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        uses_nccl = (backend or ("nccl" if device.type == "cuda" else "gloo")) == "nccl"
        dist.init_process_group(
            # Counts and flags stay on the host, so NCCL gets Gloo beside it.
            "cpu:gloo,cuda:nccl" if uses_nccl else "gloo",
            rank=environment.global_rank(),
            world_size=environment.world_size(),
            timeout=timeout,
        )
        if uses_nccl:
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if dist.get_world_size() != environment.world_size():
        raise RuntimeError(
            f"This process already belongs to a group of {dist.get_world_size()} ranks, but the Trainer has "
            f"{environment.world_size()}. Use the same `devices` for every Trainer of a script."
        )
