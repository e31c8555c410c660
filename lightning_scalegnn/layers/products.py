"""Lowers the layers that sum or average their neighbours' rows, or take their extremes, to an op on the block."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import APPNP, GCNConv, MessagePassing, SAGEConv
from torch_geometric.nn.aggr import MaxAggregation
from torch_geometric.utils import is_torch_sparse_tensor

from lightning_scalegnn.layers import catalogue, fused
from lightning_scalegnn.layers.call import LayerCall
from lightning_scalegnn.layers.edges import Edges, Pair, edges_of_call
from lightning_scalegnn.layers.sparse import as_sharded_adjacency, edges_of
from lightning_scalegnn.ops.extremes import Extreme
from lightning_scalegnn.tensor.sparse_rows import ShardedSparse


def weighted_sum(call: LayerCall) -> Tensor | None:
    """`propagate`."""
    if (matrix := _operator(call)) is None:
        return None
    x = _pair(call.arguments["x"])[0]
    assert x is not None
    return matrix(x, call.layer.node_dim % x.ndim)


def extremes(call: LayerCall) -> Tensor | None:
    """`propagate`."""
    layer = call.layer
    if call.like.executor.recomputes or call.arguments.get(catalogue.weight_argument(layer) or "") is not None:
        return None
    if (found := _sources_and_edges(call)) is None:
        return None
    x, edges = found
    which: Extreme = "amax" if isinstance(layer.aggr_module, MaxAggregation) else "amin"
    return fused.extremes_of(x, layer.node_dim % x.ndim, edges, which, layer.flow == "target_to_source")


def neighbours_and_root(call: LayerCall) -> Tensor | None:
    """SAGEConv and GraphConv, with the sum on the narrower side of the neighbours' weight."""
    layer, x, edge_index = call.layer, call.arguments["x"], call.arguments["edge_index"]
    is_sage = isinstance(layer, SAGEConv)
    neighbours = layer.lin_l if is_sage else layer.lin_rel
    if not catalogue.is_plain_linear(neighbours, x):
        return None
    if not isinstance(edge_index, Tensor) or is_torch_sparse_tensor(edge_index):
        return None
    if (matrix := _operator(call)) is None:
        return None
    out = F.linear(matrix(x), neighbours.weight) if _is_float16(x) else matrix.linear(x, neighbours.weight)
    if torch.is_autocast_enabled(out.device.type) and out.dtype == torch.float32:
        out = out.to(torch.get_autocast_dtype(out.device.type))  # In PyG the linear layer comes last.
    out = out if neighbours.bias is None else out + neighbours.bias.to(out.dtype)
    if not is_sage:
        return out + layer.lin_root(x)
    out = out + layer.lin_r(x) if layer.root_weight else out
    return F.normalize(out, dim=-1) if layer.normalize else out


def normalised(call: LayerCall) -> object:
    """`gcn_norm` on the block itself, which spares the per-edge tensors that PyG's version makes."""
    layer, x = call.layer, call.arguments["x"]
    if (matrix := _normalised_operator(call)) is None:
        return None
    is_dense_gcn = _is_gcn(layer) and x.layout == torch.strided
    if not (is_dense_gcn and catalogue.is_plain_linear(layer.lin, x) and layer.lin.bias is None):
        return call.plain(**call.arguments | {"edge_index": matrix, "edge_weight": None})
    out = matrix(F.linear(x, layer.lin.weight)) if _is_float16(x) else matrix.linear(x, layer.lin.weight)
    if layer.bias is not None:
        return out + layer.bias
    return out.to(torch.promote_types(out.dtype, matrix.dtype or out.dtype))  # They differ under autocast.


def _is_float16(x: Tensor) -> bool:
    """Whether a linear layer on `x` runs in float16. It then keeps PyG's place, where the other might overflow."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type) == torch.float16
    return x.dtype == torch.float16


def _normalised_operator(call: LayerCall) -> fused.Operator | None:
    layer, x, edge_index = call.layer, call.arguments["x"], call.arguments["edge_index"]
    drops_edges = isinstance(layer, APPNP) and layer.dropout > 0 and layer.training
    if drops_edges or not (isinstance(x, Tensor) and isinstance(edge_index, Tensor)):
        return None
    becomes_dense = isinstance(x, ShardedSparse) and x.ndim == 2 and _is_gcn(layer)  # Its weight comes first.
    if not (becomes_dense or _is_product(layer, x)):
        return None
    is_sparse, backwards = is_torch_sparse_tensor(edge_index), layer.flow == "target_to_source"
    edges: Edges | None = None
    if not is_sparse:
        edges = edges_of_call(layer, call.like, edge_index, call.arguments.get("edge_weight"), (x, x), None)
    elif not backwards and edge_index.ndim == 2:
        edges = edges_of(as_sharded_adjacency(edge_index, call.like), x, layer.node_dim % x.ndim)
    if edges is None:
        return None
    # `improved` does nothing to unweighted edges.
    loop_weight = 2.0 if getattr(layer, "improved", False) and edges.weight is not None else 1.0
    normalisation = fused.Normalisation(loop_weight if getattr(layer, "add_self_loops", False) else None, not is_sparse)
    name = type(layer).__name__
    return fused.operator(name, edges, x.dtype, backwards=backwards, normalisation=normalisation, is_last=call.is_last)


def _operator(call: LayerCall) -> fused.Operator | None:
    if (found := _sources_and_edges(call)) is None:
        return None
    (x, edges), layer = found, call.layer
    name, mean, backwards = type(layer).__name__, catalogue.is_mean(layer), layer.flow == "target_to_source"
    return fused.operator(name, edges, x.dtype, mean=mean, backwards=backwards, is_last=call.is_last)


def _sources_and_edges(call: LayerCall) -> tuple[Tensor, Edges] | None:
    layer, _, arguments, like = call
    pair, size, backwards = _pair(arguments.get("x")), arguments.get("size"), layer.flow == "target_to_source"
    x, weight = pair[0], arguments.get(catalogue.weight_argument(layer) or "")
    if backwards and (pair[1] is not x or size is not None):
        return None  # PyG's compiled and plain `propagate` read such a pair in different ways.
    if not (isinstance(x, Tensor) and _is_product(layer, x)):
        return None
    edges = edges_of_call(layer, like, arguments["edge_index"], weight, pair, size)
    return None if edges is None else (x, edges)


def _is_gcn(layer: MessagePassing) -> bool:
    return catalogue.method(layer, "forward") is GCNConv.forward


def _is_product(layer: MessagePassing, x: Tensor) -> bool:
    """PyG broadcasts the weights along dim -2."""
    if not x.is_floating_point() or x.ndim < 2 or is_torch_sparse_tensor(x):
        return False
    node_dim = layer.node_dim % x.ndim
    return node_dim == x.ndim - 2 and getattr(x, "row_dim", node_dim) == node_dim


def _pair(x: Tensor | tuple[Tensor | None, ...] | list[Tensor | None] | None) -> Pair:
    return x if isinstance(x, tuple | list) else (x, x)
