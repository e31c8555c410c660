"""Turns what the user passes as `data` into one PyG `Data`."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

_CSR_KEYS = ("x_data", "x_indices", "x_indptr", "x_shape")


def read(source: Any) -> Data:
    """A `Data` as it is, the one graph of a dataset (which applies its `transform`), or a `.npz` file."""
    if isinstance(source, str | os.PathLike):
        return read_npz(Path(source))
    if isinstance(source, torch.utils.data.Dataset) and hasattr(source, "__len__"):
        if len(source) != 1:
            raise ValueError(
                f"The dataset holds {len(source)} graphs, but ScaleGNNDataModule samples from one. Pass "
                "`dataset[0]`, or give the Trainer a PyG `DataLoader` to train on many graphs."
            )
        source = source[0]
    if isinstance(source, HeteroData):
        raise TypeError("`HeteroData` is not supported. Convert it with `data.to_homogeneous()`.")
    if not isinstance(source, Data):
        raise TypeError(
            f"`data` is a {type(source).__name__}, but must be a PyG `Data`, a dataset of one graph, or the path "
            "of a `.npz` file."
        )
    return source


def read_npz(path: Path) -> Data:
    """Each array becomes an attribute. Features may be stored as CSR, under `x_data`, `x_indices` and so on."""
    arrays = _load_arrays(path.expanduser())
    if "edge_index" not in arrays:
        raise ValueError(f"{path} has the arrays {sorted(arrays)}, but needs one named `edge_index`.")
    if any(key in arrays for key in _CSR_KEYS):
        arrays["x"] = _dense_features(path, arrays)
    data = Data()
    for name in sorted(arrays, key=lambda name: name != "x"):
        data[name] = _attribute(name, arrays[name])
    return data


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file at {path}. Pass the path of a `.npz` file, or a PyG `Data`.")
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in file.files}
    except Exception as error:  # A damaged archive fails in zipfile, zlib or NumPy, each in its own way.
        raise ValueError(
            f"{path} cannot be read as a `.npz` file of plain arrays ({error}). Write it again with `numpy.savez`."
        ) from error
    # Other members, such as those that an archiver adds, come back as bytes.
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _dense_features(path: Path, arrays: dict[str, np.ndarray]) -> np.ndarray:
    if missing := [key for key in _CSR_KEYS if key not in arrays]:
        raise ValueError(f"{path} stores its features as CSR, but lacks {missing}. Save all of {list(_CSR_KEYS)}.")
    values, columns, indptr, shape = (torch.as_tensor(_attribute(key, arrays.pop(key))) for key in _CSR_KEYS)
    try:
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
    elif name in ("x", "edge_weight") or array.dtype.kind == "f":
        dtype = np.float32
    else:
        dtype = np.bool_ if array.dtype.kind == "b" else np.int64
    return torch.from_numpy(np.ascontiguousarray(array, dtype))
