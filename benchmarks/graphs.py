"""The benchmarks' graphs, cached as `.npz` files that every side can read.

Each holds `x` (dense, or as CSR), `edge_index`, `y` and the three masks, as in PyG.
"""

import contextlib
import functools
import getpass
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks import products_like

Arrays = dict[str, np.ndarray]
_GENERATOR = hashlib.sha256(Path(products_like.__file__).read_bytes()).hexdigest()[:8]


def synthetic(num_nodes: int) -> str:
    """The path of the synthetic graph."""
    return _cached(f"synthetic-{num_nodes}-{_GENERATOR}", lambda: products_like.products_like(num_nodes))


def few_labels(num_nodes: int) -> str:
    """The path of a synthetic graph of degree 29 with 1.1% training nodes, as ogbn-papers100M has."""

    def build() -> Arrays:
        arrays = products_like.products_like(num_nodes, 29)
        arrays["train_mask"][arrays["train_mask"].nonzero()[0][round(0.011 * num_nodes) :]] = False
        return arrays

    return _cached(f"few-labels-{num_nodes}-{_GENERATOR}", build)


def tiny() -> str:
    """The path of a synthetic graph that is too small to cost time or memory."""
    return synthetic(600)


def synthetic_sample(num_nodes: int) -> str:
    """The path of the subgraph that `sample_ids` induces in the synthetic graph."""
    whole = synthetic(num_nodes)

    def induce() -> Arrays:
        arrays, ids = dict(np.load(whole)), sample_ids(num_nodes).numpy()
        position = np.full(num_nodes, -1)
        position[ids] = np.arange(len(ids))
        edge_index = position[arrays.pop("edge_index")]
        return {"edge_index": edge_index[:, edge_index.min(0) >= 0]} | {key: arrays[key][ids] for key in arrays}

    return _cached(f"{Path(whole).stem}-sample", induce)


def stored(path: str) -> str:
    """The path of a store with the graph of a `.npz` file."""
    from lightning_scalegnn.graph.store import is_store
    from lightning_scalegnn.io.npz import stream_npz
    from lightning_scalegnn.io.writer import write_store

    if not is_store(store := Path(path).with_suffix(".store")):
        write_store(stream_npz(path), store, progress=False)
    return str(store)


def sample_ids(num_nodes: int) -> torch.Tensor:
    """A fixed quarter of the nodes, ascending."""
    return torch.from_numpy(np.sort(np.random.default_rng(0).permutation(num_nodes)[: num_nodes // 4]))


def real(folder: Path | None, *names: str) -> dict[str, str]:
    """The paths of those graphs that `folder` has, as `NAME/NAME.npz` or `Planetoid/NAME/raw`. Reports the others."""
    paths = {}
    for name in names:
        if folder is not None and (path := folder / name / f"{name}.npz").exists():
            paths[name] = str(path.resolve())
        elif folder is not None and (raw := folder / "Planetoid" / name / "raw").exists():
            paths[name] = _cached(name, functools.partial(_read_planetoid, raw, name))
        else:
            print(f"Left out: {name}, which " + ("needs --data." if folder is None else f"is not in {folder}."))
    return paths


def load(path: str) -> dict[str, torch.Tensor]:
    """A graph's attributes, with dense features and an int64 `edge_index`."""
    with np.load(path) as arrays:
        graph = {key: torch.from_numpy(arrays[key]) for key in arrays}
    if "x" not in graph:
        indptr, columns, values, shape = (graph.pop(f"x_{key}") for key in ("indptr", "indices", "data", "shape"))
        rows = torch.repeat_interleave(indptr.diff())
        graph["x"] = torch.zeros(shape.tolist()).index_put_((rows, columns), values)
    return graph | {"edge_index": graph["edge_index"].long().contiguous()}


def load_edges(path: str) -> tuple[torch.Tensor, int]:
    """A graph's int64 `edge_index`, and its number of nodes."""
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["edge_index"]).long().contiguous(), len(arrays["y"])


def _read_planetoid(raw: Path, name: str) -> Arrays:
    from torch_geometric.datasets import Planetoid

    # PyG writes beside the raw files, and reports its progress.
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        shutil.copytree(raw, Path(root, name, "raw"))
        return {key: value.numpy() for key, value in Planetoid(root, name)[0]}


def _cached(name: str, build: Callable[[], Arrays]) -> str:
    path = Path(tempfile.gettempdir(), f"scalegnn-benchmarks-{getpass.getuser()}", f"{name}.npz")
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, **build())
        partial.replace(path)
    return str(path)
