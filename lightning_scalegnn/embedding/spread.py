"""Tensors on a table's own grid, which has all ranks: its `.data` and `.grad`, and what is computed from those."""

import zlib
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.tensor import Layout, Route, ShardedTensor, TorchFunction, on_rows
from lightning_scalegnn.tensor.sharded import operands, outside_inference_mode, writes_in_place
from lightning_scalegnn.utils.callsite import callsite

_LOOKUPS = {Tensor.__getitem__, Tensor.index_select, torch.index_select, F.embedding}
_OF_AUTOGRAD = {torch.autograd.grad, Tensor.data.__set__, Tensor.grad.__set__}  # type: ignore[attr-defined, union-attr]


class SpreadTensor(ShardedTensor):
    """It stays where it is until it meets something of one replica's. Then it moves to the batch's grid."""

    def operand(self) -> ShardedTensor:
        like = _of_batch(self.rows)
        local, rows = self.to_local(), like.block_distributed(self.rows.length)
        if like.grid.shape.data > 1 and local.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"At {callsite()}, a tensor made from a table's `.data` or `.grad` needs one replica's gradient, but "
                "its rows lie on all replicas. Make it from the rows that were looked up, or pass `shard_tables=False`."
            )
        moved = on_rows(Route(self.rows, rows.positions()).fetch, local, self.row_dim)
        return ShardedTensor(rows.executor.place(moved), rows, self.row_dim)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        others = [tensor for tensor in tensors if not isinstance(tensor, SpreadTensor)]
        if others and func not in _OF_AUTOGRAD and not isinstance(written_by(func, args, kwargs), SpreadTensor):
            own = next(tensor for tensor in tensors if isinstance(tensor, SpreadTensor))
            with outside_inference_mode():
                if not _suit_all_ranks(func, others, own.rows):
                    return func(*operands(tuple(args)), **operands(kwargs))
        return super().__torch_function__(func, types, args, kwargs)


def _of_batch(rows: Layout) -> Layout:
    return cast(TableLayout, rows.nodes).of_batch()


def written_by(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    return kwargs.get("out", args[0] if args and writes_in_place(func, kwargs) else None)


def _suit_all_ranks(func: TorchFunction, tensors: list[Tensor], rows: Layout) -> bool:
    """Collective, unless the tensors' kinds decide."""
    if any(isinstance(tensor, ShardedTensor) for tensor in tensors):
        return func in _LOOKUPS and len(tensors) == 1 and tensors[0].dtype in (torch.int, torch.long)
    if _of_batch(rows).grid.shape.data == 1:
        return True
    if any(t.layout != torch.strided or (t.requires_grad and torch.is_grad_enabled()) for t in tensors):
        return False
    values = [tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy() for tensor in tensors]
    return rows.group.agree(repr([zlib.crc32(array.data) for array in values]))
