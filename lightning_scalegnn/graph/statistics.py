"""Each feature's mean, spread and missing cells, in one pass and in bounded memory."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

_RUN_VALUES = 1 << 18
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 20, 1 << 14
_HEAVY = 3  # The root mean square of the deviations, over their median, is 1.5 for a normal and 2.1 for an exponential.


class Statistics(TypedDict):
    """A value for each column, of the finite cells.

    Attributes:
        missing: How many cells are not finite.
        median: Of a sample.
        deviation: For a column with heavy tails, the usual distance from its median. Otherwise 0.
    """

    mean: list[float]
    std: list[float]
    missing: list[int]
    median: list[float]
    deviation: list[float]


def statistics_of(x: Tensor, mask: Tensor | None) -> Statistics:
    """Of the rows of a matrix that `mask` selects, or of all if it selects none."""
    mask = mask if mask is not None and mask.any() else None
    total, width = len(x) if mask is None else int(mask.count_nonzero()), max(1, x.size(1))
    step, stride = max(1, _RUN_VALUES // width), 1 + total // max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // width))
    count, mean, squares = np.zeros((3, x.size(1)))
    sample, seen = [np.empty((0, x.size(1)))], 0
    for start in range(0, len(x), step):
        rows = x[start : start + step].detach()
        values = (rows if mask is None else rows[mask[start : start + step]]).to(torch.float64, copy=True).numpy()
        sample.append(values[-seen % stride :: stride].copy())
        seen += len(values)
        values[is_missing := ~np.isfinite(values)] = 0
        own_count = len(values) - (is_missing.sum(0) if is_missing.any() else 0)
        own_mean = values.sum(0) / np.maximum(own_count, 1)
        values -= own_mean
        values[is_missing] = 0
        share = own_count / np.maximum(count + own_count, 1)  # Chan's update, so that a large mean costs no digits
        squares += np.einsum("ij,ij->j", values, values) + (own_mean - mean) ** 2 * count * share
        mean, count = mean + (own_mean - mean) * share, count + own_count
    median, deviation = _tails(torch.from_numpy(np.concatenate(sample)))
    std, missing = np.sqrt(squares / np.maximum(count, 1)), (total - count).astype(np.int64)
    return Statistics(
        mean=mean.tolist(), std=std.tolist(), missing=missing.tolist(), median=median, deviation=deviation
    )


def _tails(sample: Tensor) -> tuple[list[float], list[float]]:
    """Cells at the median do not count, so that a rare flag is no heavy tail, and a mostly zero amount may be."""
    sample = torch.cat([sample.where(sample.isfinite(), torch.nan), sample.new_full((1, sample.size(1)), torch.nan)])
    median = sample.nanmedian(0).values
    distances = (sample - median).abs()
    distances = distances.where(distances > 0, torch.nan)
    usual = distances.nanmedian(0).values
    is_heavy = distances.square().nanmean(0).sqrt() > _HEAVY * usual
    return median.nan_to_num().tolist(), usual.where(is_heavy, 0).tolist()
