"""Makes torchmetrics count each node once.

A metric updates on sharded tensors through the rules, so its state is the same on all ranks of a replica. Only
states from different replicas are left to combine.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps

import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_scalegnn.comm import Group
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.patching import replaced

Replicas = Callable[[bool | None], Group]  # given whether in training; `None` for the current stage

_gather_from_world = torchmetrics.metric.gather_all_tensors


@dataclass
class _Latest:
    """torchmetrics looks its gather up globally, also for metrics that no module owns and after the run."""

    replicas: Replicas | None = None
    is_suspended: bool = False  # while another strategy runs


_LATEST = _Latest()


@no_model
def gather_by_stage(state: Tensor, group: object = None, training: bool | None = None) -> list[Tensor]:
    if _LATEST.replicas is None or _LATEST.is_suspended:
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
def synced_over(replicas: Replicas, afterwards: Callable[[], Replicas]) -> Iterator[None]:
    """From now on torchmetrics combine only these ranks, except `under_another_strategy`.

    Args:
        afterwards: Returns the same for the time after the run. That is kept, so it must not keep the run alive.
    """
    _LATEST.replicas = replicas
    try:
        with replaced(_LATEST, "is_suspended", False):
            yield
    finally:
        if _LATEST.replicas is replicas:
            _LATEST.replicas = afterwards()


def forget_replicas() -> None:
    """For a run of another strategy that has no end, as under Fabric."""
    _LATEST.replicas = None


def under_another_strategy() -> AbstractContextManager[None]:
    """Around its run, in which torchmetrics gather from the world as they would without this package."""
    return replaced(_LATEST, "is_suspended", True)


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


@no_model
def reduce(value: Tensor, replicas: Group, op: object) -> Tensor:
    """A mean is taken in floating point: Lightning's own truncates that of the batch sizes."""
    name = "sum" if op is None else str(getattr(op, "name", op)).lower()
    if name not in ("sum", "mean", "avg", "max", "min"):
        raise ValueError(f"Cannot reduce over replicas with {op!r}. Use 'sum', 'mean', 'max' or 'min'.")
    if replicas.size == 1:
        return value
    out = replicas.all_reduce(made_whole(value).detach(), name if name in ("max", "min") else "sum")  # type: ignore[arg-type]
    return out / replicas.size if name in ("mean", "avg") else out
