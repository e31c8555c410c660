"""The memory that NumPy or DLPack gets of a sharded tensor. On one device it would be the tensor's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.copies import have_same_bits
from lightning_scalegnn.tensor.fallback import mirrored_whole
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.memory import checksum, is_held_elsewhere


class _Lent(mirror.Mirror):
    """No version counter sees a write to the array, so its values are compared for as long as it lives."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._values: Tensor | None = self.copy.clone()  # `None` once this rank's array is gone
        self._is_over = False  # on all ranks

    def is_needed(self) -> bool:
        return self._values is not None

    def update(self) -> bool:
        if self._is_over:
            return False
        if self._values is not None and not have_same_bits(self._values, self.copy):
            self._require_same_write()
            torch.autograd.graph.increment_version(self.copy)
        has_changed = super().update()
        if self._values is not None and not is_held_elsewhere(self.copy):
            self._values = None
            self.copy = torch.empty(0)
            self._seen = self._versions()
        elif self._values is not None and has_changed:
            self._values = self.copy.clone()
        return has_changed

    def _require_same_write(self) -> None:
        """Each rank takes its own rows from its array. One that has not written never gets here, which is found too."""
        if self.group.size > 1 and not self.group.agree(checksum(self.copy.cpu()) >> 1):
            raise RuntimeError(
                f"At {callsite()}, a sharded tensor is read whose array from `.numpy()` the ranks have written "
                "different values to. Make the same write on all ranks, or write to a `.copy()` of the array."
            )

    def _pass_on(self, from_shard: bool, from_copy: bool) -> None:
        with torch.no_grad():
            if from_copy:
                super()._pass_on(from_shard, from_copy)
                return
            # Ranks may free their arrays at different times, and all take part in a gather.
            is_held = self._values is not None and is_held_elsewhere(self.copy)
            self._is_over = not self.group.all_reduce_ints([is_held], "max")[0]
            if is_held:
                super()._pass_on(from_shard, from_copy)
            elif not self._is_over:
                self._read(self.local_rows())


def lend(export: Callable[[Tensor], Any], tensor: ShardedTensor) -> Any:
    """`export` of the whole tensor. If the result shares its memory, a write to either reaches the other."""
    copy, link = mirrored_whole(tensor.detach(), _Lent)  # type: ignore[arg-type]
    result = export(copy.detach().requires_grad_(tensor.requires_grad))  # torch refuses one that needs a gradient.
    if is_held_elsewhere(copy):
        mirror.add(tensor.mirrors, link)
    return result
