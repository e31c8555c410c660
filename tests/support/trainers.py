"""A Trainer for the ranks that the calling process belongs to."""

import os

import lightning as L

from lightning_scalegnn import ScaleGNNStrategy
from support.training import QUIET


def trainer_on(grid, strategy=None, package=L, **options):
    """Ranks beyond the grid form replicas. With `grid=None` it is plain Lightning."""
    if grid is not None:
        strategy = ScaleGNNStrategy(**{"grid": grid, "strict": True} | (strategy or {}))
        options |= {"strategy": strategy, "devices": int(os.environ.get("WORLD_SIZE", 1))}
    return package.Trainer(**QUIET | {"max_epochs": 2} | options)
