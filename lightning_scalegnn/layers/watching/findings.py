"""What the parts of the watch share: their notes on tensors, and the first fault that one of them finds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class Cause(NamedTuple):
    """A layer or line whose values would be others on the whole graph.

    Attributes:
        grows_with_batch: Whether they may be so even if a batch holds all the neighbours of its nodes.
    """

    text: str
    grows_with_batch: bool = False


class Findings:
    """Of one step.

    Args:
        needs_weights: Whether a fault counts only where it meets what the model has learned. A step of evaluation may
            well count degrees for a metric of its own.
    """

    def __init__(self, needs_weights: bool) -> None:
        self.cause: Cause | None = None
        self._needs_weights = needs_weights
        self._tables: list[WeakIdKeyDictionary] = []
        self._learned = self.table()  # True for what is made of weights alone

    def table(self) -> WeakIdKeyDictionary:
        """A new one, for notes by tensor."""
        self._tables.append(WeakIdKeyDictionary())
        return self._tables[-1]

    def copy(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Give each target the notes on its source, which has the same values."""
        for source, target in zip(sources, targets, strict=True):
            for table in self._tables:
                if source in table:
                    table[target] = table[source]

    def forget(self) -> None:
        """After the step. torch refuses to swap a tensor to which there is a weak reference."""
        for table in self._tables:
            table.clear()

    def follow(self, inputs: Sequence[Tensor], results: Iterable[Tensor]) -> None:
        """Note which of a call's results are learned."""
        if not any(map(self._is_learned, inputs)):
            return
        are_weights = all(map(self.is_weights, inputs))
        for result in results:
            if result.is_floating_point():
                self._learned[result] = are_weights

    def is_weights(self, tensor: Tensor) -> bool:
        """Whether it is made of parameters alone, and so has nothing of the batch."""
        return isinstance(tensor, nn.Parameter) or self._learned.get(tensor, False)

    def matter(self, tensors: Iterable[Tensor]) -> bool:
        """Whether a fault that reaches these counts."""
        return not self._needs_weights or any(map(self._is_learned, tensors))

    def blame(self, cause: Cause) -> None:
        if self.cause is None or (cause.grows_with_batch and not self.cause.grows_with_batch):
            self.cause = cause

    def _is_learned(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._learned
