"""Random operations and `rescale=True`, the two things that plain PyG does not reproduce.

These functions patch the process for good, so they are only for forked ranks.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_scalegnn.layers.adapt import layers_of
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.sampling import UniformSampler
from lightning_scalegnn.tensor import ShardedTensor, shard
from lightning_scalegnn.tensor.fallback import on_whole_tensors
from lightning_scalegnn.tensor.rules import random
from lightning_scalegnn.tensor.rules.registry import first_sharded
from lightning_scalegnn.tensor.sharded import RULES
from lightning_scalegnn.utils.randomness import LastingStream, RandomStream

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def watch() -> set[str]:
    """A set that gets the name of each departure as the run makes it."""
    seen: set[str] = set()
    iterate = Loader.__iter__

    def noted(next_seed: Callable[[Any], int]) -> Callable[[Any], int]:
        def noted_seed(stream: RandomStream) -> int:
            seen.add("random operations")
            return next_seed(stream)

        return noted_seed

    def noted_iteration(loader: Loader) -> Iterator[object]:
        if isinstance(loader.source, UniformSampler) and loader.source.rescale:
            seen.add("rescale")
        return iterate(loader)

    kind: Any
    for kind in (RandomStream, LastingStream):
        kind.next_seed = noted(kind.next_seed)
    Loader.__iter__ = noted_iteration  # type: ignore[method-assign]
    return seen


def switch_off(module: nn.Module) -> None:
    """No dropout and no rescaling. Other noise has no off switch, so the ranks draw plain torch's numbers."""
    for name in _DROPOUTS:
        getattr(F, name).__code__ = _no_dropout.__code__  # This reaches those who imported the function, too.
    for layer in layers_of(module).values():
        if isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0
    for function, rule in RULES.items():
        if getattr(rule, "__module__", None) == random.__name__:
            RULES[function] = _drawn_whole
    # A property reaches samplers that exist already, and those inside a user's own DataModule.
    UniformSampler.rescale = property(lambda _: False, lambda *_: None)  # type: ignore[assignment]


def _no_dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return input


def _drawn_whole(func: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    like, out = first_sharded(*args, *kwargs.values()), on_whole_tensors(func, *args, **kwargs)
    return out if isinstance(out, ShardedTensor) or out.shape != like.shape else shard(out, like.rows, like.row_dim)
