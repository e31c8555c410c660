"""What an adapted layer runs in place of `forward`, `propagate` and `edge_updater`.

Each function takes the layer, the method that it replaces, and that method's arguments. On ordinary tensors it
only calls that method.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import APPNP, GCNConv, GraphConv, MessagePassing, SAGEConv
from torch_geometric.utils import is_torch_sparse_tensor

from lightning_scalegnn.graph.in_memory import refuse_sparse_tensor
from lightning_scalegnn.layers import catalogue, fused, rescale
from lightning_scalegnn.layers.attention import convs
from lightning_scalegnn.layers.edges import Edges, edges_of_call
from lightning_scalegnn.layers.sparse import as_sharded_adjacency, edges_of
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.tensor.sparse import ShardedAdjacency

_signature = cache(inspect.signature)


def _layout_among(*values: Any) -> Layout | None:
    for value in values:
        if isinstance(value, tuple | list):
            value = _layout_among(*value)
        if isinstance(value, ShardedAdjacency):
            value = value.edge_index
        if isinstance(value, ShardedTensor | Layout):
            return value if isinstance(value, Layout) else value.rows
    return None


def forward(layer: MessagePassing, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_cached = getattr(layer, "cached", False)
    if is_cached:
        _clear_caches(layer)  # They would hold another batch's edges.
    function, like = catalogue.method(layer, "forward"), _layout_among(*args, *kwargs.values())
    if like and function in (SAGEConv.forward, GraphConv.forward):
        arguments = _signature(function).bind(layer, *args, **kwargs).arguments
        if (out := _neighbours_and_root(layer, like, arguments)) is not None:
            return out
    if like and catalogue.attention_kind(layer):
        arguments = _signature(function).bind(layer, *args, **kwargs).arguments
        if (out := convs.forward(layer, like, arguments)) is not None:
            return out
    if like and function in catalogue.NORMALISING_FORWARDS:
        call = _signature(function).bind(layer, *args, **kwargs)
        if matrix := _normalised(layer, like, catalogue.NORMALISING_FORWARDS[function](layer), call.arguments):
            if (
                function is GCNConv.forward
                and catalogue.is_plain_linear(layer.lin, call.arguments["x"])
                and layer.lin.bias is None
            ):
                out = matrix.linear(call.arguments["x"], layer.lin.weight)
                if layer.bias is not None:
                    return out + layer.bias
                return out.to(torch.promote_types(out.dtype, matrix.dtype or out.dtype))  # They differ under autocast.
            call.arguments.update(edge_index=matrix, edge_weight=None)
            args, kwargs = call.args[1:], call.kwargs
    try:
        return plain(*args, **kwargs)
    finally:
        if is_cached:
            _clear_caches(layer)


def _neighbours_and_root(layer: MessagePassing, like: Layout, arguments: dict[str, Any]) -> Tensor | None:
    """SAGEConv and GraphConv, with the sum on the narrower side of the neighbours' weight."""
    x, edge_index, is_sage = arguments["x"], arguments["edge_index"], isinstance(layer, SAGEConv)
    neighbours = layer.lin_l if is_sage else layer.lin_rel
    if not (catalogue.is_plain_linear(neighbours, x) and catalogue.is_fusable(layer)) or getattr(
        layer, "project", False
    ):
        return None
    if not isinstance(edge_index, Tensor) or is_torch_sparse_tensor(edge_index):
        return None
    matrix = _operator(layer, like, edge_index, arguments)
    if matrix is None:
        return None
    out = matrix.linear(x, neighbours.weight)
    if torch.is_autocast_enabled(out.device.type) and out.dtype == torch.float32:
        out = out.to(torch.get_autocast_dtype(out.device.type))  # In PyG the linear layer comes last.
    out = out if neighbours.bias is None else out + neighbours.bias.to(out.dtype)
    if not is_sage:
        return out + layer.lin_root(x)
    out = out + layer.lin_r(x) if layer.root_weight else out
    return F.normalize(out, dim=-1) if layer.normalize else out


def _clear_caches(layer: MessagePassing) -> None:
    vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached_")})


def _normalised(layer: MessagePassing, like: Layout, hops: int, arguments: dict[str, Any]) -> fused.Operator | None:
    """`gcn_norm` on the block itself, which spares the per-edge tensors that PyG's version makes."""
    x, edge_index, name = arguments["x"], arguments["edge_index"], type(layer).__name__
    if hops > 1 and rescale.edge_factor(like) is not None:
        raise rescale.refuse(name, f"it makes {hops} hops, and the estimate is unbiased for one hop only")
    drops_edges = isinstance(layer, APPNP) and layer.dropout > 0 and layer.training
    if (
        drops_edges
        or not (getattr(layer, "normalize", True) and catalogue.is_fusable(layer))
        or catalogue.is_mean(layer)
    ):
        return None
    if not (isinstance(x, Tensor) and isinstance(edge_index, Tensor) and _is_product(layer, x)):
        return None
    is_sparse, backwards = is_torch_sparse_tensor(edge_index), layer.flow == "target_to_source"
    edges: Edges | None
    if is_sparse:
        if backwards or edge_index.ndim != 2:
            return None
        edges = edges_of(as_sharded_adjacency(edge_index, like), x, layer.node_dim % x.ndim)
    else:
        edges = edges_of_call(layer, like, edge_index, arguments.get("edge_weight"), (x, x), None)
    if edges is None:
        return None
    # `improved` does nothing to unweighted edges.
    loop_weight = 2.0 if getattr(layer, "improved", False) and edges.weight is not None else 1.0
    normalisation = fused.Normalisation(loop_weight if getattr(layer, "add_self_loops", False) else None, not is_sparse)
    return fused.operator(
        name, edges, x.dtype, backwards=backwards, normalisation=normalisation, is_last=_is_last(layer)
    )


