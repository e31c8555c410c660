"""Counts the hops along the longest path through a watched step. Layers side by side, or two passes, do not add up."""

from collections.abc import Iterable

from torch import Tensor

from lightning_scalegnn.layers.watching.findings import Findings


class Depth:
    """Knows over how many hops each tensor has collected its values.

    Attributes:
        deepest: The most of any tensor so far.
    """

    def __init__(self, findings: Findings) -> None:
        self.deepest = 0
        self._hops = findings.table()

    def follow(self, inputs: Iterable[object], results: Iterable[object], hops: int) -> None:
        """Note a call that makes so many `hops` of its own."""
        reached = hops + max((self._hops.get(value, 0) for value in inputs if isinstance(value, Tensor)), default=0)
        if reached == 0:
            return
        for value in results:
            if isinstance(value, Tensor) and value.is_floating_point():
                self._hops[value] = max(reached, self._hops.get(value, 0))
                self.deepest = max(self.deepest, reached)
