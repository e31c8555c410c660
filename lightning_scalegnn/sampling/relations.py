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
from scalegnn_kernels.hubs import Timeline, timeline
from scalegnn_kernels.numbering import Repeats

T = TypeVar("T")

_DERIVED: "WeakKeyDictionary[Graph, dict[object, tuple[int, object]]]" = WeakKeyDictionary()


def derived(graph: Graph, what: str, name: str | None, make: Callable[[], T]) -> T:
    """`make()`, kept for as long as the graph lives and its attribute `name` is not written to."""
    kept, version = _DERIVED.setdefault(graph, {}), 0 if name is None else graph.version_of(name)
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
    """`times` are the edges' own, or with `times_of_sources` their sources'."""

    graph: Graph
    adjacency: Csr
    times: Tensor | None
    times_of_sources: bool
    timeline: Timeline | None
    weights: Tensor | None
    repeats: Callable[[Tensor], Tensor | None]  # see `Repeats.among`

    @classmethod
    def of(cls, graph: AnyGraph, edge_type: EdgeKey, time_attr: str | None, weight_attr: str | None) -> "Relation":
        edges, sources = edge_sets(graph)[edge_type], node_sets(graph)[ends(edge_type)[0]]
        own = times_of(edges, time_attr, Kind.EDGE)
        times = times_of(sources, time_attr, Kind.NODE) if own is None else own
        repeats = derived(edges, "repeats", None, lambda: Repeats(edges.adjacency))
        weights, ordered = _weights_of(edges, weight_attr), None
        if times is not None and weights is None:
            order = partial(timeline, edges.adjacency, times, own is None)
            ordered = derived(sources if own is None else edges, f"timeline of {edge_type}", time_attr, order)
        return cls(edges, edges.adjacency, times, own is None, ordered, weights, repeats.among)

    def in_residence(self, residence: Residence, is_shared: bool) -> "Relation | None":
        """`None` if the device has no room for it. Only shared choices need the repeats."""

        def kept(name: str, tensor: Tensor) -> Tensor | None:
            # The entry holds the host's tensor too, so that no other gets its id.
            found = residence.whole(id(tensor), name, tensor.nbytes, lambda: (tensor, tensor.to(residence.device)))
            return None if found is None else found[1]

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
            moved.append(None if tensor is None else kept(name, tensor))
            if tensor is not None and moved[-1] is None:
                return None
        indptr, indices, times, starts, offsets, weights, repeats = moved
        assert indptr is not None and indices is not None
        adjacency = Csr(indptr, indices, self.adjacency.num_cols)
        ordered = None if starts is None or offsets is None else Timeline(starts, offsets)
        return Relation(self.graph, adjacency, times, self.times_of_sources, ordered, weights, lambda _: repeats)
