"""Row-wise work that waits until its values are needed, so that it can be fused, or done for some rows only.

Nothing here communicates. So it does not matter when, or on which ranks, a node is evaluated.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.comm.phases import PHASES

MAX_DEPTH = 32  # Evaluation recurses, and a chain keeps its inputs alive.
BIAS, NORM, ACTIVATION, DROPOUT, RESIDUAL = range(5)  # the order in which one pass applies them

_WAITING: "weakref.WeakSet[Node]" = weakref.WeakSet()
_SAVED: "weakref.WeakSet[_Saved]" = weakref.WeakSet()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Saved:
    """A tensor kept for backward. A fused pass keeps its input where torch would not, so the user may write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.hold(tensor.detach())
        _SAVED.add(self)

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.version, self.memory = tensor, tensor._version, _memory(tensor)

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return self.tensor


class Node:
    """This rank's rows of a matrix that is yet to be computed.

    Attributes:
        parts: The selections that were computed on their own, as `(slots, rows)`.
        owner: The sharded tensor that the user may hold. While it lives, the node is not fused away.
    """

    def __init__(self, *inputs: "Node | Tensor") -> None:
        self.inputs = inputs
        self.value: Tensor | None = None
        self.parts: list[tuple[Tensor, Tensor]] = []
        self.owner: Callable[[], Any] = lambda: None
        self.records_grad, self.uses = torch.is_grad_enabled(), 0
        self.depth, self.first_version = 1, 0
        self.dtype: torch.dtype | None = None  # where it differs from the input's
        for node in inputs:
            if isinstance(node, Node):
                node.uses += 1
                self.depth = max(self.depth, node.depth + 1)
        _WAITING.add(self)

    def __call__(self, slots: Tensor | None = None) -> Tensor:
        """All local rows, or those at `slots`."""
        if self.value is not None:
            return select(self.value, slots)
        for known, rows in self.parts:
            if known is slots:
                return rows
        with self._as_when_deferred():
            rows = self.compute(slots)
        if slots is None:
            _WAITING.discard(self)
            self.value, self.first_version, self.inputs, self.depth = rows, rows._version, (), 0
        else:
            self.parts.append((slots, rows))
        return rows

    def compute(self, slots: Tensor | None) -> Tensor:
        raise NotImplementedError

    @property
    def writes(self) -> int:
        return 0 if self.value is None else self.value._version - self.first_version

    def is_untouched(self) -> bool:
        return self.value is None and not self.parts and self.records_grad == torch.is_grad_enabled()

    def is_private_to(self, user: "Node") -> bool:
        return self.value is None and self.uses == 1 and self.owner() is None and self.records_grad == user.records_grad

    @contextmanager
    def _as_when_deferred(self) -> Iterator[None]:
        with ExitStack() as modes:
            if torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(False))
            if torch._C._is_any_autocast_enabled():
                modes.enter_context(torch._C._DisableAutocast())
            if self.records_grad:  # These also hide the work from a checkpoint, which would not repeat it.
                modes.enter_context(torch.autograd.graph.saved_tensors_hooks(_Saved, _Saved.unpack))
            modes.enter_context(torch.set_grad_enabled(self.records_grad))
            yield


def may_defer() -> bool:
    """Not under `torch.utils.checkpoint`, whose two passes must save the same tensors in the same order."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def rows_of(source: Node | Tensor, slots: Tensor | None) -> Tensor:
    return source(slots) if isinstance(source, Node) else select(source, slots)


def select(rows: Tensor, slots: Tensor | None) -> Tensor:
    if slots is None:
        return rows
    shape = rows.shape

    def spread(grad: Tensor) -> Tensor:
        return kernels.empty(shape, grad.dtype, grad.device).zero_().index_add_(0, slots, grad)

    return linear_map(rows, lambda rows: rows.index_select(0, slots), spread)


def before_write(target: Tensor) -> None:
    """Evaluate whatever still has to read the memory of `target`, and copy what backward will read of it."""
    memory = _memory(target)
    for node in list(_WAITING):
        values = (source.value if isinstance(source, Node) else source for source in node.inputs)
        if any(value is not None and _memory(value) == memory for value in values):
            node()
    for saved in list(_SAVED):
        if saved.memory == memory and saved.tensor._version == saved.version:
            saved.hold(saved.tensor.clone())


class Linear(Node):
    def __init__(self, source: Node | Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(source)
        self.weight, self.bias, self.dtype = weight, bias, weight.dtype

    def compute(self, slots: Tensor | None, bias: Tensor | None = None) -> Tensor:
        rows = rows_of(self.inputs[0], slots).to(self.weight.dtype)  # They differ under autocast.
        return PHASES.timed("dense", kernels.linear, rows, self.weight, self.bias if bias is None else bias)


class RowWise(Node):
    def __init__(self, source: Node | Tensor, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(source)
        self.function = function

    def compute(self, slots: Tensor | None) -> Tensor:
        return self.function(rows_of(self.inputs[0], slots))


class Stage(Node):
    """One stage of `kernels.row_pass`. Stages that follow each other in its order run as one pass."""

    def __init__(self, order: int, *inputs: Node | Tensor, **options: Any) -> None:
        super().__init__(*inputs)
        self.order, self.options = order, options

    def compute(self, slots: Tensor | None) -> Tensor:
        source, options, first = self.inputs[0], dict(self.options), self
        if self.order == RESIDUAL:
            source, residual = self.inputs[::-1] if self._follows(self.inputs[1]) else self.inputs
            options["residual"] = rows_of(residual, slots)
        while first._follows(source):
            assert isinstance(source, Stage)
            first, source = source, source.inputs[0]
            options.update(first.options)
        if self.order == BIAS and isinstance(source, Linear) and source.is_private_to(self) and source.bias is None:
            return source.compute(slots, options["bias"])
        if slots is not None and "keys" in options:
            options["keys"] = options["keys"][slots]
        return PHASES.timed("fused pass", kernels.row_pass, rows_of(source, slots), **options)

    def _follows(self, source: Node | Tensor) -> bool:
        return isinstance(source, Stage) and source.order < self.order and source.is_private_to(self)