def _is_product(layer: MessagePassing, x: Tensor) -> bool:
    """PyG broadcasts the weights along dim -2."""
    if not x.is_floating_point() or x.ndim < 2 or is_torch_sparse_tensor(x):
        return False
    node_dim = layer.node_dim % x.ndim
    return node_dim == x.ndim - 2 and getattr(x, "row_dim", node_dim) == node_dim


def propagate(layer: MessagePassing, plain: Callable[..., Any], edge_index: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(edge_index, fused.Operator):
        return edge_index(kwargs["x"], layer.node_dim % kwargs["x"].ndim)
    like = _layout_among(edge_index, *kwargs.values())
    if like is None:
        return plain(edge_index, *args, **kwargs)
    refuse_sparse_tensor("edge_index", edge_index)
    if is_torch_sparse_tensor(edge_index) and catalogue.has_stock(layer, "propagate"):
        return _propagate_sparse(layer, as_sharded_adjacency(edge_index, like), kwargs)
    if not args and catalogue.is_fusable(layer) and (matrix := _operator(layer, like, edge_index, kwargs)):
        x = _pair(kwargs["x"])[0]
        return matrix(x, layer.node_dim % x.ndim)
    _check_general(layer, like)
    return plain(edge_index, *args, **kwargs)


def _pair(x: Any) -> Any:
    return x if isinstance(x, tuple | list) else (x, x)


def _operator(layer: MessagePassing, like: Layout, edge_index: Tensor, arguments: dict) -> fused.Operator | None:
    pair, backwards = _pair(arguments.get("x")), layer.flow == "target_to_source"
    x, weight = pair[0], arguments.get(catalogue.weight_argument(layer))
    if backwards and (pair[1] is not x or arguments.get("size") is not None):
        return None  # PyG's compiled and plain `propagate` read such a pair in different ways.
    if not (isinstance(x, Tensor) and _is_product(layer, x)):
        return None
    edges = edges_of_call(layer, like, edge_index, weight, pair, arguments.get("size"))
    if edges is None:
        return None
    name, mean = type(layer).__name__, catalogue.is_mean(layer)
    return fused.operator(name, edges, x.dtype, mean=mean, backwards=backwards, is_last=_is_last(layer))


def _is_last(layer: MessagePassing) -> bool:
    return getattr(vars(layer).get("forward"), "is_last", False)


def _check_general(layer: MessagePassing, like: Layout) -> None:
    if rescale.edge_factor(like) is not None and catalogue.sums_plainly(layer):
        raise rescale.refuse(type(layer).__name__, "it sums messages that its own code computes")


def _propagate_sparse(layer: MessagePassing, adj_t: ShardedAdjacency, kwargs: dict[str, Any]) -> Any:
    kwargs = _with_entries(layer, adj_t, kwargs)
    if layer.fuse and not layer.explain:
        names = [layer.inspector.get_param_names(name) for name in ("message_and_aggregate", "update")]
        first, then = ({name: kwargs[name] for name in wanted if name in kwargs} for wanted in names)
        return layer.update(layer.message_and_aggregate(adj_t, **first), **then)
    _check_general(layer, adj_t.edge_index.rows)
    return MessagePassing.propagate(layer, adj_t.edge_index, **kwargs)


def edge_updater(layer: MessagePassing, plain: Callable[..., Any], edge_index: Any, *args: Any, **kwargs: Any) -> Any:
    like = _layout_among(edge_index, *kwargs.values())
    if like is None or not (is_torch_sparse_tensor(edge_index) and catalogue.has_stock(layer, "edge_updater")):
        return plain(edge_index, *args, **kwargs)
    adj_t = as_sharded_adjacency(edge_index, like)
    return MessagePassing.edge_updater(layer, adj_t.edge_index, **_with_entries(layer, adj_t, kwargs))


def _with_entries(layer: MessagePassing, adj_t: ShardedAdjacency, kwargs: dict[str, Any]) -> dict[str, Any]:
    """PyG offers a sparse matrix's entries to `message` under these names."""
    entries = adj_t.entries
    offered = {"edge_weight": entries, "edge_type": entries, "edge_attr": entries if entries.ndim > 1 else None}
    missing = {name: value for name, value in offered.items() if kwargs.get(name) is None}
    return kwargs | missing | {"size": layer._check_input(adj_t, None)}
