"""The kernels of the op table. Each takes the executor, the node's attributes, its rows and its operands."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.lazy import forks
from lightning_scalegnn.lazy.graph import Node, has_gradient
from lightning_scalegnn.ops import extremes as extreme_ops
from lightning_scalegnn.ops.attention import joined_heads
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.edgewise import Chunk, Reduction, Tap
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.paging import Paged
from scalegnn_kernels import Csr
from scalegnn_kernels.attention import Operands, Settings
from scalegnn_kernels.buffers import MIN_BYTES
from scalegnn_kernels.fused.reference import Stages, forward_in_torch

Place = int | tuple[int, ...]  # the number of an input, or those of the inputs that make up a list

# On the whole graph every step asks for the same rows of the same matrix.
_LAST_TAKEN: "WeakKeyDictionary[Csr, tuple[Tensor, Block]]" = WeakKeyDictionary()


class PassStages(NamedTuple):
    """The attributes of a call of `kernels.row_pass`."""

    names: tuple[str, ...]
    rows: tuple[str, ...]  # the keyword of each of the node's rows
    operands: tuple[str, ...] = ()  # and of each operand
    settings: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        settings = dict(self.settings)
        return ", ".join(f"{name} {settings[name]}" if name in settings else name for name in self.names)


class Arithmetic(Enum):
    """The kinds of calls that a formula can compute."""

    PRODUCT = auto()  # of two tensors with rows, or a contraction
    BINARY = auto()  # any other sum or product, of which one side may be a number
    SIMPLE = auto()

    __hash__ = object.__hash__  # It is in each plan's key, and `Enum` hashes in Python.


class TorchCall(NamedTuple):
    """The attributes of a call of any torch function that treats each row by itself."""

    func: Callable[..., Tensor]
    args: tuple[Place, ...]
    kwargs: tuple[tuple[str, Place], ...]
    in_place: bool
    autocast: torch.dtype | None
    joins_columns: bool = False  # whether it is a `cat` along the last dim, of one dtype
    is_elementwise: bool = False  # whether it works on each element by itself, and its only tensors are its rows
    arithmetic: Arithmetic | None = None

    def __str__(self) -> str:
        return self.func.__name__


class Heads(NamedTuple):
    """The attributes of attention."""

    count: int  # type: ignore[assignment]
    concat: bool
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.count} heads"


def linear(executor: Executor, _: None, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if rows.dtype is not weight.dtype:  # They differ under autocast.
        rows = rows.to(weight.dtype)
    if rows.ndim > 2:
        return _unflattened(linear(executor, None, rows.flatten(0, -2), weight, bias), rows)
    return executor.grid.run.phases.timed("dense", kernels.linear, rows, weight, bias)


def row_pass(executor: Executor, stages: PassStages, *inputs: Any) -> Tensor:
    arguments = dict(zip(stages.rows + stages.operands, inputs, strict=True))
    arguments.update(stages.settings)
    if (rows := inputs[0]).ndim == 2:
        return executor.grid.run.phases.timed("fused pass", kernels.row_pass, **arguments)
    arguments.update({name: arguments[name].flatten(0, -2) for name in stages.rows})
    return _unflattened(executor.grid.run.phases.timed("fused pass", kernels.row_pass, **arguments), rows)


def _unflattened(matrix: Tensor, like: Tensor) -> Tensor:
    """With the leading dims of `like`. It is no view, as torch's own result is none."""
    return torch.ops.aten._unsafe_view(matrix, (*like.shape[:-1], matrix.size(1)))


def row_pass_in_torch(executor: Executor, stages: PassStages, *inputs: Tensor) -> Tensor:
    """For a trace, which sees only torch's calls. The pass has no norm and no dropout."""
    arguments = dict(zip(stages.rows + stages.operands, inputs, strict=True))
    settings = Stages(activation=dict(stages.settings).get("activation"))
    return forward_in_torch(arguments["x"], [arguments.get("bias"), None, None], arguments.get("residual"), settings)


def cast(executor: Executor, dtype: torch.dtype, rows: Tensor) -> Tensor:
    return rows.to(dtype)


def softmax(executor: Executor, name: str, rows: Tensor) -> Tensor:
    return getattr(rows, name)(1)


