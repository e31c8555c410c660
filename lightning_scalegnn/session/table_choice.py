"""Which of a module's embedding tables are sharded, and which stay whole."""

import gc
import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn.embedding.stepping import is_elementwise, parameters_of
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import AnyGraph, node_sets
from lightning_scalegnn.sampling import WalkSampler
from lightning_scalegnn.session.options import Driver
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.utils.memory import is_held_elsewhere, shares_memory

LARGE = 64 << 20


def exists_only_in_shards(weight: Tensor) -> bool:
    return isinstance(weight, TableWeight) or weight.is_meta


def node_counts_of(graph: AnyGraph, sampler: object) -> set[int]:
    """The numbers of rows that mark a table as having one for each of this graph's nodes."""
    counts = {graph.num_nodes, graph.num_nodes + 1, *(nodes.num_nodes for nodes in node_sets(graph).values())}
    if isinstance(sampler, WalkSampler):
        counts.add(sampler.num_ids)
    return counts - {0}


def candidates(
    module: nn.Module, driver: Driver, is_enabled: bool, stored: Collection[int]
) -> list[tuple[str, Tensor]]:
    """The tables to shard, by name, unless their optimizer objects.

    Args:
        stored: The ids of the parameters whose values are in a sharded checkpoint.
    """
    layers = {name: m for name, m in module.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    chosen: dict[int, tuple[str, Tensor]] = {}
    for name, layer in layers.items():
        weight = layer._parameters.get("weight")
        if weight is None or is_lazy(weight):
            continue
        must = exists_only_in_shards(weight)
        if not (must or id(weight) in stored or len(weight) in driver.node_counts or weight.nbytes > LARGE):
            continue
        tied = [other for other in layers.values() if other._parameters.get("weight") is weight]
        obstacle = _obstacle(module, driver, weight, tied) if is_enabled else "`shard_tables=False`"
        if obstacle is None:
            chosen[id(weight)] = name, weight
        elif must:
            raise ValueError(f"The table `{name}` exists only in shards, which {obstacle} rules out. Drop that.")
        elif is_enabled:
            _report_whole(name, weight, obstacle)
    return list(chosen.values())


def optimizers_allow(name: str, weight: Tensor, optimizers: Sequence[Optimizer]) -> bool:
    """Any other optimizer is simplest served by the parameter that it was written for."""
    for optimizer in optimizers:
        if not is_elementwise(optimizer) and any(parameter is weight for parameter in parameters_of(optimizer)):
            _report_whole(name, weight, f"{type(optimizer).__name__}, which is none of torch's elementwise optimizers")
            return False
    return True


def views_allow(name: str, weight: Tensor, device: torch.device) -> bool:
    """A view, wherever it is kept, follows the training of a weight that is on its `device` already."""
    if not weight.requires_grad or weight.device != device or not is_held_elsewhere(weight):
        return True
    gc.collect()  # The view may be garbage.
    if not is_held_elsewhere(weight):
        return True
    _report_whole(name, weight, "another tensor with its memory, which needs a `.clone()`")
    return False


def _obstacle(
    module: nn.Module, driver: Driver, weight: Tensor, layers: list[nn.Embedding | nn.EmbeddingBag]
) -> str | None:
    if any(layer.max_norm is not None for layer in layers):
        return "`max_norm`"
    if any(layer.scale_grad_by_freq for layer in layers):
        return "`scale_grad_by_freq`"
    if driver.averages_weights:
        return "a callback that averages weights"
    if not exists_only_in_shards(weight) and (view := _view_in(module, weight)):
        return f"`{view}`, which shares its memory"
    return None


def _view_in(module: nn.Module, weight: Tensor) -> str | None:
    """The name of another tensor with the weight's memory, which would keep the values from before the run."""
    for prefix, layer in module.named_modules():
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items():
            if not isinstance(value, Tensor) or isinstance(value, ShardedTensor) or is_lazy(value):
                continue
            if value is not weight and value.layout == torch.strided and shares_memory(value, weight):
                return f"{prefix}.{name}".lstrip(".")
    return None


def _report_whole(name: str, weight: Tensor, obstacle: str) -> None:
    if weight.nbytes > LARGE:
        warnings.warn(f"Every rank holds all of the table `{name}`, because of {obstacle}.", stacklevel=1)
