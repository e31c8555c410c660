"""Adapts the layer instances of a module for the length of a run. No class changes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch_geometric.nn import MessagePassing

from lightning_scalegnn.layers import message_passing

_METHODS = ("forward", "propagate", "edge_updater")


class _Override:
    """An instance attribute that hides one of the layer's methods."""

    def __init__(self, layer: MessagePassing, name: str, previous: Any) -> None:
        self.layer, self.name, self.previous = layer, name, previous

    @property
    def __wrapped__(self) -> Any:
        return self.previous or getattr(type(self.layer), self.name).__get__(self.layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(message_passing, self.name)(self.layer, self.__wrapped__, *args, **kwargs)

    def __deepcopy__(self, memo: dict) -> "_Override":
        """A copy made during the run, such as a moving average of the model, gets sharded batches too."""
        return _Override(copy.deepcopy(self.layer, memo), self.name, copy.deepcopy(self.previous, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled layer gets its own method back, so it loads without this package."""
        return getattr, (self.layer, self.name)


def layers_of(module: nn.Module) -> dict[str, MessagePassing]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, MessagePassing)}


@contextmanager
def adapted(module: nn.Module) -> Iterator[None]:
    for layer in layers_of(module).values():
        for name in _METHODS:
            if not isinstance(vars(layer).get(name), _Override):
                vars(layer)[name] = _Override(layer, name, vars(layer).get(name))
    try:
        yield
    finally:
        for layer in layers_of(module).values():
            for name in _METHODS:
                if isinstance(override := vars(layer).get(name), _Override):
                    del vars(layer)[name]
                    if override.previous is not None:
                        vars(layer)[name] = override.previous
