"""Hands a plan's steps to the engines that work on one chunk of rows or edges at a time.

Those differentiate a function of tensors alone, with the rows in the first dim. `bound` makes one of a kernel.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.lazy.graph import Op
from lightning_scalegnn.lazy.kernels import Arithmetic, TorchCall
from lightning_scalegnn.ops.edgewise import CHUNK, Access, Chunk, Ends, Gathered, Program, Tap, Traced
from lightning_scalegnn.ops.executor import Executor
from scalegnn_kernels import formulas

_TRACES_WITH_NUMBERS = 3
_WEIGHT = object()  # stands for a tensor among a kernel's operands


class Kernel(NamedTuple):
    """An op with its attributes, and the row dims that it works in."""

    op: Op
    attrs: Hashable
    input_dims: tuple[int, ...] = ()  # none if all rows are in the first dim
    result_dim: int = 0


class RowCall(NamedTuple):
    """`function(*rows, *weights)` works on each row by itself."""

    function: Callable[..., Tensor]
    rows: Sequence[Tensor]
    weights: Sequence[Tensor] = ()


def bound(executor: Executor, kernel: Kernel, operands: Sequence[Any]) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A function of the rows and the weights, and those weights. It holds no tensor, so that autograd can free them."""
    weights = [operand for operand in operands if isinstance(operand, Tensor)]
    constants = [_WEIGHT if isinstance(operand, Tensor) else operand for operand in operands]
    return partial(_apply, executor, kernel, constants, len(weights)), weights


def _apply(executor: Executor, kernel: Kernel, constants: list[Any], num_weights: int, *tensors: Any) -> Tensor:
    num_rows = len(tensors) - num_weights
    rows = tensors[:num_rows]
    weights = iter(tensors[num_rows:])
    operands = [next(weights) if constant is _WEIGHT else constant for constant in constants]
    if not kernel.input_dims:
        return kernel.op.kernel(executor, kernel.attrs, *rows, *operands)
    in_own_dims = [moved(tensor, 0, dim) for tensor, dim in zip(rows, kernel.input_dims, strict=True)]
    return moved(kernel.op.kernel(executor, kernel.attrs, *in_own_dims, *operands), kernel.result_dim, 0)


def moved(rows: Tensor, source: int, destination: int) -> Tensor:
    return rows if source == destination else rows.movedim(source, destination)


class Chain(NamedTuple):
    """Row-wise steps that run as one under a budget, so that the results between them are never stored."""

    call: RowCall
    width: int  # the values that it makes of a row, along the way and as its result

    @classmethod
    def of(cls, function: Callable[..., Tensor], inputs: list[Any], weights: list[Tensor], width: int) -> "Chain":
        """`function` of `inputs`, each of which is a tensor or a chain."""
        chains = [source for source in inputs if isinstance(source, Chain)]
        if not chains:
            return cls(RowCall(function, inputs, weights), width)
        calls = [source.call if isinstance(source, Chain) else RowCall(_same, [source]) for source in inputs]
        parts = [_Part(call.function, len(call.rows), len(call.weights)) for call in calls]
        rows = [tensor for call in calls for tensor in call.rows]
        inner_weights = [weight for call in calls for weight in call.weights]
        call = RowCall(partial(_composed, function, parts, len(rows)), rows, inner_weights + weights)
        return cls(call, width + sum(chain.width for chain in chains))

    def run(self, executor: Executor, row_dim: int) -> Tensor:
        itemsize = max([4, *(rows.itemsize for rows in self.call.rows if rows.is_floating_point())])
        rows = executor.map_rows(*self.call, row_bytes=self.width * itemsize)
        return rows.movedim(0, row_dim).contiguous() if row_dim else rows

    def is_worth_keeping(self, width: int, executor: Executor) -> bool:
        """Whether to store its result of this `width`. Otherwise backward reads the inputs, and computes it again.

        A kept result is also written, and read by the next call; and with gradients, the inputs are read either way.
        """
        _, rows, weights = self.call
        has_gradient = any(tensor.requires_grad for tensor in (*rows, *weights))
        is_narrower = 3 * width < sum(tensor.shape[1:].numel() for tensor in rows)
        if torch.is_grad_enabled() and not has_gradient and is_narrower:
            return True
        return executor.has_room(4 * width * len(rows[0]))


class _Part(NamedTuple):
    function: Callable[..., Tensor]
    num_rows: int
    num_weights: int


def _same(rows: Tensor) -> Tensor:
    return rows


def _composed(function: Callable[..., Tensor], parts: list[_Part], num_rows: int, *tensors: Tensor) -> Tensor:
    rows = iter(tensors[:num_rows])
    weights = iter(tensors[num_rows:])
    results = []
    for part in parts:
        own_rows = itertools.islice(rows, part.num_rows)
        own_weights = itertools.islice(weights, part.num_weights)
        results.append(part.function(*own_rows, *own_weights))
    return function(*results, *weights)


class Read(NamedTuple):
    """A step of a program that takes a chunk's rows of one of the program's inputs."""

    input: int
    row_dim: int
    access: Access | int  # A number is the input whose `Ends` name the rows.
    width: int = 0  # the values of a row


