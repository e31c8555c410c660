"""Compiles a formula for the processor at hand, as a loop over the edges with explicit vectors.

It goes to LLVM directly, which takes a tenth of a second. Numba would take several, and leave strided columns scalar.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from scalegnn_kernels.formulas.call import Signature
from scalegnn_kernels.formulas.formula import CACHED, Columns, Store
from scalegnn_kernels.vectors import FEATURES, VECTOR_BYTES

_LONG = ir.IntType(64)
_INT = ir.IntType(32)
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_WIDEST_SHUFFLE = 8  # At a larger stride, each lane is loaded by itself.
_CONTRACT = ("contract",)  # A product and a sum may become one instruction.


@lru_cache(CACHED)
def compiled(signature: Signature, index: int | None) -> Any:
    """`kernel(arguments, num_edges, low, high)` serves the edges from `low` to `high`, or whose `index` lies there.

    `arguments` points to the address and the row stride of each operand and result, and then each index's address.
    """
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_LONG.as_pointer(), *[_LONG] * 3]), "formula")
    _Writer(signature, function).write(index)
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

    def __init__(self, signature: Signature, function: ir.Function) -> None:
        self._signature = signature
        self._values = signature.formula.values
        self._function = function
        self._itemsize = signature.dtype.itemsize
        self._float = ir.FloatType() if self._itemsize == 4 else ir.DoubleType()
        self._ir = ir.IRBuilder(function.append_basic_block())
        self._operands: dict[int, Any] = {}  # the edge's row of each
        self._results: dict[int, Any] = {}
        self._scalars: dict[int, Any] = {}

    def write(self, index: int | None) -> None:
        build = self._ir
        table, num_edges, low, high = self._function.args
        tensors = [(self._operands, *each) for each in self._signature.operands]
        tensors += [(self._results, *each) for each in self._signature.results]

        def argument(number: int) -> Any:
            return build.load(build.gep(table, [_LONG(number)]))

        def row_by(index: int, edge: Any) -> Any:
            return build.load(build.gep(build.inttoptr(argument(2 * len(tensors) + index), table.type), [edge]))

        edges = _Loop(build, low, high) if index is None else _Loop(build, _LONG(0), num_edges)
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
        for store in self._signature.formula.stores:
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

    def _write_lanes(self, lanes: int, needed: list[int], sums: list[int], stores: list[Store]) -> None:
        build = self._ir
        for number in needed:
            if self._values[number].lanes == 1 and number not in self._scalars:
                self._scalars[number] = self._value(number, self._scalars, _LONG(0), 1)
        totals = [self._float(0)] * len(sums)
        for start, stop, width in _spans(lanes, VECTOR_BYTES // self._itemsize):
            known = {number: self._spread(self._scalars[number], width) for number in needed if number in self._scalars}
            loop = _Loop(build, _LONG(start), _LONG(stop), [self._spread_constant(0.0, width)] * len(sums))
            for number in needed:
                if number not in known:
                    known[number] = self._value(number, known, loop.counter, width)
            for group in _interleaved(stores):
                self._store(group, known, loop.counter, width)
            terms = [known[self._values[number].inputs[0]] for number in sums]
            loop.close(width, [build.fadd(*pair, flags=_CONTRACT) for pair in zip(loop.carried, terms, strict=True)])
            totals = [build.fadd(total, self._sum(each)) for total, each in zip(totals, loop.carried, strict=True)]
        self._scalars.update(zip(sums, totals, strict=True))

    def _value(self, number: int, known: dict[int, Any], lane: Any, width: int) -> Any:
        """For `width` lanes, from `lane` on."""
        value = self._values[number]
        if value.inputs:
            instruction = getattr(self._ir, f"f{value.operator}")
            return instruction(*[known[each] for each in value.inputs], flags=_CONTRACT)
        if value.operator != "load":
            return self._spread_constant(value.constant, width)
        assert value.columns is not None
        first = self._address(self._operands, value.columns, lane)
        stride = value.columns.stride
        if width == 1 or stride == 1:
            return self._load(first, width)
        if stride <= _WIDEST_SHUFFLE:
            span = (width - 1) * stride + 1
            return self._shuffled(self._load(first, span), range(0, span, stride))
        return self._joined([self._load(self._ir.gep(first, [_LONG(each * stride)]), 1) for each in range(width)])

    def _store(self, group: Sequence[Store], known: dict[int, Any], lane: Any, width: int) -> None:
        columns = group[0].columns
        first = self._address(self._results, columns, lane)
        is_added = columns.tensor in self._signature.added_to
        vectors = [known[store.value] for store in group]
        if width == 1:
            self._put(first, self._joined(vectors), is_added)
        elif len(group) == columns.stride:
            self._put(first, self._woven(vectors), is_added)
        else:
            for each in range(width):
                address = self._ir.gep(first, [_LONG(each * columns.stride)])
                self._put(address, self._ir.extract_element(vectors[0], _INT(each)), is_added)

    def _address(self, rows: dict[int, Any], columns: Columns, lane: Any) -> Any:
        column = self._ir.add(_LONG(columns.start), self._ir.mul(lane, _LONG(columns.stride)))
        return self._ir.gep(rows[columns.tensor], [column])

    def _load(self, address: Any, width: int) -> Any:
        kind = self._float if width == 1 else ir.VectorType(self._float, width)
        return self._ir.load(self._ir.bitcast(address, kind.as_pointer()), align=self._itemsize)

    def _put(self, address: Any, value: Any, is_added: bool) -> None:
        if is_added:
            value = self._ir.fadd(self._load(address, _width_of(value)), value, flags=_CONTRACT)
        self._ir.store(value, self._ir.bitcast(address, value.type.as_pointer()), align=self._itemsize)

    def _spread_constant(self, constant: float, width: int) -> Any:
        scalar = self._float(constant)
        return scalar if width == 1 else ir.Constant(ir.VectorType(self._float, width), [scalar] * width)

    def _spread(self, scalar: Any, width: int) -> Any:
        if width == 1:
            return scalar
        vector = self._ir.insert_element(self._spread_constant(0.0, width), scalar, _INT(0))
        return self._shuffled(vector, [0] * width)

    def _joined(self, scalars: Sequence[Any]) -> Any:
        if len(scalars) == 1:
            return scalars[0]
        vector = self._spread_constant(0.0, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self._ir.insert_element(vector, scalar, _INT(lane))
        return vector

    def _shuffled(self, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
        mask = [_INT(lane) for lane in lanes]
        other = vector if second is None else second
        return self._ir.shuffle_vector(vector, other, ir.Constant(ir.VectorType(_INT, len(mask)), mask))

    def _woven(self, vectors: Sequence[Any]) -> Any:
        """The first lane of each, then the second, and so on."""
        count = len(vectors)
        total = count * _width_of(vectors[0])
        woven, *others = [self._shuffled(vector, [lane // count for lane in range(total)]) for vector in vectors]
        for number, other in enumerate(others, 1):
            woven = self._shuffled(woven, [lane + total * (lane % count == number) for lane in range(total)], other)
        return woven

    def _sum(self, vector: Any) -> Any:
        width = _width_of(vector)
        if width == 1:
            return vector
        if width == 2:
            return self._ir.fadd(*[self._ir.extract_element(vector, _INT(lane)) for lane in range(width)])
        halves = self._shuffled(vector, range(width // 2)), self._shuffled(vector, range(width // 2, width))
        return self._sum(self._ir.fadd(*halves))


class _Loop:
    """What is written until `close` runs for each `counter` from `start` to `stop`, and carries some values along."""

    def __init__(self, build: ir.IRBuilder, start: Any, stop: Any, initial: Sequence[Any] = ()) -> None:
        self._ir = build
        before = build.block
        self._head, body, self._after = (build.append_basic_block() for _ in range(3))
        build.branch(self._head)
        build.position_at_end(self._head)
        self.counter, *self.carried = [build.phi(value.type) for value in (start, *initial)]
        for phi, value in zip([self.counter, *self.carried], [start, *initial], strict=True):
            phi.add_incoming(value, before)
        build.cbranch(build.icmp_signed("<", self.counter, stop), body, self._after)
        build.position_at_end(body)

    def close(self, step: int, updated: Sequence[Any] = ()) -> None:
        build = self._ir
        following = build.add(self.counter, _LONG(step))
        for phi, value in zip([self.counter, *self.carried], [following, *updated], strict=True):
            phi.add_incoming(value, build.block)
        build.branch(self._head)
        build.position_at_end(self._after)


def _width_of(value: Any) -> int:
    return getattr(value.type, "count", 1)


def _spans(lanes: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Covers the lanes with vectors of this width, and the rest with ever narrower ones."""
    start = 0
    while start < lanes:
        stop = start + (lanes - start) // width * width
        if stop > start:
            yield start, stop, width
        start = stop
        width //= 2


def _interleaved(stores: Sequence[Store]) -> Iterator[list[Store]]:
    """Each store, or together with the others that fill the gaps of its stride."""
    left = {store.columns: store for store in sorted(stores)}
    while left:
        columns = next(iter(left))
        group = [columns._replace(start=columns.start + offset) for offset in range(columns.stride)]
        yield [left.pop(each) for each in (group if all(each in left for each in group) else [columns])]
