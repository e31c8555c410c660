"""From the arguments of PyG's loaders to what a `NeighbourSampler` needs. One that cannot work is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling, NumNeighbors

from lightning_scalegnn.graph import (
    AnyGraph,
    Attribute,
    EdgeKey,
    Graph,
    Kind,
    NodeKey,
    TypedGraph,
    edge_sets,
    ends,
    ids_of,
    known_type,
    node_sets,
    splits,
)
from lightning_scalegnn.graph.in_memory import pairs_graph, plain_on_host
from lightning_scalegnn.graph.validation import host_tensor
from lightning_scalegnn.sampling import neighbour_options
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.links import PAIRS, Pairs
from lightning_scalegnn.sampling.neighbour_options import NeighbourOptions
from lightning_scalegnn.sampling.own_edges import OwnEdgeTypes
from lightning_scalegnn.sampling.seeds import Inputs, Negatives, NodeInputs, PairInputs
from lightning_scalegnn.sampling.times import seed_times

_TIMES = "edge_label_time"


class GivenPairs(Graph):
    """The edges of `listed` as pairs to predict, with only these attributes, whose rows are in the user's order."""

    has_rows_by_id = True

    def __init__(self, listed: Graph, values: Mapping[str, Tensor]) -> None:
        super().__init__(listed.adjacency, listed.edge_ids)
        self.has_loops = listed.has_loops
        self.attributes = {name: Attribute(Kind.EDGE, value) for name, value in values.items()}

    def edge_rows(self, entries: Tensor) -> Tensor:
        return self.edge_ids.index_select(0, entries)

    def slots_where(self, mask: Tensor) -> Tensor:
        raise TypeError("Pairs have no masks of nodes.")


def neighbourhood(graph: AnyGraph, options: NeighbourOptions) -> Neighbourhood:
    """PyG also takes no hops at all, a `NumNeighbors`, and its own spellings of an edge type."""
    given: Any = options.num_neighbors
    default = None
    if isinstance(given, NumNeighbors):
        default = given.default
        given = given.values
    if isinstance(given, Mapping) and isinstance(graph, TypedGraph):
        given = NumNeighbors(dict(given), default).get_values(list(graph.relations))
    lists = list(given.values()) if isinstance(given, Mapping) else [given]
    if all(isinstance(hops, list | tuple) and not hops for hops in lists):
        return neighbour_options.shaped(graph, dict.fromkeys(edge_sets(graph), ()), options)
    return neighbour_options.shaped(graph, neighbour_options.fan_outs_of(graph, "num_neighbors", given), options)


def node_inputs(graph: AnyGraph, shape: Neighbourhood, nodes: Any, times: Any, input_id: Any) -> NodeInputs:
    """From `input_nodes`, `input_time` and `input_id`."""
    node_type, option, nodes = neighbour_options.typed_nodes(graph, "input_nodes", nodes)
    if isinstance(nodes, str):
        nodes = _named_nodes(node_sets(graph)[node_type], nodes)
    inputs = neighbour_options.listed_nodes(graph, node_type, option, nodes)
    inputs = neighbour_options.with_times(inputs, "input_time", times, shape)
    names = None if input_id is None else _rows("input_id", input_id, len(inputs), "seed")
    has_repeats = inputs.are_listed and inputs.ids is not None and len(inputs.ids.unique()) < len(inputs)
    return NodeInputs(graph, node_type, inputs.ids, inputs.are_listed, inputs.times, names, has_repeats)


def negative_sampling(given: Any, ratio: float | None) -> NegativeSampling | None:
    """From `neg_sampling` and `neg_sampling_ratio`. As in PyG, a ratio wins."""
    try:
        return NegativeSampling("binary", ratio) if ratio else NegativeSampling.cast(given)
    except (TypeError, ValueError) as error:
        named = f"`neg_sampling_ratio` is {ratio!r}" if ratio else f"`neg_sampling` is {given!r:.80}"
        raise ValueError(
            f"{named}, but must ask for a positive amount of 'binary' or 'triplet' negatives, as "
            f"`dict(mode='triplet', amount=2)` does. {error}"
        ) from None


def pair_inputs(
    graph: AnyGraph,
    shape: Neighbourhood,
    index: Any,
    *,
    labels: Any,
    times: Any,
    input_id: Any,
    sampling: NegativeSampling | None,
    excludes_own_edges: bool,
) -> PairInputs:
    """From `edge_label_index`, `edge_label`, `edge_label_time` and their like."""
    edge_type, index = _typed_pairs(graph, index)
    listed = _listed_pairs(graph, edge_type, index)
    count = listed.num_edges
    values = {}
    if labels is not None:
        if isinstance(labels, Tensor) and labels.requires_grad:
            raise ValueError(
                "`edge_label` needs a gradient, which a batch would not give it. Pass `edge_label.detach()`, or index "
                "the labels with `batch.input_id`."
            )
        labels = _rows("edge_label", _by_name(listed, "edge_label", labels), count, "pair")
        values["edge_label"] = _beside_negatives(labels, sampling)
    if shape.time_attr is not None:
        times = seed_times(graph, shape.time_attr, _TIMES, _by_name(listed, _TIMES, times))
        if times.shape != (count,):
            raise ValueError(f"`{_TIMES}` has shape {list(times.shape)}, but needs one time for each of {count} pairs.")
        values[_TIMES] = times
    pairs = Pairs(GivenPairs(listed, values))
    negatives = Negatives()
    if sampling is not None:
        pairs = Pairs(pairs.graph, mode=sampling.mode.value, amount=math.ceil(sampling.amount))
        source, target = ends(edge_type)
        of_sources = _weights(graph, source, "src_weight", sampling.src_weight if sampling.is_binary() else None)
        negatives = Negatives(sampling.amount, (of_sources, _weights(graph, target, "dst_weight", sampling.dst_weight)))
    return PairInputs(
        graph,
        edge_type,
        pairs,
        time_name=None if shape.time_attr is None else _TIMES,
        own_edges=OwnEdgeTypes.of(graph, edge_type, shape.time_attr) if excludes_own_edges else None,
        negatives=negatives,
        names=None if input_id is None else _rows("input_id", input_id, count, "pair"),
    )


