"""A sparse `adj_t` whose entries are spread over the ranks."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_scalegnn.tensor.fallback import on_whole_tensors, operation_name, report_gather
from lightning_scalegnn.tensor.redistribute import whole
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import (
    NoRule,
    Rule,
    ShardedTensor,
    TorchFunction,
    operands,
    outside_inference_mode,
)

SPARSE_RULES: dict[TorchFunction, Rule] = {}


class ShardedAdjacency(Tensor):
    """Looks like a torch sparse matrix of targets by sources. `layers/` teaches it to multiply."""

    outranks_sharded = True
    edge_index: ShardedTensor  # (source, target)
    entries: ShardedTensor
    sparse_layout: torch.layout

    @staticmethod
    def __new__(
        cls, edge_index: ShardedTensor, entries: ShardedTensor, shape: Sequence[int], layout: torch.layout
    ) -> Self:
        shape = *shape[:2], *entries.shape[1:]
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=entries.dtype, device=entries.device)
        self.edge_index, self.entries, self.sparse_layout = edge_index, entries, layout
        return self

    layout = property(lambda self: self.sparse_layout)
    is_sparse = property(lambda self: self.sparse_layout == torch.sparse_coo)
    is_sparse_csr = property(lambda self: self.sparse_layout == torch.sparse_csr)

    def _nnz(self) -> int:
        return self.edge_index.size(1)

    def whole(self) -> Tensor:
        return sparse_adjacency(whole(self.edge_index), whole(self.entries), self.shape, self.sparse_layout)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedAdjacency(shape={list(self.shape)}, nnz={self._nnz()}, layout={self.layout})"

    @classmethod
    def __torch_function__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = operands(args), operands(kwargs or {})
        if func in SPARSE_RULES:
            try:
                with outside_inference_mode():
                    return SPARSE_RULES[func](func, *args, **kwargs)
            except NoRule:
                pass

        def gathered(adj_t: ShardedAdjacency) -> Tensor:
            report_gather(operation_name(func), adj_t.edge_index)
            return adj_t.whole()

        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and isinstance(args[0], cls):
            raise RuntimeError(f"`{name}` would change a sharded `adj_t` in place. Use its out-of-place form.")
        args, kwargs = tree_map_only(ShardedAdjacency, gathered, (args, kwargs))
        has_rows = any(issubclass(kind, ShardedTensor) for kind in types)
        return func(*args, **kwargs) if has_rows else on_whole_tensors(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"`{func}` got a sharded `adj_t` from TorchScript or C++. Call torch functions on it.")


def sparse_adjacency(edge_index: Tensor, values: Tensor, shape: Sequence[int], layout: torch.layout) -> Tensor:
    """An ordinary `adj_t`: one row for each target."""
    shape = (*shape[:2], *values.shape[1:])
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return adj_t if layout == torch.sparse_coo else adj_t.to_sparse(layout=layout)


def _metadata(func: TorchFunction, *args: object, **kwargs: object) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _on_entries(func: TorchFunction, adj_t: Any, *args: object, **kwargs: object) -> Any:
    if not isinstance(adj_t, ShardedAdjacency):
        raise NoRule
    entries = func(adj_t.entries, *args, **kwargs)
    if entries is adj_t.entries:
        return adj_t
    return ShardedAdjacency(adj_t.edge_index, entries, adj_t.shape, adj_t.layout)


_METADATA = "__len__ device dim dtype is_cpu is_cuda is_floating_point ndim numel shape size"
SPARSE_RULES.update(dict.fromkeys(functions(_METADATA), _metadata))
SPARSE_RULES.update(dict.fromkeys(functions("bfloat16 clone cpu cuda detach double float half to"), _on_entries))
SPARSE_RULES.update(dict.fromkeys(functions("requires_grad"), lambda func, adj_t: adj_t.entries.requires_grad))
SPARSE_RULES.update(dict.fromkeys(functions("__format__"), lambda func, adj_t, spec: repr(adj_t)))
