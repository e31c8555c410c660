"""Records scatters of recorded gathers, and the views and other calls that messages are made of."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.lazy import Node, has_gradient, known, ops
from lightning_scalegnn.lazy.graph import Op, without_rows
from lightning_scalegnn.tensor.gathering import ends_of, has_large_hub, scatter_node
from lightning_scalegnn.tensor.recording import is_plain_matrix, overwrite, source_of
from lightning_scalegnn.tensor.redistribute import is_vector
from lightning_scalegnn.tensor.rules import fusion
from lightning_scalegnn.tensor.rules.registry import recorder
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction, is_in_place
from lightning_scalegnn.utils.memory import shares_memory

_ALL = slice(None)


def _is_near_edges(tensor: object) -> bool:
    """Whether it has floats that are part of a message, or of its reduction."""
    if not isinstance(tensor, ShardedTensor) or not tensor.is_near_edges:
        return False
    return tensor.dtype.is_floating_point and tensor.shape.numel() > 0


def _with_length(shape: tuple[int, ...], dim: int, length: int) -> tuple[int, ...]:
    return *shape[:dim], length, *shape[dim + 1 :]


def _view(input: ShardedTensor, twin: Tensor, op: Op, attrs: Hashable, *operands: object) -> Tensor:
    """`twin` is the same view of the input's twin."""
    source = source_of(input)
    dim = input.row_dim
    view = Node(op, attrs, (source,), operands, row_shape=twin.shape[:dim] + twin.shape[dim + 1 :])
    view.is_aliased = True
    source.is_aliased = True
    out = ShardedTensor.recorded(view, input.rows, input.device, twin.stride())
    out.mirrors = input.mirrors
    return out


