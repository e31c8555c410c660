"""Users' files as arrays, mapped where they must take no private memory. Nothing here runs a pickle's code."""

import contextlib
import math
import mmap
import pickle
import re
import struct
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData, storage
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from tqdm import tqdm

from lightning_scalegnn.io import limits

BLOCK = 8 << 20
Arrays = dict[str, np.ndarray]


def spooled(blocks: Iterable[bytes | memoryview], scratch: Path | None, title: str) -> np.ndarray:
    """These bytes, mapped from a file that has no name, and so ends with the array or the process."""
    bar = tqdm(desc=f"Unpacking {title}", unit="B", unit_scale=True, leave=False, delay=2, disable=None)
    with bar, tempfile.TemporaryFile(dir=scratch) as file:
        for block in blocks:
            bar.update(file.write(block))
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0) if file.tell() else bytearray(), np.uint8)


def is_npz(path: Path) -> bool:
    """By its contents if its name does not tell, since `torch.save` writes zip files too."""
    if path.suffix.lower() == ".npz":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def load_npz(path: Path, skipped: Collection[str] = ()) -> Arrays:
    """A `.npz` file's arrays, in memory. Those named in `skipped` are left out if they are pickled."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path of a `.npz` file, or a PyG `Data`.")
    with _opened_npz(path, blames_disk=False) as archive:
        sizes = {
            info.filename.removesuffix(".npy"): _array_bytes(archive, info, skipped) for info in archive.infolist()
        }
    limits.require_memory(f"The arrays in {path}", sum(sizes.values()), limits.TO_STORE)
    with _opened_npz(path, blames_disk=False), np.load(path, allow_pickle=False) as file:
        return {name: file[name] for name, size in sizes.items() if size}


def map_npz(path: Path, scratch: Path | None, skipped: Collection[str] = ()) -> Arrays:
    """A `.npz` file's arrays. Compressed ones are unpacked into `scratch`, and the others are mapped in place."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Check the path.")
    with _opened_npz(path, blames_disk=True) as archive:
        arrays = {info.filename: _member(path, archive, info, scratch, skipped) for info in archive.infolist()}
    return {name.removesuffix(".npy"): array for name, array in arrays.items() if array is not None}


@contextlib.contextmanager
def _opened_npz(path: Path, blames_disk: bool) -> Iterator[zipfile.ZipFile]:
    """With `blames_disk`, an `OSError` is let through, since it may come from a full scratch folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            # No checksum covers the table of contents, where a wrong length hides later entries in a comment.
            if any(b"PK\x01\x02" in member.comment for member in archive.infolist()):
                raise zipfile.BadZipFile("its table of contents is damaged")
            yield archive
    except Exception as error:  # A damaged archive fails in zipfile, zlib or NumPy, each in its own way.
        if blames_disk and isinstance(error, OSError) and error.errno not in (None, 22):  # 22 is a wild seek
            raise
        raise ValueError(
            f"{path} cannot be read as a `.npz` file of plain arrays ({error}). Write it again with `numpy.savez`."
        ) from error


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def _read_header(member: IO[bytes], info: zipfile.ZipInfo, skipped: Collection[str]) -> _Header | None:
    """`None` for something that an archiver added, or that is skipped."""
    magic = member.read(8)
    if not magic.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    read = np.lib.format.read_array_header_1_0 if magic[6] == 1 else np.lib.format.read_array_header_2_0
    header = _Header(*read(member))
    if header.dtype.hasobject and info.filename.removesuffix(".npy") in skipped:
        return None
    if header.dtype.hasobject:
        raise ValueError(f"`{info.filename}` holds pickled objects")
    if info.file_size - member.tell() < math.prod(header.shape) * header.dtype.itemsize:
        raise ValueError(f"`{info.filename}` is too short for its shape {list(header.shape)}")
    limits.check_shape(info.filename, header.shape)
    return header


def _array_bytes(archive: zipfile.ZipFile, info: zipfile.ZipInfo, skipped: Collection[str]) -> int:
    with archive.open(info) as member:
        return info.file_size if _read_header(member, info, skipped) else 0


def _member(
    path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo, scratch: Path | None, skipped: Collection[str]
) -> np.ndarray | None:
    with archive.open(info) as member:
        if (found := _read_header(member, info, skipped)) is None:
            return None
        shape, is_fortran, dtype = found
        header = member.tell()
        if info.compress_type == zipfile.ZIP_STORED:
            for _ in _blocks(member):  # zipfile compares the checksum at the end
                pass
            whole = np.memmap(path, np.uint8, "r").view(np.ndarray)
            start = info.header_offset + 30 + sum(struct.unpack_from("<HH", whole.data, info.header_offset + 26))
            data = whole[start + header : start + info.file_size]
        else:
            data = spooled(_blocks(member), scratch, info.filename)
    return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(BLOCK), b"")


def load_weights_only(path: Path) -> Any:
    """What `torch.save` wrote, if that is tensors, arrays of numbers or text, plain values and PyG's containers."""
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [Data, HeteroData, DataEdgeAttr, DataTensorAttr]
    allowed += [storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage]
    allowed += [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]
    allowed += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    known = torch.serialization.get_safe_globals()  # The context would take these off the user's list on leaving.
    try:
        with torch.serialization.safe_globals([item for item in allowed if item not in known]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged file fails in many ways.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError(
                f"{path} holds a `{found[1]}`, and unpickling that could run code. Save only tensors and plain "
                "values, in a dict or a PyG `Data`."
            ) from error
        raise ValueError(
            f"{path} cannot be read with `torch.load(weights_only=True)`: it is damaged, or of another format. Write "
            "it again with `torch.save` and its default protocol."
        ) from error
