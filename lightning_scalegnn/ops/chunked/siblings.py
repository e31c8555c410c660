"""Lets the nodes that one pass's gradients have become share a single pass for the second derivative.

They are separate so that each leads only to what it depends on. Each has a second node behind it, which notes its
gradients. Autograd runs younger nodes first, so all have usually arrived before the first sibling runs. In any other
order there are more passes, and the same sums.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.ops.chunked.derivatives import Tensors
from scalegnn_kernels.autograd import RawFunction

# From the operands, the results' gradients and which operands need theirs, to those.
PullBack = Callable[[Tensors, Tensors, Sequence[bool]], Tensors]


class Siblings:
    def __init__(self, pull_back: PullBack) -> None:
        self._pull_back = pull_back
        self._needs: list[Sequence[bool]] = []
        self._backward = -1  # the id of the one that the gradients belong to
        self._arrived: dict[int, Tensors] = {}
        self._due: dict[int, Tensors] = {}

    def add(self, inputs: Tensors) -> int:
        """The number of a new sibling with these inputs."""
        self._needs.append([tensor is not None and tensor.requires_grad for tensor in inputs])
        return len(self._needs) - 1

    def behind(self, number: int, results: Tensors) -> Tensors:
        """A sibling's results, as its users must get them. All siblings are made before the first call."""
        return _Arrival.apply(self, number, *results)

    def arrive(self, number: int, grads: Tensors) -> None:
        if (backward := torch._C._current_graph_task_id()) != self._backward:
            self._backward = backward
            self._arrived.clear()
            self._due.clear()
        if any(grad is not None for grad in grads):
            self._arrived[number] = grads

    def gradients(self, number: int, inputs: Tensors, wanted: Callable[[int], bool]) -> Tensors:
        """A sibling's share. `wanted` says for an input's number whether any use is made of its gradient."""
        if number in self._arrived:
            self._serve_all(inputs, wanted)
        return self._due.pop(number, [None] * len(inputs))

    def _serve_all(self, inputs: Tensors, wanted: Callable[[int], bool]) -> None:
        arrived, self._arrived = self._arrived, {}
        grads = [
            next((grad for grad in each if grad is not None), None) for each in zip(*arrived.values(), strict=True)
        ]
        needed = [wanted(at) and any(self._needs[number][at] for number in arrived) for at in range(len(inputs))]
        found = dict(enumerate(self._pull_back(inputs, grads, needed)))
        for number in arrived:
            self._due[number] = [found.pop(at, None) if need else None for at, need in enumerate(self._needs[number])]


class _Arrival(RawFunction):
    @staticmethod
    def forward(ctx: Any, siblings: Siblings, number: int, *results: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.siblings = siblings
        ctx.number = number
        ctx.set_materialize_grads(False)
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():  # A third derivative needs each sibling's own history.
            ctx.siblings.arrive(ctx.number, grads)
        return None, None, *grads