@recorder("expand flatten reshape squeeze unflatten unsqueeze view")
def reshape(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    if not _is_near_edges(input):
        return None
    source = input.twin()
    twin = func(source, *args, **kwargs)
    kept = input.row_dim + 1  # the dims up to the rows'
    is_view = twin is not source and shares_memory(twin, source) and twin.dtype == input.dtype
    if not is_view or twin.shape[:kept] != input.shape[:kept]:
        return None
    if func is not Tensor.expand:
        return _view(input, twin, ops.RESHAPE, input.row_dim, twin.shape[kept:])
    return _view(input, twin, ops.EXPAND, input.row_dim, twin.shape[kept:]) if twin.ndim == input.ndim else None


@recorder("__getitem__")
def columns(func: TorchFunction, input: Any, key: Any) -> Tensor | None:
    if type(key) is not tuple or not key or not _is_near_edges(input) or not all(map(_is_basic, key)):
        return None
    used = sum(item is not None and item is not Ellipsis for item in key)
    kept = input.row_dim + 1
    takes_all_rows = key[:kept] == (_ALL,) * kept or (key[0] is Ellipsis and used <= input.ndim - kept)
    return _view(input, input.twin()[key], ops.COLUMNS, _last_columns(input, key), key) if takes_all_rows else None


def _last_columns(input: ShardedTensor, key: tuple[Any, ...]) -> range | None:
    """Those of the last dim, if the key takes a run of them and nothing else."""
    *others, last = key
    is_last_dim = others == [Ellipsis] or others == [_ALL] * (input.ndim - 1)
    if not is_last_dim or type(last) is not slice or input.row_dim == input.ndim - 1:
        return None
    columns = range(*last.indices(input.shape[-1]))
    return columns if columns.step == 1 and len(columns) else None


def _is_basic(item: object) -> bool:
    bounds = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return all(type(bound) is int or bound is None or bound is Ellipsis for bound in bounds)


@recorder("detach")
def detach(func: TorchFunction, input: Any) -> Tensor | None:
    return _view(input, input.twin(), ops.DETACH, None) if _is_near_edges(input) else None


@recorder("requires_grad")
def requires_grad(func: TorchFunction, input: Any) -> bool | None:
    node = input.waiting_node if _is_near_edges(input) else None
    return None if node is None else has_gradient(node)


@recorder("F.dropout")
def dropout(func: TorchFunction, input: Any, p: float, training: bool, inplace: bool) -> Tensor | None:
    """Of a tensor that is no matrix."""
    if not _is_near_edges(input) or inplace or not (training and 0 < p <= 1):
        return None
    seed = input.rows.grid.run.random.next_seed()
    source = source_of(input)
    keys = known(source.executor, input.rows.keys.to(input.device))
    node = Node(ops.DROPOUT, input.row_dim, (source, keys), (float(p), seed))
    return ShardedTensor.recorded(node, input.rows, input.device)


@recorder("F.linear")
def linear(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    """Of a tensor with more than two dims, however few its features are."""
    if not _is_near_edges(input) or input.ndim < max(3, input.row_dim + 2):
        return None
    node = fusion.linear("linear", input, *args, **kwargs)
    return None if node is None else ShardedTensor.recorded(node, input.rows, input.device)


@recorder("__matmul__ matmul mm")
def times_weight(func: TorchFunction, input: Any = None, weight: Any = None, **options: Any) -> Tensor | None:
    """`input @ weight` is a linear layer, which has a faster kernel and can move across a gather or a sum."""
    if options or not _is_near_edges(input) or not is_plain_matrix(input):
        return None
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.ndim != 2 or weight.layout != torch.strided:
        return None
    node = fusion.linear("linear", input, weight.t())
    return None if node is None else ShardedTensor.recorded(node, input.rows, input.device)


@recorder("new_zeros")
def zeros(func: TorchFunction, input: Any, *size: Any, **options: Any) -> Tensor | None:
    """What PyG scatters into."""
    if len(size) == 1 and isinstance(size[0], tuple | list):
        size = tuple(size[0])
    if options or not _is_near_edges(input):
        return None
    dim = input.row_dim
    if len(size) != input.ndim or size != _with_length(input.shape, dim, size[dim]):
        return None
    rows = input.rows.known_rows(size[dim])
    if rows is None or rows is input.rows:
        return None
    operands = (_with_length(input.shape, dim, rows.size), input.device)
    node = without_rows(ops.ZEROS, input.dtype, operands, input.node, rows.size)
    return ShardedTensor.recorded(node, rows, input.device)


def _has_only_zeros(tensor: object) -> bool:
    """Whether it comes from `new_zeros`, and has been neither written to nor given a gradient."""
    if not isinstance(tensor, ShardedTensor) or tensor.node is None or tensor.node.op is not ops.ZEROS:
        return False
    return tensor.node.value is None or (not tensor.to_local().requires_grad and tensor.node.writes == 0)


@recorder("index_add index_add_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(func: TorchFunction, out: Any = None, *args: Any, **options: Any) -> Tensor | None:
    if not _has_only_zeros(out) or len(args) < 3:
        return None
    dim, index, source, *how = args
    if "reduce" in options:
        how.append(options.pop("reduce"))
    is_sum = "reduce" not in func.__name__ and not how and not options
    is_extreme = "reduce" in func.__name__ and how in (["amax"], ["amin"]) and options == {"include_self": False}
    if not (is_sum or is_extreme) or not _is_near_edges(source) or not source.node.is_message:
        return None
    if not _fits(out, dim, index, source, is_flat="index" in func.__name__):
        return None
    if (ends := ends_of(out.rows, index)) is None or has_large_hub(index, ends, source.node.widest):
        return None
    node = scatter_node(source_of(source), ends, "sum" if is_sum else how[0])
    return overwrite(out, node) if is_in_place(func) else ShardedTensor.recorded(node, out.rows, out.device)


def _fits(out: ShardedTensor, dim: int, index: object, source: ShardedTensor, is_flat: bool) -> bool:
    """Whether each row of `source` goes, whole, to one of `out`."""
    rows = source.rows
    own = source.row_dim
    if not isinstance(index, ShardedTensor) or dim not in (own, own - source.ndim) or out.rows is rows:
        return False
    form = ((rows.length,), 0) if is_flat else (source.shape, own)
    is_index = index.rows is rows and index.dtype == torch.long and (index.shape, index.row_dim) == form
    is_alike = out.row_dim == own and out.dtype == source.dtype and out.device == source.device
    has_rows_alike = is_alike and _with_length(out.shape, own, rows.length) == source.shape
    return is_index and is_vector(index, index.row_dim) and has_rows_alike
