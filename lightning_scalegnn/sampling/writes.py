"""Notices writes to the user's tensors while a run works on copies of them: a device's, or the whole graph's shares.

torch counts a write to a tensor, but not one through `.data` or NumPy. Only the values tell of those, and reading all
of them would cost more than a step. So each step compares one piece of each tensor with its checksum. A write that is
found too late, when steps may have used the earlier values, is an error.
"""

import weakref
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, Kind, stores
from lightning_scalegnn.graph.in_memory import GIVEN_EDGES, MemoryGraph, plain_on_host
from lightning_scalegnn.graph.values import Sparse
from lightning_scalegnn.utils.memory import checksum

PIECE_BYTES = 256 << 10
PIECES_BEFORE_A_PASS = 64  # on a device. Hooks mostly write between two passes over a loader.
_PROBED_ROWS = 16


class Writes:
    """Lasts for one run.

    Attributes:
        digest: Of all writes so far. It is equal on ranks that made the same ones.
    """

    def __init__(self) -> None:
        self.digest = 0
        self._graphs: dict[weakref.ref[AnyGraph], list[_Watched]] = {}

    def look(self, graph: AnyGraph, pieces: int = 1) -> bool:
        """Whether an attribute has changed since the last look. Its version then has too, which renews its copies."""
        if (key := weakref.ref(graph)) not in self._graphs:
            self._forget_dead_graphs()
            self._graphs[key] = [each for own in stores(graph).values() for each in _watched(own)]
            return False
        changed = [watched for watched in self._graphs[key] if watched.look(pieces)]
        for watched in changed:
            self.digest ^= hash((*watched.checksums, watched.changes)) % 2**62
        return bool(changed)

    def finish(self) -> None:
        """Compare all that the steps have not reached."""
        graphs, self._graphs = self._graphs, {}
        for watched in chain.from_iterable(graphs.values()):
            watched.finish()

    def _forget_dead_graphs(self) -> None:
        for key in [key for key in self._graphs if key() is None]:
            for watched in self._graphs.pop(key):
                watched.finish()


class _Watched:
    """One tensor, in pieces along the dim that runs over the nodes or edges.

    Args:
        is_indexed: Whether the graph has built an index from it, which no write can reach.
    """

    def __init__(self, name: str, value: Tensor, dim: int, is_indexed: bool = False) -> None:
        self._is_indexed = is_indexed
        self._name, self._rows = name, value.movedim(dim, 0)
        self._piece_rows = max(1, PIECE_BYTES * len(self._rows) // value.nbytes)
        self._count = -(-len(self._rows) // self._piece_rows)
        self._next = self.changes = 0
        self._last_mark = (0, 0)
        self._read_all()

    def look(self, pieces: int) -> bool:
        is_announced = self._mark() != self._last_mark
        if not is_announced and not self._differs(min(pieces, self._count)):
            self._was_complete = pieces >= self._count
            return False
        if not is_announced and (not self._was_complete or self._rows.is_inference()):
            raise self._too_late()
        before = self.checksums
        self._read_all()
        if self.checksums == before:  # Another view of its memory was written to.
            return False
        if self._is_indexed:
            raise self._too_late()
        torch.autograd.graph.increment_version(self._rows)
        self._last_mark = self._mark()
        self.changes += 1
        return True

    def finish(self) -> None:
        if not self._was_complete and self._mark() == self._last_mark and self._differs(self._count):
            raise self._too_late()

    def _read_all(self) -> None:
        self.checksums = [self._checksum(piece) for piece in range(self._count)]
        self._last_mark = self._mark()
        self._was_complete = True  # whether the last look compared every piece

    def _mark(self) -> tuple[int, int]:
        """It changes at once with a write that torch counts, and with one to most rows."""
        rows = self._rows
        probed = 0 if self._count == 1 else checksum(rows[:: max(1, len(rows) // _PROBED_ROWS)])
        return 0 if rows.is_inference() else rows._version, probed

    def _differs(self, pieces: int) -> bool:
        """Of the next so many."""
        numbers = [(self._next + turn) % self._count for turn in range(pieces)]
        self._next = (self._next + pieces) % self._count
        return any(self._checksum(piece) != self.checksums[piece] for piece in numbers)

    def _checksum(self, piece: int) -> int:
        return checksum(self._rows[piece * self._piece_rows : (piece + 1) * self._piece_rows])

    def _too_late(self) -> RuntimeError:
        if self._is_indexed:
            return RuntimeError(
                f"The graph's `{self._name}` was written to during this run, but the DataModule has indexed its "
                "earlier values. Make a new `ScaleGNNDataModule` after the write."
            )
        return RuntimeError(
            f"The graph's `{self._name}` was written to through NumPy or `.data` during this run. torch does not count "
            "such writes, so steps may have used a copy of the earlier values. Write to the tensor itself, as in "
            f"`data.{self._name}[rows] = values`, and run again."
        )


def _watched(graph: Graph, edges_name: str = "edge_index") -> Iterator[_Watched]:
    """The tensors that it shares with the user. A store has none."""
    edges = GIVEN_EDGES[graph]() if graph in GIVEN_EDGES else None
    if edges is not None and edges.is_cpu and edges.numel():
        yield _Watched(edges_name, plain_on_host(edges), 1, is_indexed=True)
    for name, (kind, value, dim) in graph.attributes.items():
        if kind in (Kind.PAIRS, Kind.MATRIX):
            yield from _watched(value, name)
        elif not isinstance(graph, MemoryGraph) or kind is Kind.OTHER:
            continue
        elif isinstance(value, Tensor) and value.nbytes:
            yield _Watched(name, value, dim)
        elif isinstance(value, Sparse):
            entries = value.tensor._values() if value.tensor.is_sparse else value.tensor.values()
            if entries.nbytes:
                yield _Watched(name, entries, 0, is_indexed=True)