def dropout(executor: Executor, row_dim: int, rows: Tensor, keys: Tensor, p: float, seed: int) -> Tensor:
    """Of a tensor that is no matrix."""

    def masked(rows: Tensor) -> Tensor:
        flat = rows.reshape(len(rows), rows.shape[1:].numel())
        return kernels.dropout(flat, p, seed, keys).view(rows.shape)

    if row_dim == 0:
        return linear_map(rows, masked, masked)
    return linear_map(rows.movedim(row_dim, 0), masked, masked).movedim(0, row_dim).contiguous()


def torch_call(executor: Executor, call: TorchCall, *inputs: Any) -> Tensor:
    return apply_call(call, inputs).contiguous()


def apply_call(call: TorchCall, inputs: tuple[Any, ...]) -> Any:
    if call.in_place:
        inputs = (inputs[0].clone(), *inputs[1:])
    args = [_argument(place, inputs) for place in call.args]
    kwargs = {name: _argument(place, inputs) for name, place in call.kwargs}
    if call.autocast is None:
        return call.func(*args, **kwargs)
    with torch.autocast(inputs[0].device.type, call.autocast, cache_enabled=False):
        return call.func(*args, **kwargs)


def _argument(place: Place, inputs: tuple[Any, ...]) -> Any:
    if isinstance(place, int):
        return inputs[place]
    return tuple(inputs[number] for number in place)


def reshape(executor: Executor, row_dim: int, rows: Tensor, within: tuple[int, ...]) -> Tensor:
    """`within` is the new shape after the row dim."""
    return rows.reshape(*rows.shape[: row_dim + 1], *within)


def expand(executor: Executor, row_dim: int, rows: Tensor, within: tuple[int, ...]) -> Tensor:
    return rows.expand(*rows.shape[: row_dim + 1], *within)


def columns(executor: Executor, _: range | None, rows: Tensor, key: tuple[Any, ...]) -> Tensor:
    return rows[key]


def detach(executor: Executor, _: None, rows: Tensor) -> Tensor:
    return rows.detach()


