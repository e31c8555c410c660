"""Keeps a copy in step with the tensor that, on one device, it would be a view of."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_scalegnn.tensor.deferred import Expr, before_write, rows_of


class Mirror:
    """A slice of the rows, or a view from the gather tier, cannot share memory with its shard.

    Version counters show which side was written to. They advance alike on all ranks, so `read` may communicate.

    Args:
        shard: It stays deferred, if it is, until one side is written to.
        read: Returns the copy's values, given the shard.
        write: Stores the copy's values in the shard.
    """

    def __init__(
        self, shard: Tensor | Expr, copy: Tensor, read: Callable[[Tensor], Tensor], write: Callable[[Tensor], object]
    ) -> None:
        self._shard, self._copy, self._read, self._write = shard, copy, read, write
        self._seen = self._versions()

    def update(self) -> bool:
        """Pass on a write, if there was one."""
        if (versions := self._versions()) == self._seen:
            return False
        if versions[0] != self._seen[0] and versions[1] != self._seen[1]:
            raise RuntimeError(
                "Two gathered views of one sharded tensor were both written to, and one write would be lost. "
                "Assign to the tensor itself, as in `x[i] = value`."
            )
        shard = rows_of(self._shard, None)
        if versions[1] != self._seen[1]:
            before_write(shard)
            with _recording(self._copy, shard):
                self._write(shard)
        else:
            before_write(self._copy)
            with _recording(shard, self._copy):
                self._copy.copy_(self._read(shard))
        self._seen = self._versions()
        return True

    def _versions(self) -> tuple[int, int]:
        return self._shard.writes if isinstance(self._shard, Expr) else self._shard._version, self._copy._version


def _recording(source: Tensor, target: Tensor) -> torch.set_grad_enabled:
    """The write may be passed on under another grad mode than it was made in."""
    base = target if target._base is None else target._base
    return torch.set_grad_enabled(source.requires_grad and not (base.is_leaf and base.requires_grad))


def update(mirrors: list[Mirror]) -> None:
    while sum(mirror.update() for mirror in mirrors):
        pass
