"""`torch_scatter`, and the operators of `pyg-lib` that have the same names."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lightning_scalegnn.layers.addons import reductions
from lightning_scalegnn.layers.addons.pointers import index_of, known_index
from lightning_scalegnn.layers.addons.reductions import Groups
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.redistribute import is_vector, vector_of
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, wrap_dim
from lightning_scalegnn.tensor.sharded import Rule, operands
from lightning_scalegnn.utils.patching import Decorator

Reduce = Callable[[Groups, Tensor | None], Any]
Function = Callable[..., Any]

REDUCTIONS: dict[str, Reduce] = {
    "sum": reductions.total,
    "mean": reductions.mean,
    "min": partial(reductions.extreme, is_max=False),
    "max": partial(reductions.extreme, is_max=True),
}


def _scatter(
    reduce: Reduce,
    func: TorchFunction,
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Any:
    require(src.ndim >= index.ndim > 0 and (out is None or _is_plain_output(func, out, src)))
    groups = Groups.of(src, index, dim, out, dim_size)
    is_within_rows = getattr(groups.src, "row_dim", groups.dim) != groups.dim
    require(is_within_rows or is_vector(groups.index, groups.dim) or src.numel() == 0)
    return reduce(groups, out)


def _is_plain_output(func: TorchFunction, out: Tensor, src: Tensor) -> bool:
    """These operators give `out` no gradient. What `pyg-lib`'s do with its values is left to them."""
    return "torch_scatter" in str(func) and not out.requires_grad and out.dtype == src.dtype and out.ndim == src.ndim


def _segment_coo(
    reduce: Reduce,
    func: TorchFunction,
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Any:
    return _scatter(reduce, func, src, index, index.ndim - 1, out, dim_size)


def _segment_csr(reduce: Reduce, func: TorchFunction, src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Any:
    require(out is None or _is_plain_output(func, out, src))
    result = reduce(groups_by_pointers(src, indptr, indptr.ndim - 1), None)
    if out is None:
        return result
    return (out.copy_(result[0]), result[1]) if isinstance(result, tuple) else out.copy_(result)


def groups_by_pointers(src: Tensor, pointers: Tensor, dim: int) -> Groups:
    """For a rule."""
    src, pointers = operands((src, pointers))
    require(0 <= dim < src.ndim and getattr(src, "row_dim", dim) == dim)
    index = index_of(pointers, first_sharded(src, pointers).rows, src.size(dim))
    return Groups.of(src, index, dim, None, pointers.size(-1) - 1)


def _gather_coo(func: TorchFunction, src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = index.ndim - 1
    require(0 <= dim < src.ndim and is_vector(index, dim) and (out is None or _is_plain_output(func, out, src)))
    result = src.index_select(dim, vector_of(index, dim))
    return result if out is None else out.copy_(result)


def _gather_csr(func: TorchFunction, src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    dim = indptr.ndim - 1
    require(0 <= dim < src.ndim and src.size(dim) == indptr.size(-1) - 1)
    require(out is None or _is_plain_output(func, out, src))
    like = first_sharded(*operands((out, src, indptr))).rows
    result = src.index_select(dim, index_of(indptr, like, None if out is None else out.size(dim)))
    return result if out is None else out.copy_(result)


def _softmax_csr(func: TorchFunction, src: Tensor, ptr: Tensor, dim: int = 0) -> Tensor:
    require(ptr.ndim == 1)
    return reductions.softmax(groups_by_pointers(src, ptr, wrap_dim(dim, src.ndim)))


def _operators() -> dict[str, Rule]:
    rules: dict[str, Rule] = {"gather_coo": _gather_coo, "gather_csr": _gather_csr}
    for name, reduce in REDUCTIONS.items():
        rules[f"scatter_{name}"] = partial(_scatter, reduce)
        rules[f"segment_{name}_coo"] = partial(_segment_coo, reduce)
        rules[f"segment_{name}_csr"] = partial(_segment_csr, reduce)
    rules["scatter_mul"] = partial(_scatter, reductions.product)
    rules["scatter_mean"] = partial(_scatter, _floored_mean)
    return {f"{namespace}::{name}": rule for namespace in ("torch_scatter", "pyg") for name, rule in rules.items()}


def _floored_mean(groups: Groups, out: Tensor | None) -> Tensor:
    return reductions.mean(groups, out, "floor")


def _has_shards(src: Tensor, index: Tensor) -> bool:
    return isinstance(src, ShardedTensor) or isinstance(index, ShardedTensor)


def _in_place_of_scatter(reduce: Reduce) -> Decorator:
    """`torch_scatter` sums into `torch.zeros`, which every rank would hold whole."""

    def decorate(plain: Function) -> Function:
        def scatter(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> Tensor:
            if not _has_shards(src, index):
                return plain(src, index, dim, out, dim_size)
            return reduce(Groups.of(src, index, dim, out, dim_size), out)

        return scatter

    return decorate


def _in_place_of_softmax(plain: Function) -> Function:
    """Without the positions of the maxima, it runs a chunk of edges at a time."""

    def softmax(src: Tensor, index: Tensor, dim: int, *sizes: int | None) -> Tensor:
        if not (_has_shards(src, index) and src.is_floating_point() and len(sizes) == 1):
            return plain(src, index, dim, *sizes)
        return reductions.softmax(Groups.of(src, index, dim, None, sizes[0]))

    return softmax


def _in_place_of_logsumexp(plain: Function) -> Function:
    def logsumexp(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, eps: float) -> Tensor:
        if not (_has_shards(src, index) and src.is_floating_point() and out is None):
            return plain(src, index, dim, out, dim_size, eps)
        return reductions.logsumexp(Groups.of(src, index, dim, None, dim_size), eps)

    return logsumexp


def in_place_of_pygs_softmax(plain: Function) -> Function:
    """Given the pointers of a `SparseTensor`, PyG would repeat each row's maximum by a count, which gathers."""

    def softmax(src: Tensor, index: Tensor | None, ptr: Tensor | None, num_nodes: int | None, dim: int) -> Tensor:
        if ptr is None or ptr.ndim != 1 or (known := known_index(ptr)) is None:
            return plain(src, index, ptr, num_nodes, dim)
        return plain(src, known, None, len(ptr) - 1, dim)

    return softmax


OPERATORS = _operators() | {"pyg::softmax_csr": _softmax_csr}
FUNCTIONS = {
    "torch_scatter.scatter:scatter_sum": _in_place_of_scatter(reductions.total),
    "torch_scatter.scatter:scatter_mean": _in_place_of_scatter(_floored_mean),
    "torch_scatter.composite.softmax:scatter_softmax": _in_place_of_softmax,
    "torch_scatter.composite.logsumexp:scatter_logsumexp": _in_place_of_logsumexp,
}
