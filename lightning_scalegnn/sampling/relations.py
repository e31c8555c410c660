"""What sampling reads of an edge type: its adjacency, and its times and weights in the adjacency's order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, edge_sets, ends, node_sets
from lightning_scalegnn.sampling.resident import Residence
from scalegnn_kernels import Csr
from scalegnn_kernels.neighbours import RowLengths
from scalegnn_kernels.neighbours.hubs import SPLIT, Timeline, timeline
from scalegnn_kernels.numbering import Repeats

T = TypeVar("T")

_RUN = 1 << 22
_DERIVED: "WeakKeyDictionary[Graph, dict[object, tuple[object, object]]]" = WeakKeyDictionary()


def derived(graph: Graph, what: str, name: str | None, make: Callable[[], T], other_version: int = 0) -> T:
    """`make()`, kept while the graph lives, its attribute `name` is not written to, and `other_version` stays."""
    kept = _DERIVED.setdefault(graph, {})
    version = 0 if name is None else graph.version_of(name), other_version
    if kept.get((what, name), (None,))[0] != version:
        with torch.inference_mode(False):
            kept[what, name] = version, make()
    return kept[what, name][1]  # type: ignore[return-value]


def column_of(graph: Graph, name: str | None, kind: Kind) -> Tensor | None:
    """An attribute of this kind, flat, by slot or by entry. A store's is not copied."""
    if name is None or graph.tensor(name) is None or graph.attributes[name].kind is not kind:
        return None

    def make() -> Tensor:
        values = graph.attributes[name].value.reshape(-1)
        if graph.has_rows_by_id:
            values = values[graph.node_rows(torch.arange(len(values))) if kind is Kind.NODE else graph.edge_ids]
        return values.contiguous()

    return derived(graph, "column", name, make)


def times_of(graph: Graph, name: str | None, kind: Kind) -> Tensor | None:
    times = column_of(graph, name, kind)
    return None if times is None else derived(graph, "times", name, times.long)


def times_name(graph: Graph, time_attr: str | None, kind: Kind) -> str | None:
    """The attribute with the nodes' or the edges' times: `time`, `node_time` and `edge_time` stand for each other."""
    if time_attr is None:
        return None
    stem = time_attr.removeprefix("node_").removeprefix("edge_")
    names = (name for name in (time_attr, f"{kind.value}_{stem}", stem) if name in graph.attributes)
    return next((name for name in names if graph.attributes[name].kind is kind), None)


def repeats_of(graph: Graph) -> Repeats:
    return derived(graph, "repeats", None, lambda: Repeats(graph.adjacency))


def row_lengths_of(graph: Graph) -> RowLengths:
    def measure() -> RowLengths:
        indptr = graph.adjacency.indptr
        longest = 0
        split_entries = 0
        for start in range(0, len(indptr) - 1, _RUN):
            lengths = indptr[start : start + _RUN + 1].diff()
            longest = max(longest, int(lengths.max()))
            split_entries += int(lengths[lengths > SPLIT].sum())
        return RowLengths(longest, split_entries)

    return derived(graph, "row lengths", None, measure)


def _later_of(adjacency: Csr, edge_times: Tensor, source_times: Tensor) -> Tensor:
    """For each entry, when both the edge and its source exist. It copies only if some edge precedes its source."""
    out = edge_times
    for start in range(0, len(edge_times), _RUN):
        run = slice(start, start + _RUN)
        later = torch.maximum(edge_times[run], source_times[adjacency.indices[run]])
        if not torch.equal(later, edge_times[run]):
            out = edge_times.clone() if out is edge_times else out
            out[run] = later
    return out


def _weights_of(graph: Graph, name: str | None) -> Tensor | None:
    if (weights := column_of(graph, name, Kind.EDGE)) is None:
        return None

    def narrowed() -> Tensor:
        if weights.dtype != torch.float64:
            return weights.float()
        limits = torch.finfo(torch.float32)
        return weights.clamp(limits.tiny, limits.max).float() * (weights > 0)

    return derived(graph, "weights", name, narrowed)


class Relation(NamedTuple):
    """One edge type, as the sampler reads it.

    Attributes:
        times: From when each edge may be chosen: the later of its own time and its source's. With `times_of_sources`
            the edges have none, and these are the sources'.
        edge_times: The edges' own. They stay on the host.
    """

    graph: Graph
    adjacency: Csr
    times: Tensor | None
    times_of_sources: bool
    timeline: Timeline | None
    weights: Tensor | None
    repeats: Callable[[Tensor], Tensor | None]  # see `Repeats.among`
    edge_times: Tensor | None = None

    @classmethod
    def of(cls, graph: AnyGraph, edge_type: EdgeKey, time_attr: str | None, weight_attr: str | None) -> "Relation":
        edges, sources = edge_sets(graph)[edge_type], node_sets(graph)[ends(edge_type)[0]]
        own_name, source_name = times_name(edges, time_attr, Kind.EDGE), times_name(sources, time_attr, Kind.NODE)
        own, of_sources = times_of(edges, own_name, Kind.EDGE), times_of(sources, source_name, Kind.NODE)
        version = 0 if source_name is None else sources.version_of(source_name)
        times = of_sources if own is None else own
        if own is not None and of_sources is not None:
            later = partial(_later_of, edges.adjacency, own, of_sources)
            times = derived(edges, f"later than {source_name}", own_name, later, version)
        repeats = repeats_of(edges)
        weights, ordered = _weights_of(edges, weight_attr), None
        if times is not None and weights is None:
            order = partial(timeline, edges.adjacency, times, own is None)
            ordered = derived(edges, f"timeline with {source_name}", own_name, order, version)
        return cls(edges, edges.adjacency, times, own is None, ordered, weights, repeats.among, own)

    def in_residence(self, residence: Residence, is_shared: bool) -> "Relation | None":
        """`None` if the device has no room for it. Only shared choices need the repeats."""

        def all_repeats() -> Tensor | None:
            return self.repeats(torch.arange(self.graph.num_nodes, device="cpu"))

        wanted = {
            "the adjacency's rows": self.adjacency.indptr,
            "the adjacency": self.adjacency.indices,
            "the times": self.times,
            "the timeline's rows": self.timeline and self.timeline.indptr,
            "the timeline": self.timeline and self.timeline.offsets,
            "the weights": self.weights,
            "the repeated edges": derived(self.graph, "all repeats", None, all_repeats) if is_shared else None,
        }
        moved = []
        for name, tensor in wanted.items():
            moved.append(None if tensor is None else residence.copy_of(tensor, name))
            if tensor is not None and moved[-1] is None:
                return None
        indptr, indices, times, starts, offsets, weights, repeats = moved
        assert indptr is not None and indices is not None
        adjacency = Csr(indptr, indices, self.adjacency.num_cols)
        ordered = None if starts is None or offsets is None else Timeline(starts, offsets)
        return Relation(self.graph, adjacency, times, self.times_of_sources, ordered, weights, lambda _: repeats)
