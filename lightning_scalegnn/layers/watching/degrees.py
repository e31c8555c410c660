"""Follows the batch's edges, and each tensor's power of the degree (see `powers`)."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from lightning_scalegnn.layers.watching import powers
from lightning_scalegnn.layers.watching.calls import Call, flattened, tensors_among
from lightning_scalegnn.layers.watching.findings import Cause, Findings
from lightning_scalegnn.layers.watching.powers import Operand
from lightning_scalegnn.tensor import ShardedAdjacency

MAY_SUM = re.compile(r"scatter|index_add|index_put|index_reduce|segment|spmm|sparse_mm|bincount")
_MAKES_POINTERS = ("crow_indices", "ccol_indices", "convert_indices_from_coo_to_csr", "searchsorted", "ind2ptr")
_MAKES_ENDS = (
    "indices",
    "col_indices",
    "row_indices",
    "convert_indices_from_csr_to_coo",
    "repeat_interleave",
    "ptr2ind",
)
# Operators of PyG's add-ons that sum nothing. Their results scale as their floating operands do.
_NEVER_SUMS = re.compile(r"(scatter|segment|spmm)_(mean|max|min)\w*|gather_c(oo|sr)|ind2ptr|ptr2ind|non_diag_mask")
_DIFFERENCES = ("diff", "sub", "isub", "subtract")


class EdgePart(IntEnum):
    """What a tensor holds of the batch's edges."""

    NOTHING = 0
    LOOKED_UP = 1  # integers that were read at their ends: new ids of those, or mere labels
    ENDS = 2  # or their matrix
    POINTERS = 3  # to where each node's edges begin


@dataclass(eq=False)
class _Mark:
    """What is known of a tensor. One without a mark has the power 0."""

    power: float | None = 0.0
    edges: EdgePart = EdgePart.NOTHING
    origin: str = ""  # the sum that its power comes from
    is_used: bool = False
    matters: bool = True


