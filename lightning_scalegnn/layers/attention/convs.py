"""What `GATConv`, `GATv2Conv` and `TransformerConv` run on the fused tier, in place of their own `forward`."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing, TransformerConv
from torch_geometric.utils import is_torch_sparse_tensor

from lightning_scalegnn.layers import catalogue
from lightning_scalegnn.layers.attention.neighbours import Neighbours
from lightning_scalegnn.layers.call import LayerCall
from lightning_scalegnn.layers.edges import Edges, edges_of_call
from lightning_scalegnn.layers.sparse import as_sharded_adjacency, edges_of
from lightning_scalegnn.lazy.kernels import Heads
from lightning_scalegnn.ops.attention import joined_heads
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.rules.autocast import reduced_dtype
from lightning_scalegnn.utils.memory import shares_memory
from scalegnn_kernels.attention import Operands, Settings

Split = Callable[[Tensor], Tensor]  # gives a matrix the form that attention takes


def attention(call: LayerCall) -> object:
    """`None` where the arguments are unusual or wrong, so that PyG's own code deals with them."""
    layer, _, arguments, _ = call
    x, asked = arguments["x"], arguments.get("return_attention_weights")
    stock = catalogue.attention_class(layer)
    assert stock is not None
    with_weights = asked is not None and _returns_weights(stock, asked)
    pair = (x, x) if isinstance(x, Tensor) else tuple(x)
    edges = _edges(call, pair, with_weights)
    if edges is None:
        return None
    loops = stock is not TransformerConv and layer.add_self_loops
    neighbours = Neighbours(edges, loops, layer.fill_value if loops else None)
    if with_weights or edges.sources is not edges.targets:
        neighbours = neighbours.listed()

    is_trimmed = not with_weights and neighbours.are_trimmed(*pair)
    operands = _OPERANDS[stock](layer, *pair, edges, (lambda matrix: matrix) if is_trimmed else partial(_heads, layer))
    settings = Settings(getattr(layer, "negative_slope", 0), layer.dropout * layer.training, with_scores=with_weights)
    dtype = _result_dtype(operands)
    with_own = _with_root if stock is TransformerConv else _with_residual
    if is_trimmed:
        heads = Heads(layer.heads, layer.concat, dtype)
        return with_own(layer, neighbours.recorded(operands, heads, settings), pair[1])
    sums, weights = neighbours.attend(operands, settings, dropped=stock is not TransformerConv)
    out = with_own(layer, ShardedTensor(joined_heads(layer.concat, dtype, sums), edges.targets), pair[1])
    if isinstance(out, ShardedTensor) and out.pending is None and shares_memory(out.to_local(), sums):
        out = out.clone()  # Backward reads the sums, and the user may write to the result.
    if weights is None:
        return out
    return out, (neighbours.edges.edge_index if loops else arguments["edge_index"], weights.to(dtype))


