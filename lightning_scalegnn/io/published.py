"""The `.npz` layouts in which graphs are published, as this package's own."""

from pathlib import Path

import numpy as np

from lightning_scalegnn.io import limits
from lightning_scalegnn.io.archives import Arrays, spooled
from lightning_scalegnn.io.arrays import chunks, ranges

CSR_PARTS = ("data", "indices", "indptr", "shape")
# gnn-benchmark pickles these, and none is needed.
PICKLED = frozenset(
    {"metadata", "idx_to_node", "idx_to_attr", "idx_to_class", "node_names", "attr_names", "class_names"}
)

_HETEROPHILOUS = {"node_features": "x", "node_labels": "y"}
_BENCHMARK = {"attr_matrix": "x", "labels": "y"} | {f"attr_{part}": f"x_{part}" for part in CSR_PARTS}


def in_own_layout(path: Path, arrays: Arrays, scratch: Path | None = None) -> Arrays:
    """The edges stay as the file lists them. The same layouts serve directed and undirected graphs."""
    if "edge_index" in arrays:
        return arrays
    if "edges" in arrays:
        return _of_heterophilous(path, arrays)
    arrays = {name.replace("_matrix.", "_"): array for name, array in arrays.items()}
    return _of_gnn_benchmark(path, arrays, scratch) if any(f"adj_{part}" in arrays for part in CSR_PARTS) else arrays


def _of_heterophilous(path: Path, arrays: Arrays) -> Arrays:
    edges = arrays["edges"]
    if edges.size and (edges.ndim != 2 or 2 not in edges.shape):
        raise ValueError(f"`edges` in {path} has shape {list(edges.shape)}, but must have a row of two ids for each.")
    own = {"edge_index": edges.T if edges.shape[-1] == 2 else edges}
    for name, array in arrays.items():
        if name in ("train_masks", "val_masks", "test_masks"):  # a row for each split
            own[name.removesuffix("s")] = array[0] if array.shape[:-1] == (1,) else array.T
        elif name != "edges":
            own[_HETEROPHILOUS.get(name, name)] = array
    return own


def _of_gnn_benchmark(path: Path, arrays: Arrays, scratch: Path | None) -> Arrays:
    if missing := [f"adj_{part}" for part in CSR_PARTS if f"adj_{part}" not in arrays]:
        raise ValueError(f"{path} stores its edges as CSR, but lacks {missing}. Save all four parts of the matrix.")
    values, columns, indptr, shape = (arrays.pop(f"adj_{part}") for part in CSR_PARTS)
    if fault := csr_fault("adj", values, columns, indptr, shape) or (shape[0] != shape[1] and "it is not square"):
        raise ValueError(f"The adjacency in {path} is faulty: {fault}. Save the parts of one SciPy CSR matrix.")
    limits.check_count(f"`adj_shape` in {path}", int(shape[0]))
    if "labels_indptr" in arrays:
        raise ValueError(f"{path} stores its labels as CSR. Save them dense, as `labels`.")

    def ends(start: int, stop: int) -> memoryview:
        rows = indptr.searchsorted(np.arange(start, stop, dtype=indptr.dtype), "right") - 1
        return np.stack([rows, columns[start:stop]], 1).astype(np.int64).reshape(-1).data

    edges = spooled((ends(*span) for span in ranges(columns.shape)), scratch, "the edges").view(np.int64)
    own = {"edge_index": edges.reshape(-1, 2).T, "num_nodes": np.asarray(shape[0])}
    if any((chunk != 1).any() for chunk in chunks(values)):
        own["edge_weight"] = values
    return own | {_BENCHMARK.get(name, name): array for name, array in arrays.items() if name not in PICKLED}


def csr_fault(name: str, values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, shape: np.ndarray) -> str | None:
    if any(part.size and part.dtype.kind not in "iu" for part in (columns, indptr, shape)):
        return f"`{name}_indices`, `{name}_indptr` and `{name}_shape` are not all integers"
    if shape.shape != (2,) or shape.min() < 0:
        return f"`{name}_shape` is {shape.tolist()}, not the numbers of rows and columns"
    if indptr.shape != (int(shape[0]) + 1,):
        return f"`{name}_indptr` has shape {list(indptr.shape)}, for {shape[0]} rows"
    if values.ndim != 1 or columns.shape != values.shape:
        return f"`{name}_data` has shape {list(values.shape)}, and `{name}_indices` {list(columns.shape)}"
    falls = any((indptr[1:][start:stop] < indptr[start:stop]).any() for start, stop in ranges(indptr[1:].shape))
    if falls or indptr[0] != 0 or indptr[-1] != len(values):
        return f"`{name}_indptr` does not rise from 0 to {len(values)}"
    if len(columns) and not 0 <= columns.min() <= columns.max() < shape[1]:
        return f"`{name}_indices` leaves the range 0 to {shape[1] - 1}"
    return None