class Compute(NamedTuple):
    """A step of a program that runs a kernel."""

    kernel: Kernel
    rows: tuple[int, ...]  # earlier steps, or `CHUNK`
    operands: tuple[int, ...]  # the program's inputs
    has_gradient: bool
    width: int = 0  # the values that it makes of an edge
    arithmetic: Arithmetic | None = None  # if it works on edges, and a formula can say what it does


class Body(NamedTuple):
    """The attributes of a program on edges."""

    steps: tuple[Read | Compute, ...]
    outputs: tuple[int, ...]
    output_dims: tuple[int, ...]
    targets: int | None  # the input whose `Ends` it reduces to. Without one, the outputs have a row for each edge.
    widest: int  # the values of an edge in the widest step
    saves_memory: bool  # whether anything with a row for each edge stays inside it
    kept_width: float = math.inf  # the values of an edge that it would keep without chunks


@dataclass(frozen=True, eq=False)
class Region:
    """The attributes of a formula: steps that are only arithmetic, of which the last gives the result."""

    steps: tuple[Read | Compute, ...]
    widest: int
    is_summed: bool  # whether the result has a row for each target
    traces: dict[str, Traced | None] = field(default_factory=dict)  # by the constants, and the operands' shapes

    def __str__(self) -> str:
        kernels = [step.kernel for step in self.steps if isinstance(step, Compute) and not step.kernel.op.is_view]
        names = [str(kernel.attrs) if isinstance(kernel.attrs, TorchCall) else kernel.op.name for kernel in kernels]
        return ", ".join(dict.fromkeys(names))


def run_program(executor: Executor, body: Body, *inputs: Any) -> list[Tensor]:
    targets = None if body.targets is None else inputs[body.targets]
    program = Program(executor.grid, _count_edges(body.steps, inputs), targets)
    slots = _add_steps(program, executor, body.steps, inputs)
    outputs = [slots[output] for output in body.outputs]
    results = program.run(outputs, 4 * body.widest, body.saves_memory, 4 * body.kept_width)
    return [_in_dim(rows, dim) for rows, dim in zip(results, body.output_dims, strict=True)]


def run_formula(executor: Executor, region: Region, chunk: Chunk, *given: Any) -> Tensor:
    """A step of a program. Each rank may choose its form alone, since all have the same history."""
    inputs = list(given)
    num_edges = _count_edges(region.steps, inputs) if chunk.target is None else len(chunk.target)
    is_large = num_edges * region.widest >= formulas.LEAST_VALUES
    if is_large and len(region.traces) >= _TRACES_WITH_NUMBERS and _key(region, inputs) not in region.traces:
        _numbers_to_tensors(region, inputs)
    program = Program(executor.grid, num_edges, None)
    output = _add_steps(program, executor, region.steps, inputs)[len(region.steps) - 1]
    if is_large:
        if (key := _key(region, inputs)) not in region.traces:
            region.traces[key] = program.traced(output)
        if (traced := region.traces[key]) is not None:
            return program.run_traced(traced, output, chunk, region.is_summed)
    return program.run_whole([output], chunk)[0]


def _key(region: Region, inputs: Sequence[Any]) -> str:
    """All that a trace depends on, beyond the plan."""
    num_reads = sum(isinstance(step, Read) for step in region.steps)
    rows = [(value is None, isinstance(value, Tap)) for value in inputs[:num_reads]]
    return repr(rows + [value.shape if isinstance(value, Tensor) else value for value in inputs[num_reads:]])


def _numbers_to_tensors(region: Region, inputs: list[Any]) -> None:
    """A number is compiled into the kernel, so one that changes with each batch must become an operand."""
    like = inputs[0].table if isinstance(inputs[0], Gathered) else inputs[0]
    for step in region.steps:
        if isinstance(step, Compute) and step.arithmetic is Arithmetic.BINARY:
            for operand in step.operands:
                if isinstance(inputs[operand], int | float) and abs(inputs[operand]) <= torch.finfo(like.dtype).max:
                    inputs[operand] = like.new_full((), float(inputs[operand]))


def _add_steps(
    program: Program, executor: Executor, steps: Sequence[Read | Compute], inputs: Sequence[Any]
) -> dict[int, int]:
    """Returns the slot of each."""
    slots = {CHUNK: CHUNK}
    for number, step in enumerate(steps):
        if isinstance(step, Read):
            access = step.access if isinstance(step.access, Access) else inputs[step.access]
            slots[number] = program.read(moved(inputs[step.input], step.row_dim, 0), access)
            continue
        function, weights = bound(executor, step.kernel, [inputs[operand] for operand in step.operands])
        arguments = [slots[source] for source in step.rows]
        arguments += [program.read(weight, Access.ALL) for weight in weights]
        slots[number] = program.call(function, arguments, step.has_gradient, isinstance(step.kernel.attrs, Region))
    return slots


def _count_edges(steps: Sequence[Read | Compute], inputs: Sequence[Any]) -> int:
    for value in inputs:
        if isinstance(value, Ends | Gathered):
            return len((value if isinstance(value, Ends) else value.ends).index)
    read = next(step for step in steps if isinstance(step, Read))
    return inputs[read.input].size(read.row_dim)


def _in_dim(rows: Tensor, dim: int) -> Tensor:
    """`rows` as a tensor of its own: a view has no `detach_`, and a write to it drops its hooks."""
    if dim or rows._is_view():
        return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)
    return rows
