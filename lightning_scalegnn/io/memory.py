"""A PyG `Data` or `HeteroData`, live or saved, as a source."""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.utils import is_sparse

from lightning_scalegnn.graph import Kind, is_pairs_name, labels_name, offsets_name, validation
from lightning_scalegnn.graph.classification import classify, count_nodes, edges_of_adj_t
from lightning_scalegnn.graph.in_memory import plain_on_host
from lightning_scalegnn.graph.typed import map_types
from lightning_scalegnn.io import limits
from lightning_scalegnn.io.archives import load_weights_only
from lightning_scalegnn.io.arrays import Lazy, lazy, list_runs, ranges, runs
from lightning_scalegnn.io.source import Source, TypedSource

_MAX_CONSTANT = 1 << 22  # values; every rank holds a copy
_COPIES = 4  # of a row, on its way through the sort


def read_saved(path: str | os.PathLike) -> Source | TypedSource:
    data = load_saved(path)
    return source_of_hetero_data(data) if isinstance(data, HeteroData) else source_of_data(data)


def load_saved(path: str | os.PathLike) -> Data | HeteroData:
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
        return saved
    if isinstance(saved, dict) and ("edge_index" in saved or "adj_t" in saved):
        saved = Data.from_dict(saved)
    if not isinstance(saved, Data):
        raise TypeError(
            f"{path} holds a {type(saved).__name__}, but must hold a PyG `Data` or `HeteroData`. Save one graph."
        )
    if "_store" not in vars(saved):
        raise ValueError(f"{path} was saved by PyG 1. Build the `Data` again, and save it with PyG 2.")
    return saved


def _count_graphs(slices: Sized) -> int:
    return max(map(_count_graphs, slices.values()), default=1) if isinstance(slices, dict) else len(slices) - 1


def source_of_hetero_data(data: HeteroData) -> TypedSource:
    constants = {name: constant(name, _sliceable(name, value)) for name, value in data._global_store.items()}
    return TypedSource(*map_types(data, source_of_data), constants)


def source_of_data(data: Data | BaseStorage, sizes: tuple[int, int] | None = None, only: Kind | None = None) -> Source:
    """`sizes` and `only` are `MemoryGraph`'s."""
    values = data.to_dict() if only else dict(iter(data))
    limits.check_shapes(values)
    notes = []
    if "adj_t" in values:
        values, note = _without_adj_t(values, sizes)
        notes.append(note)
    arrays = {
        name: _ends(name, value) if name == "edge_index" or is_pairs_name(name) else _sliceable(name, value)
        for name, value in values.items()
    }
    return dataclasses.replace(source_of_arrays(arrays, sizes, only), notes=notes)


def _ends(name: str, value: Tensor) -> Lazy:
    _refuse_sparse(name, value)
    validation.check_edge_index(value, name)
    return lazy(plain_on_host(value).t())


def source_of_arrays(
    values: Mapping[str, Any], sizes: tuple[int, int] | None = None, only: Kind | None = None
) -> Source:
    """Arrays are `Lazy`. `edge_index` has a row for each edge, and an `edge_label_index` one for each pair."""
    edge_index = values.get("edge_index") or lazy(torch.empty(0, 2, dtype=torch.long))
    values = {**values, "edge_index": edge_index}
    metas = {name: value.meta() if isinstance(value, Lazy) else value for name, value in values.items()}
    sizes = sizes or (_count_nodes(metas, edge_index),) * 2
    limits.check_count("`num_nodes`", sizes[1])

    def nest(name: str, kind: Kind) -> Source | Iterator[tuple[str, Tensor, Tensor]]:
        if kind is Kind.PAIRS:
            return _pairs(name, values[name], values.get(labels_name(name)), sizes)
        return list_runs(name, values[name], values[offsets_name(name)])

    found: dict[Kind, dict[str, Any]] = {kind: {} for kind in Kind}
    for name, (kind, value, dim) in classify(metas, sizes[1], edge_index.shape[0], only, nest).items():
        if kind is Kind.OTHER:
            value = constant(name, values[name])
        elif kind in (Kind.NODE, Kind.EDGE):
            value = _rows(name, values[name], kind, dim)
        found[kind][name] = value
    return Source(
        sizes[1],
        runs(found[Kind.NODE]),
        runs({"edge_index": edge_index} | found[Kind.EDGE]),
        num_edges=edge_index.shape[0],
        num_sources=sizes[0] if only is Kind.EDGE else None,
        list_names=list(found[Kind.LISTS]),
        lists=itertools.chain(*found[Kind.LISTS].values()),
        pairs=found[Kind.PAIRS],
        constants=found[Kind.OTHER],
        order=list(values),
    )


