"""Gradients of work that runs in chunks, such that autograd knows what each of them depends on.

One node for all of them would lead a second derivative to every operand. A weight that none of them depends on would
then get zeros where torch gives `None`, and an optimizer would move it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]
RowFunction = Callable[..., Tensors]
Groups = dict[frozenset[int], list[int]]  # from some operands to the results that depend on just those, by number


def pull_back(function: RowFunction, needed: Sequence[bool], *operands: Any) -> list[Tensor | None]:
    """The gradients of `function`'s inputs. `operands` are those inputs, and then its results' gradients."""
    inputs, grads, is_nested = list(operands[: len(needed)]), operands[len(needed) :], torch.is_grad_enabled()
    with torch.enable_grad():
        for index in (index for index, need in enumerate(needed) if need):
            tensor = inputs[index]
            inputs[index] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        results = zip(function(*inputs), grads, strict=True)
        if not (pairs := [(o, grad) for o, grad in results if o is not None and o.requires_grad and grad is not None]):
            return [None] * len(needed)
        outputs, grads = zip(*pairs, strict=True)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=is_nested, allow_unused=True))
    return [next(found) if need else None for need in needed]


def without_rows(operands: Tensors, are_cut: Sequence[bool], device: torch.device) -> list[Tensor | None]:
    """Leaves that stand for `operands`, as on a rank that has no rows."""
    leaves: list[Tensor | None] = []
    for operand, is_cut in zip(operands, are_cut, strict=True):
        if operand is None:
            leaves.append(None)
        elif is_cut:
            empty = torch.empty((0, *operand.shape[1:]), dtype=operand.dtype, device=device)
            leaves.append(empty.requires_grad_(operand.requires_grad))
        else:
            leaves.append(operand.detach().requires_grad_(operand.requires_grad))
    return leaves


def dependencies(values: Tensors, function: RowFunction, leaves: Tensors) -> Groups:
    """Those of the `values` that depend on any operand.

    Args:
        values: `function` of some operands.
        leaves: The operands `without_rows`. What `function` makes of them shows the dependencies, alike on all ranks.
    """
    with torch._C._DisableAutocast():
        trials = function(*leaves)
    groups: Groups = defaultdict(list)
    for number, trial in enumerate(trials):
        if values[number] is not None and trial is not None and trial.requires_grad:
            groups[_reached(trial, leaves)].append(number)
    return groups


def _reached(result: Tensor, leaves: Tensors) -> frozenset[int]:
    """The numbers of the leaves that its gradient flows to."""
    found, seen, nodes = {id(result)}, set(), [result.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.add(id(node.variable))
            nodes += [following for following, _ in node.next_functions]
    return frozenset(number for number, leaf in enumerate(leaves) if id(leaf) in found)
