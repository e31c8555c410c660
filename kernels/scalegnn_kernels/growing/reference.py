"""The growth of a sample in plain torch, which the kernels must agree with."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.neighbours import Drawn
from scalegnn_kernels.numbering import number


class NodesSoFar(NamedTuple):
    """A sample's nodes of one type."""

    names: Tensor  # distinct
    count: Tensor  # type: ignore[assignment]  # `[1]`


class EdgesSoFar(NamedTuple):
    """A sample's edges of one type."""

    sources: Tensor  # positions among the nodes
    targets: Tensor
    entries: Tensor
    count: Tensor  # type: ignore[assignment]  # `[1]`


class Grown(NamedTuple):
    """The sources and the edges of a sample that has grown.

    Attributes:
        sizes: The nodes, the edges, and those of the new edges whose source has their target's position.
    """

    names: Tensor
    sources: Tensor
    targets: Tensor
    entries: Tensor
    sizes: Tensor

    @property
    def nodes(self) -> NodesSoFar:
        return NodesSoFar(self.names, self.sizes[:1])

    @property
    def edges(self) -> EdgesSoFar:
        return EdgesSoFar(self.sources, self.targets, self.entries, self.sizes[1:2])


def grow_in_torch(
    names: Tensor, count: Tensor, edges: EdgesSoFar, drawn: Drawn, most_nodes: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    known = names[: int(count)]
    kept = (drawn.entries >= 0).nonzero()[:, 0]
    numbers, new, num_new = number(known, drawn.sources[kept], 2**62)
    new = new[: int(num_new)]
    num_edges = int(edges.count)
    most_edges = len(edges.entries) + len(drawn.entries)
    targets = drawn.targets[kept]
    loops = int(((numbers == targets) & (numbers < len(known))).sum())
    return (
        _padded([known, new], most_nodes),
        _padded([edges.sources[:num_edges], numbers], most_edges).to(dtype),
        _padded([edges.targets[:num_edges], targets], most_edges),
        _padded([edges.entries[:num_edges], drawn.entries[kept]], most_edges),
        names.new_tensor([len(known) + len(new), num_edges + len(kept), loops]),
    )


def _padded(parts: list[Tensor], length: int) -> Tensor:
    return torch.cat([*parts, parts[-1].new_full((length - sum(map(len, parts)),), -1)])
