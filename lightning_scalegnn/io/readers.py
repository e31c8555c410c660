"""Reads a `.npz` file as one PyG graph."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import is_pairs_name, offsets_name

_CSR_KEYS = ("x_data", "x_indices", "x_indptr", "x_shape")
_COUNTS = {"num_users": "user", "num_items": "item"}
_HELD_OUT = {"val_edge_index": "val_edge_label_index", "test_edge_index": "test_edge_label_index"}
_INTEGERS = (*_COUNTS, "num_nodes", "x_indices", "x_indptr", "x_shape")
_FEATURES = ("x", "x_data", "pos", "edge_weight", "edge_attr")
_SPLIT_MASKS = ("train_mask", "val_mask", "test_mask")


def read_npz(path: str | os.PathLike) -> Data | HeteroData:
    """Each array becomes an attribute. Features may be stored as CSR, under `x_data`, `x_indices` and so on.

    A file with `num_users` and `num_items` lists user-item pairs, and gives a `HeteroData`.
    """
    path = Path(path).expanduser()
    arrays = _with_ids(path, _load_arrays(path))
    for name, array in arrays.items():
        _check_dtype(path, name, array)
    if parts := _user_item_parts(path, arrays):
        return HeteroData.from_dict({kind: _attributes(part) for kind, part in parts.items()})
    if any(key in arrays for key in _CSR_KEYS):
        arrays["x"] = _dense_features(path, arrays)
    return Data().update(_attributes(arrays))  # The constructor would reorder them.


def _attributes(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: _attribute(name, arrays[name]) for name in sorted(arrays, key=lambda name: name != "x")}


def _with_ids(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """NumPy makes an empty list flat, and of floats."""
    if "edge_index" not in arrays:
        raise ValueError(f"{path} has the arrays {sorted(arrays)}, but needs one named `edge_index`.")
    for name, array in arrays.items():
        if array.size == 0 and (_is_ends(name) or offsets_name(name) in arrays):
            arrays[name] = np.empty((2, 0) if _is_ends(name) else 0, np.int64)
    return arrays


def _is_ends(name: str) -> bool:
    return name == "edge_index" or name in _HELD_OUT or is_pairs_name(name)


def _user_item_parts(path: Path, arrays: dict[str, np.ndarray]) -> dict[Any, dict[str, np.ndarray]]:
    """Views of the arrays, laid out as `HeteroData.to_dict` does. Nothing, if the file is no user-item graph."""
    if not all(count in arrays for count in _COUNTS):
        return {}
    parts: dict[Any, dict[str, np.ndarray]] = {"_global_store": {}}
    for name, kind in _COUNTS.items():
        if arrays[name].size != 1 or arrays[name].item() < 0:
            raise ValueError(f"`{name}` in {path} is {arrays[name]!s:.60}, but must be one number, from 0. Correct it.")
        parts[kind] = {"num_nodes": arrays[name].reshape(())}
    forward, reverse = parts["user", "to", "item"], parts["item", "rev_to", "user"] = {}, {}
    for name, array in arrays.items():
        if _is_ends(name):
            validation.check_edge_index(torch.empty(array.shape, dtype=torch.long, device="meta"), name)
        if name in ("edge_index", "edge_weight", "edge_attr"):
            forward[name], reverse[name] = array, array[::-1] if name == "edge_index" else array
        elif _is_ends(name) or is_pairs_name(f"{name}_index"):
            forward[_HELD_OUT.get(name, name)] = array
        elif array.ndim == 0 and name not in _COUNTS:
            parts["_global_store"][name] = array
        elif name not in _COUNTS:
            raise ValueError(
                f"{path} lists user-item pairs, so there is no telling which type `{name}` belongs to. Remove it, or "
                "build a `HeteroData`."
            )
    return parts


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path of a `.npz` file, or a PyG `Data`.")
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            # No checksum covers the table of contents, where a wrong length hides later entries in a comment.
            if any(b"PK\x01\x02" in member.comment for member in archive.infolist()):
                raise zipfile.BadZipFile("its table of contents is damaged")
            arrays = {name: file[name] for name in file.files}
    except Exception as error:  # A damaged archive fails in zipfile, zlib or NumPy, each in its own way.
        raise ValueError(
            f"{path} cannot be read as a `.npz` file of plain arrays ({error}). Write it again with `numpy.savez`."
        ) from error
    # Other members, such as those that an archiver adds, come back as bytes.
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _check_dtype(path: Path, name: str, array: np.ndarray) -> None:
    if (name in _INTEGERS or _is_ends(name)) and array.dtype.kind not in "iu":
        wanted = "integers"
    elif name in (*_FEATURES, "y") and array.dtype.kind not in "biuf":
        wanted = "real numbers"
    elif name in _SPLIT_MASKS and not (array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all()):
        wanted = "true or false, or 0 or 1, for each node"
    else:
        return
    raise TypeError(f"`{name}` in {path} has dtype {array.dtype}, but must hold {wanted}. Convert it and save again.")


def _dense_features(path: Path, arrays: dict[str, np.ndarray]) -> np.ndarray:
    if "x" in arrays:
        raise ValueError(f"{path} stores features twice, as `x` and as CSR. Save one of them.")
    if missing := [key for key in _CSR_KEYS if key not in arrays]:
        raise ValueError(f"{path} stores its features as CSR, but lacks {missing}. Save all of {list(_CSR_KEYS)}.")
    values, columns, indptr, shape = (torch.as_tensor(_attribute(key, arrays.pop(key))) for key in _CSR_KEYS)
    try:
        if shape.shape != (2,):
            raise ValueError(f"`x_shape` is {shape.tolist()}, not the numbers of rows and columns")
        rows = torch.repeat_interleave(indptr.long().diff())
        if len(indptr) != shape[0] + 1 or indptr[0] != 0:
            raise ValueError(f"`x_indptr` has {len(indptr)} entries from {int(indptr[0])}, for {int(shape[0])} rows")
        entries = torch.stack([rows, columns.long()])
        return torch.sparse_coo_tensor(entries, values, shape.tolist(), check_invariants=True).to_dense().numpy()
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(
            f"The CSR features in {path} do not fit together: {error}. Save the `data`, `indices`, `indptr` and "
            "`shape` of one SciPy CSR matrix."
        ) from error


def _attribute(name: str, array: np.ndarray) -> Any:
    """NumPy's habits (float64, narrow or unsigned integers) become the dtypes that PyG modules expect."""
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        return array.item() if array.ndim == 0 else array
    if name.endswith("_mask") and np.isin(array, (0, 1)).all():
        dtype: Any = np.bool_
    elif name in ("x", "x_data", "edge_weight"):
        dtype = np.float32
    elif array.dtype.kind == "f":
        # float32 would merge ids and time stamps, which are whole numbers above 2**24.
        are_ids = name not in _FEATURES and ((np.abs(array) > np.float64(2**24)) & np.isfinite(array)).any()
        dtype = np.float64 if are_ids else np.float32
    else:
        dtype = np.bool_ if array.dtype.kind == "b" else np.int64
    return torch.from_numpy(np.ascontiguousarray(array, dtype))
