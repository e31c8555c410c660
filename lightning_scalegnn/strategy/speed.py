"""The options that change only speed and rounding, and the report of where the time and the bytes went."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.context import RunContext
from lightning_scalegnn.comm.grid import World

_WIRE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Speed:
    comm_dtype: str
    overlap: bool

    @contextmanager
    def applied(self, trainer: Any, world: World, run: RunContext) -> Iterator[None]:
        follows_precision = torch.bfloat16 if trainer.precision.startswith("bf16") else None
        run.wire_dtype, run.overlap = _WIRE_DTYPES.get(self.comm_dtype, follows_precision), self.overlap
        is_profiled = type(trainer.profiler).__name__ != "PassThroughProfiler"
        run.phases.profiler, before = trainer.profiler if is_profiled else None, world.ledger.bytes_sent.copy()
        try:
            yield
        finally:
            run.phases.profiler, run.last_averaged = None, {}
            kernels.release_buffers()
            if world.mailbox is not None:
                world.mailbox.release()
            if is_profiled and world.size > 1:
                _add_to_next_summary(trainer.profiler, _traffic(world.ledger.bytes_sent - before, world.rank))


def _traffic(sent: Counter[str], rank: int) -> str:
    rows = (f"  [ScaleGNN]axis {name:<12}{count:>18,}" for name, count in sorted(sent.items()))
    return "\n".join([f"\nBytes sent by rank {rank}", *rows, ""])


def _add_to_next_summary(profiler: Any, text: str) -> None:
    """Lightning's profilers hold only times, and print their summary after the run has ended."""

    def summary() -> str:
        del profiler.summary
        return profiler.summary() + text

    profiler.summary = summary
