"""The arrays in an OGB folder, in either raw layout."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from lightning_scalegnn.graph.sources import archives

REPAIR = "Download the data set again."
_SPLITS = {"train": "train", "val": "valid", "test": "test"}


def raw_arrays(raw: Path, scratch: Path | None) -> dict[str, np.ndarray]:
    """The arrays under the names of the binary layout. `edge_index` has a row for each edge."""
    if (raw / "data.npz").exists():
        arrays = archives.map_npz(raw / "data.npz", scratch) | archives.map_npz(raw / "node-label.npz", scratch)
        if missing := {"edge_index", "num_nodes_list", "num_edges_list", "node_label"} - set(arrays):
            raise ValueError(f"The `.npz` files in {raw} lack the arrays {sorted(missing)}. {REPAIR}")
        return arrays | {"edge_index": arrays["edge_index"].T}
    files: dict[str, tuple[str, Any]] = {
        "num_nodes_list": ("num-node-list", np.int64),
        "num_edges_list": ("num-edge-list", np.int64),
        "edge_index": ("edge", np.int64),
        "node_label": ("node-label", np.float64),
    }
    optional = {"node_feat": ("node-feat", np.float32), "edge_feat": ("edge-feat", np.float32)}
    files |= {name: file for name, file in optional.items() if (raw / f"{file[0]}.csv.gz").exists()}
    for pattern in ("species", "node_*", "edge_*"):
        for path in sorted(raw.glob(f"{pattern}.csv.gz")):
            stem = path.name.removesuffix(".csv.gz")
            files["node_species" if stem == "species" else stem] = (stem, np.float64)
    return {name: _table(raw / f"{stem}.csv.gz", dtype, scratch) for name, (stem, dtype) in files.items()}


def split_ids(folder: Path, scratch: Path | None) -> dict[str, np.ndarray]:
    """The ids of the nodes in "train", "val" and "test"."""
    if not (path := folder / "split_dict.pt").exists():
        return {split: _table(folder / f"{name}.csv.gz", np.int64, scratch).ravel() for split, name in _SPLITS.items()}
    return ids_of_split_dict(archives.load_weights_only(path), str(path))


def ids_of_split_dict(splits: Any, origin: str) -> dict[str, np.ndarray]:
    ids = {}
    for split, name in _SPLITS.items():
        value = splits.get(name) if isinstance(splits, dict) else None
        ids[split] = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value).ravel()
        if ids[split].size and ids[split].dtype.kind not in "iu":
            raise ValueError(f"{origin} gives {value!r:.60} for {name!r}, but must give integer node ids. {REPAIR}")
    return ids


def _table(path: Path, dtype: Any, scratch: Path | None) -> np.ndarray:
    if not path.is_file():
        raise FileNotFoundError(f"The OGB folder lacks {path}. {REPAIR}")
    try:
        with gzip.open(path) as file:
            width = file.readline(archives.BLOCK).count(b",") + 1
        blocks = (_parsed(lines, width, dtype).data for lines in _lines(path))
        return archives.spooled(blocks, scratch, path.name).view(dtype).reshape(-1, width)
    except (pa.ArrowInvalid, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a gzipped table of numbers ({error!s:.200}). {REPAIR}") from error


def _lines(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        while block := file.read(archives.BLOCK):
            yield block + file.readline(archives.BLOCK)


def _parsed(lines: bytes, width: int, dtype: Any) -> np.ndarray:
    """Among floats, an empty line or cell is NaN: that is how a missing label is written."""
    names, is_float = [str(column) for column in range(width)], np.dtype(dtype).kind == "f"
    table = csv.read_csv(
        io.BytesIO(lines),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(lines) + 1),
        csv.ParseOptions(ignore_empty_lines=not is_float),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype)), null_values=[""] if is_float else []
        ),
    )
    return np.stack([column.to_numpy() for column in table.columns], axis=1)
