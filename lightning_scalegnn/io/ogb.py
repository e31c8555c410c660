"""OGB's node and link data sets, read without importing `ogb`, which prompts and calls the network."""

import contextlib
import copy
import hashlib
import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, Dataset

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.store import Store, is_store
from lightning_scalegnn.graph.store.contents import foreign
from lightning_scalegnn.graph.typed import blamed_on
from lightning_scalegnn.io import limits, ogb_files, ogb_links
from lightning_scalegnn.io.archives import Arrays, spooled
from lightning_scalegnn.io.arrays import Lazy, chunks, lazy, ranges, runs
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.paths import cache_folder, is_real_folder

_CACHE_REVISION = 1  # Raising it converts every folder again.
# OGB keeps these in its package, not in the download: the split, and whether the files list each edge one way only.
_KNOWN = {
    "arxiv": ("time", False),
    "products": ("sales_ranking", True),
    "proteins": ("species", True),
    "papers100m": ("time", False),
    "mag": ("time", False),
    "ppa": ("throughput", True),
    "collab": ("time", True),
    "ddi": ("target", True),
    "citation2": ("time", False),
    "wikikg2": ("time", False),
    "biokg": ("random", False),
    "vessel": ("spatial", False),
}
_ZIP_NAMES = {"ppassoc": "ppa", "citation-v2": "citation2", "wikikg-v2": "wikikg2"}
_HOMOGENEOUS = ("edge.csv.gz", "num-node-list.csv.gz", "node-label.csv.gz", "node-label.npz")
_HETEROGENEOUS = ("triplet-type-list.csv.gz", "num-node-dict.csv.gz", "edge_index_dict.npz")
_CACHED = re.compile(r"store-[0-9a-f]{16}")
_FEATURES = {"node_feat": "x", "edge_feat": "edge_attr"}


def is_ogb_folder(path: str | os.PathLike) -> bool:
    raw = Path(path).expanduser() / "raw"
    return any(os.path.isfile(raw / name) for name in (*_HOMOGENEOUS, *_HETEROGENEOUS, "data.npz"))


def read_ogb(path: str | os.PathLike, scratch: Path | None = None) -> Source | TypedSource:
    """The graph that OGB's own loader gives, with its split as masks or pairs. Files are unpacked into `scratch`."""
    folder = _checked_folder(path)
    name = _name(path)
    split, add_reverses = _KNOWN.get(name, (None, False))
    split_folder = _split_folder(folder, split)
    has_labels = any((folder / "raw").glob("node-label*")) or not any(split_folder.glob("*.pt"))
    is_typed = any((folder / "raw" / file).exists() for file in _HETEROGENEOUS)
    source = (_read_typed if is_typed else _read_plain)(folder, split_folder, has_labels, scratch)
    source.notes.append(f"The split is {split_folder.name!r}.")
    if add_reverses and isinstance(source, Source):
        source.edges = map(_with_reverses, source.edges)
        source.added_edges = source.num_edges or 0
        source.num_edges = 2 * source.added_edges
        title = f"ogb{'n' if has_labels else 'l'}-{name}"
        source.notes.append(f"{title} lists each edge one way, so each is followed by its reverse, as in OGB.")
        if name == "collab":
            source.holds_out = False
            source.notes.append("Authors of a validation or test pair may have an edge from an earlier year.")
    elif name not in _KNOWN:
        source.notes.append(f"{folder.name!r} is not the name of a known OGB data set, so it is read as directed.")
    return source


def _read_plain(folder: Path, split_folder: Path, has_labels: bool, scratch: Path | None) -> Source:
    arrays = ogb_files.raw_arrays(folder / "raw", scratch, has_labels)
    num_nodes = _only_count(folder, arrays.pop("num_nodes_list"))
    num_edges, edges = _edges(folder, arrays)
    nodes = _nodes(arrays, num_nodes, ogb_files.split_ids(split_folder, scratch) if has_labels else {}, scratch)
    source = Source(num_nodes, runs(nodes), runs(edges), num_edges=num_edges)
    if not has_labels:
        ogb_links.add_pairs(source, split_folder)
    return source


