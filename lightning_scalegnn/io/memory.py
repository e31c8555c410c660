"""A PyG `Data` or `HeteroData`, live or saved, as a source."""

import itertools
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
from lightning_scalegnn.graph.attributes import Kind, is_pairs_name, labels_name, offsets_name
from lightning_scalegnn.graph.typed import blamed_on
from lightning_scalegnn.io.archives import load_weights_only
from lightning_scalegnn.io.arrays import ArraySource, Lazy, lazy, list_runs, ranges, runs
from lightning_scalegnn.io.source import Source, TypedSource

_NODE_NAMES = frozenset({"x", "y", "pos", "node_type", "train_mask", "val_mask", "test_mask"})
_EDGE_NAMES = frozenset({"edge_weight", "edge_attr", "edge_type"})
_MAX_CONSTANT = 1 << 22  # values; every rank holds a copy


def read_saved(path: str | os.PathLike) -> ArraySource | TypedSource:
    """A saved `Data` or `HeteroData`, its dict, or the file in which a PyG data set keeps its one processed graph."""
    path = Path(path).expanduser()
    saved = load_weights_only(path)
    if isinstance(saved, tuple) and len(saved) in (2, 3) and isinstance(saved[1], dict | None):
        saved, slices = saved[:2]
        if (count := _count_graphs(slices or {})) > 1:
            raise ValueError(f"{path} holds {count} graphs, but a store holds one. Save `dataset[0]`.")
    if isinstance(saved, dict) and "_global_store" in saved:
        saved = HeteroData.from_dict(saved)
    if isinstance(saved, HeteroData):
        return source_of_hetero_data(saved)
    if isinstance(saved, dict) and ("edge_index" in saved or "adj_t" in saved):
        saved = Data.from_dict(saved)
    if not isinstance(saved, Data):
        raise TypeError(
            f"{path} holds a {type(saved).__name__}, but must hold a PyG `Data` or `HeteroData`. Save one graph."
        )
    if "_store" not in vars(saved):
        raise ValueError(f"{path} was saved by PyG 1. Build the `Data` again, and save it with PyG 2.")
    return source_of_data(saved)


def _count_graphs(slices: Any) -> int:
    return max(map(_count_graphs, slices.values()), default=1) if isinstance(slices, dict) else len(slices) - 1


def source_of_data(data: Data) -> ArraySource:
    return _source_of_values(dict(iter(data)))


def source_of_hetero_data(data: HeteroData) -> TypedSource:
    constants = {name: constant(name, _sliceable(name, value)) for name, value in data._global_store.items()}
    source = TypedSource({}, {}, constants)
    for kind, store in data.node_items():
        if (count := store.num_nodes) is None:
            raise ValueError(f"The size of the node type {kind!r} is unknown. Set `data[{kind!r}].num_nodes`.")
        with blamed_on(kind):
            source.nodes[kind] = _source_of_values(store.to_dict(), (int(count), int(count)), Kind.NODE)
    for kind, store in data.edge_items():
        if missing := [end for end in kind[::2] if end not in source.nodes]:
            raise ValueError(
                f"{kind} joins the unknown node type {missing[0]!r}. Set `data[{missing[0]!r}].num_nodes`."
            )
        with blamed_on(kind):
            sizes = source.nodes[kind[0]].num_nodes, source.nodes[kind[2]].num_nodes
            source.relations[kind] = _source_of_values(store.to_dict(), sizes, Kind.EDGE)
    return source


def _source_of_values(
    given: dict[str, Any], sizes: tuple[int, int] | None = None, only: Kind | None = None
) -> ArraySource:
    values, notes = given, []
    if "adj_t" in values:
        values = _without_adj_t(values, sizes)
        weights = " and `edge_weight`" if "edge_weight" in values and "edge_weight" not in given else ""
        notes.append(f"`adj_t` is stored as `edge_index`{weights}, which the module must read instead.")
    arrays = {
        name: _ends(name, value) if name == "edge_index" or is_pairs_name(name) else _sliceable(name, value)
        for name, value in values.items()
    }
    source = source_of_arrays(arrays, sizes, only)
    source.notes += notes
    return source


def _ends(name: str, value: Any) -> Lazy:
    validation.check_edge_index(value := _plain(name, value), name)
    return lazy(value.t())


