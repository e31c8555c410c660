"""The options that trade nothing but speed and rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lightning_scalegnn.comm.grid import World

_WIRE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Speed:
    comm_dtype: str
    overlap: bool

    @contextmanager
    def applied(self, trainer: Any, world: World) -> Iterator[None]:
        follows_precision = torch.bfloat16 if trainer.precision.startswith("bf16") else None
        world.wire_dtype, world.overlap = _WIRE_DTYPES.get(self.comm_dtype, follows_precision), self.overlap
        yield
