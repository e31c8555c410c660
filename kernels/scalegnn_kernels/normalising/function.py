"""GCN's normalisation: the checks of its arguments, and the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.normalising import cpu
from scalegnn_kernels.normalising.reference import Loops, degrees_in_torch, normalise_in_torch, shares_in_torch
from scalegnn_kernels.threads import count_parts, launch


def degrees(matrix: Csr, loops: Loops) -> tuple[Tensor, Tensor]:
    """For a matrix in fp32: each row's sum once it has the loops, and the value of each loop."""
    if runs_numba(matrix.indptr) and matrix.values is None:
        sums, weights = np.empty(matrix.shape[0], np.float32), np.empty(loops.count, np.float32)
        arrays = as_array(matrix.indptr), as_array(matrix.indices), sums, weights
        launch(cpu.degrees, count_parts(matrix.nnz if loops.replace else len(sums)), *arrays, *loops)
        return torch.from_numpy(sums), torch.from_numpy(weights)
    count = _degrees_in_triton if matrix.nnz else degrees_in_torch
    return count(matrix.indptr, matrix.indices, matrix.values, loops)


def normalised(matrix: Csr, loops: Loops, weights: Tensor, row_degrees: Tensor, col_degrees: Tensor) -> Csr:
    """With loops of these `weights`, and each entry over the root of its two degrees. A degree of 0 scales by 0."""
    if runs_numba(matrix.indptr) and matrix.values is None:
        return cpu.normalised_in_numba(matrix, loops, weights, row_degrees, col_degrees)
    normalise = _normalise_in_triton if matrix.nnz else normalise_in_torch
    indptr, indices, values = normalise(
        matrix.indptr, matrix.indices, matrix.values, loops, weights, row_degrees, col_degrees
    )
    out = Pattern(indptr, indices, matrix.num_cols).matrix(values)
    if matrix.values is None and matrix.pattern.is_symmetric and loops == loops.t() and row_degrees is col_degrees:
        twin = out.with_values(values)
        out.derive_transpose(lambda: twin)
    else:
        out.derive_transpose(lambda: normalised(matrix.t(), loops.t(), weights, col_degrees, row_degrees))
    return out


def normalised_alone(matrix: Csr, loops: Loops) -> Csr:
    """`normalised` by the `degrees` of a square matrix itself, whose loops lie on its diagonal."""
    if runs_numba(matrix.indptr) or matrix.values is not None or loops.replace or matrix.nnz == 0:
        sums, weights = degrees(matrix, loops)
        return normalised(matrix, loops, weights, sums, sums)
    # The rows' lengths tell the degrees, so one pass does it.
    indptr, indices, values = _normalise_in_triton(matrix.indptr, matrix.indices, None, loops, None, None, None)
    out = Pattern(indptr, indices, matrix.num_cols).matrix(values)
    twin = out.with_values(values)

    def transposed() -> Csr:
        if matrix.pattern.is_symmetric:
            return twin
        sums, weights = degrees(matrix, loops)
        return normalised(matrix.t(), loops, weights, sums, sums)

    out.derive_transpose(transposed)
    return out


def averaging(pattern: Pattern) -> Csr:
    """The matrix in fp32 whose product gives the mean over each row's entries."""
    nnz = len(pattern.indices)
    shares = _shares_in_triton if nnz else shares_in_torch
    out = pattern.matrix(shares(pattern.indptr, None, nnz))
    out.derive_transpose(lambda: pattern.t().matrix(shares(pattern.indptr, pattern.t().indices, nnz)))
    return out


def _shares_example(indptr: Tensor, rows: Tensor | None, _: int) -> tuple[Any, ...]:
    indptr, indices = examples.pattern(np.random.default_rng(0), indptr)
    if rows is None:
        return indptr, None, len(indices)
    return indptr, examples.like([5, 1, 3, 1], rows), 4


def _degrees_example(_: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.pattern(rng, indices)
    indices[::3] = 4  # several loops in one row, and the loops' columns in others
    values = None if values is None else examples.like(rng.random(len(indices)), values)
    return indptr, indices, values, Loops(1, 2, 4, 2.0, loops.replace)


def _normalise_example(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops, *given: Any) -> Any:
    arguments = _degrees_example(indptr, indices, values, loops)
    if given[0] is None:
        size = len(examples.ROW_LENGTHS)
        return arguments[0], arguments[1] % size, None, Loops(0, 0, size, 2.0, False), *given
    rows, weights = degrees_in_torch(*arguments)
    return *arguments, weights, rows, examples.like(np.arange(examples.COLUMNS) % 5, rows)


_degrees_in_triton = guard.Guard("normalising.degrees", degrees_in_torch, _degrees_example)
_normalise_in_triton = guard.Guard("normalising.normalise", normalise_in_torch, _normalise_example)
_shares_in_triton = guard.Guard("normalising.shares", shares_in_torch, _shares_example)
