"""Turns what the user passes as `data` into a graph."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph import AnyGraph, node_sets
from lightning_scalegnn.graph.checksums import watch_indexed
from lightning_scalegnn.graph.store import Store, is_store
from lightning_scalegnn.graph.store.admission import admit
from lightning_scalegnn.graph.stored import StoredGraph, in_store
from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.io import limits, ogb
from lightning_scalegnn.io.archives import is_npz
from lightning_scalegnn.io.formats import refuse_other_files
from lightning_scalegnn.io.memory import load_saved
from lightning_scalegnn.io.npz import read_npz


def open_graph(source: object, splits: Mapping[str, object] | None = None) -> AnyGraph:
    """`splits` are masks or index lists that replace the graph's own masks; in a typed graph, each after its type."""
    if not isinstance(source, str | os.PathLike):
        return _in_memory(_one_graph(source), splits)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file at {path}. Pass the path of a store, an OGB folder, a `.npz` file or a saved `Data`."
        )
    if not path.is_dir():
        refuse_other_files(path)
        return _in_memory(read_npz(path) if is_npz(path) else load_saved(path), splits)
    is_ogb = not is_store(path) and ogb.is_ogb_folder(path)
    store = ogb.store_of_ogb(path) if is_ogb else Store(path)
    admit(store)
    return in_store(store, splits)


def _in_memory(data: Data | HeteroData, splits: Mapping[str, object] | None) -> AnyGraph:
    limits.check_in_memory(data)
    graph = in_memory(data, splits)
    watch_indexed(data, graph)
    return graph


def store_path(graph: AnyGraph) -> Path | None:
    """The folder that the graph is mapped from, if any. A typed store has a folder inside it for each type."""
    first = next(iter(node_sets(graph).values()))
    if not isinstance(first, StoredGraph):
        return None
    return first.store.path if first is graph else first.store.path.parent


def _one_graph(source: object) -> Data | HeteroData:
    """A `Data` as it is, or the one graph of a dataset, which applies its `transform`."""
    if isinstance(source, torch.utils.data.Dataset) and hasattr(source, "__len__"):
        if len(source) != 1:
            raise ValueError(
                f"The dataset holds {len(source)} graphs, but ScaleGNNDataModule samples from one. Pass "
                "`dataset[0]`, or give the Trainer a PyG `DataLoader` to train on many graphs."
            )
        source = ogb.data_of_ogb_dataset(source) if hasattr(source, "get_idx_split") else source[0]
    if not isinstance(source, Data | HeteroData):
        raise TypeError(
            f"`data` is a {type(source).__name__}, but must be a PyG `Data` or `HeteroData`, a dataset of one graph, "
            "or the path of a store, an OGB folder, a `.npz` file or a saved `Data`."
        )
    return source
