"""Notices that a step takes its batch out of torch, as to NumPy or SciPy, and what may have come back from there."""

from collections.abc import Iterable

from torch import Tensor

from lightning_scalegnn.layers.watching import powers
from lightning_scalegnn.layers.watching.axes import Axes
from lightning_scalegnn.layers.watching.calls import Call
from lightning_scalegnn.layers.watching.degrees import Degrees
from lightning_scalegnn.layers.watching.findings import Cause, Findings
from lightning_scalegnn.layers.watching.pooling import Pooling
from lightning_scalegnn.utils.callsite import callsite

_EXITS = ("tolist", "numpy", "array", "dlpack", "data_ptr")
_ENTRANCES = ("tensor", "as_tensor", "asarray", "new_tensor", "sparse_coo_tensor", "sparse_csr_tensor")


class Outside:
    """`from_numpy` and `FloatTensor` cannot be seen. So once the batch has left, any tensor of unknown origin counts.

    Its integers are taken for edges, and its floats for a sum.
    """

    def __init__(self, findings: Findings, axes: Axes, degrees: Degrees, pooling: Pooling) -> None:
        self._axes = axes
        self._degrees = degrees
        self._pooling = pooling
        self._known = findings.table()  # True for a blank one
        self._cause: Cause | None = None
        self._are_edges_out = False

    def know(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._known[value] = False

    def admit(self, tensors: Iterable[Tensor]) -> None:
        """For the tensors that a call got, before anything else reads their notes."""
        for tensor in tensors:
            if tensor in self._known:
                continue
            self._known[tensor] = False
            if self._cause is None or type(tensor) is not Tensor or not tensor.ndim:
                continue
            if tensor.is_floating_point():
                self._pooling.doubt([tensor], self._cause)
            elif self._are_edges_out:
                self._degrees.mark_edges(tensor)

    def follow(self, call: Call) -> None:
        if call.name in _EXITS and call.is_models:
            self._leave(call.tensors[0])
        is_from_tensors = len(call.tensors) > (call.name == "new_tensor")
        if call.name in _ENTRANCES and not is_from_tensors:
            return
        for result in call.results:
            self._known[result] = call.name in powers.BLANKS

    def _leave(self, tensor: Tensor) -> None:
        has_edges = self._degrees.has_edges([tensor])
        if has_edges or (tensor.is_floating_point() and self._axes.has_rows(tensor)):
            self._are_edges_out |= has_edges
            self._cause = Cause(f"the code outside torch at {callsite().portable}", grows_with_batch=True)
        if self._known.get(tensor):  # It is there to be written to.
            del self._known[tensor]
