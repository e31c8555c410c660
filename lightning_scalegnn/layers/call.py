"""A call of a layer on a batch's tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch_geometric.nn import MessagePassing

from lightning_scalegnn.tensor import Layout

RETURNED_NONE = object()  # what a lowering returns where the layer's own code gave `None`


class LayerCall(NamedTuple):
    layer: MessagePassing
    plain: Callable[..., object]  # the layer's own method
    arguments: dict[str, Any]  # by name
    like: Layout  # of one of the sharded arguments

    @property
    def is_last(self) -> bool:
        """Whether this is the module's last graph layer, as far as `adapted` can guess."""
        return getattr(vars(self.layer).get("forward"), "is_last", False)
