"""Finds, in a torch call, which tensor is indexed by what."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.tensor import TorchFunction
from lightning_scalegnn.tensor.rules.registry import functions, with_in_place


class Lookup(NamedTuple):
    target: Tensor
    dim: int
    at: Any  # a tensor, an array or a sequence


_BY_KEY = frozenset(functions("__getitem__ __setitem__ index_put index_put_"))
_WRITES = with_in_place("index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce")
_BY_DIM = frozenset(functions(f"gather index_select {_WRITES}"))
_OTHERS = {
    torch.nn.functional.embedding: ("index", "input"),
    **dict.fromkeys(functions("take masked_select"), ("input", "index")),
    **dict.fromkeys(functions("take_along_dim"), ("input", "index", "dim")),
}
INDEXING = frozenset({*_BY_KEY, *_BY_DIM, *_OTHERS})
WRITING = frozenset(functions(f"__setitem__ index_put index_put_ {_WRITES}"))


def lookups(func: TorchFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Lookup]:
    if func in _BY_KEY and len(args) > 1:
        yield from _by_key(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
    elif func in INDEXING:
        given = {**kwargs, **dict(zip(_OTHERS.get(func, ("input", "dim", "index")), args, strict=False))}
        target, dim, index = given.get("input"), given.get("dim", 0), given.get("index")
        if isinstance(target, Tensor) and target.ndim and isinstance(dim, int) and index is not None:
            yield Lookup(target, dim % target.ndim, index)


def _by_key(target: Tensor, key: tuple[Any, ...]) -> Iterator[Lookup]:
    dim = 0
    for item in key:
        if item is Ellipsis:
            dim += target.ndim - sum(map(_dims_used, key))
        elif isinstance(item, Tensor | np.ndarray | list | tuple | range) and 0 <= dim < target.ndim:
            yield Lookup(target, dim, item)
        dim += _dims_used(item)


def _dims_used(item: object) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1
