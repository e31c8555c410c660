"""What `HGTConv` runs on the fused tier: one dot-product attention over the nodes and edges of all types.

Its sources have a row for each pair of a node and an edge type that leaves it, with that type's key and value.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import HGTConv
from torch_geometric.typing import EdgeType

from lightning_scalegnn.layers.attention.convs import is_matrix
from lightning_scalegnn.layers.attention.neighbours import Neighbours
from lightning_scalegnn.layers.call import LayerCall
from lightning_scalegnn.layers.edges import Edges, as_sharded
from lightning_scalegnn.tensor import CacheKey, Layout, ShardedTensor, shard
from lightning_scalegnn.tensor.rules.registry import sharded
from lightning_scalegnn.utils.callsite import callsite
from scalegnn_kernels.attention import Operands, Settings

_JOINED = CacheKey[ShardedTensor]()


def attention(call: LayerCall) -> dict[str, Tensor] | None:
    layer, features, edges = call.layer, call.arguments["x_dict"], call.arguments["edge_index_dict"]
    _require_order(layer, [edge_type for edge_type in edges if edge_type in layer.edge_types_map])
    if not _is_usual(layer, features, edges):
        return None
    heads, width = layer.heads, layer.out_channels
    keys, queries, values = {}, {}, {}
    for node_type, rows in layer.kqv_lin(features).items():
        rows = rows if isinstance(rows, ShardedTensor) else shard(rows, call.like.block_distributed(len(rows)))
        keys[node_type], queries[node_type], values[node_type] = rows.unflatten(1, (3, heads, -1)).unbind(1)

    def by_edge_type(tables: dict[str, Tensor], weights: Tensor, are_keys: bool) -> ShardedTensor:
        weights, parts = weights.unflatten(0, (heads, -1)), []
        for edge_type in edges:
            weight = weights[:, layer.edge_types_map[edge_type]]
            weight = weight * layer.p_rel["__".join(edge_type)].view(heads, 1, 1) if are_keys else weight
            parts.append(torch.einsum("nhc,hcd->nhd", tables[edge_type[0]], weight))
        return sharded(torch.cat(parts))

    query = sharded(torch.cat(list(queries.values())))
    key, value = by_edge_type(keys, layer.k_rel.weight, True), by_edge_type(values, layer.v_rel.weight, False)
    edge_index = _joined(edges, {node_type: len(rows) for node_type, rows in queries.items()}, call.like)
    neighbours = Neighbours(Edges(edge_index, None, key.rows, query.rows))
    sums, _ = neighbours.attend(Operands(query, key, value), Settings(), dropped=False)

    layouts = {node_type: sharded(rows).rows for node_type, rows in queries.items()}
    pieces = sums.reshape(len(sums), width).to(value.dtype).split([rows.size for rows in layouts.values()])
    pairs = zip(layouts.items(), pieces, strict=True)
    hidden = {name: F.gelu(ShardedTensor(own, rows)) for (name, rows), own in pairs if name in layer.dst_node_types}
    outs = layer.out_lin(hidden)
    for node_type in hidden:
        if features[node_type].size(1) == width:
            gate = layer.skip[node_type].sigmoid()
            outs[node_type] = gate * outs[node_type] + (1 - gate) * features[node_type]
    return {node_type: outs[node_type] for node_type in hidden}


def _is_usual(layer: HGTConv, features: dict[str, Tensor], edges: dict[EdgeType, Tensor]) -> bool:
    def fits(edge_type: EdgeType, index: object) -> bool:
        is_known = edge_type in layer.edge_types_map and {edge_type[0], edge_type[-1]} <= features.keys()
        is_dense = isinstance(index, Tensor) and (index.layout, index.dtype) == (torch.strided, torch.long)
        return is_known and is_dense and index.shape[:-1] == (2,) and getattr(index, "row_dim", 1) == 1  # type: ignore[attr-defined]

    return bool(edges) and all(map(is_matrix, features.values())) and all(map(fits, edges, edges.values()))


def _require_order(layer: HGTConv, edge_types: list[EdgeType]) -> None:
    if edge_types != (ordered := sorted(edge_types, key=layer.edge_types_map.__getitem__)):
        raise ValueError(
            f"At {callsite()}, HGTConv gets the edge types {edge_types}, but its metadata has the order {ordered}. "
            "PyG then mixes up their weights. Pass them in that order: "
            "`{key: edge_index_dict[key] for key in conv.edge_types if key in edge_index_dict}`."
        )


def _joined(edges: dict[EdgeType, Tensor], counts: dict[str, int], like: Layout) -> ShardedTensor:
    parts = [as_sharded(edge_index, like) for edge_index in edges.values()]
    starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    sources = accumulate((counts[edge_type[0]] for edge_type in edges), initial=0)
    offsets = tuple(zip(sources, (starts[edge_type[-1]] for edge_type in edges), strict=False))

    def join() -> ShardedTensor:
        pairs = zip(parts, offsets, strict=True)
        return sharded(torch.cat([torch.stack([part[0] + up[0], part[1] + up[1]]) for part, up in pairs], 1))

    return parts[0].remember(_JOINED, join, offsets, *(part.current_cache() for part in parts[1:]))
