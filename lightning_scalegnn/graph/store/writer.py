"""Writing a store from streams of nodes and edges, in bounded memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.sources.arrays import ArraySource
from lightning_scalegnn.graph.sources.source import Source
from lightning_scalegnn.graph.store.format import ArrayWriter, map_array, spans, write_manifest
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.records import Columns, check_dtype
from lightning_scalegnn.graph.store.reverses import Reverses
from lightning_scalegnn.graph.store.sorter import Sorter
from lightning_scalegnn.graph.store.staging import staged
from lightning_scalegnn.graph.store.summary import summarise
from scalegnn_kernels.jit import index_dtype

FEATURE_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def write_store(
    source: Source | Callable[[Path], Source],
    out: str | os.PathLike,
    *,
    undirected: bool = False,
    dtype: torch.dtype | str | None = None,
    force: bool = False,
    progress: bool = True,
) -> Store:
    """Write the store `out`, which appears only once it is whole.

    Args:
        source: The graph, or a function that opens it, given a scratch folder on the store's disk.
        undirected: Add the reverse of each edge that has none, after the original edges.
        dtype: What `x` is stored as: fp32, fp16 or bf16. By default it keeps its dtype.
        force: Replace a store that is at `out`.
    """
    if dtype is not None and dtype not in (*FEATURE_DTYPES, *FEATURE_DTYPES.values()):
        raise ValueError(f"`dtype` is {dtype!r}, but must be one of {list(FEATURE_DTYPES)}.")
    out = Path(out).expanduser().resolve()
    with staged(out, force) as (folder, scratch):
        writer = _Writer(source if isinstance(source, Source) else source(scratch), folder, scratch, progress)
        writer.write_nodes(FEATURE_DTYPES[dtype] if isinstance(dtype, str) else dtype)
        writer.write_ids()
        writer.write_edges(undirected)
        writer.finish(undirected)
    return Store(out)


class _Writer:
    def __init__(self, source: Source, folder: Path, scratch: Path, progress: bool) -> None:
        if source.num_nodes < 1:
            raise ValueError("The graph has no nodes. Give it features `x`, or set `num_nodes`.")
        self.source, self.num_nodes = source, source.num_nodes
        self.folder, self.scratch, self.progress = folder, scratch, progress
        self.arrays: dict[str, ArrayWriter] = {}
        self.attributes: dict[str, dict[str, Any]] = {"edge_index": {"kind": "edge_index"}}
        self.num_edges = self.added_edges = self.loops = 0

    def write_nodes(self, dtype: torch.dtype | None) -> None:
        columns, sorter = Columns("node", dtype), Sorter(self.scratch, ("slot",), (0, self.num_nodes - 1))
        with self._bar("Reading nodes", self.num_nodes) as bar:
            for run in filter(None, self.source.nodes):
                name, first = next(iter(run.items()))
                stop = columns.count + len(first)
                if stop > self.num_nodes:
                    validation.check_length(name, stop, self.num_nodes, "node")
                slots = slots_of(torch.arange(columns.count, stop), self.num_nodes)
                sorter.add(columns.pack({"slot": slots}, run))
                bar.update(len(slots))
        for name in columns.layout:
            validation.check_length(name, columns.count, self.num_nodes, "node")
        writers = self._attribute_arrays(columns)
        with self._bar("Writing nodes", columns.count) as bar:
            for records in sorter.runs():
                columns.unpack(records, writers)
                bar.update(len(records))

    def write_ids(self) -> None:
        if self.source.original_ids is None:
            return
        count = 0
        for run in filter(len, self.source.original_ids):
            count += len(run)
            if pa.types.is_integer(run.type):
                dtype = torch.uint64 if run.type == pa.uint64() else torch.int64
                self._array("ids", dtype).append(torch.from_numpy(run.to_numpy().copy()))
                continue
            text = run.cast(pa.large_string())
            offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset : text.offset + len(text) + 1]
            ids, ends = self._array("ids", torch.uint8), self._array("id_offsets", torch.int64)
            ends.append((offsets - offsets[0] + ids.rows)[1 if ends.rows else 0 :])
            ids.append(np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]])
        validation.check_length("original_ids", count, self.num_nodes, "node")

    def write_edges(self, undirected: bool) -> None:
        columns, sorter = Columns("edge"), Sorter(self.scratch, ("target",), (0, self.num_nodes - 1))
        reverses = Reverses(self.scratch, self.num_nodes)
        with self._bar("Reading edges", self.source.num_edges) as bar:
            for run in self.source.edges:
                records = self._edge_records(columns, dict(run))
                sorter.add(records)
                if undirected:
                    reverses.add(records)
                bar.update(len(records))
        if undirected:
            with self._bar("Adding reverse edges", None) as bar:
                for records in reverses.missing(columns.count):
                    sorter.add(records)
                    self.added_edges += len(records)
                    bar.update(len(records))
        self.num_edges = columns.count + self.added_edges
        self._write_rows(sorter.runs(), columns)

    def finish(self, undirected: bool) -> None:
        source = self.source
        constants = dict(source.constants) if isinstance(source, ArraySource) else {}
        if "x" not in self.attributes:
            constants["num_nodes"] = self.num_nodes
        shapes = {}
        for name, value in constants.items():
            if isinstance(value, Tensor):
                check_dtype(name, value)
                array = self._attribute_array(name, "other", value.dtype, value.shape)
                array.append(value[None])
                shapes[array.name] = {"shape": list(value.shape)}
            else:
                self.attributes[name] = {"kind": "other", "value": value}
        arrays = {name: array.finish() | shapes.get(name, {}) for name, array in self.arrays.items()}
        nodes = {
            name: map_array(self.folder, entry["array"], arrays[entry["array"]])
            for name, entry in self.attributes.items()
            if entry["kind"] == "node"
        }
        summary = summarise(map_array(self.folder, "indptr", arrays["indptr"]), nodes, len(source.class_names or ()))
        manifest = {
            "num_nodes": self.num_nodes,
            "num_edges": self.num_edges,
            "arrays": arrays,
            "attributes": [{"name": name, **self.attributes[name]} for name in self._order()],
            "class_names": source.class_names,
            "summary": summary | {"loops": self.loops, "added_edges": self.added_edges + self._source_reverses},
            "notes": [*source.notes, self._reverses_note(undirected)],
        }
        write_manifest(self.folder, manifest)

    def _edge_records(self, columns: Columns, run: dict[str, Tensor]) -> np.ndarray:
        edge_index = run.pop("edge_index")
        validation.check_edge_index(edge_index)
        validation.check_node_ids("edge_index", edge_index := edge_index.long(), self.num_nodes)
        sources, targets = slots_of(edge_index, self.num_nodes).to(index_dtype(self.num_nodes))
        ids = torch.arange(columns.count, columns.count + len(sources))
        return columns.pack({"id": ids, "source": sources, "target": targets}, run)

    def _write_rows(self, runs: Iterable[np.ndarray], columns: Columns) -> None:
        indptr, indices = self._array("indptr", torch.int64), self._array("indices", index_dtype(self.num_nodes))
        edge_ids, writers = self._array("edge_ids", index_dtype(self.num_edges)), self._attribute_arrays(columns)

        def start_rows(last: int, targets: np.ndarray) -> None:
            first = indptr.rows
            for start, stop in spans(last + 1 - first):
                indptr.append(indices.rows + targets.searchsorted(np.arange(first + start, first + stop)))

        with self._bar("Writing edges", self.num_edges) as bar:
            for edges in runs:
                start_rows(int(edges["target"][-1]), edges["target"].astype(np.int64))
                indices.append(edges["source"].copy())
                edge_ids.append(torch.from_numpy(edges["id"].copy()))
                columns.unpack(edges, writers)
                self.loops += int((edges["source"] == edges["target"]).sum())
                bar.update(len(edges))
        start_rows(self.num_nodes, np.empty(0, np.int64))

    def _order(self) -> list[str]:
        given = self.source.order if isinstance(self.source, ArraySource) else []
        edges = [name for name, entry in self.attributes.items() if entry["kind"] == "edge"]
        names = dict.fromkeys([*given, "x", "edge_index", *edges, "y", *self.attributes])
        return [name for name in names if name in self.attributes]

    @property
    def _source_reverses(self) -> int:
        return self.source.added_edges if isinstance(self.source, ArraySource) else 0

    def _reverses_note(self, undirected: bool) -> str:
        if added := self.added_edges + self._source_reverses:
            return f"Added {added:,} reverse edge{'s' * (added > 1)}."
        if undirected:
            return "Added no reverse edges: every edge has its reverse already."
        return "Added no reverse edges: the edges are stored as given. `--undirected` adds those that are missing."

    def _array(self, name: str, dtype: torch.dtype, row_shape: tuple[int, ...] = ()) -> ArrayWriter:
        if name not in self.arrays:
            self.arrays[name] = ArrayWriter(self.folder, name, dtype, row_shape)
        return self.arrays[name]

    def _attribute_arrays(self, columns: Columns) -> dict[str, ArrayWriter]:
        return {name: self._attribute_array(name, columns.kind, *row) for name, row in columns.layout.items()}

    def _attribute_array(self, name: str, kind: str, dtype: torch.dtype, row_shape: tuple[int, ...]) -> ArrayWriter:
        if name in self.attributes:
            raise ValueError(f"The graph has two attributes named `{name}`. Rename one of them.")
        # Files are numbered, since an attribute's name need not be a valid file name.
        array = self._array(f"attribute_{len(self.attributes)}", dtype, row_shape)
        self.attributes[name] = {"kind": kind, "array": array.name}
        return array

    def _bar(self, title: str, total: int | None) -> tqdm:
        return tqdm(desc=title, total=total, unit="", unit_scale=True, leave=False, disable=not self.progress)
