"""What a module's layers alone tell about whether its values depend on how many neighbours a node has."""

import re
from enum import Enum

import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.nn import MessagePassing, aggr

from lightning_scalegnn.layers import catalogue

# Their result keeps its scale however many rows they get.
_STEADY_AGGREGATIONS = (
    *(aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation, aggr.MedianAggregation, aggr.QuantileAggregation),
    *(aggr.VarAggregation, aggr.StdAggregation, aggr.SoftmaxAggregation, aggr.PowerMeanAggregation),
    *(aggr.AttentionalAggregation, aggr.SetTransformerAggregation, aggr.GraphMultisetTransformer, aggr.Set2Set),
)
# These weight their messages by a softmax or by inverse degrees, whatever their options.
_NORMALISING = (
    *(gnn.AGNNConv, gnn.ClusterGCNConv, gnn.GATConv, gnn.GATv2Conv, gnn.HANConv, gnn.HEATConv, gnn.HGTConv),
    *(gnn.HypergraphConv, gnn.LabelPropagation, gnn.PointTransformerConv, gnn.SuperGATConv, gnn.TransformerConv),
    gnn.WLConvContinuous,
)
_METHODS = ("forward", "message", "edge_update", "aggregate", "message_and_aggregate", "update")
_HINT_OF_NORMALISING = re.compile("softmax|deg|norm", re.IGNORECASE)


class Verdict(Enum):
    STEADY = "steady"  # a mean, an extreme, a softmax or GCN's normalisation
    SUMS = "sums"
    UNKNOWN = "unknown"  # Only a step can tell.


def verdict(layer: nn.Module) -> Verdict:
    """Of a message passing layer or an aggregation."""
    if isinstance(layer, aggr.Aggregation):
        return _of_aggregation(layer)
    assert isinstance(layer, MessagePassing)
    own_code = [function for name in _METHODS if not _is_pygs(function := catalogue.method(layer, name))]
    if own_code:
        may_normalise = any(map(_hints_at_normalising, own_code))
        return Verdict.SUMS if catalogue.sums_plainly(layer) and not may_normalise else Verdict.UNKNOWN
    if isinstance(layer, gnn.EGConv):
        return Verdict.SUMS if "sum" in layer.aggregators else Verdict.STEADY
    if _normalises(layer):  # Anything but a sum of such messages shrinks as the degree grows.
        return Verdict.STEADY if type(layer.aggr_module) is aggr.SumAggregation else Verdict.SUMS
    return Verdict.UNKNOWN if layer.aggr_module is None else _of_aggregation(layer.aggr_module)


def first_that_sums(module: nn.Module) -> str | None:
    """The name of its class."""
    layers = (layer for layer in module.modules() if isinstance(layer, MessagePassing))
    return next((type(layer).__name__ for layer in layers if verdict(layer) is Verdict.SUMS), None)


def _of_aggregation(aggregation: nn.Module) -> Verdict:
    if isinstance(aggregation, aggr.MultiAggregation):
        found = {_of_aggregation(each) for each in aggregation.aggrs}
        return next(each for each in (Verdict.SUMS, Verdict.UNKNOWN, Verdict.STEADY) if each in found)
    if isinstance(aggregation, aggr.DegreeScalerAggregation) and set(aggregation.scaler) == {"identity"}:
        return _of_aggregation(aggregation.aggr)
    if not _is_pygs(type(aggregation).forward):
        return Verdict.UNKNOWN
    return Verdict.STEADY if isinstance(aggregation, _STEADY_AGGREGATIONS) else Verdict.SUMS


def _normalises(layer: MessagePassing) -> bool:
    if isinstance(layer, gnn.ChebConv):
        return layer.normalization is not None
    if isinstance(layer, gnn.DNAConv | gnn.PDNConv):
        return layer.normalize
    if isinstance(layer, gnn.GeneralConv):
        return layer.attention
    if isinstance(layer, gnn.RGATConv):
        return layer.mod is None  # Each of the others restores the degree on purpose.
    return isinstance(layer, _NORMALISING) or catalogue.reads_degrees(layer)


def _is_pygs(function: object) -> bool:
    return getattr(function, "__module__", "").startswith("torch_geometric.")


def _hints_at_normalising(function: object) -> bool:
    """A wrong guess costs exactness at most: a layer is sampled without a hint, and watched with one."""
    code = getattr(function, "__code__", None)
    return code is None or any(map(_HINT_OF_NORMALISING.search, (*code.co_names, *code.co_varnames)))