def followed(inputs: Inputs, graph: AnyGraph, shape: Neighbourhood) -> Inputs:
    """The same seeds in `graph`, whose attributes and edges may differ from those of their own."""
    inputs = replace(inputs, graph=graph)
    if isinstance(inputs, NodeInputs):
        return neighbour_options.with_times(inputs, "input_time", None, shape) if inputs.times is None else inputs
    if inputs.own_edges is None:
        return inputs
    now = OwnEdgeTypes.of(graph, inputs.edge_type, shape.time_attr)
    backward = tuple(dict.fromkeys(inputs.own_edges.backward + now.backward))
    return replace(inputs, own_edges=now._replace(backward=backward))


def _named_nodes(nodes: Graph, name: str) -> object:
    """A mask or a list of ids that the graph holds. A store has no other way to hand it over."""
    if nodes.tensor(name) is None:
        raise ValueError(f"`input_nodes` names {name!r}, but the nodes have only {sorted(nodes.attributes)}.")
    return splits.as_given(nodes, name)


def _typed_pairs(graph: AnyGraph, given: Any) -> tuple[EdgeKey, Any]:
    if not isinstance(graph, TypedGraph):
        return None, given
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(
            "In a typed graph `edge_label_index` must be an edge type, or a pair: the edge type, and the pairs."
        )
    name, index = (given, None) if all(isinstance(part, str) for part in given) else given
    name = tuple(name) if isinstance(name, list) else name
    if not isinstance(name, tuple) or len(name) not in (2, 3):
        return known_type(PAIRS, name, graph.relations), index
    for end in (name[0], name[-1]):
        known_type(PAIRS, end, graph.nodes)
    if len(name) == 3:
        return name, index
    between = [edge_type for edge_type in graph.relations if ends(edge_type) == name]
    return between[0] if len(between) == 1 else (name[0], "to", name[1]), index


def _listed_pairs(graph: AnyGraph, edge_type: EdgeKey, index: Any) -> Graph:
    """A graph whose edges are the pairs. They may be of a type that has no edges."""
    if index is not None and not isinstance(index, str):
        sources, targets = (node_sets(graph)[end].num_nodes for end in ends(edge_type))
        return pairs_graph(
            PAIRS, plain_on_host(index) if isinstance(index, Tensor) else index, None, (sources, targets)
        )
    edges = edge_sets(graph)[edge_type if edge_type is None else known_type(PAIRS, edge_type, edge_sets(graph))]
    if index is None:
        return edges
    held = {name: value for name, (kind, value, _) in edges.attributes.items() if kind is Kind.PAIRS}
    if index not in held:
        raise ValueError(f"`{PAIRS}` names {index!r}, but the graph's sets of pairs are {sorted(held)}.")
    return held[index]


def _by_name(pairs: Graph, option: str, given: Any) -> Any:
    """`given`, or the attribute of the pairs that it names, in their order."""
    if not isinstance(given, str):
        return given
    names = [name for name, each in pairs.attributes.items() if each.kind is Kind.EDGE]
    held = "edge_label" if given.endswith("edge_label") and given not in names else given  # without a split's prefix
    if held not in names:
        raise ValueError(f"`{option}` names {given!r}, but these pairs have only {sorted(names)}.")
    return pairs.take(held, pairs.edge_rows(pairs.edge_ids.argsort()))


def _rows(option: str, given: Any, count: int, unit: str) -> Tensor:
    values = host_tensor(given).detach()
    if values.shape[:1] != (count,):
        raise ValueError(f"`{option}` has shape {list(values.shape)}, but needs a row for each of {count} {unit}s.")
    return values


def _beside_negatives(labels: Tensor, sampling: NegativeSampling | None) -> Tensor:
    """As in PyG, labels that start at 0 move up by one, since 0 is that of a negative."""
    if sampling is None:
        return labels
    if sampling.is_triplet():
        raise ValueError(
            "'edge_label' needs to be undefined with 'triplet' negatives, whose batches have `src_index`, "
            "`dst_pos_index` and `dst_neg_index` in place of labels. Drop it, or use `neg_sampling='binary'`."
        )
    return labels + 1 if labels.numel() and labels.min() == 0 else labels


def _weights(graph: AnyGraph, node_type: NodeKey, name: str, given: Any) -> Tensor | None:
    """By slot."""
    if given is None:
        return None
    count = node_sets(graph)[node_type].num_nodes
    weights = _rows(name, host_tensor(given).reshape(-1), count, "node").double()
    if not (bool(((weights >= 0) & weights.isfinite()).all()) and weights.sum() > 0):
        raise ValueError(f"The `{name}` of `neg_sampling` must be finite and 0 or more, and not all 0.")
    return weights[ids_of(torch.arange(count, device="cpu"), count)]
