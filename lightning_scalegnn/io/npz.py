"""A `.npz` file as a source: the graph that `readers.read_npz` gives, without holding it."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import Kind, is_pairs_name
from lightning_scalegnn.io.archives import map_npz
from lightning_scalegnn.io.arrays import Lazy, lazy, parts, ranges
from lightning_scalegnn.io.memory import constant, source_of_arrays
from lightning_scalegnn.io.readers import _CSR_KEYS, _FEATURES, _attribute, _check_dtype, _user_item_parts, _with_ids
from lightning_scalegnn.io.source import Source, TypedSource


def stream_npz(path: str | os.PathLike, scratch: Path | None = None) -> Source | TypedSource:
    path = Path(path).expanduser()
    arrays = _with_ids(path, map_npz(path, scratch))
    for name, array in arrays.items():
        for part in parts(array) if array.ndim else [array]:
            _check_dtype(path, name, part)
    if typed := _user_item_parts(path, arrays):
        return _typed_source(typed)
    values = {"x": _dense_features(path, arrays)} if any(key in arrays for key in _CSR_KEYS) else {}
    for name in sorted(arrays, key=lambda name: name != "x"):
        values[name] = _value(name, arrays[name])
    return source_of_arrays(values)


def _typed_source(typed: dict[Any, dict[str, np.ndarray]]) -> TypedSource:
    values = {kind: {name: _value(name, array) for name, array in part.items()} for kind, part in typed.items()}
    source = TypedSource({}, {}, {name: constant(name, value) for name, value in values.pop("_global_store").items()})
    for kind, part in values.items():
        if isinstance(kind, str):
            source.nodes[kind] = source_of_arrays(part, only=Kind.NODE)
        else:
            sizes = values[kind[0]]["num_nodes"], values[kind[2]]["num_nodes"]
            source.relations[kind] = source_of_arrays(part, sizes, Kind.EDGE)
    return source


def _value(name: str, array: np.ndarray) -> Any:
    if name == "edge_index" or is_pairs_name(name):
        validation.check_edge_index(torch.empty(array.shape, dtype=torch.long, device="meta"), name)
        return lazy(array.T, np.int64)
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        return array.tolist()
    # The dtype depends on the values, except for features, so it is the widest that any part asks for.
    samples = [array[:0]] if name in _FEATURES else parts(array)
    dtype = functools.reduce(torch.promote_types, (_attribute(name, np.array(part)).dtype for part in samples))
    return lazy(array, torch.empty(0, dtype=dtype).numpy().dtype)


def _dense_features(path: Path, arrays: dict[str, np.ndarray]) -> Lazy:
    if "x" in arrays:
        raise ValueError(f"{path} stores features twice, as `x` and as CSR. Save one of them.")
    if missing := [key for key in _CSR_KEYS if key not in arrays]:
        raise ValueError(f"{path} stores its features as CSR, but lacks {missing}. Save all of {list(_CSR_KEYS)}.")
    values, columns, indptr, shape = (arrays.pop(key) for key in _CSR_KEYS)
    if fault := _csr_fault(values, columns, indptr, shape):
        raise ValueError(
            f"The CSR features in {path} do not fit together: {fault}. Save the `data`, `indices`, `indptr` and "
            "`shape` of one SciPy CSR matrix."
        )

    def rows(start: int, stop: int) -> Tensor:
        ends = lazy(indptr, np.int64).rows(start, stop + 1)
        first, last = int(ends[0]), int(ends[-1])
        where = (torch.repeat_interleave(ends.diff()), lazy(columns, np.int64).rows(first, last))
        dense = torch.zeros(stop - start, int(shape[1]), dtype=torch.float32)
        return dense.index_put_(where, lazy(values, np.float32).rows(first, last), accumulate=True)

    return Lazy(tuple(shape.tolist()), rows)


def _csr_fault(values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, shape: np.ndarray) -> str | None:
    if shape.shape != (2,) or shape.min() < 0:
        return f"`x_shape` is {shape.tolist()}, not the numbers of rows and columns"
    if indptr.shape != (int(shape[0]) + 1,):
        return f"`x_indptr` has shape {list(indptr.shape)}, for {shape[0]} rows"
    if values.ndim != 1 or columns.shape != values.shape:
        return f"`x_data` has shape {list(values.shape)}, and `x_indices` {list(columns.shape)}"
    falls = any((indptr[1:][start:stop] < indptr[start:stop]).any() for start, stop in ranges(indptr[1:].shape))
    if falls or indptr[0] != 0 or indptr[-1] != len(values):
        return f"`x_indptr` does not rise from 0 to {len(values)}"
    if len(columns) and not 0 <= columns.min() <= columns.max() < shape[1]:
        return f"`x_indices` leaves the range 0 to {shape[1] - 1}"
    return None
