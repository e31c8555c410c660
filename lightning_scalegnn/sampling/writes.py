"""Notices writes to the user's tensors while a run works on copies: a device's, a whole graph's, or the next sample.

torch counts a write to a tensor, but not one through `.data` or NumPy. Only the values tell of those, and they are
compared piece by piece. A write that is found too late, when steps may have used the earlier values, is an error.
"""

import weakref
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, Kind, stores
from lightning_scalegnn.graph.checksums import Indexed, Pieces, indexed
from lightning_scalegnn.graph.edgeless import Edgeless
from lightning_scalegnn.graph.in_memory import LastSeen, MemoryGraph
from lightning_scalegnn.utils.memory import checksum

PIECES_BEFORE_A_PASS = 64  # Hooks mostly write between two passes over a loader.
_PROBED_ROWS = 16


class _Tensors(NamedTuple):
    """Of one graph."""

    attributes: "list[_Watched]"
    indexed: list[Indexed]

    def finish(self) -> None:
        for watched in self.attributes:
            watched.finish()
        for each in self.indexed:
            if each.was_missed():
                raise _indexed_before(each.name)


class Writes:
    """Lasts for one run.

    Attributes:
        digest: Of all writes so far. It is equal on ranks that made the same ones.
    """

    def __init__(self) -> None:
        self.digest = 0
        self._graphs: dict[weakref.ref[AnyGraph], _Tensors] = {}

    def look(self, graph: AnyGraph, pieces: int = 1, copied: Container[str] | None = None) -> list[str]:
        """The attributes that have changed since the last look. Their versions have too, which renews their copies.

        Args:
            pieces: How many of each tensor to compare. With none, only the writes that torch counts are found.
            copied: The attributes of which steps may use earlier values. By default all.
        """
        tensors = self._graphs.get(weakref.ref(graph))
        if tensors is None:
            self._forget_dead_graphs()
            attributes = [each for own in stores(graph).values() for each in _watched(own)]
            self._graphs[weakref.ref(graph)] = _Tensors(attributes, indexed(graph))
            return []
        if not pieces:
            return [watched.name for watched in tensors.attributes if watched.is_counted(copied)]
        for each in tensors.indexed:
            if each.look(pieces):
                raise _indexed_before(each.name)
        changed = [watched for watched in tensors.attributes if watched.look(pieces, copied)]
        for watched in changed:
            self.digest ^= hash((*watched.pieces.checksums, watched.changes)) % 2**32
        return [watched.name for watched in changed]

    def finish(self) -> None:
        """Compare all that the steps have not reached."""
        graphs, self._graphs = self._graphs, {}
        for tensors in graphs.values():
            tensors.finish()

    def _forget_dead_graphs(self) -> None:
        for key in [key for key in self._graphs if key() is None]:
            self._graphs.pop(key).finish()


class _Watched:
    """One attribute, in pieces along the dim that runs over the nodes or edges."""

    _version: int

    def __init__(self, name: str, value: Tensor, dim: int, last_seen: LastSeen) -> None:
        self.name = name
        self.changes = 0
        self._was_skipped = False  # whether a step since the last look has read none of its rows
        self._rows = value.movedim(dim, 0)
        self._has_version = not value.is_inference()
        self._last_seen = last_seen
        before = last_seen.checksums
        self._read_all()
        if before is not None and before != last_seen.checksums:
            last_seen.changes += 1  # It is part of the version, so the copies of earlier runs are made again.

    def is_counted(self, copied: Container[str] | None) -> bool:
        """Whether torch has counted a write. It reads no values."""
        if copied is None or self.name in copied:
            self._may_be_late = self._was_skipped = True
        if not self._has_version or self._rows._version == self._version:
            return False
        self._version = self._rows._version
        return True

    def look(self, pieces: int, copied: Container[str] | None) -> bool:
        mark = self._mark()
        if self._was_skipped and mark != self._last_mark and mark[0] == self._last_mark[0]:
            raise self._too_late()
        self._was_skipped = False
        is_announced = mark != self._last_mark
        if not is_announced and not self.pieces.differ_from(self._rows, pieces):
            self._may_be_late = pieces < self.pieces.count and (copied is None or self.name in copied)
            return False
        if not is_announced and (self._may_be_late or not self._has_version):
            raise self._too_late()
        # After a write that was only counted, steps have used other values than the checksums'.
        before = self.pieces.checksums if self._version == self._last_mark[0] else None
        self._read_all()
        if self.pieces.checksums == before:  # Another view of its memory was written to.
            return False
        torch.autograd.graph.increment_version(self._rows)
        self._note_mark()
        self.changes += 1
        return True

    def finish(self) -> None:
        is_unannounced = self._may_be_late and self._mark() == self._last_mark
        if is_unannounced and self.pieces.differ_from(self._rows, self.pieces.count):
            raise self._too_late()

    def _read_all(self) -> None:
        self.pieces = Pieces(self._rows)
        self._last_seen.checksums = self.pieces.checksums
        self._may_be_late = False  # whether a step may have used a copy that misses a write
        self._note_mark()

    def _note_mark(self) -> None:
        self._last_mark = self._mark()
        self._version = self._last_mark[0]

    def _mark(self) -> tuple[int, int]:
        """It changes at once with a write that torch counts, and with one to most rows."""
        rows = self._rows
        probed = 0 if self.pieces.count == 1 else checksum(rows[:: max(1, len(rows) // _PROBED_ROWS)])
        return rows._version if self._has_version else 0, probed

    def _too_late(self) -> RuntimeError:
        self._last_seen.changes += 1  # A copy may have the written values, even once the user has undone the write.
        return RuntimeError(
            f"The graph's `{self.name}` was written to through NumPy or `.data` during this run. torch does not count "
            "such writes, so steps may have used a copy of the earlier values. Write to the tensor itself, as in "
            f"`data.{self.name}[rows] = values`, and run again."
        )


def _indexed_before(name: str) -> RuntimeError:
    return RuntimeError(
        f"The graph's `{name}` was written to during this run, but the DataModule has indexed its earlier values. "
        "Make a new `ScaleGNNDataModule` after the write."
    )


def _watched(graph: Graph) -> Iterator[_Watched]:
    """The dense tensors that it shares with the user. A store has none."""
    if isinstance(graph, Edgeless):
        graph = graph.whole
    for name, (kind, value, dim) in graph.attributes.items():
        if kind in (Kind.PAIRS, Kind.MATRIX):
            yield from _watched(value)
        elif isinstance(graph, MemoryGraph) and kind is not Kind.OTHER and isinstance(value, Tensor) and value.nbytes:
            yield _Watched(name, value, dim, graph.last_seen[name])
