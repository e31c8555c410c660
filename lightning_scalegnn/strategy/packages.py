"""Lets one strategy class serve both Lightning packages, which reject each other's strategies."""

from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch.strategies import ParallelStrategy

Trainer: TypeAlias = lightning.pytorch.Trainer | pytorch_lightning.Trainer
LightningModule: TypeAlias = lightning.pytorch.LightningModule | pytorch_lightning.LightningModule


class EitherLightning(ParallelStrategy):
    """Becomes a `pytorch_lightning` strategy when a Trainer of that package takes it."""

    _lightning: ModuleType = lightning.pytorch

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The Trainer's first call, and so where the strategy learns which Lightning it serves."""
        self._accelerator = accelerator
        if isinstance(accelerator, pytorch_lightning.accelerators.Accelerator) and self._lightning is lightning.pytorch:
            self.__class__ = _for_pytorch_lightning(type(self))


def register(name: str, strategy: type[EitherLightning], description: str) -> None:
    pytorch_lightning.strategies.ParallelStrategy.register(strategy)
    for package in (lightning.pytorch, pytorch_lightning):
        package.strategies.StrategyRegistry.register(name, strategy, description=description, override=True)


class _StandaloneBase(pytorch_lightning.strategies.ParallelStrategy, ParallelStrategy):  # type: ignore[misc]
    """Puts `pytorch_lightning`'s methods between the strategy's own and those of `lightning.pytorch`."""


@cache
def _for_pytorch_lightning(strategy: type) -> type[EitherLightning]:
    def reduce(self: EitherLightning) -> tuple[object, ...]:
        return _blank_for_pytorch_lightning, (strategy,), self.__getstate__()

    members = {"_lightning": pytorch_lightning, "__reduce__": reduce, "__module__": strategy.__module__}
    return type(strategy.__name__, (strategy, _StandaloneBase), members)


def _blank_for_pytorch_lightning(strategy: type) -> EitherLightning:
    return object.__new__(_for_pytorch_lightning(strategy))
