"""The arrays in an OGB folder, in any raw layout."""

import gzip
import io
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from lightning_scalegnn.graph import EdgeType
from lightning_scalegnn.io import archives
from lightning_scalegnn.io.archives import Arrays

REPAIR = "Download the data set again."
SPLITS = {"train": "train", "val": "valid", "test": "test"}


def raw_arrays(raw: Path, scratch: Path | None, has_labels: bool) -> Arrays:
    """The arrays under the names of the binary layout. `edge_index` has a row for each edge."""
    if (raw / "data.npz").exists():
        arrays = archives.map_npz(raw / "data.npz", scratch)
        needed = {"edge_index", "num_nodes_list", "num_edges_list"}
        if has_labels:
            arrays |= archives.map_npz(raw / "node-label.npz", scratch)
            needed.add("node_label")
        if missing := needed - set(arrays):
            raise ValueError(f"The `.npz` files in {raw} lack the arrays {sorted(missing)}. {REPAIR}")
        return arrays | {"edge_index": arrays["edge_index"].T}
    arrays = {"num_nodes_list": _table(raw / "num-node-list.csv.gz", np.int64, scratch), **_edges(raw, scratch)}
    if has_labels:
        arrays["node_label"] = _table(raw / "node-label.csv.gz", np.float64, scratch)
    return arrays | _optional(raw, scratch)


def typed_arrays(raw: Path, scratch: Path | None, has_labels: bool) -> tuple[dict[str, Arrays], dict[EdgeType, Arrays]]:
    """Each node type's and each edge type's arrays, named as by `raw_arrays`."""
    triplets = _text(raw / "triplet-type-list.csv.gz")
    if wrong := [row for row in triplets if len(row) != 3]:
        raise ValueError(f"{raw}/triplet-type-list.csv.gz has the row {wrong[0]}, but should list edge types. {REPAIR}")
    nodes = {}
    for name, count in _by_type(raw / "num-node-dict.csv.gz").items():
        if not count.isdecimal():
            raise ValueError(f"{raw}/num-node-dict.csv.gz has {count!r} for {name!r}, but needs a count. {REPAIR}")
        nodes[name] = {"num_nodes_list": np.array([int(count)]), **_optional(raw / "node-feat" / name, scratch)}
    if has_labels:
        for name in _chosen(raw / "nodetype-has-label.csv.gz"):
            _check_known(name, nodes, raw / "nodetype-has-label.csv.gz")
            nodes[name]["node_label"] = _table(raw / "node-label" / name / "node-label.csv.gz", np.float64, scratch)
    relations = {}
    for source, name, target in sorted(triplets):
        for node_type in (source, target):
            _check_known(node_type, nodes, raw / "triplet-type-list.csv.gz")
        folder = raw / "relations" / f"{source}___{name}___{target}"
        relations[source, name, target] = _edges(folder, scratch) | _optional(folder, scratch)
    return nodes, relations


def _check_known(node_type: str, known: Collection[str], path: Path) -> None:
    if node_type not in known:
        raise ValueError(f"{path} names the unknown node type {node_type!r}. The graph has {list(known)}. {REPAIR}")


def _edges(folder: Path, scratch: Path | None) -> Arrays:
    files = {"num_edges_list": "num-edge-list", "edge_index": "edge"}
    return {name: _table(folder / f"{stem}.csv.gz", np.int64, scratch) for name, stem in files.items()}


def _optional(folder: Path, scratch: Path | None) -> Arrays:
    features = {name: folder / f"{name.replace('_', '-')}.csv.gz" for name in ("node_feat", "edge_feat")}
    arrays = {name: _table(path, np.float32, scratch) for name, path in features.items() if path.exists()}
    for pattern in ("species", "node_*", "edge_*"):
        for path in sorted(folder.glob(f"{pattern}.csv.gz")):
            stem = path.name.removesuffix(".csv.gz")
            arrays["node_species" if stem == "species" else stem] = _table(path, np.float64, scratch)
    return arrays