def zeros(executor: Executor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return executor.place(torch.empty(0, dtype=dtype, device=device)).new_zeros(shape)


def assembled(executor: Executor, row_dim: int, count: int, *selections: tuple[Tensor | range, Tensor]) -> Tensor:
    """All `count` rows, of which only the selected ones are right. Nobody can read the others."""
    joined = torch.cat([rows for _, rows in selections], row_dim)
    if joined.size(row_dim) == 0:
        padding = joined.sum(row_dim, keepdim=True)  # Unlike new zeros, it has the history of the selections.
        joined = torch.cat([joined, padding], row_dim)
    places = torch.zeros(count, dtype=torch.long, device=joined.device)
    start = 0
    for indices, _ in selections:
        own = torch.arange(start, start + len(indices), device=joined.device)
        places[slice(len(indices)) if isinstance(indices, range) else indices] = own
        start += len(indices)
    return joined.index_select(row_dim, places)


def select(executor: Executor, row_dim: int, rows: Tensor, indices: Tensor) -> Tensor:
    # torch's backward takes a new buffer for its zeros, and copies paged ones.
    is_large = isinstance(rows, Paged) or (rows.is_cpu and rows.nbytes >= MIN_BYTES)
    if row_dim or not is_large:
        return rows.index_select(row_dim, indices)
    shape = rows.shape

    def spread(grad: Tensor) -> Tensor:
        out = grad.new_empty(shape) if isinstance(grad, Paged) else kernels.empty(shape, grad.dtype, grad.device)
        return out.zero_().index_add_(0, indices, grad)

    return linear_map(rows, lambda rows: rows.index_select(0, indices), spread)


def fork(executor: Executor, _: None, rows: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return forks.fork(rows, indices)


def product(executor: Executor, dtype: torch.dtype, sources: Tensor, block: Block) -> Tensor:
    multiply = executor.local_spmm(block)
    assert multiply is not None
    sums = multiply(block, sources)
    return sums if sums.dtype is dtype else sums.to(dtype)


def product_at(executor: Executor, dtype: torch.dtype, sources: Tensor, block: Block, indices: Tensor) -> Tensor:
    matrix = block.matrix
    if not matrix.indptr.is_cpu:  # The host would have to wait for a smaller block's size.
        return executor.grid.run.phases.timed("product", kernels.spmm, matrix, sources, indices).to(dtype)
    last = _LAST_TAKEN.get(matrix)
    if last is None or last[0] is not indices:
        with executor.preparing():
            taken = matrix.take_rows(indices.to(matrix.device))
        count = indices.size(0)
        targets = Side(block.targets.axis, [count], [count])
        last = (indices, replace(block, matrix=taken, targets=targets, reaches=(), tilings={}))
        _LAST_TAKEN[matrix] = last
    return product(executor, dtype, sources, last[1])


def merged_product(
    executor: Executor,
    dtype: torch.dtype,
    sources: Tensor,
    block: Block,
    inner: Tensor,
    shift: Tensor | None,
    outer: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """A·(X·V + c)·W + b as (A·X)·(V·W) + (A·1)·(c·W) + b. V is `inner`, c is `shift` and W is `outer`."""
    sums = product(executor, dtype, sources.to(dtype), block)
    out = linear(executor, None, sums, outer @ inner, bias)
    if shift is None:
        return out
    return out.addmm(block.matrix.row_sums().to(out.dtype)[:, None], (outer @ shift)[None])


def extremes(executor: Executor, which: extreme_ops.Extreme, sources: Tensor, block: Block) -> Tensor:
    return extreme_ops.of_block(block.matrix, sources, which)


def attention(executor: Executor, heads: Heads, *inputs: Any) -> Tensor:
    """A layer's rows before its bias and its root. The queries, keys and perhaps values have all heads side by side."""
    settings: Settings
    *tables, block, att, edge, projection, settings = inputs
    query, key, *values = (table.unflatten(1, (heads.count, -1)) for table in tables)
    value = values[0] if values else None
    # The block may be the first rows of the one that the edges' operands are for.
    if edge is not None:
        edge = edge[: block.matrix.nnz]
    if settings.keys is not None:
        settings = settings._replace(keys=settings.keys[: block.matrix.nnz])
    sums, _ = executor.attend(block, Operands(query, key, value, att, edge, projection), settings, 1)
    return joined_heads(heads.concat, heads.dtype, sums).clone()


def weight_columns(executor: Executor, columns: range, weight: Tensor) -> Tensor:
    return weight[:, columns.start : columns.stop].contiguous()


def weight_rows(executor: Executor, rows: range, weight: Tensor) -> Tensor:
    return weight[rows.start : rows.stop]


def some_columns(executor: Executor, columns: range, rows: Tensor) -> Tensor:
    return rows[..., columns.start : columns.stop]


def new_tap(executor: Executor, columns: range | None, node: Node) -> Tap | None:
    """For a node whose tensor the user holds, and that stays uncomputed."""
    if not has_gradient(node):
        return None
    shape = node.row_shape if columns is None else (*node.row_shape[:-1], len(columns))
    node.taps += (Tap((node.count, *shape), node.dtype, executor.grid.device, columns),)
    return node.taps[-1]


def tapped(
    executor: Executor, _: None, rows: Tensor, zeros: Tap | Tensor | None, weight: Tensor | None = None
) -> Tensor:
    """With a `weight`, the rows are a linear layer's result, and the zeros belong to its input."""
    if zeros is None:
        return rows
    if isinstance(zeros, Tap):
        return zeros.added_to(rows, weight)
    return rows + (zeros if weight is None else linear(executor, None, zeros, weight))


def result(executor: Executor, number: int, results: list[Tensor]) -> Tensor:
    return results[number]


def spread(executor: Executor, _: None, chunk: Chunk, rows: Tensor) -> Tensor:
    return chunk.spread(rows)


def reduce(executor: Executor, how: Reduction, chunk: Chunk, rows: Tensor) -> Tensor:
    return chunk.reduce(how, rows)


def add(executor: Executor, _: None, first: Tensor, *others: Tensor) -> Tensor:
    if not others:
        return first
    total = first + others[0]
    for other in others[1:]:
        total += other
    return total


def rectified_sum(executor: Executor, _: None, chunk: Chunk, first: Tensor, *others: Tensor) -> Tensor:
    """Each target's sum of the ReLU of the terms' sum."""
    if not others:
        return chunk.reduce("sum", first.relu())
    return chunk.rectified_sum(first, add(executor, None, *others))


def linear_after_sum(
    executor: Executor, _: None, chunk: Chunk, sums: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The sum of a linear layer's results, from the `sums` of its inputs."""
    out = linear(executor, None, sums, weight)
    if bias is None:
        return out
    degrees = chunk.degrees().view(-1, *[1] * (out.ndim - 1))
    return out + (degrees * bias.to(sum_dtype(bias.dtype))).to(out.dtype)
