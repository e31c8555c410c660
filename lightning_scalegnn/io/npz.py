"""A `.npz` file as a graph: whole in memory, or as a source that never holds it."""

import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph import EdgeType, Kind, is_pairs_name, offsets_name, validation
from lightning_scalegnn.graph.attributes import FEATURES, SPLIT_MASKS
from lightning_scalegnn.io import limits
from lightning_scalegnn.io.archives import Arrays, load_npz, map_npz
from lightning_scalegnn.io.arrays import Lazy, chunks, lazy
from lightning_scalegnn.io.memory import constant, source_of_arrays
from lightning_scalegnn.io.published import CSR_PARTS, PICKLED, csr_fault, in_own_layout
from lightning_scalegnn.io.rounding import rounding_notice
from lightning_scalegnn.io.source import Source, TypedSource

_CSR_KEYS = tuple(f"x_{part}" for part in CSR_PARTS)
_COUNTS = {"num_users": "user", "num_items": "item"}
_HELD_OUT = {"val_edge_index": "val_edge_label_index", "test_edge_index": "test_edge_label_index"}
_INTEGERS = (*_COUNTS, "num_nodes", "x_indices", "x_indptr", "x_shape")


def read_npz(path: str | os.PathLike) -> Data | HeteroData:
    """Each array becomes an attribute. Features may be stored as CSR, under `x_data`, `x_indices` and so on.

    A file with `num_users` and `num_items` lists user-item pairs, and gives a `HeteroData`. The layouts
    of gnn-benchmark and heterophilous-graphs are read too.
    """
    path = Path(path).expanduser()
    arrays = _checked(path, in_own_layout(path, load_npz(path, PICKLED)))
    if by_type := _user_item_types(path, arrays):
        return HeteroData.from_dict({key: _attributes(own, _whole) for key, own in by_type.items()})
    data = Data()
    if x := _take_csr_features(path, arrays):
        what = f"`x_shape` in {path} is {list(x.shape)}. The dense features"
        limits.require_memory(what, 4 * math.prod(x.shape), f"Correct `x_shape`. {limits.TO_STORE}")
        try:
            data.x = x.rows(0, x.shape[0])
        except RuntimeError as error:  # `x_shape` is more than this process may have
            raise _csr_error(path, error) from error
    return data.update(_attributes(arrays, _whole))  # The constructor would reorder them.


def stream_npz(path: str | os.PathLike, scratch: Path | None = None) -> Source | TypedSource:
    """The graph that `read_npz` gives. Compressed arrays are unpacked into `scratch`."""
    path = Path(path).expanduser()
    given = map_npz(path, scratch, PICKLED)
    arrays = _checked(path, in_own_layout(path, given, scratch))
    if by_type := _user_item_types(path, arrays):
        return _typed_source(by_type)
    x = _take_csr_features(path, arrays)
    source = source_of_arrays(({"x": x} if x else {}) | _attributes(arrays, _streamed))
    left_out = {name: array for name, array in given.items() if name not in arrays and array.dtype.kind == "U"}
    if (ids := left_out.get("node_names")) is not None and ids.shape == (source.num_nodes,):
        source.original_ids = (pa.array(chunk.tolist()) for chunk in chunks(ids))
    if (names := left_out.get("class_names")) is not None and names.ndim == 1 and _are_classes(arrays.get("y"), names):
        source.class_names = names.tolist()
    return source


def _are_classes(y: np.ndarray | None, names: np.ndarray) -> bool:
    return y is not None and y.ndim == 1 and y.dtype.kind in "iu" and y.max(initial=0) < len(names)


def _typed_source(by_type: dict[str | EdgeType, Arrays]) -> TypedSource:
    others = _attributes(by_type.pop("_global_store"), _streamed)
    source = TypedSource({}, {}, {name: constant(name, value) for name, value in others.items()})
    for key, arrays in by_type.items():
        if isinstance(key, str):
            source.nodes[key] = source_of_arrays(_attributes(arrays, _streamed), only=Kind.NODE)
        else:
            sizes = source.nodes[key[0]].num_nodes, source.nodes[key[2]].num_nodes
            source.relations[key] = source_of_arrays(_attributes(arrays, _streamed), sizes, Kind.EDGE)
    return source


def _attributes(arrays: Arrays, convert: Callable[[str, np.ndarray], object]) -> dict[str, object]:
    return {name: convert(name, arrays[name]) for name in sorted(arrays, key=lambda name: name != "x")}


def _whole(name: str, array: np.ndarray) -> object:
    if array.ndim == 0:
        return array.item()
    return torch.from_numpy(np.ascontiguousarray(array, _dtype(name, array))) if _is_real(array) else array


def _streamed(name: str, array: np.ndarray) -> object:
    if name == "edge_index" or is_pairs_name(name):
        _check_ends_shape(name, array)
        return lazy(array.T, np.int64)
    return lazy(array, _dtype(name, array)) if array.ndim and _is_real(array) else array.tolist()


def _dtype(name: str, array: np.ndarray) -> type[np.generic]:
    """NumPy's habits (float64, narrow or unsigned integers) become the dtypes that PyG modules expect."""
    if name.endswith("_mask") and _is_binary(array):
        return np.bool_
    if name in ("x", "edge_weight") or (name in FEATURES and array.dtype.kind == "f"):
        _warn_of_rounding(name, array)
        return np.float32
    if array.dtype.kind != "f":
        return np.bool_ if array.dtype.kind == "b" else np.int64
    # float32 would merge ids and time stamps, which are whole numbers above 2**24.
    are_large = (((np.abs(chunk) > np.float64(2**24)) & np.isfinite(chunk)).any() for chunk in chunks(array))
    return np.float64 if any(are_large) else np.float32


