"""What Fabric hands back for a model and a loader under this strategy, and the patches that make it do so.

The patches last for the whole process, and behave as before under other strategies.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import lightning.fabric
import lightning_fabric.wrappers
import torch
from lightning.fabric.wrappers import _FabricDataLoader, _FabricModule
from torch import nn

from lightning_scalegnn.session import metrics
from lightning_scalegnn.strategy.launch import fabric_launchers
from lightning_scalegnn.strategy.passes import LoaderPasses


class _Model:
    """Fabric's own wrapper puts a hook on each output, which would compute all rows before a slice could trim them.

    This one also tells the loop of each call, through `forward` or any other method.
    """

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, self._forward_module, True, args, kwargs)

    def __getattr__(self: Any, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if "_original_module" not in vars(self).get("_modules", ()):  # It is being unpickled.
                raise
        value = getattr(self._original_module, name)
        if not inspect.ismethod(value):
            return value

        @wraps(value)
        def method(_: object, /, *args: Any, **kwargs: Any) -> Any:
            result = _call(self, value, name in self._forward_methods, args, kwargs)
            if name == "reset_parameters" and (loop := self._strategy._loop) is not None:
                loop.session.note_new_weights([*self.parameters(), *self.buffers()])
            return result

        return MethodType(method, value.__self__)  # `mark_forward_method` takes no plain function.


@torch.compiler.disable  # A traced graph would miss the collectives.
def _call(wrapper: Any, method: Callable[..., Any], is_forward: bool, args: Any, kwargs: Any) -> Any:
    """As under Fabric's own strategies, the precision applies to `forward` and to the methods marked as such."""
    strategy = wrapper._strategy
    precision = strategy.precision
    loop = strategy._loop
    with nullcontext() if loop is None else loop.calling(wrapper._original_module, (args, kwargs), is_forward):
        if not is_forward:
            return method(*args, **kwargs)
        args, kwargs = precision.convert_input((args, kwargs))
        with precision.forward_context():
            output = method(*args, **kwargs)
        return precision.convert_output(output)


class _Loader:
    """Fabric's own wrapper would restart the count of epochs after a resume, and hide the loader's properties."""

    def __init__(self, passes: LoaderPasses) -> None:
        self._dataloader: Any = passes
        self._device = passes.device

    def __iter__(self) -> Iterator[Any]:
        return iter(self._dataloader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataloader.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._dataloader.loader, name, value)

    def state_dict(self) -> dict[str, Any]:
        return self._dataloader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dataloader.load_state_dict(state)


class ScaleGNNModel(_Model, _FabricModule):
    """For `lightning`."""


class ScaleGNNLoader(_Loader, _FabricDataLoader):
    """For `lightning`."""


class StandaloneModel(_Model, lightning_fabric.wrappers._FabricModule):
    """For `lightning_fabric`."""


class StandaloneLoader(_Loader, lightning_fabric.wrappers._FabricDataLoader):
    """For `lightning_fabric`."""


def patch_fabric(strategy_class: type) -> None:
    """From the import on. Fabric asks its strategy about none of these."""
    _patch(lightning.fabric, strategy_class, ScaleGNNModel, ScaleGNNLoader)
    _patch(lightning_fabric, strategy_class, StandaloneModel, StandaloneLoader)


def _patch(package: Any, strategy_class: type, model_class: type, loader_class: type) -> None:
    fabric_class = package.Fabric

    def for_ours(fabrics: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fabrics)
        def method(fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
            return (ours if isinstance(fabric.strategy, strategy_class) else fabrics)(fabric, *args, **kwargs)

        return method

    fabric_class.world_size = property(for_ours(fabric_class.world_size.fget, _replicas))
    fabric_class._move_model_to_device = for_ours(fabric_class._move_model_to_device, _place)
    fabric_class.setup_dataloaders = for_ours(fabric_class.setup_dataloaders, partial(_set_up_loaders, loader_class))

    run_on_rank = fabric_class._wrap_with_setup

    @wraps(run_on_rank)
    def run_after_ours(fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Another strategy on several ranks needs the default group, and torchmetrics, as they were."""
        if not isinstance(fabric.strategy, strategy_class) and fabric.world_size > 1:
            fabric_launchers.end_earlier_run()
            metrics.forget_replicas()
        return run_on_rank(fabric, *args, **kwargs)

    fabric_class._wrap_with_setup = run_after_ours

    wrapper_class = package.wrappers._FabricModule
    initialise = wrapper_class.__init__

    @wraps(initialise)
    def initialise_ours(wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(wrapper, *args, **kwargs)
        if type(wrapper) is wrapper_class and isinstance(wrapper._strategy, strategy_class):
            object.__setattr__(wrapper, "__class__", model_class)

    wrapper_class.__init__ = initialise_ours


def _replicas(fabric: Any) -> int:
    """Scripts scale a loss or a learning rate by `fabric.world_size`, so a replica counts as one device."""
    return fabric.strategy.data_parallel


def _place(fabric: Any, model: nn.Module, optimizers: object) -> nn.Module:
    fabric.strategy._running().session.place(model)
    return model


def _set_up_loaders(
    loader_class: type, fabric: Any, *loaders: object, use_distributed_sampler: bool = True, move_to_device: bool = True
) -> Any:
    fabric._validate_launched()
    if not loaders:
        raise ValueError("`setup_dataloaders` was given no loader. Pass one or more.")
    if any(isinstance(loader, _Loader) for loader in loaders):
        raise ValueError("This loader has been set up already. Pass each to `setup_dataloaders` only once.")
    strategy = fabric.strategy
    wrapped = [loader_class(strategy._passes(loader, use_distributed_sampler, move_to_device)) for loader in loaders]
    return wrapped[0] if len(wrapped) == 1 else wrapped
