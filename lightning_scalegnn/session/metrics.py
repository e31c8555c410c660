"""Makes torchmetrics and `self.log` count each node once.

A metric updates on sharded tensors through the rules, so its state is the same on all ranks of a replica. Only
states from different replicas are left to combine.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_scalegnn.comm import Group
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.utils.callsite import frames
from lightning_scalegnn.utils.patching import replaced

_gather_from_world = torchmetrics.metric.gather_all_tensors


@dataclass
class _Latest:
    """torchmetrics looks its gather up globally, also for metrics that no module owns and after the run."""

    replicas: Callable[[bool | None], Group] | None = None  # given whether in training; `None` for the current stage
    is_running: bool = False


_LATEST = _Latest()


def gather_by_stage(state: Tensor, group: object = None, training: bool | None = None) -> list[Tensor]:
    under_another_strategy = not _LATEST.is_running and any(f.f_code.co_name == "_run_stage" for _, f in frames())
    if _LATEST.replicas is None or under_another_strategy:
        return _gather_from_world(state, group)
    replicas = _LATEST.replicas(training)
    if replicas.size == 1:
        return [state]
    state = made_whole(state)
    parts = replicas.all_gather_object(state.detach().cpu())
    parts[replicas.rank] = state  # With `dist_sync_on_step`, the value keeps this replica's gradient.
    # A replica that never updated a list state sends a placeholder of another dtype and shape.
    parts = [part for part in parts if part.numel()] or parts[:1]
    return [part.to(state.device) for part in parts]


def _gather_training(state: Tensor, group: object = None) -> list[Tensor]:
    return gather_by_stage(state, group, training=True)


def _gather_evaluation(state: Tensor, group: object = None) -> list[Tensor]:
    return gather_by_stage(state, group, training=False)


@contextmanager
def synced_over(replicas: Callable[[bool | None], Group]) -> Iterator[None]:
    """From now on torchmetrics combine only these ranks, except inside a later run of another strategy."""
    _LATEST.replicas, _LATEST.is_running = replicas, True
    try:
        yield
    finally:
        _LATEST.is_running = False


@contextmanager
def stages_remembered(module: nn.Module, is_training: Callable[[], bool]) -> Iterator[None]:
    """A validation metric that is computed in a training hook still holds one replica's state, not one of many."""
    metrics = [metric for metric in module.modules() if isinstance(metric, Metric)]
    families = {id(metric): [metric] for metric in metrics}  # A metric's hash changes with its state.
    for collection in (m for m in module.modules() if isinstance(m, MetricCollection)):
        members = list(collection.values(copy_state=False))  # Those that share a state are updated through one.
        families.update(dict.fromkeys(map(id, members), members))

    def remembering(original: Callable[..., None], family: list[Metric]) -> Callable[..., None]:
        @wraps(original)
        def update(*args: object, **kwargs: object) -> None:
            for member in family:
                if member.dist_sync_fn in (None, _gather_training, _gather_evaluation):
                    member.dist_sync_fn = _gather_training if is_training() else _gather_evaluation
            original(*args, **kwargs)

        return update

    with ExitStack() as undo:
        for metric in metrics:
            undo.enter_context(replaced(metric, "update", remembering(metric.update, families[id(metric)])))
        yield


@contextmanager
def sync_dist_not_advised() -> Iterator[None]:
    """Lightning advises `sync_dist=True` for each epoch value, which here covers all ranks without it."""
    warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        warnings.filters = [entry for entry in warnings.filters if entry is not ours]


def reduce(value: Tensor, replicas: Group, op: object) -> Tensor:
    """A mean is taken in floating point: Lightning's own truncates that of the batch sizes."""
    name = "sum" if op is None else str(getattr(op, "name", op)).lower()
    if name not in ("sum", "mean", "avg", "max", "min"):
        raise ValueError(f"Cannot reduce over replicas with {op!r}. Use 'sum', 'mean', 'max' or 'min'.")
    if replicas.size == 1:
        return value
    out = replicas.all_reduce(made_whole(value).detach(), name if name in ("max", "min") else "sum")  # type: ignore[arg-type]
    return out / replicas.size if name in ("mean", "avg") else out


def combine_epoch_logs(results: dict[str, Any], replicas: Group) -> None:
    """What the training steps logged for the epoch covers every replica's batches, even without `sync_dist`.

    Otherwise a scheduler or callback that watches such a value would act differently in each replica.
    """
    own = {
        key: result
        for key, result in results.items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
        if not (result.meta.sync.should or result.meta.sync.rank_zero_only)
        if result.meta.fx not in ("on_train_start", "on_train_epoch_start", "on_train_epoch_end")
    }
    states = {key: (r.value.item(), float(getattr(r, "cumulated_batch_size", 0))) for key, r in own.items()}
    everyones = replicas.all_gather_object(states)
    for key, result in own.items():
        values, weights = zip(*(states[key] for states in everyones if key in states), strict=True)
        combined = max(values) if result.meta.is_max_reduction else sum(values)
        if result.meta.is_min_reduction:
            combined = min(values)
        result.value, result._computed = torch.full_like(result.value, combined), None
        if result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.value.new_tensor(sum(weights))
