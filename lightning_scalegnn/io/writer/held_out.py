"""Keeps validation and test pairs from carrying messages."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import ids_of
from lightning_scalegnn.graph.store.format import spans
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.io.archives import spooled
from lightning_scalegnn.io.writer.sorter import Sorter

_PAIR = np.dtype([("source", np.int64), ("target", np.int64), ("time", np.int64)])
_EARLIEST = -(2**63)


class HeldOut(NamedTuple):
    """A run of validation or test pairs: their ids, `[2, pairs]`, and their times if they have any."""

    ends: Tensor
    times: Tensor | None

    def flipped(self) -> "HeldOut":
        return HeldOut(self.ends.flip(0), self.times)


def held_out_pairs(pairs: Mapping[str, Store]) -> Iterator[HeldOut]:
    """Except those that a label of 0 calls negative."""
    for name, store in pairs.items():
        if not name.startswith(("val_", "test_")):
            continue
        labels, times = store.attributes.get("edge_label"), store.attributes.get("edge_label_time")
        for start, stop in spans(store.num_edges, 32):
            targets = torch.searchsorted(store.indptr, torch.arange(start, stop), right=True) - 1
            sources = store.indices[start:stop]
            kept = slice(None) if labels is None else labels.value[start:stop] != 0
            ends = torch.stack([ids_of(sources[kept], store.num_sources), ids_of(targets[kept], store.num_nodes)])
            yield HeldOut(ends, None if times is None else times.value[start:stop][kept])


class PairSet:
    """`add` runs of pairs, then ask which edges it `covers`. The pairs lie sorted in a mapped file."""

    def __init__(self, scratch: Path, num_sources: int) -> None:
        self._scratch = scratch
        self._sorter = Sorter(scratch, ("source", "target", "time"), (0, num_sources - 1))
        self._keys: np.ndarray | None = None

    def add(self, pairs: HeldOut) -> None:
        self._sorter.add(_records(*pairs))

    def covers(self, ends: Tensor, times: Tensor | None) -> Tensor:
        """Whether each edge joins the ends of a pair. An edge before all those pairs is history, and does not count."""
        if self._keys is None:
            runs = (_keys(run).view(np.uint8).data for run in self._sorter.runs())
            self._keys = spooled(runs, self._scratch, "held-out pairs").view("S24")
        if len(self._keys) == 0:
            return torch.zeros(ends.size(1), dtype=torch.bool)
        edges = _records(ends, None)
        earliest = _from_keys(self._keys.take(self._keys.searchsorted(_keys(edges)), mode="clip"))
        is_covered = (earliest["source"] == edges["source"]) & (earliest["target"] == edges["target"])
        if times is not None:
            is_covered &= earliest["time"] <= times.reshape(-1).numpy()
        return torch.from_numpy(is_covered)


def _records(ends: Tensor, times: Tensor | None) -> np.ndarray:
    records = np.empty(ends.size(1), _PAIR)
    records["source"], records["target"] = ends.numpy()
    records["time"] = _EARLIEST if times is None else times.numpy()
    return records


def _keys(records: np.ndarray) -> np.ndarray:
    """With the sign bit flipped, big-endian bytes sort as the numbers do, and no product of them overflows."""
    return (records.view(np.int64) ^ _EARLIEST).astype(">i8").view("S24")


def _from_keys(keys: np.ndarray) -> np.ndarray:
    return (keys.view(">i8").astype(np.int64) ^ _EARLIEST).view(_PAIR)
