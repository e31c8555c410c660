"""From the DataModule's options to samplers of neighbourhoods. An option that cannot work is refused by name."""

import operator
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, Literal, Protocol, TypeAlias, get_args

import torch
from torch import Tensor

from lightning_scalegnn.graph import (
    AnyGraph,
    EdgeKey,
    EdgeType,
    Graph,
    Kind,
    NodeKey,
    TypedGraph,
    edge_sets,
    known_type,
    node_sets,
    splits,
    stores,
)
from lightning_scalegnn.graph.attributes import pair_suffix
from lightning_scalegnn.graph.ownership import ids_of
from lightning_scalegnn.graph.validation import as_mask, host_tensor
from lightning_scalegnn.graph.values import AddOnLayout
from lightning_scalegnn.sampling.expansion import Neighbourhood, SubgraphType
from lightning_scalegnn.sampling.links import Pairs
from lightning_scalegnn.sampling.own_edges import OwnEdgeTypes
from lightning_scalegnn.sampling.relations import column_of, derived, times_name
from lightning_scalegnn.sampling.reshaping import partners
from lightning_scalegnn.sampling.seeds import NodeInputs, PairInputs
from lightning_scalegnn.sampling.times import check_own_times, check_pair_times, check_times, seed_times

FanOuts: TypeAlias = Sequence[int] | Mapping[str | EdgeType, Sequence[int]]
WHOLE_GRAPH = "all"  # as `eval_num_neighbors`
_MOST = 1 << 62  # No node has more neighbours.
_RUN = 1 << 24  # A store's weights are read in runs.


class NeighbourOptions(Protocol):
    num_neighbors: FanOuts | None
    shared_neighbors: bool
    disjoint: bool
    time_attr: str | None
    temporal_strategy: Literal["uniform", "last"]
    weight_attr: str | None
    replace: bool
    subgraph_type: Any  # one of `SubgraphType`, or of PyG's enum


def neighbourhood(graph: AnyGraph, option: str, options: NeighbourOptions) -> Neighbourhood:
    """`option` names the fan-outs."""
    return shaped(graph, fan_outs_of(graph, option, getattr(options, option)), options)


def shaped(graph: AnyGraph, fan_outs: Mapping[EdgeKey, tuple[int, ...]], options: NeighbourOptions) -> Neighbourhood:
    """The same, for fan-outs that have been checked."""
    time_attr = options.time_attr
    if options.temporal_strategy not in ("uniform", "last"):
        raise ValueError(f"`temporal_strategy` is {options.temporal_strategy!r}, but must be 'uniform' or 'last'.")
    takes_latest = options.temporal_strategy == "last"
    if takes_latest and time_attr is None:
        raise ValueError("`temporal_strategy='last'` takes the latest neighbours, so it needs a `time_attr`. Pass one.")
    if takes_latest and options.weight_attr is not None:
        raise ValueError("`temporal_strategy='last'` draws nothing, so `weight_attr` would do nothing. Drop one.")
    if time_attr is not None:
        _columns(graph, "time_attr", _spelling(graph, time_attr), (Kind.NODE, Kind.EDGE), "node or edge")
    if options.weight_attr is not None:
        _check_weights(graph, options.weight_attr)
    shape = Neighbourhood(
        fan_outs,
        num_hops=len(next(iter(fan_outs.values()), ())),
        is_shared=bool(options.shared_neighbors) and not options.replace,
        is_disjoint=bool(options.disjoint) or time_attr is not None,
        time_attr=time_attr,
        takes_latest=takes_latest,
        weight_attr=options.weight_attr,
        replaces=bool(options.replace),
        subgraph_type=subgraph_type(options.subgraph_type),
    )
    if time_attr is not None:
        check_times(graph, shape)
    if shape.subgraph_type == "induced" and shape.is_disjoint:
        cause = "disjoint" if time_attr is None else "time_attr"
        raise ValueError(
            f"`subgraph_type='induced'` takes every edge between a batch's nodes, and `{cause}` gives each seed a "
            "subgraph of its own. Drop one."
        )
    if any(isinstance(edges.sparse_layout, AddOnLayout) for edges in edge_sets(graph).values()):
        raise TypeError(
            "`adj_t` is a `torch_sparse.SparseTensor`, whose order of entries a neighbourhood does not keep. Use "
            "`ToSparseTensor(layout=torch.sparse_csr)`, or give the graph an `edge_index`."
        )
    if shape.replaces and any("adj_t" in edges.attributes for edges in edge_sets(graph).values()):
        raise ValueError(
            "`replace=True` may draw an edge twice, which a sparse `adj_t` cannot hold. Give the graph an `edge_index` "
            "instead."
        )
    if shape.subgraph_type == "bidirectional" and isinstance(graph, TypedGraph):
        _check_partners(graph)
    return shape


def subgraph_type(given: Any) -> SubgraphType:
    name = getattr(given, "value", given)
    if name not in get_args(SubgraphType):
        raise ValueError(f"`subgraph_type` is {given!r}, but must be 'directional', 'bidirectional' or 'induced'.")
    return name


