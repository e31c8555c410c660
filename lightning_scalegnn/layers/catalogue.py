"""What is known of PyG's layers: which of them aggregate by a weighted sum, and which normalise first."""

from collections.abc import Callable
from itertools import repeat

import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MaxAggregation, MeanAggregation, MinAggregation, SumAggregation

_WEIGHTED = """
    APPNP ARMAConv ClusterGCNConv GatedGraphConv GCN2Conv GCNConv GraphConv LGConv MixHopConv SGConv SimpleConv SSGConv
    TAGConv WLConvContinuous
"""
# `message` functions that return `x_j`, times the named argument if it is given. A subclass that keeps the
# function is covered; one that overrides it is not.
_WEIGHT_OF_MESSAGE: dict[object, str | None] = {
    **{getattr(gnn, name).message: None for name in ("MessagePassing", "GINConv", "MFConv", "SAGEConv", "SignedConv")},
    **{getattr(gnn, name).message: "edge_weight" for name in _WEIGHTED.split()},
    gnn.ChebConv.message: "norm",
}

# `forward` functions that pass `edge_index` to `gcn_norm`, if it is a tensor, and otherwise only to `propagate`.
# Each gives the number of hops.
_NORMALISING_FORWARDS: dict[object, Callable[[MessagePassing], int]] = {
    gnn.APPNP.forward: lambda layer: layer.K,
    gnn.ARMAConv.forward: lambda layer: layer.num_layers,
    gnn.GCN2Conv.forward: lambda layer: 1,
    gnn.GCNConv.forward: lambda layer: 1,
    gnn.LGConv.forward: lambda layer: 1,
    gnn.MixHopConv.forward: lambda layer: max(layer.powers),
    gnn.SGConv.forward: lambda layer: layer.K,
    gnn.SSGConv.forward: lambda layer: layer.K,
    gnn.TAGConv.forward: lambda layer: layer.K,
}

_ATTENTION_LAYERS = (gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv)
# Their sums are over softmax weights, which a sample does not bias.
_SOFTMAX_LAYERS = (*_ATTENTION_LAYERS, gnn.AGNNConv, gnn.HGTConv, gnn.PointTransformerConv, gnn.SuperGATConv)

_BY_DEGREE = (
    *(gnn.APPNP, gnn.ARMAConv, gnn.ChebConv, gnn.FAConv, gnn.GCN2Conv, gnn.GCNConv, gnn.LGConv, gnn.MixHopConv),
    *(gnn.SGConv, gnn.SSGConv, gnn.TAGConv),
)
_STAGES = ("propagate", "message", "aggregate", "edge_update")
_METHODS = (*_STAGES, "forward", "update", "edge_updater")
_SETTINGS = ("_decomposed_layers", "_explain", "flow", "normalize", "project")
_HOOKS = [f"_{stage}_forward{pre}_hooks" for stage in _STAGES for pre in ("", "_pre")]
_MODULE_HOOKS = [f"_{way}{pre}_hooks" for way in ("forward", "backward") for pre in ("", "_pre")]
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in _MODULE_HOOKS]
# These put hooks on every module only to time or count it. They should see the layer as it runs without them.
_OBSERVERS = ("lightning.", "pytorch_lightning.", "lightning_scalegnn.", "torch.utils.module_tracker")


def method(layer: MessagePassing, name: str) -> Callable[..., object]:
    """The function that the layer runs under this name, ignoring this package's override."""
    own = vars(layer).get(name)
    own = getattr(own, "previous", own)
    return getattr(type(layer), name) if own is None else getattr(own, "__func__", own)


def state_of(layer: MessagePassing) -> tuple[object, ...]:
    """All that the choice of a lowering depends on. Each call of a layer asks, so no Python runs for an item."""
    own = vars(layer)
    return (
        type(layer),
        type(layer._modules.get("aggr_module")),
        isinstance(layer, gnn.HGTConv) and is_stock_hgt(layer),  # It looks into other modules.
        _is_aggregation_watched(layer),
        *map(own.get, _METHODS + _SETTINGS),
        *map(getattr, repeat(type(layer)), _METHODS, repeat(None)),
        *map(bool, map(own.get, _HOOKS)),
    )


def has_stock(layer: MessagePassing, name: str) -> bool:
    """PyG compiles `propagate` and `edge_updater` for each class, into a module with that suffix."""
    function = method(layer, name)
    return function is getattr(MessagePassing, name) or getattr(function, "__module__", "").endswith(f"_{name}")


def is_fusable(layer: MessagePassing) -> bool:
    """Whether its aggregation is a sparse product."""
    return sends_rows(layer) and type(layer.aggr_module) in (SumAggregation, MeanAggregation) and _is_unwatched(layer)


def takes_extremes(layer: MessagePassing) -> bool:
    """Whether its aggregation is the maximum or minimum of its sources' rows, if they have no weights."""
    return sends_rows(layer) and type(layer.aggr_module) in (MaxAggregation, MinAggregation) and _is_unwatched(layer)