@cache
def _returns_weights(stock: type, asked: object) -> bool:
    """For `False`, that depends on the layer and on PyG's version."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        out = stock(1, 1)(torch.zeros(1, 1), torch.zeros(2, 1, dtype=torch.long), return_attention_weights=asked)
    return isinstance(out, tuple)


def _edges(call: LayerCall, pair: Sequence[Tensor], with_weights: bool) -> Edges | None:
    layer, _, arguments, like = call
    edge_index, features, size = arguments["edge_index"], arguments.get("edge_attr"), arguments.get("size")
    is_gat = isinstance(layer, GATConv)
    if len(pair) != 2 or not is_matrix(pair[0]) or not (is_matrix(pair[1]) or (is_gat and pair[1] is None)):
        return None
    if not isinstance(edge_index, Tensor):
        return None
    if is_gat and layer.lin_edge is None:
        features = None
    if features is None and isinstance(layer, TransformerConv) and layer.lin_edge is not None:
        return None
    if is_torch_sparse_tensor(edge_index):
        is_plain = edge_index.shape == (len(pair[0]),) * 2 and pair[0] is pair[1] and size is None
        if with_weights or features is not None or not is_plain:
            return None
        return edges_of(as_sharded_adjacency(edge_index, like), pair[0])._replace(weight=None)
    edges = edges_of_call(layer, like, edge_index, None, pair, size)
    if edges is None or (features is not None and not _are_features(layer, features, edge_index.size(1))):
        return None
    return edges._replace(weight=features, may_be_cut=not with_weights)


def is_matrix(x: object) -> bool:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return False
    return x.ndim == 2 and x.is_floating_point() and getattr(x, "row_dim", 0) == 0


def _are_features(layer: MessagePassing, features: Tensor, num_edges: int) -> bool:
    is_flat = features.ndim == 1 and not isinstance(layer, TransformerConv)
    matrix = features[:, None] if is_flat else features
    fits = is_matrix(matrix) and len(matrix) == num_edges and catalogue.is_plain_linear(layer.lin_edge, matrix)
    fits = fits and layer.lin_edge.bias is None  # PyG's own has none, and the kernels take none.
    return fits and (matrix.dtype == layer.lin_edge.weight.dtype or torch.is_autocast_enabled(matrix.device.type))


def _heads(layer: MessagePassing, matrix: Tensor) -> Tensor:
    return matrix.view(len(matrix), layer.heads, matrix.size(1) // layer.heads)


def _projection(layer: MessagePassing, edges: Edges) -> Tensor | None:
    return None if edges.weight is None else layer.lin_edge.weight.view(layer.heads, layer.out_channels, -1)


def _gat(layer: GATConv, sources: Tensor, targets: Tensor | None, edges: Edges, heads: Split) -> Operands:
    """GATv2's score, with one channel for each head."""

    def spread(att: Tensor) -> Tensor:
        """A weight that gives each head's sum, with no tensor of nodes x channels in between."""
        return (torch.eye(layer.heads, dtype=att.dtype, device=att.device)[..., None] * att).flatten(1)

    values = (layer.lin or layer.lin_src)(sources)
    messages = heads(values)  # Made first, its gradient arrives last, and autograd can add it in place.
    if layer.lin is not None and targets is sources and messages is values:  # A slice of columns cannot be deferred.
        keys, queries = F.linear(values, spread(layer.att_src)), F.linear(values, spread(layer.att_dst))
    elif layer.lin is not None and targets is sources:
        both = F.linear(values, torch.cat([spread(layer.att_src), spread(layer.att_dst)]))
        keys, queries = both[:, : layer.heads], both[:, layer.heads :]
    else:
        keys = F.linear(values, spread(layer.att_src))
        if targets is None:
            queries = ShardedTensor(layer.att_dst.new_zeros(edges.targets.size, layer.heads), edges.targets)
        else:
            queries = F.linear((layer.lin or layer.lin_dst)(targets), spread(layer.att_dst))
    projection = _projection(layer, edges)
    if projection is not None:
        projection = (projection * layer.att_edge[0, :, :, None]).sum(1, keepdim=True)
    ones = layer.att_src.new_ones(layer.heads, 1)
    return Operands(heads(queries), heads(keys), messages, ones, None, projection)


def _gatv2(layer: GATv2Conv, sources: Tensor, targets: Tensor, edges: Edges, heads: Split) -> Operands:
    keys = layer.lin_l(sources)
    queries = keys if layer.share_weights and targets is sources else layer.lin_r(targets)
    return Operands(heads(queries), heads(keys), None, layer.att[0], None, _projection(layer, edges))


def _transformer(layer: TransformerConv, sources: Tensor, targets: Tensor, edges: Edges, heads: Split) -> Operands:
    query = heads(layer.lin_query(targets))
    key, value = (heads(linear(sources)) for linear in (layer.lin_key, layer.lin_value))
    return Operands(query, key, value, projection=_projection(layer, edges))


_OPERANDS: dict[object, Callable[..., Operands]] = {GATConv: _gat, GATv2Conv: _gatv2, TransformerConv: _transformer}


def _result_dtype(operands: Operands) -> torch.dtype:
    """That of PyG's scores, which promote the messages. Under autocast `att` widens a score, and so may its sum."""
    dtype = operands.messages.dtype
    if operands.att is not None:
        dtype = torch.promote_types(dtype, operands.att.dtype)
    return reduced_dtype(torch.sum, dtype, operands.messages.device)


def _with_residual(layer: MessagePassing, out: Tensor, targets: Tensor | None) -> Tensor:
    if layer.res is not None and targets is not None:
        out = out + layer.res(targets)
    return out if layer.bias is None else out + layer.bias


def _with_root(layer: TransformerConv, out: Tensor, targets: Tensor) -> Tensor:
    if not layer.root_weight:
        return out
    root = layer.lin_skip(targets)
    if layer.lin_beta is None:
        return out + root
    gate = layer.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
    return out + gate * (root - out)
