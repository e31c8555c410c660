"""Adapts the layer instances of a module for the length of a run. No class changes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch_geometric.nn import GPSConv, GroupAddRev, HeteroDictLinear, HeteroLinear, MessagePassing
from torch_geometric.nn.models.polynormer import Polynormer
from torch_geometric.nn.models.sgformer import SGModule

from lightning_scalegnn.layers import message_passing, relations, reversible
from lightning_scalegnn.layers.attention import linear, padded
from lightning_scalegnn.layers.message_passing import Method
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.sharded import operands, outside_inference_mode


def _sync_batch_norm(layer: nn.SyncBatchNorm, plain: Callable[..., Tensor], input: Tensor) -> Tensor:
    """torch's own would take each rank for a replica."""
    if not isinstance(input, ShardedTensor):
        return plain(input)
    run = input.rows.grid.run
    earlier, run.sync_batchnorm = run.sync_batchnorm, True
    try:
        return _BatchNorm.forward(layer, input)
    finally:
        run.sync_batchnorm = earlier


_REPLACEMENTS: dict[type, dict[str, Method]] = {
    nn.SyncBatchNorm: {"forward": _sync_batch_norm},
    SGModule: {"forward": linear.forward},
    Polynormer: {"forward": linear.forward},
    GPSConv: {"forward": padded.forward},
    GroupAddRev: {"_fn_apply": reversible.apply},
}
# A subclass's own method may take other arguments, and do anything.
_OF_STOCK_FORWARD: dict[object, Method] = {
    HeteroLinear.forward: relations.typed_linear,
    HeteroDictLinear.forward: relations.dict_linear,
}


class _Override:
    """An instance attribute that hides one of the layer's methods."""

    def __init__(self, layer: nn.Module, name: str, replacement: Method, previous: Method | None) -> None:
        self.layer, self.name, self.replacement, self.previous = layer, name, replacement, previous
        self.is_last = False

    @property
    def __wrapped__(self) -> Method:
        return self.previous or getattr(type(self.layer), self.name).__get__(self.layer)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.is_inference_mode_enabled():
            with outside_inference_mode():
                return self(*args, **kwargs)
        own = self.layer.__dict__
        has_lost_propagate = "propagate" in own and type(own["propagate"]) is not _Override
        if has_lost_propagate and own.get("forward") is self and isinstance(self.layer, MessagePassing):
            # Setting a layer's `explain` or `decomposed_layers` gives it a new `propagate`.
            _override(self.layer, "propagate", message_passing.replacements()["propagate"])
        return self.replacement(self.layer, self.__wrapped__, *operands(args), **(kwargs and operands(kwargs)))

    def __deepcopy__(self, memo: dict) -> "_Override":
        """A copy made during the run, such as a moving average of the model, gets sharded batches too."""
        layer, previous = copy.deepcopy((self.layer, self.previous), memo)
        return _Override(layer, self.name, self.replacement, previous)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled layer gets its own method back, so it loads without this package."""
        return getattr, (self.layer, self.name)


def _override(layer: nn.Module, name: str, replacement: Method) -> None:
    previous = vars(layer).get(name)
    if not isinstance(previous, _Override):
        vars(layer)[name] = _Override(layer, name, replacement, previous)


def layers_of(module: nn.Module) -> dict[str, MessagePassing]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, MessagePassing)}


def _methods(module: nn.Module) -> Iterator[tuple[nn.Module, str, Method]]:
    for layer in module.modules():
        if isinstance(layer, MessagePassing):
            yield from ((layer, name, method) for name, method in message_passing.replacements().items())
        for layer_class, replacements in _REPLACEMENTS.items():
            if isinstance(layer, layer_class):
                yield from ((layer, name, replacement) for name, replacement in replacements.items())
        forward = getattr(type(layer), "forward", None)  # A scripted module's class has none.
        if (replacement := _OF_STOCK_FORWARD.get(forward)) is not None:
            yield layer, "forward", replacement


@contextmanager
def adapted(module: nn.Module) -> Iterator[None]:
    for layer, name, replacement in _methods(module):
        _override(layer, name, replacement)
    for last in list(layers_of(module).values())[-1:]:
        vars(last)["forward"].is_last = True  # A guess from the order of definition; it affects only the speed.
    try:
        yield
    finally:
        for layer, name, _ in _methods(module):
            if isinstance(override := vars(layer).get(name), _Override):
                del vars(layer)[name]
                if override.previous is not None:
                    vars(layer)[name] = override.previous