def _read_typed(folder: Path, split_folder: Path, has_labels: bool, scratch: Path | None) -> TypedSource:
    nodes, relations = ogb_files.typed_arrays(folder / "raw", scratch, has_labels)
    splits = ogb_files.typed_split_ids(split_folder, nodes, scratch) if has_labels else {}
    source, numbers = TypedSource({}, {}), {}
    for node_type, arrays in nodes.items():
        count = _only_count(folder, arrays.pop("num_nodes_list"))
        with blamed_on(node_type):
            source.nodes[node_type] = Source(count, runs(_nodes(arrays, count, splits.get(node_type, {}), scratch)), ())
    for edge_type, arrays in relations.items():
        if len(arrays.get("edge_reltype", ())):
            numbers[edge_type] = int(arrays["edge_reltype"].flat[0])
        with blamed_on(edge_type):
            count, edges = _edges(folder, arrays)
        sources, targets = (source.nodes[end].num_nodes for end in edge_type[::2])
        source.relations[edge_type] = Source(targets, (), runs(edges), num_edges=count, num_sources=sources)
    if not has_labels:
        ogb_links.add_typed_pairs(source.relations, numbers, split_folder)
    return source


def _edges(folder: Path, arrays: Arrays) -> tuple[int, dict[str, Lazy]]:
    """Takes the edges' arrays out of `arrays`."""
    count, edge_index = _only_count(folder, arrays.pop("num_edges_list")), arrays.pop("edge_index")
    if edge_index.size == 0:
        edge_index = np.empty((0, 2), np.int64)
    if edge_index.shape != (count, 2) or edge_index.dtype.kind not in "iu":
        raise ValueError(
            f"The edges in {folder} are {edge_index.dtype} of shape {list(edge_index.shape)}, but should be "
            f"{count} pairs of integers. {ogb_files.REPAIR}"
        )
    own = {key: arrays.pop(key) for key in list(arrays) if key.startswith("edge")}
    return count, {"edge_index": lazy(edge_index, np.int64), **_attributes(own, count, "edge")}


def _nodes(arrays: Arrays, count: int, splits: Arrays, scratch: Path | None) -> dict[str, Lazy]:
    nodes = {}
    if (labels := arrays.pop("node_label", None)) is not None:
        validation.check_length("node-label", len(labels), count, "node")
        nodes["y"] = _labels(labels)
    nodes |= _attributes(arrays, count, "node")
    if scratch is not None:
        limits.require_disk(f"{count} nodes", 8 * count, scratch)
    for split, ids in splits.items():
        # On disk and written out in full, so that it takes no private memory and a full disk is an error.
        mask = spooled((bytes(stop - start) for start, stop in ranges((count,))), scratch, split).view(np.bool_)
        nodes[f"{split}_mask"] = lazy(_select(mask, split, ids, labels))
    return nodes


def _attributes(arrays: Arrays, count: int, unit: str) -> dict[str, Lazy]:
    attributes = {}
    for key, array in arrays.items():
        validation.check_length(key, len(array) if array.ndim else None, count, unit)
        dtype = np.int64 if key not in _FEATURES and _are_whole(array) else np.float32
        attributes[_FEATURES.get(key, key)] = lazy(array, dtype)
    return attributes


