"""Reads the tables of a sharded checkpoint, without running or trusting anything in its folder.

`torch.distributed.checkpoint` wrote them, but its own reader would unpickle their index freely.
"""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm.checkpoint_folder import INDEX, PIECES
from lightning_scalegnn.embedding.rows import TableLayout, ids_in

_RECORD_MODULES = ("torch.distributed.checkpoint.", "pathlib")


class StoredChunk(NamedTuple):
    """Consecutive slots of one table, and the bytes of a file in which `torch.save` stored them."""

    slots: range
    file: Path
    offset: int
    length: int


@dataclass(frozen=True)
class StoredRows:
    """A table, or an optimizer's state for it, that has yet to be read."""

    folder: Path
    chunks: tuple[StoredChunk, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_into(self, rows: TableLayout, local: Tensor) -> None:
        """Fill `local` with this rank's rows."""
        target = rows.executor.stored(local)
        for slots, values in self._read(rows.own):
            target[slots.start - rows.own.start : slots.stop - rows.own.start] = values
        rows.executor.flush(target)

    def whole(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype)
        for slots, values in self._read(range(len(out))):
            out[ids_in(slots, len(out))] = values
        return out

    def _read(self, wanted: range) -> Iterator[tuple[range, Tensor]]:
        for chunk in self.chunks:
            slots = range(max(wanted.start, chunk.slots.start), min(wanted.stop, chunk.slots.stop))
            if slots:
                yield slots, self._values(chunk)[slots.start - chunk.slots.start : slots.stop - chunk.slots.start]

    def _values(self, chunk: StoredChunk) -> Tensor:
        with chunk.file.open("rb") as file:
            file.seek(chunk.offset)
            saved = io.BytesIO(file.read(chunk.length))
        try:
            values = torch.load(saved, "cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds for damaged bytes.
            raise _damaged(self.folder, f"{chunk.file.name} holds something other than rows") from error
        shape = (len(chunk.slots), *self.shape[1:])
        if type(values) is not Tensor or (values.shape, values.dtype) != (shape, self.dtype):
            raise _damaged(self.folder, f"{chunk.file.name} holds other rows than the index says")
        return values


def read_index(folder: Path) -> dict[str, StoredRows]:
    """The tensors in a folder of tables, by name. Every row of each is accounted for, and every file is there."""
    if not (folder / INDEX).is_file():
        raise _damaged(folder, f"{INDEX} is missing")
    try:
        with (folder / INDEX).open("rb") as file:
            index = _IndexUnpickler(file).load().state
        tensors = {name: _described(folder, name, index) for name in index["state_dict_metadata"]}
    except Exception as error:  # A damaged pickle may fail in any way.
        raise _damaged(folder, f"{INDEX} cannot be used: {error}") from error
    for chunk in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
        if not chunk.file.is_file() or chunk.file.stat().st_size < chunk.offset + chunk.length:
            raise _damaged(folder, f"{chunk.file.name} is missing or too short")
    return tensors


def _described(folder: Path, name: str, index: dict[str, Any]) -> StoredRows:
    tensor = index["state_dict_metadata"][name].state
    shape = tuple(map(int, tensor["size"]))
    dtype = tensor["properties"].state[0]
    places = {key.state["offset"]: at.state for key, at in index["storage_data"].items() if key.state["fqn"] == name}
    chunks: list[StoredChunk] = []
    end = 0
    for extent in sorted((record.state for record in tensor["chunks"]), key=lambda extent: extent["offsets"]):
        place = places[extent["offsets"]]
        if not PIECES.fullmatch(place["relative_path"]):
            raise ValueError(f"it names {place['relative_path']!r}, which is none of the folder's own files")
        slots = range(extent["offsets"][0], extent["offsets"][0] + extent["sizes"][0])
        chunk = StoredChunk(slots, folder / place["relative_path"], int(place["offset"]), int(place["length"]))
        row_bytes = torch.Size(shape[1:]).numel() * dtype.itemsize
        if slots.start != end or chunk.offset < 0 or chunk.length < len(slots) * row_bytes:
            raise ValueError(f"it lacks rows of {name}")
        chunks.append(chunk)
        end = slots.stop
    if end != shape[0]:
        raise ValueError(f"it lacks rows of {name}")
    return StoredRows(folder, tuple(chunks), shape, dtype)


class _Record:
    """Stands in for an object of the index. It keeps the pickled state, and does nothing with it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    """It imports nothing, and yields only plain values, dtypes and records."""

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.startswith(_RECORD_MODULES) or (module, name) == ("torch.serialization", "_get_layout"):
            return type("Record", (_Record,), {})  # A pickle can set a class's attributes, so it gets its own.
        raise pickle.UnpicklingError(f"it asks for `{module}.{name}`, which no index needs, and which was not run")


def _damaged(folder: Path, reason: str) -> OSError:
    return OSError(f"The tables in {folder} are incomplete or damaged: {reason}. Copy the whole checkpoint again.")
