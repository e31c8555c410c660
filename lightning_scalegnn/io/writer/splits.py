"""The split that a store gets: one of the source's several, or a random one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import SPLIT_MASKS
from lightning_scalegnn.graph.store.format import spans
from scalegnn_kernels import mix, permute


def picked(run: dict[str, Tensor], split: int) -> dict[str, Tensor]:
    """A flat mask holds for all splits, as WikiCS's `test_mask` does."""
    masks = {name: run[name] for name in SPLIT_MASKS if name in run and run[name].ndim == 2}
    for name, mask in masks.items():
        if not 0 <= split < mask.size(1):
            raise ValueError(f"`--split` is {split}, but `{name}` has the splits 0 to {mask.size(1) - 1}. Pass one.")
    return run | {name: mask[:, split].bool().contiguous() for name, mask in masks.items()}


@dataclass(frozen=True)
class RandomSplit:
    """`shares` are those of the labelled nodes for training, validation and test."""

    shares: tuple[float, ...]
    seed: int = 0

    def __post_init__(self) -> None:
        if len(self.shares) != len(SPLIT_MASKS) or not (min(self.shares) >= 0 and 0 < sum(self.shares) <= 1 + 1e-9):
            raise ValueError(
                f"`--random-split` is {','.join(f'{share:g}' for share in self.shares)}, but must be three shares "
                "whose sum is at most 1. Write them as in 0.6,0.2,0.2."
            )

    def runs(self, num_nodes: int, y: Tensor | None) -> Iterator[dict[str, Tensor]]:
        """The masks, in the order of `y`'s rows. Without labels all nodes are split."""
        bounds = list(spans(num_nodes, 32 if y is None else max(32, y[:1].nbytes)))

        def labelled(start: int, stop: int) -> Tensor:
            if y is None:
                return torch.ones(stop - start, dtype=torch.bool)
            rows = y[start:stop].reshape(stop - start, -1)
            return (rows.isfinite() if y.is_floating_point() else rows.long() >= 0).all(1)

        count, seen = sum(int(labelled(*span).sum()) for span in bounds), 0
        cuts = [round(share * count) for share in accumulate(self.shares, initial=0.0)]
        for span in bounds:
            has_label = labelled(*span)
            places, own = torch.full(has_label.shape, -1), int(has_label.sum())
            places[has_label] = permute(torch.arange(seen, seen + own), count, mix(self.seed % 2**64))
            seen += own
            yield {
                name: (low <= places) & (places < high)
                for name, (low, high) in zip(SPLIT_MASKS, pairwise(cuts), strict=True)
            }