def source_of_arrays(
    values: Mapping[str, Any], sizes: tuple[int, int] | None = None, only: Kind | None = None
) -> ArraySource:
    """Tell the attributes' kinds as `MemoryGraph` does, whose `sizes` and `only` these are.

    Arrays are `Lazy`. `edge_index` has a row for each edge, and an `edge_label_index` one for each pair.
    """
    values = {**values, "edge_index": values.get("edge_index") or lazy(torch.empty(0, 2, dtype=torch.long))}
    sizes = sizes or (_count_nodes(values),) * 2
    num_nodes, num_edges = sizes[1], values["edge_index"].shape[0]
    pairs = {name: _pairs(name, values, sizes) for name in values if is_pairs_name(name) and only is not Kind.NODE}
    lists = {
        name: list_runs(name, values[name], values[offsets_name(name)], num_nodes)
        for name in values
        if only is not Kind.EDGE and _is_flat_ids(values[name]) and _is_flat_ids(values.get(offsets_name(name)))
    }
    taken = {"edge_index", *pairs, *map(labels_name, pairs), *lists, *map(offsets_name, lists)}
    nodes: dict[str, Lazy] = {}
    edges, constants = {"edge_index": values["edge_index"]}, {}
    for name, value in values.items():
        if name in taken:
            continue
        shape = value.shape if isinstance(value, Lazy | Tensor) else (len(value),) if isinstance(value, list) else ()
        by_columns = len(shape) > 1 and ("index" in name or name == "face")  # as in PyG's `__cat_dim__`
        length = shape[-1 if by_columns else 0] if shape else None
        is_of_edges = only is Kind.EDGE or length != num_nodes or "edge" in name or name == "e_id"
        is_edge = length == num_edges and is_of_edges and only is not Kind.NODE
        is_mask = name.endswith("_mask") and not is_edge and "edge" not in name
        if (name in _NODE_NAMES or is_mask) and only is not Kind.EDGE:
            validation.check_length(name, length, num_nodes, "node")
        if name in _EDGE_NAMES:
            validation.check_length(name, length, num_edges, "edge")
        if not is_edge and (length != num_nodes or only is Kind.EDGE):
            constants[name] = constant(name, value)
        elif by_columns or not isinstance(value, Lazy):
            raise TypeError(
                f"`{name}` has {'a column' if by_columns else 'text or an object'} for each "
                f"{'edge' if is_edge else 'node'}, but a store holds a row of numbers for each. Make it such a tensor"
                f"{', under a name without `index`' if by_columns else ''}, or remove it."
            )
        else:
            (edges if is_edge else nodes)[name] = value
    return ArraySource(
        num_nodes,
        runs(nodes),
        runs(edges),
        num_edges=num_edges,
        num_sources=sizes[0] if only is Kind.EDGE else None,
        list_names=list(lists),
        lists=itertools.chain(*lists.values()),
        pairs=dict(pairs),
        constants=constants,
        order=list(values),
    )


def _pairs(name: str, values: Mapping[str, Any], sizes: tuple[int, int]) -> Source:
    arrays = {"edge_index": values[name]}
    count = values[name].shape[0]
    if (labels := values.get(labels_name(name))) is not None:
        if not isinstance(labels, Lazy):
            raise TypeError(f"`{labels_name(name)}` is {labels!r:.60}, but must be a tensor. Give each pair a number.")
        validation.check_length(labels_name(name), labels.shape[0], count, "pair")
        arrays["edge_label"] = labels
    return Source(sizes[1], (), runs(arrays), num_edges=count, num_sources=sizes[0])


def _is_flat_ids(value: Any) -> bool:
    return isinstance(value, Lazy) and len(value.shape) == 1 and value.rows(0, 0).dtype in (torch.int32, torch.int64)


def _count_nodes(values: Mapping[str, Any]) -> int:
    if values.get("num_nodes") is not None:
        return int(values["num_nodes"])
    for name in ("x", "pos", "y", "train_mask"):
        if isinstance(values.get(name), Lazy):
            return values[name].shape[0]
    edges = values["edge_index"]
    return max(int(edges.rows(*span).max()) for span in ranges(edges.shape)) + 1 if edges.shape[0] else 0


def constant(name: str, value: Any) -> Any:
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


def _without_adj_t(values: dict[str, Any], sizes: tuple[int, int] | None) -> dict[str, Any]:
    adj_t = values["adj_t"]
    if "edge_index" in values:
        raise ValueError("The graph has both `edge_index` and `adj_t`. Delete the one that the module does not use.")
    if not is_torch_sparse_tensor(adj_t) or adj_t.shape[:2] != (sizes[::-1] if sizes else (adj_t.size(0),) * 2):
        raise TypeError(
            "`adj_t` must be a sparse tensor with a row for each target and a column for each source. Build it with "
            "`ToSparseTensor(layout=torch.sparse_csr)`."
        )
    entries, weights = to_edge_index(adj_t.coalesce() if adj_t.is_sparse else adj_t)
    values = {"edge_index" if name == "adj_t" else name: value for name, value in values.items()}
    values["edge_index"] = entries.flip(0)
    if (weights != 1).any():
        if "edge_weight" in values:
            raise ValueError("The graph has weights both in `adj_t` and in `edge_weight`. Delete one of them.")
        values["edge_weight"] = weights
    return values if "x" in values or sizes else {"num_nodes": adj_t.size(0)} | values