def _check_partners(graph: TypedGraph) -> None:
    paired = partners(graph.relations)
    for edge_type, edges in graph.relations.items():
        if edge_type in paired and "adj_t" in edges.attributes:
            raise ValueError(
                f"`subgraph_type='bidirectional'` adds edges to {edge_type} that have no entry in its `adj_t`. Give "
                "that type an `edge_index` instead."
            )
        if edge_type not in paired and not edge_type[1].startswith("rev_"):
            source, name, target = edge_type
            warnings.warn(
                f"`subgraph_type='bidirectional'` leaves {edge_type} as it is sampled, since no single edge type leads "
                f"back. To change that, add {(target, f'rev_{name}', source)}, as `ToUndirected` does.",
                stacklevel=2,
            )


def fan_outs_of(graph: AnyGraph, option: str, given: FanOuts) -> dict[EdgeKey, tuple[int, ...]]:
    types = edge_sets(graph)
    if not types:
        raise ValueError(
            f"`{option}` samples along edges, but the graph has no edge type. Add one, or drop the option."
        )
    if not isinstance(given, Mapping):
        return dict.fromkeys(types, _hops(option, given))
    by_type = {known_type(option, name, types): _hops(f"{option}[{name!r}]", hops) for name, hops in given.items()}
    if len(by_type) < len(given):
        raise ValueError(f"`{option}` names an edge type twice, among {list(given)}. Keep one list for each.")
    if missing := [edge_type for edge_type in types if edge_type not in by_type]:
        raise ValueError(
            f"`{option}` leaves out the edge type {missing[0]!r}. Give it zeros if it is not to be sampled."
        )
    if len({len(hops) for hops in by_type.values()}) > 1:
        lengths = ", ".join(f"{len(hops)} for {edge_type!r}" for edge_type, hops in by_type.items())
        raise ValueError(f"`{option}` has lists of different lengths: {lengths}. Pad the shorter ones with zeros.")
    return {edge_type: by_type[edge_type] for edge_type in types}


def _hops(name: str, given: Any) -> tuple[int, ...]:
    try:
        if isinstance(given, Set) or any(isinstance(hop, bool) for hop in given):
            raise TypeError
        hops = tuple(min(operator.index(hop), _MOST) for hop in given)
    except TypeError:
        raise TypeError(
            f"`{name}` is {given!r}, but must list a whole number for each hop, such as [15, 10]."
        ) from None
    if not hops or min(hops) < -1:
        raise ValueError(
            f"`{name}` is {given!r}, but needs at least one hop, each of 0 or more neighbours, or -1 for all."
        )
    return hops


def _columns(graph: AnyGraph, option: str, name: str, kinds: Sequence[Kind], units: str) -> list[tuple[Graph, Kind]]:
    """The types that have this attribute."""
    found = []
    for key, each in stores(graph).items():
        if (attribute := each.attributes.get(name)) is not None:
            value = attribute.value
            if attribute.kind not in kinds or not isinstance(value, Tensor) or value.shape[1:].numel() != 1:
                has = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
                raise ValueError(
                    f"`{option}={name!r}` must name a tensor with one number for each {units}, but `{name}`"
                    f"{f' of {key!r}' if key else ''} {has}."
                )
            found.append((each, attribute.kind))
    if not found:
        names = sorted(
            {own for each in stores(graph).values() for own, a in each.attributes.items() if a.kind in kinds}
        )
        raise ValueError(f"`{option}` is {name!r}, but the graph has no such attribute. It has {names}.")
    return found


def _spelling(graph: AnyGraph, time_attr: str) -> str:
    """The graph may have only a name that stands for it, as `edge_time` does for `time`."""
    if any(time_attr in each.attributes for each in stores(graph).values()):
        return time_attr
    names = (times_name(each, time_attr, kind) for each in stores(graph).values() for kind in (Kind.NODE, Kind.EDGE))
    return next(filter(None, names), time_attr)


def _check_weights(graph: AnyGraph, name: str) -> None:
    def first_wrong(weights: Tensor) -> list[float]:
        runs = (run[~((run >= 0) & run.isfinite())] for run in weights.reshape(-1).split(_RUN))
        return next((run[:1].tolist() for run in runs if len(run)), [])

    for each, _ in _columns(graph, "weight_attr", name, (Kind.EDGE,), "edge"):
        if wrong := derived(each, "wrong", name, lambda each=each: first_wrong(each.attributes[name].value)):  # type: ignore[misc]
            raise ValueError(f"`weight_attr={name!r}` holds {wrong[0]}, but weights must be finite and 0 or more.")


def split_type(graph: AnyGraph, split: str) -> list[NodeKey]:
    """The node types that have this split."""
    return [node_type for node_type, nodes in node_sets(graph).items() if splits.split_name(nodes.attributes, split)]


