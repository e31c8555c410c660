"""Turns a node's raw columns into what a network can learn from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_scalegnn.graph import Graph
from lightning_scalegnn.graph.splits import training_mask
from lightning_scalegnn.graph.statistics import Statistics, statistics_of

CATEGORY_CHANNELS = 8
# Embeddings start at 0, so that a category which training never saw adds nothing. This lets them catch up.
_CATEGORY_GAIN = 8.0


class Scaler(nn.Module):
    """Standardises each column, and draws in heavy tails. A missing value becomes the column's centre."""

    centre: Tensor
    scale: Tensor
    is_heavy: Tensor
    is_fitted: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("is_heavy", torch.zeros(width, dtype=torch.bool))
        self.register_buffer("is_fitted", torch.tensor(False))

    def fit(self, statistics: Statistics, draws_in_tails: bool) -> None:
        mean, std, median, deviation = (
            torch.tensor(column, dtype=torch.float64)
            for column in (statistics["mean"], statistics["std"], statistics["median"], statistics["deviation"])
        )
        is_heavy = (deviation > 0) & draws_in_tails
        self.is_heavy.copy_(is_heavy)
        self.centre.copy_(median.where(is_heavy, mean))
        self.scale.copy_(deviation.where(is_heavy, std.where(std.float() > 0, 1)))
        self.is_fitted.fill_(True)

    def forward(self, x: Tensor) -> Tensor:
        x = ((x - self.centre) / self.scale).nan_to_num(0, 0, 0)
        return torch.where(self.is_heavy, x.asinh(), x)

    def filled(self, x: Tensor) -> Tensor:
        return torch.where(x.isfinite(), x, self.centre)

    def restored(self, scaled: Tensor) -> Tensor:
        """For columns without heavy tails."""
        return scaled.float() * self.scale + self.centre


class Encoder(nn.Module):
    """The features, and beside them an embedding of each category. With `standardize=None` the features pass as given.

    Args:
        categories: For each column of `categories`, its number of values.
    """

    def __init__(self, in_channels: int, categories: Sequence[int] | None, standardize: bool | None) -> None:
        super().__init__()
        self.in_channels, self.categories, self.standardize = in_channels, list(categories or ()), standardize
        self.out_channels = in_channels + CATEGORY_CHANNELS * len(self.categories)
        self.scaler = Scaler(in_channels) if in_channels and standardize is not None else None
        self.tables = nn.ModuleList(
            nn.Embedding(count + 1, CATEGORY_CHANNELS, _weight=torch.zeros(count + 1, CATEGORY_CHANNELS))
            for count in self.categories
        )

    def prepare(self, nodes: Graph | None) -> None:
        """Before each run. `nodes` is `None` for a loader of the user's own."""
        if self.scaler is not None and not self.scaler.is_fitted:
            if nodes is None:
                raise ValueError("`standardize` takes its means from a ScaleGNNDataModule. Pass one as `datamodule`.")
            if (x := nodes.tensor("x")) is not None and x.shape[1:] == (self.in_channels,):
                self.scaler.fit(nodes.statistics("x", training_mask(nodes)), bool(self.standardize))
            elif x is None and (edge_attr := nodes.tensor("edge_attr")) is not None and edge_attr.ndim == 2:
                self.scaler.fit(statistics_of(edge_attr, None), bool(self.standardize))  # A node has their mean.
        if nodes is None:
            return
        if self.scaler is None and self.in_channels and nodes.has_gaps:
            raise ValueError("The graph has missing features, but the model fills in none. Pass `standardize=True`.")
        counts = nodes.columns.counts() if nodes.columns else self.categories
        if counts != self.categories:
            raise ValueError(
                f"`categories` is {self.categories}, but the graph needs `categories={counts}`. Pass that."
            )

    def forward(self, x: Tensor | None, categories: Tensor | None, dtype: torch.dtype) -> Tensor:
        if (x is None and self.in_channels) or (categories is None and self.categories):
            raise ValueError(f"The model needs the graph's `{'x' if x is None else 'categories'}`, but got none.")
        parts = []
        if x is not None and self.in_channels:
            if self.scaler is not None:
                x = self.scaler(x) if self.standardize else self.scaler.filled(x)
            parts.append(x.to(dtype))
        if categories is not None:
            parts += [_CATEGORY_GAIN * table(categories[:, column]) for column, table in enumerate(self.tables)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
