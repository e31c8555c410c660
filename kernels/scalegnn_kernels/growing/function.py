"""The growth of a sample: the choice of a form for its device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.growing.reference import EdgesSoFar, Grown, NodesSoFar, grow_in_torch
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.neighbours import Drawn


def grow(nodes: NodesSoFar, edges: EdgesSoFar, drawn: Drawn, span: int) -> Grown:
    """New vectors, in which the drawn entries follow the edges. The host does not wait.

    Args:
        nodes: Those of the sources' type.
        drawn: It has at least one place.
        span: What the nodes' names are below.
    """
    most_nodes = min(span, len(nodes.names) + len(drawn.entries))
    return Grown(*_grow_in_triton(nodes.names, nodes.count, edges, drawn, most_nodes, index_dtype(most_nodes)))


def _example(
    names: Tensor, count: Tensor, edges: EdgesSoFar, drawn: Drawn, most_nodes: int, dtype: torch.dtype
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    room = sum(examples.ROW_LENGTHS)
    all_names = rng.integers(2**40, size=examples.COLUMNS)
    is_gap = rng.random(room) < 0.3
    values = rng.integers(2**40, size=room), rng.choice(all_names, room), np.sort(rng.integers(9, size=room))
    drawn = Drawn(*(examples.like(np.where(is_gap, -1, each), names) for each in values))
    earlier = [examples.like([3, 1, 4, -1], model) for model in edges[:3]]
    edges = EdgesSoFar(earlier[0], earlier[1], earlier[2], examples.like([3], count))
    return examples.like([*all_names[:9], -1], names), examples.like([9], count), edges, drawn, len(all_names), dtype


_grow_in_triton = guard.Guard("growing.grow", grow_in_torch, _example)
