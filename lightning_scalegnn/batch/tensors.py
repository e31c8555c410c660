"""Lays out plain tensors, for `shard_tensors=True`. A poor guess at what a dim means costs only time."""

import re
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from lightning_scalegnn.batch.frames import sharded_frame
from lightning_scalegnn.comm import Grid, even_bounds, even_counts
from lightning_scalegnn.io.limits import MAX_LENGTH
from lightning_scalegnn.tensor import Layout, Runs, ShardedTensor, shard
from lightning_scalegnn.tensor.copies import once_for
from lightning_scalegnn.utils.device import upload

MIN_LENGTH = 2048  # A shorter dim is more likely one of features.
_SLACK = 1.25  # The last nodes of a set may have no edges.
_TARGETS = re.compile("receiver|target|dst|dest|tgt|col", re.IGNORECASE)


def is_long(length: int) -> bool:
    return length >= MIN_LENGTH


def long_dim(tensor: Tensor) -> int | None:
    """The dim to split, if any."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.numel() == 0:
        return None
    longest = max(tensor.shape, default=0)
    return tensor.shape.index(longest) if is_long(longest) else None


def layouts_of(tensors: Mapping[str, Tensor], grid: Grid, frames: Iterable[int] = ()) -> dict[int, Layout]:
    """By length, for tensors that have a `long_dim` and frames of these lengths.

    Nodes are in runs, and edges are with their targets.
    """
    lengths = {max(tensor.shape) for tensor in tensors.values()} | set(frames)
    targets = {length: found for length in lengths if (found := _targets(tensors, length)) is not None}
    ends = {length: _end(index, grid) for length, index in targets.items()}
    # Numbers beyond any graph's size are hashes or times.
    node_sets = {length: _node_set(end, lengths) for length, end in ends.items() if MIN_LENGTH <= end <= MAX_LENGTH}
    edges = node_sets.keys() - node_sets.values()
    nodes = tuple(sorted((lengths - edges) | set(node_sets.values()), reverse=True))
    layouts = dict(grid.memo.get(("node sets", nodes), lambda: _runs(nodes, grid)))
    return layouts | {length: _following(targets[length], layouts[node_sets[length]]) for length in sorted(edges)}


def split(tensor: Tensor, layouts: Mapping[int, Layout]) -> ShardedTensor:
    """A copy of this rank's rows, on the grid's device."""
    dim = tensor.shape.index(length := max(tensor.shape))
    return _split(tensor, layouts[length], dim)


def split_frame(frame: object, rows: Layout) -> object:
    return sharded_frame(frame, rows, partial(_split, rows=rows, dim=0), lambda part: part.clone().to(rows.grid.device))


def _split(tensor: Tensor, rows: Layout, dim: int) -> ShardedTensor:
    if tensor.requires_grad or not isinstance(rows, Runs):
        return shard(upload(tensor, rows.grid.device), rows, dim)
    own = tensor.narrow(dim, sum(rows.counts()[: rows.group.rank]), rows.size)
    return ShardedTensor(upload(own.clone(memory_format=torch.contiguous_format), rows.grid.device), rows, dim)


def _targets(tensors: Mapping[str, Tensor], length: int) -> Tensor | None:
    """The tensor whose last row, if it has two, looks most like the targets of so many edges."""
    shapes = (length,), (2, length), (length, 2)
    ids = {name: t for name, t in tensors.items() if t.shape in shapes and t.dtype in (torch.long, torch.int)}
    named = [index for name, index in ids.items() if _TARGETS.search(name.rpartition(".")[2])]
    pairs = [index for index in ids.values() if index.ndim == 2]
    return next(iter([*pairs, *named, *reversed(ids.values())]), None)


def _vector(index: Tensor) -> Tensor:
    return (index if index.ndim == 1 else index.select(index.shape.index(2), 1)).long()


def _end(index: Tensor, grid: Grid) -> int:
    return once_for([index], grid.memo, "end", lambda: int(_vector(index).max()) + 1)


def _node_set(end: int, lengths: set[int]) -> int:
    return min((length for length in lengths if end <= length <= _SLACK * end), default=end)


def _runs(lengths: tuple[int, ...], grid: Grid) -> dict[int, Layout]:
    first = Runs(grid, even_counts(lengths[0], grid.replica.size))
    first.siblings = [Runs(grid, even_counts(length, grid.replica.size), first) for length in lengths[1:]]
    return {rows.length: rows for rows in (first, *first.siblings)}


def _following(index: Tensor, nodes: Layout) -> Layout:
    grid, group = nodes.grid, nodes.group

    def build() -> Layout:
        targets, order = _vector(index).clamp(min=0).sort(stable=True)
        bounds = torch.searchsorted(targets, targets.new_tensor(even_bounds(nodes.length, group.size)))
        counts = bounds.diff().tolist()
        keys = order.split(counts)[group.rank].to(grid.device, copy=True)
        edges = Layout(grid, len(order), len(order), keys, nodes.nodes)
        edges.known_counts = counts
        return edges

    return once_for([index], grid.memo, ("following", nodes), build)
