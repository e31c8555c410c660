"""`propagate` for a layer with messages of its own.

PyG's keeps `x_j` and the messages in its variables until `update` returns, and a tensor that is held is computed whole.
This one lets go of each as soon as it has been used.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import FastRGCNConv, MessagePassing

from lightning_scalegnn.comm import Tier
from lightning_scalegnn.layers import catalogue, relations, rescale, watch
from lightning_scalegnn.layers.call import RETURNED_NONE, LayerCall
from lightning_scalegnn.layers.edges import Size, edges_of_call
from lightning_scalegnn.tensor import CacheKey, Layout, ShardedTensor, on_rows
from lightning_scalegnn.tensor.redistribute import route_to
from lightning_scalegnn.tensor.rules.registry import sharded
from lightning_scalegnn.utils.brackets import no_model

_MOVED = CacheKey[ShardedTensor]()


def start_general(layer: MessagePassing, like: Layout) -> None:
    if rescale.edge_factor(like) is not None and catalogue.sums_plainly(layer):
        raise rescale.refuse(type(layer).__name__, "it sums messages that its own code computes")
    like.grid.run.tiers_taken.add(Tier.GENERAL)


def propagate(call: LayerCall) -> object:
    layer, arguments = call.layer, dict(call.arguments)
    edge_index, size = arguments.pop("edge_index"), arguments.pop("size", None)
    if not isinstance(edge_index, Tensor) or not _is_usual(layer, arguments):
        return None
    if not isinstance(edge_index := _with_targets(layer, call.like, edge_index, arguments, size), ShardedTensor):
        return None
    start_general(layer, call.like)
    if watch.current is not None:
        watch.current.mark_edges(edge_index)
    collected = layer._collect(layer._user_args, edge_index, layer._check_input(edge_index, size), arguments)
    for_message, for_aggregate, for_update = (
        layer.inspector.collect_param_data(name, collected) for name in ("message", "aggregate", "update")
    )
    collected.clear()
    out = layer.message(**for_message)
    for_message.clear()
    is_by_relation = catalogue.method(layer, "aggregate") is FastRGCNConv.aggregate
    out = (
        relations.by_relation(layer, out, **for_aggregate) if is_by_relation else layer.aggregate(out, **for_aggregate)
    )
    for_aggregate.clear()
    out = layer.update(out, **for_update)
    return RETURNED_NONE if out is None else out


@no_model
def _with_targets(
    layer: MessagePassing, like: Layout, edge_index: Tensor, arguments: dict[str, Any], size: Size
) -> Tensor:
    """The same edges, each on the rank that reduces its message, so that no message has to travel."""
    ends = (arguments[name[:-2]] for name in sorted(layer._user_args) if name[-2:] in ("_i", "_j"))
    pairs = (value if isinstance(value, tuple | list) else (value, value) for value in ends)
    pair = next((pair for pair in pairs if any(isinstance(x, ShardedTensor) for x in pair)), None)
    is_plain = type(edge_index) in (Tensor, ShardedTensor) and edge_index.layout == torch.strided
    if pair is None or not is_plain or (pair[1] is None and size is None):
        return edge_index
    if (edges := edges_of_call(layer, like, edge_index, None, pair, size)) is None:
        return edge_index
    index, end = edges.edge_index, int(layer.flow == "source_to_target")
    targets = edges.targets if end else edges.sources

    def moved() -> ShardedTensor:
        route, rows = route_to(targets, sharded(index[end]), merge=False), index.rows
        homes = Layout(rows.grid, rows.length, rows.span, route.send(rows.keys), rows.nodes)
        return ShardedTensor(on_rows(route.send, index.to_local(), 1), homes, 1)

    is_home = targets.group.size == 1 or route_to(targets, sharded(index[end])).is_local
    return index if is_home else index.remember(_MOVED, moved, targets, end)


def _is_usual(layer: MessagePassing, arguments: dict[str, Any]) -> bool:
    """Whether PyG's compiled and plain `propagate` read these alike."""
    if not {name[:-2] if name[-2:] in ("_i", "_j") else name for name in layer._user_args} <= arguments.keys():
        return False
    for value in (arguments[name[:-2]] for name in layer._user_args if name[-2:] in ("_i", "_j")):
        is_pair = isinstance(value, tuple | list) and layer.flow == "source_to_target"
        if not all(item is None or isinstance(item, Tensor) for item in (value if is_pair else [value])):
            return False
    return True
