"""The nodes' ids, in files, and the way from an id to its node. An integer is the same id as its digits."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch
from scalegnn_kernels.probing import find_all, insert_all

RUN = 2**18


def id_text(batch: Batch, column: int) -> pa.Array:
    ids = batch.columns[column]
    if pa.types.is_floating(ids.type) and not ids.null_count:
        values = ids.to_numpy()
        is_exact = (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)) & (values == np.floor(values))
        batch.refuse_any(~is_exact, column, "is a float that may not be the exact id. Save ids as integers or text.")
        ids = ids.cast(pa.int64())
    try:
        ids = ids.cast(pa.string())
    except pa.ArrowException:
        batch.refuse(0, column, f"is in a column of type {ids.type}. Save ids as integers or text.")
    batch.refuse_any(
        pc.binary_length(ids).fill_null(0).to_numpy() == 0, column, "is no id. Fill it in, or remove the row."
    )
    return ids


class IdIndex:
    """`append` every id and `seal`, or `add_new` ids; then `find`. All that grows with the graph is mapped."""

    def __init__(self, scratch: Path, node_type: str | None, has_table: bool = False, is_text: bool = False) -> None:
        self.node_type, self.has_table = node_type, has_table
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        (self.folder / "offsets").write_bytes(bytes(8))
        self.size = self._bytes = 0
        self._buckets = np.empty(0, np.int64)
        self._integers = [] if is_text else [pa.int64(), pa.uint64()]  # the types that hold every id so far

    def append(self, ids: pa.Array) -> None:
        offsets, content = _buffers(ids)
        with (self.folder / "offsets").open("ab") as file:
            file.write((offsets[1:].astype(np.int64) - offsets[0] + self._bytes).data)
        with (self.folder / "content").open("ab") as file:
            self._bytes += file.write(content[offsets[0] : offsets[-1]].data)
        self.size += len(ids)
        self._integers = [dtype for dtype in self._integers if _holds(dtype, ids)]

    def add_new(self, ids: pa.Array) -> None:
        if len(new := ids.filter(self.find(ids) < 0).unique()):
            self.append(new)
            self.seal(self.size - len(new))

    def seal(self, first: int = 0) -> tuple[int, int] | None:
        """Index the nodes from `first` on. Returns a node that repeats an id and the node it repeats, if any."""
        if (size := 8 << (2 * self.size - 1).bit_length()) > self._buckets.nbytes:
            with (self.folder / "buckets").open("wb") as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):  # a full disk is an error here, but a signal in a mapped page
                    os.posix_fallocate(file.fileno(), 0, size)
            self._buckets, first = np.asarray(np.memmap(self.folder / "buckets", np.int64, "r+")), 0
        self._offsets = np.asarray(np.memmap(self.folder / "offsets", np.int64, "r"))
        self._content = np.asarray(np.memmap(self.folder / "content", np.uint8, "r"))
        node, other = insert_all(self._buckets, self._offsets, self._content, first)
        return None if node < 0 else (node, other)

    def find(self, ids: pa.Array) -> np.ndarray:
        """Each id's node, or -1."""
        nodes = np.full(len(ids), -1)
        if self.size:
            find_all(self._buckets, self._offsets, self._content, *_buffers(ids), nodes)
        return nodes

    def known(self, cells: set[str]) -> set[str]:
        ids = pa.array(list(cells), pa.string())
        return set(ids.filter(self.find(ids) >= 0).to_pylist())

    def text(self, node: int) -> str:
        return self._content[self._offsets[node] : self._offsets[node + 1]].tobytes().decode()

    def runs(self) -> Iterator[pa.Array]:
        size = max(1, min(RUN, 2**25 * self.size // max(1, self._bytes)))
        for start in range(0, self.size, size):
            ids = pa.LargeStringArray.from_buffers(self.size, pa.py_buffer(self._offsets), pa.py_buffer(self._content))
            # The copy's offsets start at 0.
            yield pa.concat_arrays([ids.slice(start, size)]).cast(self._integers[0] if self._integers else pa.string())


def names_of_ids(node_type: str | None) -> list[str]:
    """What a column of this type's ids is likely to be called."""
    return [f"{node_type}{suffix}" for suffix in ("_id", "id", " id", "-id", "")] if node_type else []


def _buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, content = strings.buffers()
    arrays = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset), np.frombuffer(content or b"", "u1")
    arrays[0].flags.writeable = arrays[1].flags.writeable = False  # one signature to compile
    return arrays


def _holds(dtype: pa.DataType, ids: pa.Array) -> bool:
    """Whether the ids are integers of that type, spelled as integers are: "007" and "+7" are text."""
    try:
        return ids.cast(dtype).cast(pa.string()).equals(ids)
    except pa.ArrowInvalid:
        return False
