"""Tensors on a table's own grid, which has all ranks: its `.data` and `.grad`, and what is computed from those."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.tensor import Layout, NoRule, Route, ShardedTensor, TorchFunction, on_rows
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import RULES, operands, outside_inference_mode, writes_in_place
from lightning_scalegnn.utils.callsite import callsite

_LOOKUPS = {Tensor.__getitem__, Tensor.index_select, torch.index_select, F.embedding}
_OF_AUTOGRAD = {torch.autograd.grad, Tensor.data.__set__, Tensor.grad.__set__}  # type: ignore[attr-defined, union-attr]
_KEEP_SPARSE = {*functions("clone data detach")}
_OF_ENTRIES = {*functions("_indices _nnz _values indices is_coalesced sparse_mask values")}


class SpreadTensor(ShardedTensor):
    """It stays where it is until it meets something of one replica's. Then it moves to the batch's grid."""

    entries: Tensor | None = None  # this rank's part of the sparse gradient that this is the dense form of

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
        if sparse := [tensor for tensor in tensors if isinstance(tensor, SpreadTensor) and tensor.is_sparse]:
            with suppress(NoRule):
                return _of_sparse(func, sparse[0], args, kwargs)
        others = [tensor for tensor in tensors if not isinstance(tensor, SpreadTensor)]
        if others and func not in _OF_AUTOGRAD and not isinstance(written_by(func, args, kwargs), SpreadTensor):
            own = next(tensor for tensor in tensors if isinstance(tensor, SpreadTensor))
            with outside_inference_mode():
                if not _suit_all_ranks(func, others, own.rows):
                    return func(*operands(tuple(args)), **operands(kwargs))
        return super().__torch_function__(func, types, args, kwargs)


def sparse_gradient(dense: SpreadTensor, entries: Tensor | None) -> SpreadTensor:
    """It says that it is sparse, so that code takes the branch that it takes on one device."""
    vars(dense).update(is_sparse=True, layout=torch.sparse_coo, entries=entries)
    return dense


def _of_sparse(func: TorchFunction, gradient: SpreadTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises `NoRule` for what the dense form answers as well."""
    if func in _OF_ENTRIES:
        raise RuntimeError(
            f"At {callsite()}, `{func.__name__}` asks for the entries of a sharded table's sparse gradient, but they "
            "lie on all ranks. Use `.to_dense()`, build the table without `sparse=True`, or pass `shard_tables=False`."
        )
    if func is Tensor.to_dense:
        return func(gradient.alias().clone(), *args[1:], **kwargs)
    if func is Tensor.coalesce:
        return gradient
    if func is Tensor.zero_ and gradient.entries is not None:
        gradient.entries.zero_()  # It then lists no rows, so a sparse optimizer moves none.
        return gradient
    if func in _KEEP_SPARSE:
        entries = None if func in (Tensor.clone, torch.clone) else gradient.entries
        return sparse_gradient(RULES[func](func, *args, **kwargs), entries)
    raise NoRule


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
