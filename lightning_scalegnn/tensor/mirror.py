"""Keeps a copy in step with the tensor that, on one device, it would be a view of."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_scalegnn.tensor.deferred import before_write


class Mirror:
    """A slice of the rows, or a view from the gather tier, cannot share memory with its shard.

    Version counters show which side was written to. They advance alike on all ranks, so `read` may communicate.

    Args:
        read: Returns the copy's values as the shard now has them.
        write: Stores the copy's values in the shard.
    """

    def __init__(self, shard: Tensor, copy: Tensor, read: Callable[[], Tensor], write: Callable[[], object]) -> None:
        self._shard, self._copy, self._read, self._write = shard, copy, read, write
        self._seen = shard._version, copy._version

    def update(self) -> bool:
        """Pass on a write, if there was one."""
        if self._copy._version != self._seen[1]:
            before_write(self._shard)
            with _recording(self._copy, self._shard):
                self._write()
        elif self._shard._version != self._seen[0]:
            before_write(self._copy)
            with _recording(self._shard, self._copy):
                self._copy.copy_(self._read())
        else:
            return False
        self._seen = self._shard._version, self._copy._version
        return True


def _recording(source: Tensor, target: Tensor) -> torch.set_grad_enabled:
    """The write may be passed on under another grad mode than it was made in."""
    base = target if target._base is None else target._base
    return torch.set_grad_enabled(source.requires_grad and not (base.is_leaf and base.requires_grad))


def update(mirrors: list[Mirror]) -> None:
    while sum(mirror.update() for mirror in mirrors):
        pass