def _warn_of_rounding(name: str, array: np.ndarray) -> None:
    if notice := next(filter(None, map(rounding_notice, chunks(array))), None):
        warnings.warn(f"`{name}` {notice}. Save times or ids under a name of their own.", stacklevel=2)


def _checked(path: Path, arrays: Arrays) -> Arrays:
    if "edge_index" not in arrays:
        raise ValueError(
            f"{path} has the arrays {sorted(arrays)}, but needs one named `edge_index`, `edges` or `adj_data`."
        )
    for name, array in arrays.items():
        if array.size == 0 and (_is_ends(name) or offsets_name(name) in arrays):  # NumPy makes `[]` flat, of floats.
            arrays[name] = np.empty((2, 0) if _is_ends(name) else 0, np.int64)
        _check_dtype(path, name, arrays[name])
    for name in _count_names(arrays):
        if arrays[name].size != 1 or arrays[name].item() < 0:
            raise ValueError(f"`{name}` in {path} is {arrays[name]!s:.60}, but must be one number, from 0. Correct it.")
        limits.check_count(f"`{name}` in {path}", arrays[name].item())
        arrays[name] = arrays[name].reshape(())
    return arrays


def _count_names(arrays: Arrays) -> list[str]:
    if all(name in arrays for name in _COUNTS):
        return list(_COUNTS)
    return ["num_nodes"] if "num_nodes" in arrays else []


def _check_dtype(path: Path, name: str, array: np.ndarray) -> None:
    if (name in _INTEGERS or _is_ends(name)) and array.dtype.kind not in "iu":
        wanted = "integers"
    elif name in (*FEATURES, "x_data", "y") and not _is_real(array):
        wanted = "real numbers"
    elif name in SPLIT_MASKS and not (_is_real(array) and _is_binary(array)):
        wanted = "true or false, or 0 or 1, for each node"
    else:
        return
    raise TypeError(f"`{name}` in {path} has dtype {array.dtype}, but must hold {wanted}. Convert it and save again.")


def _check_ends_shape(name: str, array: np.ndarray) -> None:
    validation.check_edge_index(torch.empty(array.shape, dtype=torch.long, device="meta"), name)


def _is_ends(name: str) -> bool:
    return name == "edge_index" or name in _HELD_OUT or is_pairs_name(name)


def _is_real(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def _is_binary(array: np.ndarray) -> bool:
    return all(np.isin(chunk, (0, 1)).all() for chunk in chunks(np.atleast_1d(array)))


def _user_item_types(path: Path, arrays: Arrays) -> dict[str | EdgeType, Arrays]:
    """Views of the arrays, laid out as `HeteroData.to_dict` does. Nothing, if the file is no user-item graph."""
    if not all(count in arrays for count in _COUNTS):
        return {}
    by_type: dict[str | EdgeType, Arrays] = {"_global_store": {}}
    for name, node_type in _COUNTS.items():
        by_type[node_type] = {"num_nodes": arrays[name]}
    forward = by_type["user", "to", "item"] = {}
    reverse = by_type["item", "rev_to", "user"] = {}
    for name, array in arrays.items():
        if _is_ends(name):
            _check_ends_shape(name, array)
        if name in ("edge_index", "edge_weight", "edge_attr"):
            forward[name] = array
            reverse[name] = array[::-1] if name == "edge_index" else array
        elif _is_ends(name) or is_pairs_name(f"{name}_index"):
            forward[_HELD_OUT.get(name, name)] = array
        elif array.ndim == 0 and name not in _COUNTS:
            by_type["_global_store"][name] = array
        elif name not in _COUNTS:
            raise ValueError(
                f"{path} lists user-item pairs, so there is no telling which type `{name}` belongs to. Remove it, or "
                "build a `HeteroData`."
            )
    return by_type


def _take_csr_features(path: Path, arrays: Arrays) -> Lazy | None:
    """The dense `x`, if it is stored as CSR. Takes those arrays out of `arrays`."""
    if not any(key in arrays for key in _CSR_KEYS):
        return None
    if "x" in arrays:
        raise ValueError(f"{path} stores features twice, as `x` and as CSR. Save one of them.")
    if missing := [key for key in _CSR_KEYS if key not in arrays]:
        raise ValueError(f"{path} stores its features as CSR, but lacks {missing}. Save all of {list(_CSR_KEYS)}.")
    values, columns, indptr, shape = (arrays.pop(key) for key in _CSR_KEYS)
    _warn_of_rounding("x_data", np.atleast_1d(values))
    if fault := csr_fault("x", values, columns, indptr, shape):
        raise _csr_error(path, fault)
    limits.check_count(f"The number of columns in `x_shape` of {path}", int(shape[1]))

    def rows(start: int, stop: int) -> Tensor:
        ends = lazy(indptr, np.int64).rows(start, stop + 1)
        first, last = int(ends[0]), int(ends[-1])
        where = (torch.repeat_interleave(ends.diff()), lazy(columns, np.int64).rows(first, last))
        dense = torch.zeros(stop - start, int(shape[1]), dtype=torch.float32)
        return dense.index_put_(where, lazy(values, np.float32).rows(first, last), accumulate=True)

    return Lazy(tuple(shape.tolist()), rows)


def _csr_error(path: Path, fault: object) -> ValueError:
    return ValueError(
        f"The CSR features in {path} do not fit together: {fault}. Save the `data`, `indices`, `indptr` and `shape` "
        "of one SciPy CSR matrix."
    )
