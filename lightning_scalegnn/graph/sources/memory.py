"""A PyG `Data`, live or saved, as a source."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import is_sparse, is_torch_sparse_tensor, to_edge_index

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.sources.archives import load_weights_only
from lightning_scalegnn.graph.sources.arrays import ArraySource, Lazy, lazy, ranges, runs

_NODE_NAMES = frozenset({"x", "y", "pos", "node_type", "train_mask", "val_mask", "test_mask"})
_EDGE_NAMES = frozenset({"edge_weight", "edge_attr", "edge_type"})
_MAX_CONSTANT = 1 << 22  # values; every rank holds a copy


def read_saved(path: str | os.PathLike) -> ArraySource:
    """A saved `Data`, its dict, or the file in which a PyG data set keeps its one processed graph."""
    path = Path(path).expanduser()
    saved = load_weights_only(path)
    if isinstance(saved, tuple) and len(saved) in (2, 3) and isinstance(saved[1], dict | None):
        saved, slices = saved[:2]
        if (count := max((len(ends) - 1 for ends in (slices or {}).values()), default=1)) > 1:
            raise ValueError(f"{path} holds {count} graphs, but a store holds one. Save `dataset[0]`.")
    if isinstance(saved, HeteroData) or (isinstance(saved, dict) and "_global_store" in saved):
        raise TypeError(f"{path} holds a `HeteroData`, which is not supported. Save `data.to_homogeneous()`.")
    if isinstance(saved, dict) and ("edge_index" in saved or "adj_t" in saved):
        saved = Data.from_dict(saved)
    if not isinstance(saved, Data):
        raise TypeError(f"{path} holds a {type(saved).__name__}, but must hold a PyG `Data`. Save one graph.")
    if "_store" not in vars(saved):
        raise ValueError(f"{path} was saved by PyG 1. Build the `Data` again, and save it with PyG 2.")
    return source_of_data(saved)


def source_of_data(data: Data) -> ArraySource:
    values, notes = dict(iter(data)), []
    if "adj_t" in values:
        values = _without_adj_t(values)
        weights = " and `edge_weight`" if "edge_weight" in values and "edge_weight" not in data else ""
        notes.append(f"`adj_t` is stored as `edge_index`{weights}, which the module must read instead.")
    edge_index = _plain("edge_index", values.get("edge_index", torch.empty(2, 0, dtype=torch.long)))
    validation.check_edge_index(edge_index)
    arrays = {name: _sliceable(name, value) for name, value in values.items() if name != "edge_index"}
    source = source_of_arrays({name: arrays.get(name) for name in values} | {"edge_index": lazy(edge_index.t())})
    source.notes += notes
    return source


def source_of_arrays(values: Mapping[str, Any]) -> ArraySource:
    """Tell the attributes' kinds as `MemoryGraph` does. Arrays are `Lazy`, and `edge_index` has a row an edge."""
    num_nodes, num_edges = _count_nodes(values), values["edge_index"].shape[0]
    nodes: dict[str, Lazy] = {}
    edges, constants = {"edge_index": values["edge_index"]}, {}
    for name, value in values.items():
        if name == "edge_index":
            continue
        shape = value.shape if isinstance(value, Lazy | Tensor) else (len(value),) if isinstance(value, list) else ()
        by_columns = len(shape) > 1 and ("index" in name or name == "face")  # as in PyG's `__cat_dim__`
        length = shape[-1 if by_columns else 0] if shape else None
        is_edge = length == num_edges and (length != num_nodes or "edge" in name or name == "e_id")
        if name in _NODE_NAMES or (name.endswith("_mask") and not is_edge and "edge" not in name):
            validation.check_length(name, length, num_nodes, "node")
        if name in _EDGE_NAMES:
            validation.check_length(name, length, num_edges, "edge")
        if not is_edge and length != num_nodes:
            constants[name] = _constant(name, value)
        elif by_columns or not isinstance(value, Lazy):
            raise TypeError(
                f"`{name}` has {'a column' if by_columns else 'text or an object'} for each "
                f"{'edge' if is_edge else 'node'}, but a store holds a row of numbers for each. Make it such a tensor"
                f"{', under a name without `index`' if by_columns else ''}, or remove it."
            )
        else:
            (edges if is_edge else nodes)[name] = value
    return ArraySource(
        num_nodes, runs(nodes), runs(edges), num_edges=num_edges, constants=constants, order=list(values)
    )


def _count_nodes(values: Mapping[str, Any]) -> int:
    if values.get("num_nodes") is not None:
        return int(values["num_nodes"])
    for name in ("x", "pos", "y", "train_mask"):
        if isinstance(values.get(name), Lazy):
            return values[name].shape[0]
    edges = values["edge_index"]
    return max(int(edges.rows(*span).max()) for span in ranges(edges.shape)) + 1 if edges.shape[0] else 0


def _constant(name: str, value: Any) -> Any:
    if isinstance(value, Lazy):
        if math.prod(value.shape) > _MAX_CONSTANT:
            raise ValueError(
                f"`{name}` has shape {list(value.shape)}, with a row neither for each node nor for each edge, and a "
                f"store holds at most {_MAX_CONSTANT:,} values of such an attribute. Remove it."
            )
        return value.rows(0, value.shape[0])
    try:
        if isinstance(value, Tensor) or json.loads(json.dumps(value, allow_nan=False)) == value:
            return value
    except (TypeError, ValueError):
        pass
    if isinstance(value, float):  # JSON has no NaN or infinity
        return torch.tensor(value)
    raise TypeError(
        f"`{name}` is a {type(value).__name__} that a store cannot hold. Make it a tensor, a number, text or a list "
        "of those, or remove it."
    )


def _plain(name: str, value: Any) -> Any:
    if is_sparse(value):
        raise TypeError(f"`{name}` is a sparse tensor, which a store cannot hold. Use `{name}.to_dense()`.")
    if isinstance(value, Tensor):
        return (value.as_tensor() if hasattr(value, "as_tensor") else value).detach().cpu()
    return value


def _sliceable(name: str, value: Any) -> Any:
    value = _plain(name, value)
    if isinstance(value, list | tuple):
        are_numbers = len(value) > 0 and all(isinstance(item, int | float) for item in value)
        value = np.array(value) if are_numbers else list(value)
    if isinstance(value, np.ndarray | np.generic):
        return lazy(np.asarray(value)) if value.ndim and value.dtype.kind in "biufc" else value.tolist()
    return lazy(value) if isinstance(value, Tensor) and value.dim() else value


def _without_adj_t(values: dict[str, Any]) -> dict[str, Any]:
    adj_t = values["adj_t"]
    if "edge_index" in values:
        raise ValueError("The graph has both `edge_index` and `adj_t`. Delete the one that the module does not use.")
    if not is_torch_sparse_tensor(adj_t) or adj_t.size(0) != adj_t.size(1):
        raise TypeError(
            "`adj_t` must be a square sparse tensor. Build it with `ToSparseTensor(layout=torch.sparse_csr)`."
        )
    entries, weights = to_edge_index(adj_t.coalesce() if adj_t.is_sparse else adj_t)
    values = {"edge_index" if name == "adj_t" else name: value for name, value in values.items()}
    values["edge_index"] = entries.flip(0)
    if (weights != 1).any():
        if "edge_weight" in values:
            raise ValueError("The graph has weights both in `adj_t` and in `edge_weight`. Delete one of them.")
        values["edge_weight"] = weights
    return values if "x" in values else {"num_nodes": adj_t.size(0)} | values
