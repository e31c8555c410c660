"""Opening a store."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Attribute, Kind, Lists
from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.graph.conversion import Conversion
from lightning_scalegnn.graph.ownership import ids_of
from lightning_scalegnn.graph.store import format
from lightning_scalegnn.graph.store.format import MANIFEST, REPAIR
from lightning_scalegnn.graph.typed import EdgeType


class Store:
    """A graph mapped from disk. Opening checks the manifest and the files' sizes, and reads no rows.

    The tensors are on read-only pages: writing to one ends the process. A copy or a pickle holds only the path.

    A typed graph's store has no nodes or edges of its own: they are in `nodes` and `relations`.

    Attributes:
        indptr: int64 `[num_nodes + 1]`. Row r has the edges that end in slot r.
        indices: Each entry's source, as a slot.
        edge_ids: Each entry's position in the original order of the edges. They ascend within a row.
        attributes: In the batch's order. Nodes' rows are in slot order, and edges' rows in entry order.
        class_names: What the values of `y` stand for, if the labels were text.
        columns: What those of `x` and `categories` stand for, if they come from a table.
        summary: `degrees`, `loops`, `added_edges`, `classes` and `splits`, as counted at conversion.
        notes: Sentences on how the graph was converted.
        arrays: Every file's contents, by name.
        parts: The stores inside this one, by folder: types, and the values of attributes that are pairs.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().resolve()
        self.manifest = manifest = format.read_manifest(self.path)
        self.num_nodes: int = manifest["num_nodes"]
        self.num_sources: int = manifest.get("num_sources", self.num_nodes)
        self.num_edges: int = manifest["num_edges"]
        self.class_names: list[str] | None = manifest["class_names"]
        self.columns = Columns.of_plain(manifest.get("columns"))
        self.conversion = Conversion(**manifest.get("conversion", {}))
        self.summary: dict[str, Any] = manifest["summary"]
        self.notes: list[str] = manifest["notes"]
        self.has_loops: bool = self.summary["loops"] > 0
        format.allow_many_maps()
        self.arrays = {name: format.map_array(self.path, name, entry) for name, entry in manifest["arrays"].items()}
        self.indptr, self.indices, self.edge_ids = (self.arrays[name] for name in ("indptr", "indices", "edge_ids"))
        self.parts = {name: self._part(name, checksum) for name, checksum in manifest.get("parts", {}).items()}
        self.nodes: dict[str, Store] = {name: self.parts[part] for name, part in manifest.get("node_types", ())}
        self.relations: dict[EdgeType, Store] = {
            tuple(edge_type): self.parts[part] for edge_type, part in manifest.get("edge_types", ())
        }
        self.attributes = {entry["name"]: self._attribute(entry) for entry in manifest["attributes"]}

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.path,)

    def __repr__(self) -> str:
        if self.nodes:
            return f"Store({str(self.path)!r}, node_types={list(self.nodes)}, edge_types={list(self.relations)})"
        return f"Store({str(self.path)!r}, num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def with_parts(self) -> list["Store"]:
        return [self, *(store for part in self.parts.values() for store in part.with_parts())]

    @property
    def ids_checksum(self) -> list[int] | None:
        arrays = self.manifest["arrays"]
        return [arrays[name]["crc32"] for name in ("ids", "id_offsets") if name in arrays] or None

    def checksum_of(self, name: str) -> int | None:
        """Of an attribute that is an array."""
        arrays = (entry.get("array") for entry in self.manifest["attributes"] if entry["name"] == name)
        array = next(arrays, None)
        return None if array is None else int(self.manifest["arrays"][array]["crc32"])

    def original_ids(self, slots: Tensor) -> pa.Array | None:
        """These nodes' ids in the user's files: `large_string`, int64 or uint64. `None` if the files had none."""
        if "ids" not in self.arrays:
            return None
        positions, ids = ids_of(slots.cpu(), self.num_nodes).numpy(), self.arrays["ids"].numpy()
        if "id_offsets" not in self.arrays:
            return pa.array(ids[positions])
        offsets = pa.py_buffer(self.arrays["id_offsets"].numpy())
        return pa.LargeStringArray.from_buffers(self.num_nodes, offsets, pa.py_buffer(ids)).take(positions)

    def _part(self, name: str, checksum: int) -> "Store":
        if not format.is_store(self.path / name):
            raise ValueError(f"The store {self.path} is incomplete: it lacks {name}/{MANIFEST}. {REPAIR}")
        part = Store(self.path / name)
        if format.manifest_checksum(part.manifest) != checksum:
            raise ValueError(f"The store {self.path} is damaged: {name} is a part of another store. {REPAIR}")
        return part

    def _attribute(self, entry: dict[str, Any]) -> Attribute:
        kind = Kind(entry["kind"])
        if kind is Kind.PAIRS:
            return Attribute(kind, self.parts[entry["part"]])
        if kind is Kind.LISTS:
            return Attribute(kind, Lists(self.arrays[entry["array"]], self.arrays[entry["bounds"]], entry["longest"]))
        if "array" not in entry:
            return Attribute(kind, entry.get("value"))
        value = self.arrays[entry["array"]]
        with torch.inference_mode(False):
            return Attribute(kind, value.clone() if kind is Kind.OTHER else value)  # a module may write to these
