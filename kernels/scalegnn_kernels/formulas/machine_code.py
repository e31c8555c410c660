"""Compiles a formula for the processor at hand, as a loop over the edges with explicit vectors.

It goes to LLVM directly, which spares Numba's type inference and leaves nothing to an automatic vectoriser.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from scalegnn_kernels.formulas.call import KernelKey
from scalegnn_kernels.formulas.formula import CACHED, Addend, Lanes
from scalegnn_kernels.formulas.instructions import (
    CONTRACT,
    CountedLoop,
    constant,
    exp,
    joined,
    shuffled,
    sigmoid,
    spread,
    sum_of_lanes,
    width_of,
    woven,
)
from scalegnn_kernels.vectors import FEATURES, VECTOR_BYTES

_LONG = ir.IntType(64)
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_WIDEST_SHUFFLE = 8  # At a larger stride, each lane is loaded by itself.


@lru_cache(CACHED)
def compiled(key: KernelKey, index: int | None) -> Any:
    """`kernel(arguments, num_edges, low, high)` serves the edges from `low` to `high`, or whose `index` lies there.

    `arguments` points to the address and the row stride of each operand and result, and then each index's address.
    """
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_LONG.as_pointer(), *[_LONG] * 3]), "formula")
    _Writer(key, function).write(index)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(module.triple)
    machine = target.create_target_machine(llvm.get_host_cpu_name(), ",".join(FEATURES), opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    kernel: Any = _Kernel(engine.get_function_address("formula"))
    kernel.engine = engine  # It owns the code.
    return kernel


class _Writer:
    """Writes the function. Values with one lane are computed outside the loops over lanes."""

    def __init__(self, key: KernelKey, function: ir.Function) -> None:
        self._key = key
        self._values = key.formula.values
        self._function = function
        self._itemsize = key.dtype.itemsize
        self._float = ir.FloatType() if self._itemsize == 4 else ir.DoubleType()
        self._ir = ir.IRBuilder(function.append_basic_block())
        self._operands: dict[int, Any] = {}  # the edge's row of each
        self._results: dict[int, Any] = {}
        self._scalars: dict[int, Any] = {}

    def write(self, index: int | None) -> None:
        build = self._ir
        table, num_edges, low, high = self._function.args
        tensors = [(self._operands, *each) for each in self._key.operands]
        tensors += [(self._results, *each) for each in self._key.results]

        def argument(number: int) -> Any:
            return build.load(build.gep(table, [_LONG(number)]))

        def row_by(index: int, edge: Any) -> Any:
            return build.load(build.gep(build.inttoptr(argument(2 * len(tensors) + index), table.type), [edge]))

        edges = CountedLoop(build, low, high) if index is None else CountedLoop(build, _LONG(0), num_edges)
        edge = edges.counter
        is_own = ir.IntType(1)(1)
        if index is not None:
            is_own = build.icmp_unsigned("<", build.sub(row_by(index, edge), low), build.sub(high, low))
        with build.if_then(is_own):
            for place, (rows, number, own_index) in enumerate(tensors):
                first = build.inttoptr(argument(2 * place), self._float.as_pointer())
                row = edge if own_index is None else row_by(own_index, edge)
                rows[number] = build.gep(first, [build.mul(row, argument(2 * place + 1))])
            self._write_edge()
        edges.close(1)
        build.ret_void()

    def _write_edge(self) -> None:
        """A value's *level* is the number of sums over lanes that must be finished, one after another, before it."""
        levels: list[int] = []
        sums = defaultdict(list)
        stores = defaultdict(list)
        for number, value in enumerate(self._values):
            level = max((levels[each] for each in value.inputs), default=0)
            if value.operator == "sum":
                sums[level, self._values[value.inputs[0]].lanes].append(number)
            levels.append(level + (value.operator == "sum"))
        for store in self._key.formula.stores:
            stores[levels[store.value], store.columns.lanes].append(store)
        for level, lanes in sorted({*sums, *stores}):
            roots = [self._values[number].inputs[0] for number in sums[level, lanes]]
            needed = self._needed(roots + [store.value for store in stores[level, lanes]])
            self._write_lanes(lanes, needed, sums[level, lanes], stores[level, lanes])

    def _needed(self, roots: Iterable[int]) -> list[int]:
        """What `roots` follow from, as far as the scalars that have been computed."""
        found = set(roots)
        for number in reversed(range(len(self._values))):
            if number in found and number not in self._scalars:
                found.update(self._values[number].inputs)
        return sorted(found)

    def _write_lanes(self, lanes: int, needed: list[int], sums: list[int], stores: list[Addend]) -> None:
        build = self._ir
        for number in needed:
            if self._values[number].lanes == 1 and number not in self._scalars:
                self._scalars[number] = self._value(number, self._scalars, _LONG(0), 1)
        totals = [self._float(0)] * len(sums)
        for start, stop, width in _spans(lanes, VECTOR_BYTES // self._itemsize):
            known = {
                number: spread(self._ir, self._scalars[number], width) for number in needed if number in self._scalars
            }
            loop = CountedLoop(build, _LONG(start), _LONG(stop), [constant(self._float, 0.0, width)] * len(sums))
            for number in needed:
                if number not in known:
                    known[number] = self._value(number, known, loop.counter, width)
            for group in _interleaved(stores):
                self._store(group, known, loop.counter, width)
            terms = [known[self._values[number].inputs[0]] for number in sums]
            loop.close(width, [build.fadd(*pair, flags=CONTRACT) for pair in zip(loop.carried, terms, strict=True)])
            totals = [
                build.fadd(total, sum_of_lanes(self._ir, each))
                for total, each in zip(totals, loop.carried, strict=True)
            ]
        self._scalars.update(zip(sums, totals, strict=True))

    def _value(self, number: int, known: dict[int, Any], lane: Any, width: int) -> Any:
        """For `width` lanes, from `lane` on."""
        value = self._values[number]
        inputs = [known[each] for each in value.inputs]
        if value.operator == "exp":
            return exp(self._ir, *inputs)
        if value.operator == "sigmoid":
            return sigmoid(self._ir, *inputs)
        if inputs:
            return getattr(self._ir, f"f{value.operator}")(*inputs, flags=CONTRACT)
        if value.operator != "load":
            return constant(self._float, value.constant, width)
        assert value.columns is not None
        first = self._address(self._operands, value.columns, lane)
        stride = value.columns.stride
        if width == 1 or stride == 1:
            return self._load(first, width)
        if stride <= _WIDEST_SHUFFLE:
            span = (width - 1) * stride + 1
            return shuffled(self._ir, self._load(first, span), range(0, span, stride))
        return joined(self._ir, [self._load(self._ir.gep(first, [_LONG(each * stride)]), 1) for each in range(width)])

    def _store(self, group: Sequence[Addend], known: dict[int, Any], lane: Any, width: int) -> None:
        columns = group[0].columns
        first = self._address(self._results, columns, lane)
        is_added = columns.tensor in self._key.added_to
        vectors = [known[store.value] for store in group]
        if width == 1:
            self._put(first, joined(self._ir, vectors), is_added)
        elif len(group) == columns.stride:
            self._put(first, woven(self._ir, vectors), is_added)
        else:
            for each in range(width):
                address = self._ir.gep(first, [_LONG(each * columns.stride)])
                self._put(address, self._ir.extract_element(vectors[0], _LONG(each)), is_added)

    def _address(self, rows: dict[int, Any], columns: Lanes, lane: Any) -> Any:
        column = self._ir.add(_LONG(columns.start), self._ir.mul(lane, _LONG(columns.stride)))
        return self._ir.gep(rows[columns.tensor], [column])

    def _load(self, address: Any, width: int) -> Any:
        kind = self._float if width == 1 else ir.VectorType(self._float, width)
        return self._ir.load(self._ir.bitcast(address, kind.as_pointer()), align=self._itemsize)

    def _put(self, address: Any, value: Any, is_added: bool) -> None:
        if is_added:
            value = self._ir.fadd(self._load(address, width_of(value)), value, flags=CONTRACT)
        self._ir.store(value, self._ir.bitcast(address, value.type.as_pointer()), align=self._itemsize)


def _spans(lanes: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Covers the lanes with vectors of this width, and the rest with ever narrower ones."""
    start = 0
    while start < lanes:
        stop = start + (lanes - start) // width * width
        if stop > start:
            yield start, stop, width
        start = stop
        width //= 2


def _interleaved(stores: Sequence[Addend]) -> Iterator[list[Addend]]:
    """Each store, or together with the others that fill the gaps of its stride."""
    left = {store.columns: store for store in sorted(stores)}
    while left:
        columns = next(iter(left))
        group = [columns._replace(start=columns.start + offset) for offset in range(columns.stride)]
        yield [left.pop(each) for each in (group if all(each in left for each in group) else [columns])]
