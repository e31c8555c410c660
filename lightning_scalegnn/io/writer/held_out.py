"""Keeps validation and test pairs from carrying messages."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import ids_of
from lightning_scalegnn.graph.store.format import spans
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.io.archives import spooled
from lightning_scalegnn.io.writer.sorter import Sorter

_PAIR = np.dtype([("source", np.int64), ("target", np.int64)])


def held_out_pairs(pairs: Mapping[str, Store]) -> Iterator[Tensor]:
    """Runs of the ids of validation and test pairs, `[2, pairs]`, except those that a label of 0 calls negative."""
    for name, store in pairs.items():
        if not name.startswith(("val_", "test_")):
            continue
        for start, stop in spans(store.num_edges, 32):
            targets = torch.searchsorted(store.indptr, torch.arange(start, stop), right=True) - 1
            sources, labels = store.indices[start:stop], store.attributes.get("edge_label")
            kept = slice(None) if labels is None else labels.value[start:stop] != 0
            yield torch.stack([ids_of(sources[kept], store.num_sources), ids_of(targets[kept], store.num_nodes)])


class PairSet:
    """`add` runs of pairs, then ask what it `contains`. The pairs lie sorted in a mapped file."""

    def __init__(self, scratch: Path, num_sources: int) -> None:
        self._scratch = scratch
        self._sorter = Sorter(scratch, ("source", "target"), (0, num_sources - 1))
        self._keys: np.ndarray | None = None

    def add(self, ends: Tensor) -> None:
        self._sorter.add(_records(ends))

    def contains(self, ends: Tensor) -> Tensor:
        if self._keys is None:
            runs = (_keys(run).view(np.uint8).data for run in self._sorter.runs())
            self._keys = spooled(runs, self._scratch, "held-out pairs").view("S16")
        if len(self._keys) == 0:
            return torch.zeros(ends.size(1), dtype=torch.bool)
        keys = _keys(_records(ends))
        return torch.from_numpy(self._keys.take(self._keys.searchsorted(keys), mode="clip") == keys)


def _records(ends: Tensor) -> np.ndarray:
    return ends.t().numpy().copy().reshape(-1).view(_PAIR)


def _keys(records: np.ndarray) -> np.ndarray:
    """Big-endian bytes sort as the two numbers do, and no product of them overflows."""
    return records.view(np.int64).astype(">i8").view("S16")
