"""Follows each tensor's power of the batch's size, which a sum over all its nodes or edges raises by 1.

A loss may be such a sum. So one is blamed only where it returns to the nodes, or goes on into weights or a prediction.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.layers.watching import powers
from lightning_scalegnn.layers.watching.axes import PRODUCTS, Axes
from lightning_scalegnn.layers.watching.calls import Call
from lightning_scalegnn.layers.watching.findings import Cause, Findings
from lightning_scalegnn.layers.watching.powers import Operand

_LOSS = re.compile("loss|entropy|kl_div")
_DIVISIONS = ("div", "idiv", "truediv", "itruediv", "true_divide", "divide", "rdiv", "rtruediv")
_MULTIPLICATIONS = ("mul", "rmul", "imul", "multiply")
# `powers` knows these for what they do to edges. Otherwise they scale with their first argument.
_SCALED = ("cumsum", "nansum", "norm", "linalg_norm", "linalg_vector_norm", "std")


class _Mark(NamedTuple):
    """`power` is `None` where nothing tells how the tensor depends on the batch."""

    power: float | None
    cause: Cause


class Pooling:
    """It also carries what other parts have in `doubt`, up to where that would do harm.

    Args:
        here: Names the line that is running.
    """

    def __init__(self, findings: Findings, axes: Axes, here: Callable[[], str]) -> None:
        self._findings = findings
        self._axes = axes
        self._here = here
        self._marks = findings.table()
        self._adjacencies = findings.table()  # dense ones, whose sums are over neighbours

    def doubt(self, tensors: Sequence[Tensor], cause: Cause) -> None:
        for tensor in tensors:
            if tensor.is_floating_point():
                self._marks[tensor] = _Mark(None, cause)

    def judge(self, tensors: Sequence[Tensor], beside: Sequence[Tensor] = ()) -> None:
        """Blame any of these that depends on the batch, apart from a single number.

        Args:
            beside: What they are being combined with.
        """
        for tensor in tensors:
            mark = self._marks.get(tensor)
            if mark and tensor.ndim and tensor.is_floating_point() and self._findings.matter([tensor, *beside]):
                self._findings.blame(mark.cause)

    def follow(self, call: Call, has_edges: bool, has_graph: bool) -> None:
        """`has_edges` and `has_graph` are what `Degrees` says of the call's arguments."""
        if not call.results or call.name in powers.BLANKS:
            return
        is_over_edges = has_edges or any(tensor in self._adjacencies for tensor in call.tensors)
        for result in call.results:
            if (is_over_edges or has_graph) and self._axes.is_node_by_node(result):
                self._adjacencies[result] = True
        gain = 0.0 if is_over_edges else self._axes.gain(call)
        if gain and not call.is_models:
            gain = 0.0
        operands = self._operands(call)
        marks = [self._marks[each.value] for each in operands if each.power and each.value in self._marks]
        if not (marks or gain or self._scales_a_mean(call)):
            return
        self._judge_use(call)
        if _LOSS.search(call.name) or (call.name == "log" and _is_flat(call.results[0])):
            return  # The terms of a loss, of which the logarithm only shifts each.
        is_unknown = any(mark.power is None for mark in marks)
        power = None if is_unknown else self._power(call, operands, gain)
        cause = marks[0].cause if marks else Cause(self._here(), grows_with_batch=True)
        self._note(call, _Mark(power, cause))

    def _operands(self, call: Call) -> list[Operand]:
        """A count that serves as an index or a limit passes nothing on."""
        plain = [Operand(value, 0.0 if isinstance(value, Tensor) else None) for value in call.values]
        numbers = {id(each.value) for each in powers.as_numbers(call.name, plain)}
        operands = []
        for each in plain:
            value = each.value
            mark = self._marks.get(value) if isinstance(value, Tensor) else None
            if mark and isinstance(value, Tensor) and (value.is_floating_point() or id(value) in numbers):
                each = Operand(value, 1.0 if mark.power is None else mark.power)
            operands.append(each)
        return operands

    def _scales_a_mean(self, call: Call) -> bool:
        """As in `h.mean(0) * len(h)`."""
        if call.name not in _MULTIPLICATIONS or len(call.tensors) != 1:
            return False
        [tensor] = call.tensors
        is_pooled = not self._axes.has_rows(tensor) and not self._findings.is_weights(tensor)
        return is_pooled and any(self._power_of_number(value) > 0 for value in call.values) and call.is_models

    def _power_of_number(self, value: object) -> float:
        if not isinstance(value, int | float) or value <= 0:
            return 0.0
        return float(self._axes.is_length(value)) - float(self._axes.is_length(1 / value))

    def _power(self, call: Call, operands: Sequence[Operand], gain: float) -> float | None:
        name = call.name
        if name in _DIVISIONS or name in _MULTIPLICATIONS:
            operands = [Operand(each.value, each.power or self._power_of_number(each.value)) for each in operands]
        if name in _SCALED:
            name = "sum"
        if name in ("dot", "tensordot"):
            name = "mul"
        try:
            return round(powers.power_of(name, operands, {**call.options, "p": None}) + gain, 6)
        except powers.Unresolved:
            return None

    def _judge_use(self, call: Call) -> None:
        if _LOSS.search(call.name):
            self.judge(call.tensors[:1])
        elif call.name == "linear" or (call.name in PRODUCTS and any(map(self._findings.is_weights, call.tensors))):
            self.judge(call.tensors, call.tensors)

    def _note(self, call: Call, mark: _Mark) -> None:
        for result in call.results:
            is_lost = mark.power is None and not result.is_floating_point()
            if mark.power == 0 or is_lost or result.dtype == torch.bool:
                self._marks.pop(result, None)
            else:
                self._marks[result] = mark
        with_rows = [tensor for tensor in call.tensors if self._axes.has_rows(tensor)]
        if mark.power is None:
            self.judge([*with_rows, *filter(self._axes.has_rows, call.results)], call.tensors)
        elif mark.power and not call.results[0].ndim:  # Only weights of a loss's terms shrink with the batch.
            self.judge([tensor for tensor in with_rows if tensor.ndim > 1 or mark.power > 0])


def _is_flat(tensor: Tensor) -> bool:
    return sum(length > 1 for length in tensor.shape) <= 1
