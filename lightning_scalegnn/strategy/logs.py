"""Makes what `self.log` reports for an epoch cover all ranks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_scalegnn.comm import Group


@contextmanager
def sync_dist_not_advised() -> Iterator[None]:
    """Lightning advises `sync_dist=True` for each epoch value, which here covers all ranks without it."""
    warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        warnings.filters = [entry for entry in warnings.filters if entry is not ours]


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
