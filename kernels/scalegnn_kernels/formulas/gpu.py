"""A formula in Triton. Its source is generated: a program serves a few edges, and a value is `[edges, lanes]`."""

import hashlib
import linecache
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.formulas.call import FormulaCall, KernelKey
from scalegnn_kernels.formulas.formula import CACHED, Lanes, Value
from scalegnn_kernels.gpu.tiles import LANES, count_blocks, padded

_WARPS = 4
_EXPRESSIONS = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "exp": "tl.exp({})",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
}


def evaluate(like: Tensor, _: str, call: FormulaCall) -> list[Tensor]:
    results = call.new_results(like.device)
    kernel, edges = _kernel(call.key)
    matrices = [argument for matrix in call.operands + results for argument in (matrix, matrix.stride(0))]
    kernel[(count_blocks(call.num_edges, edges),)](call.num_edges, *matrices, *call.indices, num_warps=_WARPS)
    return results


@lru_cache(CACHED)
def _kernel(key: KernelKey) -> tuple[Any, int]:
    """The kernel, and the edges of one of its programs."""
    edges = edges_of_a_program(key)
    return jitted(source_of(key, edges)), edges


def edges_of_a_program(key: KernelKey) -> int:
    """A thread gets one or two lanes of each value, since a gradient keeps dozens of those in its registers."""
    widest = max(store.columns.lanes for store in key.formula.stores)
    widest = max(widest, *(value.lanes for value in key.formula.values))
    return min(_WARPS * LANES, max(1, 2 * _WARPS * LANES // padded(widest)))


def jitted(source: str) -> Any:
    """Triton reads a function's source from its file, for which an entry in `linecache` stands."""
    name = f"<formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return triton.jit(names["_formula"], do_not_specialize=["count"])


def source_of(key: KernelKey, edges: int) -> str:
    tensors = [(f"operand{number}", index) for number, index in key.operands]
    tensors += [(f"result{number}", index) for number, index in key.results]
    indices = sorted({index for _, index in tensors if index is not None})
    parameters = [f"{name}, {name}_stride" for name, _ in tensors] + [f"index{index}" for index in indices]
    lines = [
        f"edge = tl.program_id(0).to(tl.int64) * {edges} + tl.arange(0, {edges})[:, None]",
        "exists1 = edge < count",
        *(f"row{index} = tl.load(index{index} + edge, exists1, 0)" for index in indices),
        *(f"{name} += {'edge' if index is None else f'row{index}'} * {name}_stride" for name, index in tensors),
        *_lanes(key),
        *_values(key, edges),
        *_stores(key),
    ]
    return "\n    ".join([f"def _formula(count, {', '.join(parameters)}):", *lines]) + "\n"


def _lanes(key: KernelKey) -> Iterator[str]:
    counts = {value.lanes for value in key.formula.values}
    counts |= {store.columns.lanes for store in key.formula.stores}
    for lanes in sorted(counts - {1}):
        yield f"lane{lanes} = tl.arange(0, {padded(lanes)})[None, :]"
        yield f"exists{lanes} = exists1 & (lane{lanes} < {lanes})"


def _values(key: KernelKey, edges: int) -> Iterator[str]:
    values = key.formula.values
    dtype = str(key.dtype).replace("torch", "tl")

    def expression(value: Value) -> str:
        if value.operator == "load":
            assert value.columns is not None
            return f"tl.load({_pointers('operand', value.columns)}, exists{value.lanes}, 1.0)"
        if value.operator == "sum":
            (summed,) = value.inputs
            return f"tl.sum(tl.where(exists{values[summed].lanes}, value{summed}, 0.0), 1, keep_dims=True)"
        if value.inputs:
            return _EXPRESSIONS[value.operator].format(*[f"value{number}" for number in value.inputs])
        return f"tl.full(({edges}, 1), {value.constant!r}, {dtype})"

    for number, value in enumerate(values):
        yield f"value{number} = {expression(value)}"


def _stores(key: KernelKey) -> Iterator[str]:
    for columns, value in key.formula.stores:
        arguments = f"{_pointers('result', columns)}, value{value}, exists{columns.lanes}"
        if columns.tensor in key.added_to:
            yield f"tl.atomic_add({arguments}, sem='relaxed')"
        else:
            yield f"tl.store({arguments})"


def _pointers(kind: str, columns: Lanes) -> str:
    first = f"{kind}{columns.tensor} + {columns.start}"
    return first if columns.lanes == 1 else f"{first} + {columns.stride} * lane{columns.lanes}"