def split_ids(folder: Path, scratch: Path | None) -> Arrays:
    """The ids of the nodes in "train", "val" and "test"."""
    if not (path := folder / "split_dict.pt").exists():
        return {split: _table(folder / f"{name}.csv.gz", np.int64, scratch).ravel() for split, name in SPLITS.items()}
    return ids_of_split_dict(archives.load_weights_only(path), str(path))


def typed_split_ids(folder: Path, node_types: Collection[str], scratch: Path | None) -> dict[str, Arrays]:
    """`split_ids` for each node type that is split."""
    if not (path := folder / "split_dict.pt").exists():
        path = folder / "nodetype-has-split.csv.gz"
        ids = {node_type: split_ids(folder / node_type, scratch) for node_type in _chosen(path)}
    else:
        splits = split_dicts(folder)
        ids = {}
        for node_type in splits["train"]:
            own = {SPLITS[split]: given.get(node_type) for split, given in splits.items()}
            ids[node_type] = ids_of_split_dict(own, str(path))
    for node_type in ids:
        _check_known(node_type, node_types, path)
    return ids


def split_dicts(folder: Path) -> dict[str, dict[str, object]]:
    """The dicts that `torch.save` wrote for "train", "val" and "test", in one file or in three."""
    whole = archives.load_weights_only(path) if (path := folder / "split_dict.pt").exists() else None
    splits = {}
    for split, name in SPLITS.items():
        if whole is None:
            value = archives.load_weights_only(path := _existing(folder / f"{name}.pt"))
        else:
            value = whole.get(name) if isinstance(whole, dict) else None
        if not isinstance(value, dict):
            raise ValueError(f"{path} gives {value!r:.60} for {name!r}, but must give a dict of arrays. {REPAIR}")
        splits[split] = value
    return splits


def ids_of_split_dict(splits: object, origin: str) -> Arrays:
    ids = {}
    for split, name in SPLITS.items():
        value = splits.get(name) if isinstance(splits, dict) else None
        ids[split] = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value).ravel()
        if ids[split].size and ids[split].dtype.kind not in "iu":
            raise ValueError(f"{origin} gives {value!r:.60} for {name!r}, but must give integer node ids. {REPAIR}")
    return ids


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"The OGB folder lacks {path}. {REPAIR}")
    return path


def _text(path: Path) -> list[list[str]]:
    try:
        return [line.split(",") for line in gzip.decompress(_existing(path).read_bytes()).decode().splitlines() if line]
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a gzipped table ({error!s:.200}). {REPAIR}") from error


def _by_type(path: Path) -> dict[str, str]:
    rows = _text(path)
    if len(rows) != 2 or len(rows[0]) != len(rows[1]):
        raise ValueError(f"{path} holds {rows!r:.80}, but should hold the node types above one row. {REPAIR}")
    return dict(sorted(zip(*rows, strict=True)))


def _chosen(path: Path) -> list[str]:
    return [node_type for node_type, value in _by_type(path).items() if value.lower() in ("true", "1")]


def _table(path: Path, dtype: type[np.number], scratch: Path | None) -> np.ndarray:
    try:
        with gzip.open(_existing(path)) as file:
            width = file.readline(archives.BLOCK).count(b",") + 1
        blocks = (_parsed(lines, width, dtype).data for lines in _lines(path))
        return archives.spooled(blocks, scratch, path.name).view(dtype).reshape(-1, width)
    except (pa.ArrowInvalid, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a gzipped table of numbers ({error!s:.200}). {REPAIR}") from error


def _lines(path: Path) -> Iterator[bytes]:
    with gzip.open(path) as file:
        while block := file.read(archives.BLOCK):
            yield block + file.readline(archives.BLOCK)


def _parsed(lines: bytes, width: int, dtype: type[np.number]) -> np.ndarray:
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