def _rows(name: str, value: object, kind: Kind, dim: int) -> Lazy:
    if dim == 0 and isinstance(value, Lazy):
        row_bytes = math.prod(value.shape[1:]) * value.meta().itemsize
        what = f"`{name}` has shape {list(value.shape)}. Converting one row"
        limits.require_memory(what, _COPIES * row_bytes, "Correct its shape.")
        return value
    has, rename = ("a column", ", under a name without `index`") if dim else ("text or an object", "")
    raise TypeError(
        f"`{name}` has {has} for each {kind.value}, but a store holds a row of numbers for each. Make it such a "
        f"tensor{rename}, or remove it."
    )


def _pairs(name: str, index: Lazy, labels: object, sizes: tuple[int, int]) -> Source:
    arrays, count = {"edge_index": index}, index.shape[0]
    if labels is not None:
        if not isinstance(labels, Lazy):
            raise TypeError(f"`{labels_name(name)}` is {labels!r:.60}, but must be a tensor. Give each pair a number.")
        validation.check_length(labels_name(name), labels.shape[0], count, "pair")
        arrays["edge_label"] = labels
    return Source(sizes[1], (), runs(arrays), num_edges=count, num_sources=sizes[0])


def _count_nodes(values: Mapping[str, object], edges: Lazy) -> int:
    def least() -> int:
        if edges.shape[0] == 0:
            return 0
        highest = max(int(edges.rows(*span).long().max()) for span in ranges(edges.shape))
        limits.check_highest_id(highest, edges.shape[0])
        return max(highest + 1, 1)  # If all ids are negative, the writer names one.

    return count_nodes(values, edges.shape[0], least)


def constant(name: str, value: object) -> object:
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


def _refuse_sparse(name: str, value: object) -> None:
    if is_sparse(value):
        raise TypeError(f"`{name}` is a sparse tensor, which a store cannot hold. Use `{name}.to_dense()`.")


def _sliceable(name: str, value: object) -> object:
    _refuse_sparse(name, value)
    if isinstance(value, Tensor):
        return lazy(plain_on_host(value)) if value.dim() else plain_on_host(value)
    if isinstance(value, list | tuple):
        are_numbers = len(value) > 0 and all(isinstance(item, int | float) for item in value)
        value = np.array(value) if are_numbers else list(value)
    if isinstance(value, np.ndarray | np.generic):
        return lazy(np.asarray(value)) if value.ndim and value.dtype.kind in "biufc" else value.tolist()
    return value


def _without_adj_t(given: dict[str, Any], sizes: tuple[int, int] | None) -> tuple[dict[str, Any], str]:
    """The attributes with `edge_index` in its place, and a note that says so."""
    edge_index, weights = edges_of_adj_t(given, sizes)
    values = {"edge_index" if name == "adj_t" else name: value for name, value in given.items()}
    values["edge_index"], stored = edge_index, "`edge_index`"
    if (weights != 1).any():
        if "edge_weight" in values:
            raise ValueError("The graph has weights both in `adj_t` and in `edge_weight`. Delete one of them.")
        values["edge_weight"], stored = weights, "`edge_index` and `edge_weight`"
    if "x" not in values and not sizes:
        values = {"num_nodes": given["adj_t"].size(0)} | values
    return values, f"`adj_t` is stored as {stored}, which the module must read instead."
