"""The ordinary PyG batch that a `LocalBatch` of one rank stands for, and the form that sharded batches share."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.batch.others import Others, guarded
from lightning_scalegnn.graph import Kind, NodeKey, StoreKey, TypedGraph, ends, offsets_name, stores
from lightning_scalegnn.graph.sample import SampleData
from lightning_scalegnn.sampling import LocalBatch, LocalSubgraph, Pairs, served
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.sparse import sparse_adjacency

Batch: TypeAlias = Data | HeteroData | tuple[Tensor, ...]  # a graph, or the windows of walks
Values: TypeAlias = dict[StoreKey, dict[str, object]]  # a batch's attributes, in the graph's order


def as_data(
    local: LocalBatch, values: Values, n_ids: Mapping[NodeKey, Tensor], num_seeds: Mapping[NodeKey, int]
) -> Data | HeteroData:
    graph = local.graph
    batch = SampleData()
    if isinstance(graph, TypedGraph):
        batch = HeteroData()
        is_sharded = any(isinstance(n_id, ShardedTensor) for n_id in n_ids.values())
        for name, value in graph.others.items():
            batch._global_store[name] = guarded(local, name, _copy_of(value), [], is_sharded)
    for key, attributes in values.items():
        store = store_of(batch, key)
        for name, value in attributes.items():
            store[name] = value
    for node_type, nodes in local.nodes.items():
        store = store_of(batch, node_type)
        if "num_nodes" in values[node_type]:
            store["num_nodes"] = nodes.partition.num_nodes
        if "n_id" not in store:
            store.n_id = n_ids[node_type]
        if local.has_seeds(node_type):
            store.batch_size = num_seeds[node_type]
    served.note(batch, local)
    return batch


def store_of(batch: Data | HeteroData, key: StoreKey) -> Data:
    return batch if key is None else batch[key]


def ordinary_batch(local: LocalBatch) -> Batch:
    """What `Data.subgraph` gives. It shares no memory with the graph."""
    if local.windows:
        return tuple(windows.ids for windows in local.windows)
    n_ids, node_rows = {}, {}
    for node_type, nodes in local.nodes.items():
        places = nodes.partition.places(torch.arange(nodes.partition.num_nodes))
        n_ids[node_type] = nodes.partition.own_ids[places]
        node_rows[node_type] = nodes.graph.node_rows(nodes.partition.own_slots[places])
    values = {key: _values(local, key, node_rows) for key in stores(local.graph)}
    for (edge_type, name), pairs in local.pairs.items():
        subgraph = local.subgraph_of(edge_type, pairs)
        rows, ids, index = subgraph.in_order()
        negatives = pairs.negatives(ids, subgraph.targets.num_nodes)
        values[edge_type] |= pairs.as_attributes(name, index, partial(pairs.graph.take, rows=rows), negatives)
    for key, extras in local.extras.items():
        values[key] |= {
            name: local.edges[key].edge_ids_in_order() if over == "edges" else _copy_of(value)
            for name, (value, over, *_) in extras.items()
        }
    masks = {node_type: values[node_type].get(local.seeds or "") for node_type in n_ids}
    num_seeds = {key: int(mask.sum()) if isinstance(mask, Tensor) else len(n_ids[key]) for key, mask in masks.items()}
    return as_data(local, values, n_ids, num_seeds)


def _copy_of(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _adjacency(subgraph: LocalSubgraph) -> Tensor:
    graph, (rows, _, edge_index) = subgraph.graph, subgraph.in_order()
    shape = subgraph.targets.num_nodes, subgraph.sources.num_nodes
    return sparse_adjacency(edge_index, graph.take("adj_t", rows), shape, graph.sparse_layout)


def _values(local: LocalBatch, key: StoreKey, node_rows: Mapping[NodeKey, Tensor]) -> dict[str, object]:
    graph, rows = stores(local.graph)[key], node_rows[ends(key)[1]]
    if key in local.edges:
        edge_rows, _, edge_index = local.edges[key].in_order()
    others = Others(local, key, graph, _copy_of, len(edge_rows) if key in local.edges else None)
    values: dict[str, object] = {}
    for name, (kind, value, _) in graph.attributes.items():
        if (refused := others.refused(name)) is not None:
            values[name] = refused
        elif kind is Kind.EDGE_INDEX:
            values[name] = edge_index
        elif kind is Kind.ADJACENCY:
            values[name] = _adjacency(local.edges[key])
        elif kind is Kind.MATRIX:
            values[name] = _adjacency(local.subgraph_of(key, Pairs(value)))
        elif kind is Kind.LISTS:
            values[name], bounds = graph.take_lists(name, rows)
            values[offsets_name(name)] = bounds[:-1]
        elif kind is Kind.OTHER:
            values[name] = others.value(name, is_sharded=False)
        elif kind is not Kind.PAIRS:
            values[name] = graph.take(name, rows if kind is Kind.NODE else edge_rows)
    return values
