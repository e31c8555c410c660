"""A sample's edges, cut out of the block that a device keeps."""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from lightning_scalegnn.graph import Graph
from lightning_scalegnn.sampling.device_partition import DevicePartition
from lightning_scalegnn.sampling.resident import Residence, ResidentBlock
from lightning_scalegnn.sampling.subgraph import LocalSubgraph, OwnEdges
from lightning_scalegnn.sampling.usage import Usage, used_in_runs
from scalegnn_kernels import Csr
from scalegnn_kernels.csr import Pattern, Transpose

# It yields vectors of sizes on the device, is sent their values, and so ends.
Sizing = Generator[list[Tensor], list[list[int]], None]


class DeviceSubgraph(LocalSubgraph):
    """What the device has no room for comes from `on_host`, which cuts the same entries in the same order."""

    targets: DevicePartition
    sources: DevicePartition
    is_on_device = True

    def __init__(
        self,
        graph: Graph,
        targets: DevicePartition,
        sources: DevicePartition,
        resident: ResidentBlock,
        residence: Residence,
    ) -> None:
        super().__init__(graph, targets, sources)
        self._resident, self._residence = resident, residence
        self._on_host = LocalSubgraph(graph, targets.on_host, sources.on_host)

    @property
    def on_host(self) -> LocalSubgraph:
        return self._on_host

    def cut(self, with_transpose: bool) -> Sizing:
        resident, targets, sources = self._resident, self.targets, self.sources
        rows, columns = targets.numbered(of_sources=False), sources.numbered(of_sources=True)
        is_symmetric = resident.is_symmetric and targets is sources
        (x, y, _), (i, j, _) = targets.axes, targets.coordinates
        started = resident.cutter.start(rows, columns)
        # The transpose's empty rows are the block's unused columns.
        turned = None if is_symmetric or not (with_transpose or x > 1) else resident.transposed.start(columns, rows)
        marks = [
            None if y == 1 else started.indptr.diff() > 0,
            None if x == 1 or not turned else turned.indptr.diff() > 0,
        ]
        runs = (targets.target_counts.sum(1).tolist(), j), (sources.source_counts.sum(1).tolist(), i)
        none = started.indptr[:0]
        used = [none if mark is None else used_in_runs(mark, *run) for mark, run in zip(marks, runs, strict=True)]
        loops = self._loops_on_device() if self.graph.has_loops and targets is sources else none

        (nnz,), num_loops, *counts = yield [started.indptr[-1:], loops, *used]

        self.num_loops = num_loops[0] if num_loops else self.num_loops
        self._usage = [None if mark is None else Usage(mark, each) for mark, each in zip(marks, counts, strict=True)]
        pattern, entries = started.finish(nnz)
        self._block, self._entries = pattern.matrix(None), entries
        self.made = [pattern.indptr, pattern.indices, entries, *(mark for mark in marks if mark is not None)]
        if is_symmetric:
            transposed, transposed_entries = Pattern(pattern.indptr, pattern.indices, len(columns)), entries
        elif turned is not None:
            transposed, transposed_entries = turned.finish(nnz)
            self.made += [transposed.indptr, transposed.indices, transposed_entries]
        else:
            return
        pattern.is_symmetric = is_symmetric
        order = lambda: torch.searchsorted(entries, resident.order()[transposed_entries].long())  # noqa: E731
        pattern.known = Transpose.cached(lambda: transposed, order)

    def _loops_on_device(self) -> Tensor:
        return self._of_fibre("loops", self.graph.loop_counts).sum()[None]

    def block(self) -> Csr:
        return self._block

    def usage(self) -> list[Usage | None]:
        return self._usage

    def block_values(self, name: str) -> Tensor:
        if (values := self._resident.edge_values(name)) is None:
            return self.on_host.block_values(name)
        return values.take(self._entries)

    def block_edge_ids(self) -> Tensor:
        ids = self._resident.edge_ids()
        return self.on_host.block_edge_ids() if ids is None else ids[self._entries].long()

    def whole_degrees(self, weight: str | None, outgoing: bool) -> Tensor:
        version = 0 if weight is None else self.graph.version_of(weight)
        return self._of_fibre((weight, outgoing), lambda slots: self.graph.degrees(slots, weight, outgoing), version)

    def _cut_own_edges(self) -> OwnEdges:
        if not self._is_whole_block:
            return self.on_host.own_edges
        ends = self.sources.positions(self._block.indices.long()), self.targets.positions(self._block.row_indices())
        return OwnEdges(self._entries, self.block_edge_ids(), torch.stack(ends))

    def own_values(self, name: str) -> Tensor:
        return self.block_values(name) if self._is_whole_block else self.on_host.own_values(name)

    @property
    def _is_whole_block(self) -> bool:
        return self.targets.axes == (1, 1, 1)

    def _of_fibre(self, key: object, of_slots: Callable[[Tensor], Tensor], version: int = 0) -> Tensor:
        """A number for each of the fibre's nodes, out of a vector that the device keeps."""
        whole, residence = self.targets.fibre_range, self._residence
        make = lambda: of_slots(torch.arange(whole.start, whole.stop, device="cpu")).to(residence.device)  # noqa: E731
        fibre, kept = self.targets.fibre, residence.once((self._resident.name, "of nodes", key), make, version)
        return kept[fibre - whole.start if whole.start else fibre]