class Degrees:
    """Blames a power other than 0 that a step returns, drops, or uses in a way that no division can undo.

    Args:
        is_rescaled: Whether `rescale` makes sparse products those of the whole graph.
        here: Names the layer or line that is running.
        doubt: Takes over the results of such a use where it does not matter yet.
    """

    def __init__(
        self,
        findings: Findings,
        is_rescaled: bool,
        here: Callable[[], str],
        doubt: Callable[[Sequence[Tensor], Cause], None],
    ) -> None:
        self._findings = findings
        self._is_rescaled = is_rescaled
        self._here = here
        self._doubt = doubt
        self._marks = findings.table()
        self._dependent: list[_Mark] = []  # all with a power other than 0

    def has_edges(self, values: Iterable[object]) -> bool:
        return any(mark.edges for mark in self._marks_of(values))

    def has_graph(self, values: Iterable[object]) -> bool:
        """Whether any of them holds edges, or depends on the degree."""
        return any(mark.edges or mark.power for mark in self._marks_of(values))

    def mark_edges(self, tensor: Tensor) -> None:
        """For the batch's edges, or a form of them that was made without torch's functions."""
        mark = self._marks.get(tensor) or _Mark()
        if isinstance(tensor, ShardedAdjacency) and not mark.edges:  # It was just put together.
            mark = self._marks.get(tensor.entries) or mark
            mark.is_used = True
        self._set(tensor, _Mark(mark.power, EdgePart.ENDS, mark.origin, is_used=True))

    def mark_used(self, values: Iterable[object]) -> None:
        for mark in self._marks_of(values):
            mark.is_used = True

    def finish(self, returned: Sequence[Tensor]) -> None:
        """Judge what the step returned, and what it left unused."""
        marks = self._marks_of(returned)
        for mark in self._dependent:
            if mark.matters and (mark in marks or not mark.is_used):
                self._findings.blame(Cause(mark.origin))

    def pass_through(self, factors: Sequence[object], out: object, sums: bool, name: str) -> None:
        """The result of a layer scales with each of `factors`, which may be a pair or a dict of tensors."""
        marks = []
        for factor in factors:
            dependent = [mark for mark in self._marks_of(flattened([factor])) if mark.power]
            marks += sorted(dependent, key=lambda mark: abs(mark.power or 0.0))[-1:]
        self.mark_used(flattened(factors))
        power = sum(mark.power or 0.0 for mark in marks) + sums
        origin = name if sums or not marks else marks[0].origin
        for tensor in tensors_among([out]):
            if tensor.is_floating_point():
                self._set(tensor, _Mark(power, EdgePart.NOTHING, origin))
                return

    def follow(self, call: Call) -> None:
        if call.name in powers.BLANKS:
            for tensor in call.results:
                self._set(tensor, _Mark(None))
            return
        marks = self._marks_of(call.values)
        if not marks or (call.name == "contiguous" and call.results[0] is call.values[0]):  # That changes nothing.
            return
        origin = next((mark.origin for mark in marks if mark.power), "")
        if not call.results:
            if origin and call.name in powers.READS:
                self._give_up(call, origin)
            return
        self.mark_used(call.values)
        operands = self._operands(call)
        may_count = call.is_models or any(mark.power for mark in marks)  # A metric's own counts are no degrees.
        try:
            power = self._power(call, operands) if may_count else 0.0
        except powers.Unresolved:
            self._give_up(call, origin or self._here())
            return
        has_grown = power > max(mark.power or 0.0 for mark in marks)
        if (power and not origin) or (has_grown and MAY_SUM.search(call.name)):
            origin = self._here()
        is_blank = not power and len(marks) == 1 and marks[0].power is None and call.name in ("to", "view", "type_as")
        mark = _Mark(None if is_blank else power, EdgePart.NOTHING, origin)
        for tensor in call.results:
            edges = self._edges_in(tensor, power, call, operands)
            self._set(tensor, replace(mark, power=power, edges=edges) if edges else mark)
        counts_values = call.name.startswith("unique") and call.options.get("return_counts")
        if counts_values and call.is_models and self.has_edges(call.values):
            self._set(call.results[-1], _Mark(1.0, EdgePart.NOTHING, self._here(), is_used=True))

    def _give_up(self, call: Call, origin: str) -> None:
        if self._findings.matter(call.tensors):
            self._findings.blame(Cause(origin))
        else:
            self._doubt(call.results, Cause(origin))

    def _operands(self, call: Call) -> list[Operand]:
        """Ends that are used as numbers count as degrees: what else a step makes of them cannot be followed.

        That is true of an incidence matrix, whose rows add up to the degree, and of counts from outside torch.
        """
        operands = [self._operand(value) for value in call.values]
        if not call.results[0].is_floating_point():
            return operands
        numbers = {id(each.value) for each in powers.as_numbers(call.name, operands)}
        return [
            Operand(each.value, 1.0) if id(each.value) in numbers and self._is_index(each.value) else each
            for each in operands
        ]

    def _is_index(self, value: object) -> bool:
        return self._edges_of(value) >= EdgePart.ENDS and isinstance(value, Tensor) and _is_dense_integers(value)

    def _power(self, call: Call, operands: Sequence[Operand]) -> float:
        name = call.name
        if (code := _foreign_code(call.func)) is not None:
            if _NEVER_SUMS.fullmatch(name):
                floats = [
                    each for each in operands if isinstance(each.value, Tensor) and each.value.is_floating_point()
                ]
                return sum(each.power or 0.0 for each in floats)
            if any(each.is_edges for each in operands) and MAY_SUM.search(code):  # In doubt, it sums.
                return sum(each.power or 0.0 for each in operands) + 1
            name = "unknown"
        if name in _DIFFERENCES and all(self._edges_of(each) is EdgePart.POINTERS for each in call.tensors):
            return float(all(each.ndim for each in call.tensors))
        if self._is_rescaled and name in ("matmul", "mm", "spmm", "sparse_mm"):  # `rescale` covers this product too.
            operands = [each._replace(is_edges=False) for each in operands]
        return round(powers.power_of(name, operands, call.options), 6)

    def _edges_in(self, result: Tensor, power: float, call: Call, operands: Sequence[Operand]) -> EdgePart:
        if powers.tells_edges(call.name, operands, result):
            return EdgePart.ENDS
        if call.name == "repeat_interleave" and _is_dense_integers(result) and any(each.power for each in operands):
            return EdgePart.ENDS
        if not self.has_edges(call.values):
            return EdgePart.NOTHING
        if result.layout != torch.strided:
            return EdgePart.ENDS if result.ndim > 1 else EdgePart.NOTHING
        if power or not _is_dense_integers(result):
            return EdgePart.NOTHING
        if call.name in _MAKES_POINTERS:
            return EdgePart.POINTERS
        if call.name in _MAKES_ENDS:
            return min(max(map(self._edges_of, call.values)), EdgePart.ENDS)
        return max(
            [EdgePart.LOOKED_UP, *(self._edges_of(each.value) for each in powers.as_numbers(call.name, operands))]
        )

    def _operand(self, value: object) -> Operand:
        if not isinstance(value, Tensor):
            return Operand(value)
        if (mark := self._marks.get(value)) is None:
            return Operand(value, 0.0 if value.ndim else None)
        return Operand(value, mark.power, bool(mark.edges))

    def _edges_of(self, value: object) -> EdgePart:
        return max((mark.edges for mark in self._marks_of([value])), default=EdgePart.NOTHING)

    def _marks_of(self, values: Iterable[object]) -> list[_Mark]:
        return [mark for value in values if isinstance(value, Tensor) and (mark := self._marks.get(value))]

    def _set(self, tensor: Tensor, mark: _Mark) -> None:
        if mark.power == 0 and not mark.edges:
            self._marks.pop(tensor, None)
            return
        self._marks[tensor] = mark
        if isinstance(tensor, EdgeIndex):
            self._marks[tensor.as_tensor()] = mark
        if mark.power:
            mark.matters = self._findings.matter([tensor])
            self._dependent.append(mark)
        if isinstance(tensor, ShardedAdjacency):  # The layers read these two directly.
            self._marks[tensor.edge_index] = _Mark(0.0, EdgePart.ENDS)
            self._marks[tensor.entries] = _Mark(mark.power, EdgePart.NOTHING, mark.origin)


def _is_dense_integers(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.dtype in (torch.int32, torch.int64)


def _foreign_code(func: object) -> str | None:
    """The text that tells what a script or another library's operator does, and `None` for torch's functions."""
    if isinstance(func, torch.ScriptFunction | torch.ScriptMethod):
        return str(func.inlined_graph)  # type: ignore[union-attr]
    library = getattr(func, "__module__", None) or ""
    if library.startswith("torch._ops.") and library != "torch._ops.aten":
        return "" if re.search("mean|max|min", getattr(func, "__name__", "")) else "scatter"
    return None