def store_of_ogb(path: str | os.PathLike) -> Store:
    """The folder's store, converted on first use and when its files change. Of many callers, one converts."""
    folder = _checked_folder(path)
    files = sorted(file for inner in ("raw", "split") for file in (folder / inner).rglob("*") if file.is_file())
    stamps = [(str(file.relative_to(folder)), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    name = f"store-{_digest((_CACHE_REVISION, _name(path), stamps))}"
    beside, elsewhere = folder / "scalegnn", cache_folder() / f"{folder.name}-{_digest(str(folder))}"
    for cache in (beside, elsewhere):
        if is_store(cache / name):
            return Store(cache / name)
    cache = beside if os.access(beside if beside.exists() else folder, os.W_OK) else elsewhere
    with contextlib.suppress(FileExistsError):  # Another process converted it while this one waited.
        write_store(partial(read_ogb, path), cache / name)
        for stale in set(cache.glob("store-*")) - {cache / name}:
            _remove_if_cached(stale)
    return Store(cache / name)


def _remove_if_cached(path: Path) -> None:
    """A store of the user's own stays, and so does one that holds other files."""
    with contextlib.suppress(OSError):
        if _CACHED.fullmatch(path.name) and is_real_folder(path) and is_store(path) and not any(foreign(path)):
            with atomic.Workspace(path) as workspace:
                workspace.take_target()


def data_of_ogb_dataset(dataset: Dataset) -> Data:
    """The graph of a `PygNodePropPredDataset`, with its split as masks. It shares the data set's tensors."""
    data = dataset[0]
    if not isinstance(data, Data) or "edge_index_dict" in data:
        raise TypeError(
            f"{getattr(dataset, 'name', 'The data set')} is heterogeneous, and OGB gives it as no `HeteroData`. Pass "
            "its folder, `dataset.root`."
        )
    data = copy.copy(data)
    labels = data.y.detach().cpu().numpy()
    for split, ids in ogb_files.ids_of_split_dict(dataset.get_idx_split(), "`get_idx_split()`").items():
        data[f"{split}_mask"] = torch.from_numpy(_select(np.zeros(len(labels), np.bool_), split, ids, labels))
    data.y = _labels(labels).rows(0, len(labels))
    return data


def _checked_folder(path: str | os.PathLike) -> Path:
    folder = Path(path).expanduser().resolve()
    if not is_ogb_folder(folder):
        raise FileNotFoundError(
            f"{folder} is not the folder of an OGB data set: it has neither raw/edge.csv.gz nor raw/data.npz. "
            "Name the folder that holds `raw` and `split`, such as dataset/ogbn_arxiv."
        )
    if (folder / "raw" / "edge_index_dict.npz").exists():
        raise ValueError(
            f"{folder} holds a heterogeneous graph in the binary layout, but only its text layout is read. Build a "
            "`HeteroData` from it, and pass that."
        )
    return folder


def _name(path: str | os.PathLike) -> str:
    """The data set's name, from the folder as OGB names it or as its zip file does, or from a link to it."""
    given = Path(path).expanduser()
    names = [re.sub(r"^ogb[nl][_-]|(_pyg|_dgl|-bin)$", "", folder.name.lower()) for folder in (given, given.resolve())]
    names = [_ZIP_NAMES.get(name, name) for name in names]
    return names[0] if names[0] in _KNOWN else names[1]


def _split_folder(folder: Path, name: str | None) -> Path:
    found = sorted(path.name for path in (folder / "split").glob("[!.]*") if path.is_dir())
    if name in found or (name is None and len(found) == 1):
        return folder / "split" / (name or found[0])
    wanted = f"the folder {name!r}. {ogb_files.REPAIR}" if name else "exactly one folder. Keep only the split to use."
    raise ValueError(f"{folder / 'split'} holds {found or 'nothing'}, but should hold {wanted}")


def _only_count(folder: Path, counts: np.ndarray) -> int:
    if counts.size != 1:
        raise ValueError(
            f"{folder} holds {counts.size} graphs, but a store holds one. Name an `ogbn` or `ogbl` data set."
        )
    if counts.dtype.kind == "f" and not np.isfinite(counts.item()):
        raise ValueError(f"{folder} gives {counts.item()} for the number of nodes or edges. {ogb_files.REPAIR}")
    limits.check_count(f"The number of nodes or edges in {folder / 'raw'}", int(counts.item()))
    return int(counts.item())


def _are_whole(array: np.ndarray, or_nan: bool = False) -> bool:
    if array.dtype.kind != "f":
        return True
    return all(
        (((chunk == chunk.round()) & (np.abs(chunk) < np.float64(2**63))) | (or_nan & np.isnan(chunk))).all()
        for chunk in chunks(array)
    )


def _labels(labels: np.ndarray) -> Lazy:
    """`[nodes, tasks]`. Classes are int64, with -1 for none. Other labels stay floats, NaN included."""
    labels = labels[:, None] if labels.ndim == 1 else labels
    if not _are_whole(labels, or_nan=labels.shape[1] == 1):
        return lazy(labels, np.float32)
    return Lazy(labels.shape, lambda start, stop: lazy(labels, np.float64).rows(start, stop).nan_to_num(-1).long())


def _select(mask: np.ndarray, split: str, ids: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    single = labels if labels is not None and labels.size == len(labels) else None
    for chunk in chunks(ids):
        nodes = chunk.astype(np.int64)
        validation.check_node_ids(f"{split} split", torch.from_numpy(nodes), len(mask))
        if single is not None and (unlabelled := nodes[np.isnan(single[nodes]).ravel()]).size:
            raise ValueError(
                f"Node {unlabelled[0]} is in the {split} split, but its label is NaN. Give it a label, or take it out "
                "of the split."
            )
        mask[nodes] = True
    return mask


def _with_reverses(run: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    ends = run.pop("edge_index")
    doubled = {name: rows.repeat_interleave(2, dim=0) for name, rows in run.items()}
    return {"edge_index": torch.stack([ends, ends.flip(0)], dim=2).flatten(1), **doubled}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