def node_inputs(
    graph: AnyGraph, split: str, given: Any, times: Any, shape: Neighbourhood | None, default: NodeInputs | None = None
) -> NodeInputs:
    """`given` and `times` are the options `input_<split>_nodes` and `input_<split>_time`.

    Args:
        shape: `None` for the whole graph.
        default: For a graph without this split.
    """
    option = f"input_{split}_nodes"
    if given is None and default is not None and not split_type(graph, split):
        inputs = default
    else:
        node_type, option, nodes = _own_split(graph, split) if given is None else typed_nodes(graph, option, given)
        inputs = listed_nodes(graph, node_type, option, nodes)
    if split == "train" and inputs.ids is None:
        inputs = _without_held_out(inputs)  # If none is left, the graph may still be scored, so only training fails.
    elif len(inputs) == 0:
        raise ValueError(f"There is no {split} node to start from. Pass some as `input_{split}_nodes`.")
    may_repeat = shape is not None and shape.is_disjoint
    if inputs.are_listed and not may_repeat and inputs.ids is not None and len(inputs.ids.unique()) < len(inputs):
        raise ValueError(f"`{option}` lists a node twice, which needs a `time_attr`. List each node once.")
    return inputs if shape is None else with_times(inputs, f"input_{split}_time", times, shape)


def with_times(inputs: NodeInputs, option: str, times: Any, shape: Neighbourhood) -> NodeInputs:
    """`times` is the value of `option`. Without any, the seeds need times of their own."""
    if shape.time_attr is None:
        return inputs
    graph = inputs.graph
    if times is None:
        if (name := times_name(inputs.nodes, shape.time_attr, Kind.NODE)) is None:
            raise ValueError(f"The seeds have no `{shape.time_attr}` of their own. Pass their times as `{option}`.")
        check_own_times(graph, shape.time_attr, inputs.nodes, name, option)
        return inputs
    times = seed_times(graph, shape.time_attr, option, times)
    if times.shape != (len(inputs),):
        raise ValueError(
            f"`{option}` has shape {list(times.shape)}, but needs one time for each of {len(inputs)} seeds."
        )
    return replace(inputs, times=times)


def _without_held_out(inputs: NodeInputs) -> NodeInputs:
    """All nodes of a type, apart from those for validation and test."""
    nodes, mask = inputs.nodes, splits.not_held_out(inputs.nodes)
    if mask is None:
        return inputs
    ids = ids_of(nodes.slots_where(mask), nodes.num_nodes).sort().values
    return NodeInputs(inputs.graph, inputs.node_type, ids)


def typed_nodes(graph: AnyGraph, option: str, given: Any) -> tuple[NodeKey, str, object]:
    if not isinstance(graph, TypedGraph):
        return None, option, given
    given = (given, None) if isinstance(given, str) else given
    if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)):
        raise TypeError(f"In a typed graph `{option}` must be a pair: the node type, and the nodes.")
    return known_type(option, given[0], graph.nodes), option, given[1]


def _own_split(graph: AnyGraph, split: str) -> tuple[NodeKey, str, object]:
    """The seeds' type, the name of the attribute that holds them, and its value."""
    if len(types := split_type(graph, split)) != 1:
        found = f"the types {types} each have a" if types else "the graph has no"
        raise ValueError(f"Neighbourhoods need seeds, but {found} `{split}_mask`. Pass `input_{split}_nodes`.")
    nodes = node_sets(graph)[types[0]]
    name = splits.given_name(nodes, split)
    assert name is not None
    return types[0], name, splits.as_given(nodes, name)


def listed_nodes(graph: AnyGraph, node_type: NodeKey, option: str, given: object) -> NodeInputs:
    if given is None:
        return NodeInputs(graph, node_type, None)
    mask, values = as_mask(option, given, node_sets(graph)[node_type].num_nodes), host_tensor(given)
    if mask.ndim > 1:
        raise ValueError(f"The seeds' mask has shape {list(mask.shape)}. Make `{option}` one of its columns.")
    if values.dtype == torch.bool:
        return NodeInputs(graph, node_type, mask.nonzero()[:, 0])
    return NodeInputs(graph, node_type, values.to(torch.long, copy=True).reshape(-1), are_listed=True)


def pair_inputs(
    graph: AnyGraph, split: str, edge_type: EdgeKey, pairs: Pairs, shape: Neighbourhood, hides_own_edges: bool
) -> PairInputs:
    """`hides_own_edges` applies in time. Without it, a pair may sample its own edge, as in PyG."""
    if shape.time_attr is None:
        return PairInputs(graph, edge_type, pairs, None)
    names = [name for name in pairs.graph.attributes if pair_suffix(name) == "time"]
    names.append(times_name(pairs.graph, shape.time_attr, Kind.EDGE) or shape.time_attr)
    name = next((name for name in names if column_of(pairs.graph, name, Kind.EDGE) is not None), None)
    if name is None:
        raise ValueError(f"With `time_attr`, the {split} pairs need times. Give them an `edge_label_time`.")
    check_pair_times(graph, shape.time_attr, pairs.graph, name)
    own_edges = OwnEdgeTypes.of(graph, edge_type, shape.time_attr) if hides_own_edges else None
    return PairInputs(graph, edge_type, pairs, name, own_edges)
