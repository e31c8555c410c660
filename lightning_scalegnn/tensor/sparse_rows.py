"""A sparse attribute, such as a bag of words for each node, whose rows are spread over the ranks."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_scalegnn.tensor.fallback import operation_name, report_gather
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.registry import functions, require
from lightning_scalegnn.tensor.sharded import NoRule, Rule, ShardedTensor, TorchFunction

_RULES: dict[TorchFunction, Rule] = {}


class ShardedSparse(Tensor):
    """Looks like a torch sparse tensor. Products with a weight, casts and `to_dense` use only this rank's rows.

    Any other call gathers the sparse tensor. That copy then stands in for this one, so that a write to it is kept.

    Attributes:
        to_local: Returns this rank's rows, as a sparse tensor.
    """

    outranks_sharded = True
    rows: Layout
    to_local: Callable[[], Tensor]
    no_rows: Tensor
    gathered: Tensor | None

    @staticmethod
    def __new__(cls, read: Callable[[], Tensor], rows: Layout, no_rows: Tensor) -> Self:
        """`no_rows` is like the local rows, but empty."""
        shape = rows.length, *no_rows.shape[1:]
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=no_rows.dtype, device=no_rows.device)
        self.to_local, self.rows, self.no_rows, self.gathered = cache(read), rows, no_rows, None
        return self

    layout = property(lambda self: self.no_rows.layout)
    is_sparse = property(lambda self: self.no_rows.is_sparse)
    is_sparse_csr = property(lambda self: self.no_rows.is_sparse_csr)

    def whole(self) -> Tensor:
        """Collective."""
        if self.gathered is not None:
            return self.gathered
        local, group = self.to_local().to_sparse_coo().coalesce(), self.rows.group
        indices = local.indices().t().clone(memory_format=torch.contiguous_format)
        indices[:, 0] = self.rows.positions().to(local.device)[indices[:, 0]]
        counts = group.all_gather_int(len(indices))
        indices, values = group.all_gather(indices, counts), group.all_gather(local.values(), counts)
        coo = torch.sparse_coo_tensor(indices.t(), values, self.shape, check_invariants=False).coalesce()
        return coo if self.is_sparse else coo.to_sparse(layout=self.layout)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedSparse(shape={list(self.shape)}, dtype={self.dtype}, layout={self.layout})"

    @classmethod
    def __torch_function__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RULES and args and isinstance(args[0], cls) and args[0].gathered is None:
            try:
                return _RULES[func](func, *args, **kwargs)
            except NoRule:
                pass

        def gathered(tensor: ShardedSparse) -> Tensor:
            if tensor.gathered is None:
                report_gather(operation_name(func), tensor)  # type: ignore[arg-type]
                tensor.gathered = tensor.whole()
            return tensor.gathered

        args, kwargs = tree_map_only(ShardedSparse, gathered, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: TorchFunction, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"`{func}` got a sharded sparse tensor from TorchScript or C++. Call `to_dense()` on it.")


def _metadata(func: TorchFunction, *args: object, **kwargs: object) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _of_any_rows(func: TorchFunction, input: ShardedSparse) -> Any:
    return func(input.no_rows)


def _is_in_function() -> bool:
    """In a custom `autograd.Function`, a sharded result would lose its gradient. torch turns forward mode off there."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _row_by_row(func: TorchFunction, input: ShardedSparse, *args: object, **kwargs: object) -> Tensor:
    require(not _is_in_function() and not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())))
    no_rows = func(input.no_rows, *args, **kwargs)
    if no_rows is input.no_rows:
        return input
    local = func(input.to_local(), *args, **kwargs)
    if local.layout == torch.strided:
        return ShardedTensor(local, input.rows)
    return ShardedSparse(lambda: local, input.rows, no_rows)


def _detach(func: TorchFunction, input: ShardedSparse) -> Tensor:
    return input  # It needs no gradient, and the result must share its values.


def _product(func: TorchFunction, input: ShardedSparse, *args: Any, **kwargs: Any) -> Tensor:
    """With a dense weight, and perhaps a bias, that every rank holds."""
    weights = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    require(input.ndim == 2 and "out" not in kwargs and not _is_in_function())
    require(all(type(w) in (Tensor, torch.nn.Parameter) and w.layout == torch.strided and w.ndim <= 2 for w in weights))
    args, kwargs = tree_map_only(Tensor, lambda weight: share(weight, input.rows, None), (args, kwargs))
    return ShardedTensor(func(input.to_local(), *args, **kwargs), input.rows)


_METADATA = """
    __len__ device dim dtype element_size grad grad_fn is_cpu is_cuda is_floating_point is_leaf is_nested ndim numel
    requires_grad shape size
"""
_ROW_BY_ROW = """
    __mul__ __rmul__ __truediv__ bfloat16 clone coalesce cpu cuda div double float half long mul to to_dense
    to_sparse_coo to_sparse_csr
"""
_RULES.update(dict.fromkeys(functions(_METADATA), _metadata))
_RULES.update(dict.fromkeys(functions("dense_dim is_coalesced sparse_dim"), _of_any_rows))
_RULES.update(dict.fromkeys(functions(_ROW_BY_ROW), _row_by_row))
_RULES.update(dict.fromkeys(functions("detach"), _detach))
_RULES.update(dict.fromkeys((F.linear, torch.sparse.mm, *functions("__matmul__ matmul mm mv spmm")), _product))
_RULES.update(dict.fromkeys(functions("__format__"), lambda func, input, spec: repr(input)))
