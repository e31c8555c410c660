"""Writes one folder of a store: a graph without types, a node type, an edge type, or pairs to predict."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph import slots_of, validation
from lightning_scalegnn.graph.attributes import SPLIT_MASKS
from lightning_scalegnn.graph.conversion import Conversion
from lightning_scalegnn.graph.store import format
from lightning_scalegnn.graph.store.format import ArrayWriter, extend_bounds, map_array
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.summary import longest, recorded_statistics, summarise
from lightning_scalegnn.graph.times import time_name
from lightning_scalegnn.io import limits
from lightning_scalegnn.io.source import Source
from lightning_scalegnn.io.writer.held_out import HeldOut, PairSet, held_out_pairs
from lightning_scalegnn.io.writer.lists import write_lists
from lightning_scalegnn.io.writer.records import Records, check_dtype
from lightning_scalegnn.io.writer.reverses import Reverses
from lightning_scalegnn.io.writer.sorter import Sorter
from lightning_scalegnn.io.writer.splits import RandomSplit, picked
from lightning_scalegnn.utils import atomic
from scalegnn_kernels.jit import index_dtype

_OFFSET_BYTES = 8  # of a node, in `indptr`
_ENTRY_BYTES = 8  # of an edge at least, in `indices` and `edge_ids`


class Job(NamedTuple):
    """What all parts of a conversion share. `dtype` is that of `x`."""

    scratch: Path
    dtype: torch.dtype | None
    progress: bool
    split: int | None = None  # the one to keep, of several


class PartWriter:
    """Write the nodes, the pairs and the edges, as far as the part has them, and then `finish`.

    Args:
        edges: Off for a part that has no `edge_index`.
        undirected: Add the reverse of each edge that has none.
    """

    def __init__(self, source: Source, folder: Path, job: Job, edges: bool = True, undirected: bool = False) -> None:
        self.source, self.folder, self.job, self.undirected = source, folder, job, undirected
        self.num_nodes = source.num_nodes
        self.num_sources = source.num_nodes if source.num_sources is None else source.num_sources
        self.arrays: dict[str, ArrayWriter] = {}
        self.attributes: dict[str, dict[str, Any]] = {"edge_index": {"kind": "edge_index"}} if edges else {}
        self.parts: list[PartWriter] = []
        self.pairs: dict[str, Store] = {}
        self.added_edges = source.added_edges
        self.num_edges = self.loops = self.left_out = 0
        self.has_picked = self._has_drawn = self._has_gaps = False
        self._is_doubled = self.added_edges > 0  # by the source
        self._edges = Records("edge")
        self._by_target = Sorter(job.scratch, ("target",), (0, self.num_nodes - 1))
        self._held_out = PairSet(job.scratch, self.num_sources)

    def part(self, source: Source, edges: bool = True, undirected: bool = False) -> "PartWriter":
        """A store inside this one. Folders are numbered, since a type's name need not be a valid file name."""
        folder = self.folder / f"part_{len(self.parts)}"
        folder.mkdir()
        self.parts.append(PartWriter(source, folder, self.job, edges, undirected))
        return self.parts[-1]

    def write_nodes(self) -> None:
        self._require_disk(self.num_nodes, "nodes", _OFFSET_BYTES)
        columns = Records("node", self.job.dtype, warns=self.source.columns is None)
        sorter = Sorter(self.job.scratch, ("slot",), (0, self.num_nodes - 1))
        with self._bar("Reading nodes", self.num_nodes) as bar:
            for run in filter(None, self.source.nodes):
                if self.job.split is not None and any(run[name].ndim == 2 for name in SPLIT_MASKS if name in run):
                    run, self.has_picked = picked(run, self.job.split), True
                name, first = next(iter(run.items()))
                stop = columns.count + len(first)
                if stop > self.num_nodes:
                    validation.check_length(name, stop, self.num_nodes, "node")
                slots = slots_of(torch.arange(columns.count, stop), self.num_nodes)
                records = columns.pack({"slot": slots}, run)
                if stop == len(slots):  # The first run tells the rows' size.
                    self._require_disk(self.num_nodes, "nodes", records.itemsize)
                sorter.add(records)
                bar.update(len(slots))
        for name in columns.layout:
            validation.check_length(name, columns.count, self.num_nodes, "node")
        self._has_gaps = "x" in columns.not_finite
        writers = self._attribute_arrays(columns)
        with self._bar("Writing nodes", columns.count) as bar:
            for records in sorter.runs():
                columns.unpack(records, writers)
                bar.update(len(records))
        self._write_ids()
        lists = {}
        for name in self.source.list_names:
            values = self._attribute_array(name, "lists", torch.int64, ())
            lists[name] = values, self._array(f"{values.name}_bounds", torch.int64)
            self.attributes[name]["bounds"] = lists[name][1].name
        write_lists(self.source.lists, lists, self.num_nodes, self.job.scratch)

    def node_rows(self, name: str) -> Tensor | None:
        """What has been written of a node attribute."""
        if self.attributes.get(name, {}).get("kind") != "node":
            return None
        array = self.arrays[self.attributes[name]["array"]]
        return map_array(self.folder, array.name, array.finish())

    def write_split(self, split: RandomSplit) -> None:
        if masks := [name for name in SPLIT_MASKS if name in self.attributes]:
            raise ValueError(
                f"The graph has a split already, in `{masks[0]}`. Drop `--random-split`, or leave a table's split out "
                "with `--ignore-columns`."
            )
        y = self.node_rows("y")
        arrays = {name: self._attribute_array(name, "node", torch.bool, ()) for name in SPLIT_MASKS}
        for run in split.runs(self.num_nodes, y):
            for name, mask in run.items():
                arrays[name].append(mask)
        self._has_drawn = True
        self.source.notes.append(
            f"Split the {'' if y is None else 'labelled '}nodes at random, with seed {split.seed}."
        )

    def _write_ids(self) -> None:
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

    def write_pairs(self) -> None:
        for name, source in self.source.pairs.items():
            part = self.part(source)
            part.write_edges(name=name)
            part.finish()
            self.attributes[name] = {"kind": "pairs", "part": part.folder.name}
            self.pairs[name] = Store(part.folder)

    def held_out_pairs(self) -> Iterator[HeldOut]:
        return held_out_pairs(self.pairs if self.source.holds_out else {})

    def hold_out(self, pairs: HeldOut) -> None:
        """Leave out the edges between these ids that are not earlier, and those whose reverses would be such edges."""
        self._held_out.add(pairs)
        if self.undirected or self._is_doubled:
            self._held_out.add(pairs.flipped())

    def write_edges(self, reverse: "PartWriter | None" = None, name: str = "edge_index") -> None:
        """`reverse` is handed each edge the other way round, since the stream can be read only once."""
        self._require_disk(self.num_nodes, "nodes", _OFFSET_BYTES)
        self._require_disk(self.source.num_edges or 0, "edges", _ENTRY_BYTES)
        reverses = Reverses(self.job.scratch, self.num_nodes)
        with self._bar("Reading edges", self.source.num_edges) as bar:
            for given in self.source.edges:
                run = self._kept(given, name)
                records = self._add_edges(run)
                if self.undirected:
                    reverses.add(records, _times(run))
                if reverse:
                    reverse._add_edges(run | {"edge_index": run["edge_index"].flip(0)})
                bar.update(len(records))
        self.num_edges = self._edges.count
        if self._is_doubled:
            self.added_edges -= self.left_out // 2
        if self.undirected:
            with self._bar("Adding reverse edges", None) as bar:
                for records in reverses.missing(self._edges.count):
                    self._by_target.add(records)
                    self.num_edges += len(records)
                    self.added_edges += len(records)
                    bar.update(len(records))
        self._write_rows(self._by_target.runs())

    def finish(self, notes: Sequence[str] = (), **types: object) -> None:
        source = self.source
        if "indptr" not in self.arrays:
            self._write_rows(())
        constants = dict(source.constants)
        if "x" not in self.attributes and source.num_sources is None and not types:
            constants["num_nodes"] = self.num_nodes
        shapes = {}  # A constant is written as one row, but keeps its own shape.
        for name, value in constants.items():
            if isinstance(value, Tensor):
                check_dtype(name, value)
                array = self._attribute_array(name, "other", value.dtype, value.shape)
                array.append(value[None])
                shapes[array.name] = list(value.shape)
            else:
                self.attributes[name] = {"kind": "other", "value": value}
        arrays = {name: array.finish() for name, array in self.arrays.items()}
        for name, shape in shapes.items():
            arrays[name]["shape"] = shape
        mapped = {name: map_array(self.folder, name, entry) for name, entry in arrays.items()}
        nodes = {name: mapped[entry["array"]] for name, entry in self.attributes.items() if entry["kind"] == "node"}
        for name in source.list_names:
            self.attributes[name]["longest"] = longest(mapped[self.attributes[name]["bounds"]])
        summary = summarise(mapped["indptr"], nodes, len(source.class_names or ()))
        if self.left_out:
            notes = [f"Left out {self.left_out:,} of the edges, which are validation or test pairs.", *notes]
        optional = types | ({} if source.num_sources is None else {"num_sources": self.num_sources})
        if self.parts:
            optional["parts"] = {part.folder.name: part.checksum for part in self.parts}
        if source.columns is not None:
            optional["columns"] = source.columns.as_plain()
        if (conversion := self._conversion()) != Conversion():
            optional["conversion"] = conversion._asdict()
        if source.names is not None:
            optional["names"] = source.names
        if recorded := recorded_statistics(nodes):
            optional["statistics"] = recorded | {"has_gaps": self._has_gaps}
            if source.columns is not None and (
                blurred := _blurred(source.columns.features, recorded, nodes["x"].dtype)
            ):
                notes = [f"`--dtype` rounds away much of what tells {blurred} apart. Convert without it.", *notes]
        if self._has_gaps and source.columns is not None:
            notes = ["Missing cells are NaN in `x`, which the ready-made models fill in.", *notes]
        manifest = {
            "version": format.VERSION,
            "num_nodes": self.num_nodes,
            "num_edges": self.num_edges,
            "arrays": arrays,
            "attributes": [{"name": name, **self.attributes[name]} for name in self._order()],
            "class_names": source.class_names,
            "summary": summary | {"loops": self.loops, "added_edges": self.added_edges},
            "notes": [*source.notes, *notes],
            **optional,
        }
        format.write_manifest(self.folder, manifest)
        atomic.sync(self.folder)
        self.checksum: int = format.manifest_checksum(manifest)

    def _conversion(self) -> Conversion:
        conversion = Conversion(time_unit=self.source.time_unit())
        if self._has_drawn or self.has_picked:
            return conversion._replace(split="random" if self._has_drawn else "picked")
        return conversion

    def _require_disk(self, count: int, unit: str, row_bytes: int) -> None:
        limits.require_disk(f"{count} {unit} of {row_bytes:,} bytes", count * row_bytes, self.folder)

    def _kept(self, run: dict[str, Tensor], name: str) -> dict[str, Tensor]:
        validation.check_edge_index(run["edge_index"], name)
        validation.check_ends(name, ends := run["edge_index"].long(), (self.num_sources, self.num_nodes))
        is_held_out = self._held_out.covers(ends, run.get("edge_time") if self.source.time_unit() else None)
        if not is_held_out.any():
            return run | {"edge_index": ends}
        self.left_out += int(is_held_out.sum())
        return {key: ends[:, ~is_held_out] if key == "edge_index" else rows[~is_held_out] for key, rows in run.items()}

    def _add_edges(self, run: dict[str, Tensor]) -> np.ndarray:
        sizes = zip(run["edge_index"], (self.num_sources, self.num_nodes), strict=True)
        sources, targets = (slots_of(ids.contiguous(), count).to(index_dtype(count)) for ids, count in sizes)
        ids = torch.arange(self._edges.count, self._edges.count + len(sources))
        attributes = {name: rows for name, rows in run.items() if name != "edge_index"}
        records = self._edges.pack({"id": ids, "source": sources, "target": targets}, attributes)
        self._by_target.add(records)
        return records

    def _write_rows(self, runs: Iterable[np.ndarray]) -> None:
        indptr = self._array("indptr", torch.int64)
        indices = self._array("indices", index_dtype(self.num_sources))
        edge_ids = self._array("edge_ids", index_dtype(self.num_edges))
        writers = self._attribute_arrays(self._edges)
        with self._bar("Writing edges", self.num_edges) as bar:
            for edges in runs:
                extend_bounds(indptr, int(edges["target"][-1]), edges["target"].astype(np.int64), indices.rows)
                indices.append(edges["source"].copy())
                edge_ids.append(torch.from_numpy(edges["id"].copy()))
                self._edges.unpack(edges, writers)
                self.loops += int((edges["source"] == edges["target"]).sum())
                bar.update(len(edges))
        extend_bounds(indptr, self.num_nodes, np.empty(0, np.int64), indices.rows)

    def _order(self) -> list[str]:
        edges = [name for name, entry in self.attributes.items() if entry["kind"] == "edge"]
        names = dict.fromkeys([*self.source.order, "x", "edge_index", *edges, "y", *self.attributes])
        return [name for name in names if name in self.attributes]

    def _array(self, name: str, dtype: torch.dtype, row_shape: tuple[int, ...] = ()) -> ArrayWriter:
        if name not in self.arrays:
            self.arrays[name] = ArrayWriter(self.folder, name, dtype, row_shape)
        return self.arrays[name]

    def _attribute_arrays(self, columns: Records) -> dict[str, ArrayWriter]:
        return {name: self._attribute_array(name, columns.kind, *row) for name, row in columns.layout.items()}

    def _attribute_array(self, name: str, kind: str, dtype: torch.dtype, row_shape: tuple[int, ...]) -> ArrayWriter:
        if name in self.attributes:
            raise ValueError(f"The graph has two attributes named `{name}`. Rename one of them.")
        # Files are numbered, since an attribute's name need not be a valid file name.
        array = self._array(f"attribute_{len(self.attributes)}", dtype, row_shape)
        self.attributes[name] = {"kind": kind, "array": array.name}
        return array

    def _bar(self, title: str, total: int | None) -> tqdm:
        return tqdm(desc=title, total=total, unit="", unit_scale=True, leave=False, disable=not self.job.progress)


def _times(run: dict[str, Tensor]) -> np.ndarray | None:
    """Integers that are equal where the edges' times are."""
    name = time_name([name for name, rows in run.items() if name != "edge_index" and rows.shape[1:].numel() == 1])
    if name is None:
        return None
    times = run[name].reshape(-1)
    return (times.double().view(torch.long) if times.is_floating_point() else times.long()).numpy()


def _blurred(names: list[str], statistics: dict[str, Any], dtype: torch.dtype) -> str:
    """The columns that vary little beside their mean, as years and latitudes do, if they are stored in 16 bits."""
    step = torch.finfo(dtype).eps if dtype.itemsize == 2 else 0
    columns = zip(names, statistics["mean"], statistics["std"], strict=True)
    return ", ".join([repr(name) for name, mean, std in columns if step * abs(mean) > std / 8][:12])
