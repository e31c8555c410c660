"""Makes a `LocalBatch` on a device. The host waits once, for all of its sizes.

On a grid, cutting needs each rank's number of nodes first. So those are read a step early, with the sample before.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import even_bounds
from lightning_scalegnn.graph import Graph, NodeKey, StoreKey, ends
from lightning_scalegnn.sampling.device_partition import DevicePartition, drawn_slots
from lightning_scalegnn.sampling.device_subgraph import DeviceSubgraph, Sizing
from lightning_scalegnn.sampling.local_batch import GridRank, LocalNodes, NodeValues
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.sampling.subset import Listed, Population, Subset
from lightning_scalegnn.utils.device import read_together
from scalegnn_kernels.masks import TakenMasks, packed, take_masks


class DeviceShare(NamedTuple):
    """A rank's share of a sample that was drawn on its device."""

    nodes: dict[NodeKey, LocalNodes]
    edges: dict[StoreKey, LocalSubgraph]
    masks: dict[NodeKey, NodeValues]
    made: list[Tensor]  # on the current stream. The step will use them on its own.


def cut(
    partitions: Mapping[NodeKey, tuple[Graph, NodePartition]],
    edge_sets: Mapping[StoreKey, Graph],
    following: Mapping[NodeKey, Subset | None],
    seeds: str | None,
    rank: GridRank,
) -> DeviceShare:
    """Draw a sample's nodes and cut its blocks. A block that the device has no room for is left to the host.

    Args:
        following: The nodes of the sample that will probably be asked for next.
    """
    residence, size = rank.residence, int(np.prod(rank.axes))
    assert residence is not None
    drawn = residence.drawn_ahead.pop(rank.trains, {})
    placed = {}
    for node_type, (graph, host) in partitions.items():
        slots, counts = drawn.get(_name(graph, host.subset)) or (
            drawn_slots(host.subset, graph.num_nodes, residence),
            None,
        )
        if size == 1 or host.subset is None or isinstance(host.subset, Listed):
            counts = [len(slots)] if size == 1 else host.counts
        counts = counts or np.diff(_bounds(slots, graph, size, residence).tolist()).tolist()
        placed[node_type] = DevicePartition(host, slots, counts, partial(_are_seeds, graph, seeds, residence))
    edges: dict[StoreKey, LocalSubgraph] = {}
    for key, graph in edge_sets.items():  # They come first, as no bytes on the device save the host more work.
        sources, targets = (placed[node_type] for node_type in ends(key))
        if (resident := residence.block(graph, targets, sources)) is None:
            edges[key] = LocalSubgraph(graph, targets.on_host, sources.on_host)
        else:
            edges[key] = DeviceSubgraph(graph, targets, sources, resident, residence)
    nodes = {key: LocalNodes(graph, placed[key], residence=residence) for key, (graph, _) in partitions.items()}
    cuts = [subgraph for subgraph in edges.values() if isinstance(subgraph, DeviceSubgraph)]
    sizings = [subgraph.cut(rank.trains) for subgraph in cuts]
    taken = {key: _split_masks(each, residence) for key, each in nodes.items()}
    masks = {key: dict(zip(each.split_masks, taken[key].masks, strict=True)) for key, each in nodes.items()}
    mask_counts: dict[NodeKey, dict[str, int]] = {key: {} for key in nodes}
    for key, each in nodes.items():
        sizings.append(_count(each, placed[key], taken[key].counts, mask_counts[key], rank.table_owners, residence))
    for node_type, subset in following.items() if size > 1 else ():
        if subset is not None and not isinstance(subset, Listed):
            sizings.append(_draw_ahead(partitions[node_type][0], subset, size, rank.trains, residence))
    _run_together(sizings)

    made = [*(each.all_slots for each in placed.values()), *(tensor for subgraph in cuts for tensor in subgraph.made)]
    made += [each.own_ids for each in placed.values()]
    return DeviceShare(nodes, edges, {key: NodeValues(masks[key], mask_counts[key]) for key in nodes}, made)


def _name(graph: Graph, subset: Subset | None) -> Hashable:
    """Equal for the same draws. The residence holds each population that lists its members, so its id is its own."""
    draws = () if subset is None or isinstance(subset, Listed) else subset.draws
    return graph, *((type(d.population) is Population or id(d.population), d.key, d.start, d.count) for d in draws)


def _draw_ahead(graph: Graph, subset: Subset, size: int, trains: bool, residence: Residence) -> Sizing:
    slots = drawn_slots(subset, graph.num_nodes, residence)
    (bounds,) = yield [_bounds(slots, graph, size, residence)]
    residence.drawn_ahead.setdefault(trains, {})[_name(graph, subset)] = slots, np.diff(bounds).tolist()


def _split_masks(nodes: LocalNodes, residence: Residence) -> TakenMasks:
    graph = nodes.graph
    names = nodes.split_masks
    slots = nodes.partition.own_slots
    if not names:
        return TakenMasks([], slots[:0])
    whole = nodes.partition.own_range

    def move_in() -> Tensor:
        rows = graph.node_rows(torch.arange(whole.start, whole.stop, device="cpu"))
        return residence.uploaded(packed([graph.take(name, rows) for name in names]))

    version = hash(tuple(map(graph.version_of, names)))
    bits = residence.whole(("masks", whole), "the masks", len(whole), move_in, version, owner=graph)
    if bits is not None:
        return take_masks(bits, slots, whole.start, len(names))
    masks = [nodes.values(name) for name in names]
    return TakenMasks(masks, torch.stack(masks, 1).sum(0, keepdim=True))


def _count(
    nodes: LocalNodes,
    partition: DevicePartition,
    selected: Tensor,
    mask_counts: dict[str, int],
    table_owners: int,
    residence: Residence,
) -> Sizing:
    """Add up what each mask has `selected` in `mask_counts`, and count the nodes of each owner of a table's rows."""
    own = partition.own_slots
    owned = _bounds(own, nodes.graph, table_owners, residence) if table_owners else own[:0]
    counts, bounds = yield [selected.view(-1), owned]
    names = nodes.split_masks
    mask_counts.update({name: sum(counts[number :: len(names)]) for number, name in enumerate(names)})
    partition.owned_among[table_owners] = np.diff(bounds).tolist()


def _bounds(slots: Tensor, graph: Graph, owners: int, residence: Residence) -> Tensor:
    """Where, among ascending `slots`, those of each of so many owners start."""
    firsts = even_bounds(graph.num_nodes, owners)
    return torch.searchsorted(slots, residence.once(tuple(firsts), lambda: slots.new_tensor(firsts)))


def _are_seeds(graph: Graph, mask: str | None, residence: Residence, nodes: DevicePartition, own: bool) -> Tensor:
    assert mask is not None
    if own:
        return residence.rows(graph, mask, nodes.own_range).take(nodes.own_slots, lambda: nodes.on_host.own_slots)
    return residence.rows(graph, mask, range(graph.num_nodes)).take(nodes.all_slots, lambda: nodes.on_host.all_slots)


def _run_together(sizings: Sequence[Sizing]) -> None:
    asked = [next(sizing) for sizing in sizings]
    answers = iter(read_together([vector for vectors in asked for vector in vectors]))
    for sizing, vectors in zip(sizings, asked, strict=True):
        with suppress(StopIteration):
            sizing.send(list(islice(answers, len(vectors))))
