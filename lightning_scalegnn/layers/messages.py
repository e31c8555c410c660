"""`propagate` for a layer with messages of its own.

PyG's keeps `x_j` and the messages in its variables until `update` returns, and a tensor that is held is computed whole.
This one lets go of each as soon as it has been used.
"""

from typing import Any

from torch import Tensor
from torch_geometric.nn import FastRGCNConv, MessagePassing

from lightning_scalegnn.comm import Tier
from lightning_scalegnn.layers import catalogue, relations, rescale
from lightning_scalegnn.layers.call import RETURNED_NONE, LayerCall
from lightning_scalegnn.tensor import Layout, ShardedTensor


def start_general(layer: MessagePassing, like: Layout) -> None:
    if rescale.edge_factor(like) is not None and catalogue.sums_plainly(layer):
        raise rescale.refuse(type(layer).__name__, "it sums messages that its own code computes")
    like.grid.run.tiers_taken.add(Tier.GENERAL)


def propagate(call: LayerCall) -> object:
    layer, arguments = call.layer, dict(call.arguments)
    edge_index, size = arguments.pop("edge_index"), arguments.pop("size", None)
    if not isinstance(edge_index, ShardedTensor) or not _is_usual(layer, arguments):
        return None
    start_general(layer, call.like)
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


def _is_usual(layer: MessagePassing, arguments: dict[str, Any]) -> bool:
    """Whether PyG's compiled and plain `propagate` read these alike."""
    if not {name[:-2] if name[-2:] in ("_i", "_j") else name for name in layer._user_args} <= arguments.keys():
        return False
    for value in (arguments[name[:-2]] for name in layer._user_args if name[-2:] in ("_i", "_j")):
        is_pair = isinstance(value, tuple | list) and layer.flow == "source_to_target"
        if not all(item is None or isinstance(item, Tensor) for item in (value if is_pair else [value])):
            return False
    return True
