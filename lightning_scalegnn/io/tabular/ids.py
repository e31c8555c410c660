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
    if ids.null_count:
        batch.refuse_any(ids.is_null(), column, "is no id. Fill it in, or remove the row.")
    if pa.types.is_floating(ids.type):
        values = ids.to_numpy()
        is_exact = (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)) & (values == np.floor(values))
        batch.refuse_any(~is_exact, column, "is a float that may not be the exact id. Save ids as integers or text.")
        ids = ids.cast(pa.int64())
    try:
        ids = ids.cast(pa.string())
    except pa.ArrowException:
        batch.refuse(0, column, f"is in a column of type {ids.type}. Save ids as integers or text.")
    batch.refuse_any(pc.binary_length(ids).to_numpy() == 0, column, "is no id. Fill it in, or remove the row.")
    return ids


class IdIndex:
    """`append` every id, then `seal`, then `find`. All that grows with the graph is mapped from files."""

    def __init__(self, scratch: Path, is_text: bool) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        (self._folder / "offsets").write_bytes(bytes(8))
        self.size = self._bytes = 0
        self._integers = [] if is_text else [pa.int64(), pa.uint64()]  # the types that hold every id so far

    @property
    def type(self) -> pa.DataType:
        return self._integers[0] if self._integers else pa.string()

    def append(self, ids: pa.Array) -> None:
        offsets, content = _buffers(ids)
        with (self._folder / "offsets").open("ab") as file:
            file.write((offsets[1:].astype(np.int64) - offsets[0] + self._bytes).data)
        with (self._folder / "content").open("ab") as file:
            self._bytes += file.write(content[offsets[0] : offsets[-1]].data)
        self.size += len(ids)
        self._integers = [dtype for dtype in self._integers if _holds(dtype, ids)]

    def seal(self) -> tuple[int, int] | None:
        """Returns a node that repeats an id and the node it repeats, if there is one."""
        size = 8 << (2 * self.size - 1).bit_length()
        with (self._folder / "buckets").open("wb") as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # a full disk is an error here, but a signal in a mapped page
                os.posix_fallocate(file.fileno(), 0, size)
        self._buckets = np.asarray(np.memmap(self._folder / "buckets", np.int64, "r+"))
        self._offsets = np.asarray(np.memmap(self._folder / "offsets", np.int64, "r"))
        self._content = np.asarray(np.memmap(self._folder / "content", np.uint8, "r"))
        node, other = insert_all(self._buckets, self._offsets, self._content)
        return None if node < 0 else (node, other)

    def find(self, ids: pa.Array) -> np.ndarray:
        """Each id's node, or -1."""
        nodes = np.empty(len(ids), np.int64)
        find_all(self._buckets, self._offsets, self._content, *_buffers(ids), nodes)
        return nodes

    def known(self, cells: set[str]) -> set[str]:
        ids = pa.array(list(cells), pa.string())
        return set(ids.filter(self.find(ids) >= 0).to_pylist())

    def slice(self, start: int, size: int) -> pa.Array:
        buffers = pa.py_buffer(self._offsets), pa.py_buffer(self._content)
        ids = pa.LargeStringArray.from_buffers(self.size, *buffers).slice(start, size)
        return pa.concat_arrays([ids]).cast(self.type)  # a copy, whose offsets start at 0

    def runs(self) -> Iterator[pa.Array]:
        size = max(1, min(RUN, 2**25 * self.size // self._bytes))
        return (self.slice(start, size) for start in range(0, self.size, size))


def _buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offsets, content = strings.buffers()
    arrays = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset), np.frombuffer(content or b"", "u1")
    for array in arrays:
        array.flags.writeable = False  # one signature to compile
    return arrays


def _holds(dtype: pa.DataType, ids: pa.Array) -> bool:
    """Whether the ids are integers of that type, spelled as integers are: "007" and "+7" are text."""
    try:
        return ids.cast(dtype).cast(pa.string()).equals(ids)
    except pa.ArrowInvalid:
        return False
