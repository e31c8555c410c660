"""Under `shard_tensors`, a shard is a copy. A write to it must still reach the whole tensor's aliases."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lightning_scalegnn.tensor import ShardedTensor, mirror, share
from lightning_scalegnn.tensor.copies import Copy, find_equal
from lightning_scalegnn.tensor.redistribute import gather_rows
from lightning_scalegnn.utils.callsite import callsite


class Memories:
    """Where some tensors lie, by a name that the user knows."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: (tensor, _addresses(tensor)) for name, tensor in tensors.items() if _is_plain(tensor)}

    def aliases_of(self, tensor: Tensor) -> dict[str, Tensor]:
        """The other tensors whose memory may overlap with this one's."""
        own = _addresses(tensor)
        return {
            name: other
            for name, (other, addresses) in self._tensors.items()
            if addresses.start < own.stop and own.start < addresses.stop
            if other is not tensor and other.device == tensor.device
        }


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() > 0 and not tensor.is_inference()


def _addresses(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


class Original(mirror.Mirror):
    """Keeps a shard in step with the user's whole tensor, and through that with its aliases."""

    def __init__(self, name: str, tensor: Tensor, shard: ShardedTensor) -> None:
        rows, dim = shard.rows, shard.row_dim

        def write(local: Tensor, copy: Tensor) -> None:
            local.copy_(share(copy, rows, dim))

        self._name = name
        self._tensor = tensor
        self._aliases: Mapping[str, Tensor] = {}
        self._values = Copy([tensor])
        self._history = tensor.grad_fn
        super().__init__(shard.to_local(), tensor.detach(), partial(gather_rows, rows=rows, dim=dim), write, rows.group)
        shard.mirrors.append(self)

    def watch(self, aliases: Mapping[str, Tensor]) -> None:
        """Each may count its own writes. The shard has the tensor's present values."""
        self._aliases = aliases
        self._seen = self._versions()

    def has_known_values(self) -> bool:
        return find_equal([(self._values, True)], [self._tensor]) is not None

    def require_no_unseen_write(self) -> None:
        if not self.has_known_values():
            raise RuntimeError(
                f"During a step, before {callsite()}, {self._name} was written to through a NumPy array or the `.data` "
                "of a tensor that shares its memory. Under `shard_tensors=True` the step cannot see such a write. "
                "Write to the tensor itself, without `.data`, or write between steps."
            )

    def _versions(self) -> tuple[int, int]:
        of_shard, of_copy = super()._versions()
        return of_shard, of_copy + sum(alias._version for alias in self._aliases.values())

    def _pass_on(self, from_shard: bool, from_copy: bool) -> None:
        if not from_copy:
            self.require_no_unseen_write()
        is_recorded = from_shard and torch.is_grad_enabled() and not self.local_rows().is_leaf
        if (is_recorded and self._aliases) or self._tensor.grad_fn is not self._history:
            raise RuntimeError(
                f"At or before {callsite()}, a value that needs a gradient is written to memory that {self._name} "
                f"shares with {' and '.join(self._aliases) or 'a view of it'}. Under `shard_tensors=True` the gradient "
                "would not pass from one to the other. Write the value's `.detach()`, or `.clone()` one of the tensors."
            )
        super()._pass_on(from_shard, from_copy)
        with torch.inference_mode(False), torch.no_grad():
            self._values = Copy([self._tensor])