def has_plain_stages(layer: MessagePassing) -> bool:
    """Whether `propagate` only calls `message`, `aggregate` and `update`, once each."""
    return has_stock(layer, "propagate") and not _has_hooks(layer) and layer.decomposed_layers == 1


def has_neighbours_and_root(layer: MessagePassing) -> bool:
    is_known = method(layer, "forward") in (gnn.SAGEConv.forward, gnn.GraphConv.forward)
    return is_known and not getattr(layer, "project", False) and is_fusable(layer)


def normalises(layer: MessagePassing) -> bool:
    is_known = method(layer, "forward") in _NORMALISING_FORWARDS and getattr(layer, "normalize", True)
    return is_known and is_fusable(layer) and not is_mean(layer)


def reads_degrees(layer: MessagePassing) -> bool:
    """Whether a message depends on its source's degree."""
    return isinstance(layer, _BY_DEGREE) and getattr(layer, "normalize", True)


def hops(layer: MessagePassing) -> int:
    """As far as is known."""
    count = _NORMALISING_FORWARDS.get(method(layer, "forward"))
    return 1 if count is None else count(layer)


def is_stock_attention(layer: MessagePassing) -> bool:
    return attention_class(layer) is not None


def is_stock_hgt(layer: MessagePassing) -> bool:
    names = "forward", "message", "_cat", "_construct_src_node_feat"
    if not isinstance(layer, gnn.HGTConv) or any(method(layer, n) is not getattr(gnn.HGTConv, n) for n in names):
        return False
    linears = layer.k_rel, layer.v_rel
    are_plain = all(
        type(lin) is gnn.HeteroLinear and lin.bias is None and not _has_module_hooks(lin) for lin in linears
    )
    sums = type(layer.aggr_module) is gnn.SumAggregation
    return are_plain and sums and layer.flow == "source_to_target" and _is_unwatched(layer)


def attention_class(layer: MessagePassing) -> type | None:
    """The attention layer of PyG's whose very code this one runs, or `None`."""
    stock = next((stock for stock in _ATTENTION_LAYERS if isinstance(layer, stock)), None)
    is_stock = stock is not None and (
        all(method(layer, name) is getattr(stock, name) for name in ("forward", "edge_update", "message"))
        and has_stock(layer, "edge_updater")
        and type(layer.aggr_module) is SumAggregation
        and layer.flow == "source_to_target"  # In the other, PyG's compiled and plain code read pairs differently.
    )
    return stock if is_stock and _is_unwatched(layer) else None


def _is_unwatched(layer: MessagePassing) -> bool:
    """Whether none of the user's code sees the messages."""
    is_stock = all(has_stock(layer, name) for name in ("propagate", "aggregate", "update"))
    return is_stock and not _has_hooks(layer) and not _is_aggregation_watched(layer)


def _is_aggregation_watched(layer: MessagePassing) -> bool:
    """Whether the user's code runs with its `aggr_module`, which a fused op never calls."""
    aggregation = layer._modules.get("aggr_module")
    if aggregation is None:
        return False
    own = vars(aggregation)
    registries = [*map(own.__getitem__, _MODULE_HOOKS), *_GLOBAL_HOOKS]
    return "forward" in own or (any(registries) and _has_users_hook(registries))


def _has_users_hook(registries: list[dict[int, Callable[..., object]]]) -> bool:
    hooks = (getattr(hook, "func", hook) for registry in registries for hook in registry.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(_OBSERVERS) for hook in hooks)


def _has_hooks(layer: MessagePassing) -> bool:
    return any(map(vars(layer).get, _HOOKS)) or bool(layer.explain)


def is_plain_linear(linear: gnn.Linear, x: object) -> bool:
    """Whether the weight may be applied to `x` in another way than by a call, with nobody watching."""
    if type(linear) is not gnn.Linear or "forward" in vars(linear) or _has_module_hooks(linear):
        return False
    return isinstance(x, Tensor) and x.shape[1:] == linear.weight.shape[1:]


def _has_module_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).__getitem__, _MODULE_HOOKS)) or (any(_GLOBAL_HOOKS) and _has_users_hook(_GLOBAL_HOOKS))


def sends_rows(layer: MessagePassing) -> bool:
    """Whether each message is its source's row, perhaps weighted."""
    return method(layer, "message") in _WEIGHT_OF_MESSAGE


def weight_argument(layer: MessagePassing) -> str | None:
    return _WEIGHT_OF_MESSAGE[method(layer, "message")]


def is_mean(layer: MessagePassing) -> bool:
    return type(layer.aggr_module) is MeanAggregation


def sums_plainly(layer: MessagePassing) -> bool:
    """Whether the layer adds up its messages, alone or beside other aggregations."""
    aggregations = layer.aggr_module.modules() if layer.aggr_module is not None else ()
    return any(isinstance(a, SumAggregation) for a in aggregations) and not isinstance(layer, _SOFTMAX_LAYERS)
