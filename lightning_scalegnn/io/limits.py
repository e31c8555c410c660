"""Refuses sizes that no graph has, or that this machine cannot hold, before anything is allocated or written."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph.in_memory import plain_on_host
from lightning_scalegnn.graph.typed import blamed_on
from lightning_scalegnn.utils.units import format_bytes

MAX_LENGTH = 1 << 38  # of any dim, and so of the nodes and of the edges
MAX_IMPLIED_NODES = 1 << 31  # beyond which the highest id counts the nodes only if the edges could touch 1% of them
_BYTES_PER_NODE = 32  # to index a graph in memory
_UNCHECKED_BYTES = 1 << 30
_RENUMBER = "Number the nodes from 0 without gaps, as `edge_index.unique(return_inverse=True)` does"
TO_STORE = "If that is meant, write a store with `scalegnn convert`, which is mapped rather than loaded."


def check_count(name: str, count: int) -> None:
    if not 0 <= count <= MAX_LENGTH:
        raise ValueError(f"{name} is {count}, but must be a count from 0 to {MAX_LENGTH:,}. Correct it.")


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if max(shape, default=0) > MAX_LENGTH:
        raise ValueError(f"`{name}` has shape {list(shape)}, but no dim may exceed {MAX_LENGTH:,}. Correct its shape.")


def check_shapes(values: Mapping[str, object]) -> None:
    """An expanded, a sparse or an empty array may have any shape, in a few bytes."""
    for name, value in values.items():
        if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and not value.is_nested):
            check_shape(name, tuple(value.shape))


def check_highest_id(highest: int, num_edges: int, name: str = "edge_index") -> None:
    """For a graph whose edges alone tell the number of its nodes."""
    limit = min(max(MAX_IMPLIED_NODES, 200 * num_edges), MAX_LENGTH)
    if highest >= limit:
        raise ValueError(
            f"`{name}` holds the node id {highest}, but a graph of {num_edges:,} edges, with neither `x` nor "
            f"`num_nodes`, may have ids up to {limit - 1:,}. {_RENUMBER}, or set `num_nodes`."
        )


def require_memory(what: str, size: int, fix: str) -> None:
    if size > _UNCHECKED_BYTES and size > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise ValueError(
            f"{what} would take {format_bytes(size)} of memory, but this host has {format_bytes(total)}. {fix}"
        )


def require_disk(what: str, size: int, folder: Path) -> None:
    if size <= _UNCHECKED_BYTES:
        return
    disk = shutil.disk_usage(folder)
    if disk.total and size > disk.free:  # Some file systems report no size.
        raise ValueError(
            f"{what} would take at least {format_bytes(size)} of disk, but {format_bytes(disk.free)} are free. Check "
            "the graph's sizes and its highest node id, or write to a larger disk."
        )


def check_in_memory(data: Data | HeteroData) -> None:
    """Other faults are for the graph to name when it is built."""
    if isinstance(data, Data):
        return _check_store(data.to_dict(), has_nodes=True)
    for node_type, store in data.node_items():
        with blamed_on(node_type):
            _check_store(store.to_dict(), has_nodes=True)
    for edge_type, store in data.edge_items():
        with blamed_on(edge_type):
            _check_store(store.to_dict(), has_nodes=False)


def _check_store(values: Mapping[str, Any], has_nodes: bool) -> None:
    check_shapes(values)
    if not has_nodes:
        return
    sized = (values[name] for name in ("x", "pos") if getattr(values.get(name), "ndim", 0))
    count = next(map(len, sized), None) if values.get("num_nodes") is None else int(values["num_nodes"])
    if count is not None:
        check_count("`num_nodes`", count)
        return _require_index(f"Indexing {count} nodes", count, "Check `num_nodes` and the length of `x`.")
    for name in ("edge_index", "face", "adj_t", "adj"):
        if not isinstance(value := values.get(name), Tensor) or value.ndim != 2:
            continue
        if value.layout != torch.strided:
            _require_index(f"Indexing the {len(value)} nodes of `{name}`", len(value), "Check its shape.")
        elif name in ("edge_index", "face") and _holds_ids(value):
            highest = int(plain_on_host(value).long().max())
            check_highest_id(highest, value.numel() // 2, name)
            _require_index(f"`{name}` holds the node id {highest}. So many nodes", highest + 1, f"{_RENUMBER}.")


def _require_index(what: str, num_nodes: int, fix: str) -> None:
    require_memory(what, _BYTES_PER_NODE * num_nodes, f"{fix} {TO_STORE}")


def _holds_ids(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not (tensor.is_floating_point() or tensor.is_complex())
