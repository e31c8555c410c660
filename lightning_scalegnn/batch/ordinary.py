"""The ordinary PyG batch that a `LocalBatch` of one rank stands for, and the form that sharded batches share."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.batch.others import Others, guarded
from lightning_scalegnn.graph import Kind, NodeKey, StoreKey, TypedGraph, ends, offsets_name, stores
from lightning_scalegnn.graph.sample import SampleData
from lightning_scalegnn.graph.values import AddOnLayout
from lightning_scalegnn.sampling import LocalBatch, LocalSubgraph, Pairs, served
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.sparse import sparse_adjacency
from lightning_scalegnn.utils.device import upload

Batch: TypeAlias = Data | HeteroData | tuple[Tensor, ...]  # a graph, or the windows of walks
Values: TypeAlias = dict[StoreKey, dict[str, object]]  # a batch's attributes, in the graph's order
Originals: TypeAlias = Mapping[StoreKey, Mapping[str, Tensor]]  # some of the user's own tensors


def as_data(
    local: LocalBatch, values: Values, n_ids: Mapping[NodeKey, Tensor], num_seeds: Mapping[NodeKey, int]
) -> Data | HeteroData:
    """The batch with these attributes, and with each type's `n_id` and perhaps `batch_size`."""
    graph = local.graph
    if isinstance(graph, TypedGraph):
        batch = HeteroData()
        is_sharded = any(isinstance(n_id, ShardedTensor) for n_id in n_ids.values())
        for name, value in graph.others.items():
            batch._global_store[name] = guarded(local, name, _copy_of(value), [], is_sharded)
    else:
        batch = SampleData()
    for key, attributes in values.items():
        # A new store has no caches, which is all that its `__setitem__` would see to, in four calls for each value.
        store = batch._store._mapping if key is None else batch[key]._mapping
        for name, value in attributes.items():
            if value is not None:
                store[name] = value
        if isinstance(key, tuple) or key not in local.nodes:
            continue
        if "num_nodes" in attributes:
            store["num_nodes"] = local.nodes[key].partition.num_nodes
        store.setdefault("n_id", n_ids[key])
        if local.seeds is not None and local.has_seeds(key):
            store["batch_size"] = num_seeds[key]
    served.note(batch, local)
    return batch


def store_of(batch: Data | HeteroData, key: StoreKey) -> Data:
    return batch if key is None else batch[key]


def ordinary_batch(local: LocalBatch, originals: Originals | None = None) -> Batch:
    """What `Data.subgraph` gives. It shares no memory with the graph.

    Args:
        originals: The attributes that are to be read from these, and so keep their device and their gradient.
    """
    if local.windows:
        return tuple(windows.ids for windows in local.windows)
    n_ids, node_rows = {}, {}
    for node_type, nodes in local.nodes.items():
        places = nodes.partition.places(torch.arange(nodes.partition.num_nodes))
        n_ids[node_type] = nodes.partition.own_ids[places]
        node_rows[node_type] = nodes.graph.node_rows(nodes.partition.own_slots[places])
    values = {key: _values(local, key, node_rows, (originals or {}).get(key, {})) for key in stores(local.graph)}
    for (edge_type, name), pairs in local.pairs.items():
        subgraph = local.subgraph_of(edge_type, pairs)
        rows, ids, index = subgraph.in_order()
        negatives = pairs.negatives(ids, subgraph.targets.num_nodes)
        values[edge_type] |= pairs.as_attributes(name, index, partial(pairs.graph.take, rows=rows), negatives)
    for key, extras in local.extras.items():
        own = values.setdefault(key, {})  # Pairs may be of a type that the graph lacks.
        own |= {
            name: local.edges[key].edge_ids_in_order() if over == "edges" else _copy_of(value)
            for name, (value, over, *_) in extras.items()
        }
    masks = {node_type: values[node_type].get(local.seeds or "") for node_type in n_ids}
    num_seeds = {key: int(mask.sum()) if isinstance(mask, Tensor) else len(n_ids[key]) for key, mask in masks.items()}
    return as_data(local, values, n_ids, num_seeds)


def _copy_of(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _adjacency(subgraph: LocalSubgraph) -> Tensor | SparseTensor:
    graph, (rows, _, edge_index) = subgraph.graph, subgraph.in_order()
    shape = subgraph.targets.num_nodes, subgraph.sources.num_nodes
    if isinstance(graph.sparse_layout, AddOnLayout):
        if not subgraph.keeps_order:  # Its own sort would put repeated entries in any order.
            order = (edge_index[1] * shape[1] + edge_index[0]).argsort(stable=True)
            edge_index = edge_index[:, order]
            rows = rows[order]
        value = graph.take("adj_t", rows) if graph.sparse_layout is AddOnLayout.WITH_VALUES else None
        return SparseTensor(row=edge_index[1], col=edge_index[0], value=value, sparse_sizes=shape, is_sorted=True)
    return sparse_adjacency(edge_index, graph.take("adj_t", rows), shape, graph.sparse_layout)


def _values(
    local: LocalBatch, key: StoreKey, node_rows: Mapping[NodeKey, Tensor], originals: Mapping[str, Tensor]
) -> dict[str, object]:
    graph, rows = stores(local.graph)[key], node_rows[ends(key)[1]]
    if key in local.edges:
        edge_rows, _, edge_index = local.edges[key].in_order()
    others = Others(local, key, graph, _copy_of, len(edge_rows) if key in local.edges else None)
    values: dict[str, object] = {}
    for name, (kind, value, dim) in graph.attributes.items():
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
        elif kind is Kind.OTHER and name in originals and originals[name].requires_grad:
            values[name] = originals[name]
        elif kind is Kind.OTHER:
            values[name] = others.value(name, is_sharded=False)
        elif kind in (Kind.NODE, Kind.EDGE) and name in originals and isinstance(value, Tensor):
            taken = rows if kind is Kind.NODE else edge_rows
            values[name] = originals[name].index_select(dim, upload(taken, originals[name].device))
        elif kind is not Kind.PAIRS:
            values[name] = graph.take(name, rows if kind is Kind.NODE else edge_rows)
    return values
