"""A store's files: flat little-endian arrays, and a manifest that describes them."""

import contextlib
import json
import math
import mmap
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.utils.atomic import sync
from lightning_scalegnn.utils.memory import as_bytes

VERSION = 4
MANIFEST = "scalegnn-store.json"
ARRAY_NAMES = re.compile(r"(indptr|indices|edge_ids|ids|id_offsets|attribute_\d+(_bounds)?)\.bin")
PART_NAMES = re.compile(r"part_\d+")
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64", "complex64", "complex128")
}
REPAIR = "Copy the store again, or delete it and convert the graph again."
_OPEN_FILES = 1 << 16
RUN_BYTES = 32 << 20  # what a pass over an array holds at once


class ArrayEntry(TypedDict):
    dtype: str
    shape: list[int]
    crc32: int


def is_store(path: str | os.PathLike) -> bool:
    """Whether this folder claims to be a store. Opening it tells whether it is whole."""
    return os.path.isfile(Path(path).expanduser() / MANIFEST)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spans(length: int, row_bytes: int = 8) -> Iterator[tuple[int, int]]:
    """Cut `range(length)` into runs of bounded size."""
    step = max(1, RUN_BYTES // max(row_bytes, 8))
    return ((start, min(start + step, length)) for start in range(0, length, step))


class ArrayWriter:
    """Appends rows to one array. It writes rather than maps, so that a full disk is an error and not a signal."""

    def __init__(self, folder: Path, name: str, dtype: torch.dtype, row_shape: Sequence[int] = ()) -> None:
        self.name, self.dtype, self.row_shape = name, dtype, tuple(row_shape)
        self.rows = self._checksum = 0
        self._path = folder / f"{name}.bin"
        self._path.touch()

    def append(self, rows: Tensor | np.ndarray) -> None:
        """Tensors are cast to the array's dtype. A NumPy array has the right bytes already."""
        data = as_bytes(rows.to(self.dtype)).data if isinstance(rows, Tensor) else rows.tobytes()
        with self._path.open("ab") as file:
            file.write(data)
        self._checksum = zlib.crc32(data, self._checksum)
        self.rows += len(rows)

    def finish(self) -> ArrayEntry:
        """The array's entry in the manifest."""
        sync(self._path)
        return {"dtype": dtype_name(self.dtype), "shape": [self.rows, *self.row_shape], "crc32": self._checksum}


def extend_bounds(bounds: ArrayWriter, last: int, rows: np.ndarray, before: int) -> None:
    """Append where each row up to `last` starts. `rows` are those of the next entries, which follow `before` others."""
    first = bounds.rows
    for start, stop in spans(last + 1 - first):
        bounds.append(before + rows.searchsorted(np.arange(first + start, first + stop)))


def map_array(folder: Path, name: str, entry: ArrayEntry) -> Tensor:
    """A tensor on read-only pages, which all of a host's processes share."""
    path, dtype, shape = folder / f"{name}.bin", DTYPES[entry["dtype"]], entry["shape"]
    if not path.is_file():
        raise ValueError(f"The store {folder} is incomplete: it lacks {path.name}. {REPAIR}")
    size, expected = path.stat().st_size, math.prod(shape) * dtype.itemsize
    if size != expected:
        raise ValueError(
            f"The store {folder} is {'truncated' if size < expected else 'damaged'}: {path.name} has {size:,} bytes, "
            f"but should have {expected:,}. {REPAIR}"
        )
    with torch.inference_mode(False), path.open("rb") as file, warnings.catch_warnings():
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), dtype=dtype).view(shape)


def allow_many_maps() -> None:
    """Each map keeps a file open, and a graph of many types has more arrays than the usual limit of 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and macOS a hidden one.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))


def write_manifest(folder: Path, manifest: Mapping[str, object]) -> None:
    (folder / MANIFEST).write_text(json.dumps({**manifest, "crc32": manifest_checksum(manifest)}, indent=1) + "\n")
    sync(folder / MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    if not folder.exists():
        raise FileNotFoundError(f"There is no store at {folder}. Write one with `scalegnn convert`.")
    if not is_store(folder):
        raise ValueError(
            f"{folder} is not a store, or an incomplete one: it lacks {MANIFEST}. Write one with `scalegnn convert`."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["version"])
    except OSError as error:
        raise OSError(f"The store {folder} cannot be read ({error}). Check its permissions.") from error
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"The store {folder} is truncated or damaged: {MANIFEST} is unreadable. {REPAIR}") from error
    if version > VERSION:
        raise ValueError(
            f"The store {folder} has format version {version}, but this release reads versions up to {VERSION}. "
            "Upgrade lightning-scalegnn, or convert the graph again."
        )
    if manifest.pop("crc32", None) != manifest_checksum(manifest):
        raise ValueError(f"The store {folder} is damaged: {MANIFEST} does not match its checksum. {REPAIR}")
    return manifest


def manifest_checksum(manifest: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
