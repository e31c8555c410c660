"""A stable sort of more records than fit in memory."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_scalegnn.graph.store import format

FAN_OUT = 256


class Sorter:
    """Deals records into files by ranges of a key, and sorts each file in memory, or deals it again if it is large.

    Args:
        keys: Integer fields of the records, the most significant first.
        bounds: The lowest and highest value of the first key.
    """

    def __init__(self, scratch: Path, keys: tuple[str, ...], bounds: tuple[int, int]) -> None:
        self._scratch, self._keys = scratch, keys
        self._lowest, self._width = bounds[0], (bounds[1] - bounds[0]) // FAN_OUT + 1
        self._held: list[np.ndarray] = []
        self._held_bytes = 0
        self._folder: Path | None = None

    def add(self, records: np.ndarray) -> None:
        if len(records):
            self._dtype = records.dtype
            self._held.append(_opaque(records))
            self._held_bytes += records.nbytes
        if self._held_bytes >= format.RUN_BYTES:
            self._spill()

    def runs(self) -> Iterator[np.ndarray]:
        """All records in order, in runs that are not empty. This consumes them."""
        if self._folder is None:
            if self._held:
                yield self._sorted(self._take_held())
            return
        if self._held:
            self._spill()
        for path in sorted(self._folder.iterdir()):
            if path.stat().st_size <= 2 * format.RUN_BYTES:
                yield self._sorted(np.fromfile(path, self._dtype))
                path.unlink()
            else:
                yield from self._runs_of_large(path)

    def _take_held(self) -> np.ndarray:
        held, self._held, self._held_bytes = self._held, [], 0
        return np.concatenate(held).view(self._dtype)

    def _spill(self) -> None:
        self._folder = self._folder or Path(tempfile.mkdtemp(dir=self._scratch))
        records = self._take_held()
        buckets = ((records[self._keys[0]].astype(np.int64) - self._lowest) // self._width).astype(np.uint8)
        dealt = _opaque(records).take(buckets.argsort(kind="stable"))
        for bucket, own in enumerate(np.split(dealt, np.bincount(buckets).cumsum()[:-1])):
            if len(own):
                with (self._folder / f"{bucket:03}").open("ab") as file:
                    file.write(own.view(np.uint8).data)

    def _runs_of_large(self, path: Path) -> Iterator[np.ndarray]:
        for position, key in enumerate(self._keys):
            lows, highs = zip(*(_bounds(run[key]) for run in self._read(path)), strict=True)
            if min(lows) < max(highs):
                finer = Sorter(self._scratch, self._keys[position:], (min(lows), max(highs)))
                for run in self._read(path):
                    finer.add(run)
                path.unlink()
                yield from finer.runs()
                return
        yield from self._read(path)  # All keys are equal, as for a hub's edges, so the file is in order.
        path.unlink()

    def _read(self, path: Path) -> Iterator[np.ndarray]:
        size = self._dtype.itemsize
        for start, stop in format.spans(path.stat().st_size // size, size):
            yield np.fromfile(path, self._dtype, stop - start, offset=start * size)

    def _sorted(self, records: np.ndarray) -> np.ndarray:
        keys = [records[key].astype(np.int64) for key in self._keys]
        bounds = [_bounds(key) for key in keys]
        bits = len(records).bit_length()
        if math.prod(high - low + 1 for low, high in bounds) << bits < 2**63:
            # Sorting plain numbers, with the position in their low bits, is many times faster than a stable argsort.
            packed = np.zeros(len(records), np.int64)
            for key, (low, high) in zip(keys, bounds, strict=True):
                packed = packed * (high - low + 1) + (key - low)
            order = np.sort(packed << bits | np.arange(len(records))) & ((1 << bits) - 1)
        else:
            order = np.lexsort(keys[::-1])
        return _opaque(records).take(order).view(self._dtype)


def _opaque(records: np.ndarray) -> np.ndarray:
    """NumPy copies a structured array field by field, but these whole."""
    return records.view(f"V{records.dtype.itemsize}")


def _bounds(values: np.ndarray) -> tuple[int, int]:
    return int(values.min()), int(values.max())
