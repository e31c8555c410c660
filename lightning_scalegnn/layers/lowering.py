"""The registry of the calls that run as a fused op. The adapted layers ask it, and so does the planner."""

import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch_geometric.nn import MessagePassing

from lightning_scalegnn.layers import catalogue, messages, products
from lightning_scalegnn.layers.attention import convs, typed
from lightning_scalegnn.layers.call import LayerCall

Method = Literal["forward", "propagate"]
Op = Literal["spmm", "attend", "extremes", "edgewise"]


class Lowering(NamedTuple):
    """Runs `method` of the layers that it `suits` as `op`.

    `lower` returns the method's result; or `None` for arguments that it does not cover, before it has done anything.
    """

    method: Method
    op: Op
    suits: Callable[[MessagePassing], bool]
    lower: Callable[[LayerCall], object]


LOWERINGS = [
    Lowering("forward", "attend", catalogue.is_stock_attention, convs.attention),
    Lowering("forward", "attend", catalogue.is_stock_hgt, typed.attention),
    Lowering("forward", "spmm", catalogue.has_neighbours_and_root, products.neighbours_and_root),
    Lowering("forward", "spmm", catalogue.normalises, products.normalised),
    Lowering("propagate", "spmm", catalogue.is_fusable, products.weighted_sum),
    Lowering("propagate", "extremes", catalogue.takes_extremes, products.extremes),
    Lowering("propagate", "edgewise", catalogue.has_plain_stages, messages.propagate),
]


class LoweringChoice:
    """The lowerings that suit one method of a layer. They are chosen again only once the layer has changed."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._state: tuple[object, ...] = ()
        self._lowerings: list[Lowering] = []

    def lowerings(self, layer: MessagePassing) -> list[Lowering]:
        state = catalogue.state_of(layer)
        if not self._state or not all(map(operator.is_, state, self._state)):
            self._lowerings = [each for each in LOWERINGS if each.method == self._method and each.suits(layer)]
            self._state = state
        return self._lowerings


def expected_op(layer: MessagePassing) -> Op | None:
    """What the layer runs as if it is called in the usual way; `None` for PyG's own `propagate`."""
    return next((lowering.op for lowering in LOWERINGS if lowering.suits(layer)), None)
