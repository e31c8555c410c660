"""An immutable sparse matrix that remembers its transpose."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from scalegnn_kernels import rows as passes
from scalegnn_kernels import selecting, sorting
from scalegnn_kernels.jit import as_array, index_dtype, runs_numba

if TYPE_CHECKING:
    from scalegnn_kernels.transposing import Corners

T = TypeVar("T")


class Transpose(NamedTuple):
    """How to get a pattern's transpose without a sort. Neither function may refer to the pattern itself."""

    pattern: Callable[[], Pattern]
    order: Callable[[], Tensor]  # the position that each of its entries has in the pattern

    @classmethod
    def cached(cls, pattern: Callable[[], Pattern], order: Callable[[], Tensor]) -> Transpose:
        return cls(_once(pattern), _once(order))


def _once(make: Callable[[], T]) -> Callable[[], T]:
    made: list[T] = []

    def cached() -> T:
        if not made:
            with torch.inference_mode(False):
                made.append(make())
        return made[0]

    return cached


class Pattern:
    """Where a matrix's entries are, with the patterns derived from it.

    A derived pattern never refers back, so reference counting frees them all. Caches are built outside inference
    mode, because a block first used in validation may later be trained on.

    Attributes:
        known: Its transpose, if whoever made the pattern can make that too. Derived patterns then derive theirs.
        is_symmetric: Whether it is known to be its own transpose.
        corners: What gives the transposes of its first rows, once something has cut those off.
    """

    def __init__(self, indptr: Tensor, indices: Tensor, num_cols: int, known: Transpose | None = None) -> None:
        self.indptr, self.indices, self.known = indptr, indices, known
        self.shape = (indptr.shape[0] - 1, num_cols)
        self.is_symmetric = False
        self.corners: Corners | None = None
        self._sorted: tuple[Pattern, Tensor] | None = None
        self._with_diagonal: dict[tuple[int, int, int], Pattern] = {}

    def t(self) -> Pattern:
        return self._sort()[0] if self.known is None else self.known.pattern()

    def order(self) -> Tensor:
        """The position here of each of the transpose's entries."""
        return self._sort()[1] if self.known is None else self.known.order()

    def _sort(self) -> tuple[Pattern, Tensor]:
        if self._sorted is None:
            with torch.inference_mode(False):
                indptr, indices, order = sorting.transpose(self.indptr, self.indices, self.shape[1])
            self._sorted = Pattern(indptr, indices, self.shape[0]), order
        return self._sorted

    def with_diagonal(self, first_row: int, first_col: int, count: int) -> Pattern:
        key = (first_row, first_col, count)
        if key not in self._with_diagonal:
            with torch.inference_mode(False):
                indptr = passes.grow_rows(self.indptr, first_row, count)
                cols = torch.arange(first_col, first_col + count, dtype=self.indices.dtype, device=indptr.device)
                indices = passes.append(indptr, self.indices, len(self.indices), first_row, cols)
            self._with_diagonal[key] = grown = Pattern(indptr, indices, self.shape[1])
            if self.known is not None:
                grown.is_symmetric = self.is_symmetric and first_row == first_col
                grown.known = _with_diagonal(self.known, grown, *key)
        return self._with_diagonal[key]

    def without_diagonal(self, first_row: int, first_col: int, count: int, found: int | None = None) -> Pattern:
        """Without the entries at `(first_row + d, first_col + d)` for `d < count`, of which there are `found`."""
        entries, _ = passes.find_diagonal(self.indptr, self.indices, first_row, first_col, count, found)
        pattern = self.matrix(None).without(entries).pattern
        if (known := self.known) is not None:

            def order() -> Tensor:
                whole = known.pattern()
                dropped, _ = passes.find_diagonal(whole.indptr, whole.indices, first_col, first_row, count, found)
                kept = passes.without(known.order(), dropped)
                return kept - torch.searchsorted(entries, kept.long())

            pattern.known = Transpose.cached(
                lambda: known.pattern().without_diagonal(first_col, first_row, count, found), order
            )
        return pattern

    def compacted(self, rows: Tensor | None, cols: Tensor | None) -> Pattern:
        """With only these ascending rows and columns, which must include all that have entries. No entry moves."""
        indptr, indices, num_cols = self.indptr, self.indices, self.shape[1]
        with torch.inference_mode(False):
            if rows is not None:
                indptr = torch.cat([passes.take(indptr, rows), indptr[-1:]])
            if cols is not None:
                indices, num_cols = passes.take(selecting.column_positions(cols, num_cols), indices), len(cols)
        if (known := self.known) is None:
            return Pattern(indptr, indices, num_cols)
        transpose = Transpose.cached(lambda: known.pattern().compacted(cols, rows), known.order)
        return Pattern(indptr, indices, num_cols, transpose)

    def matrix(self, values: Tensor | None) -> Csr:
        """The matrix with these values."""
        matrix = Csr.__new__(Csr)
        matrix._assign(self, values)
        return matrix


def _with_diagonal(known: Transpose, grown: Pattern, first_row: int, first_col: int, count: int) -> Transpose:
    twin = Pattern(grown.indptr, grown.indices, grown.shape[1])
    pattern = _once(lambda: twin if twin.is_symmetric else known.pattern().with_diagonal(first_col, first_row, count))
    twin.is_symmetric = grown.is_symmetric

    def order() -> Tensor:
        moved = known.order() + (known.pattern().indices - first_row).clamp_(0, count)
        new = (twin.indptr[first_row + 1 : first_row + 1 + count] - 1).to(moved.dtype)
        return passes.append(pattern().indptr, moved, len(moved), first_col, new)

    return Transpose(pattern, _once(order))


class Csr:
    """A sparse matrix in compressed rows. Columns may be unsorted, and duplicate entries add up.

    The tensors are shared, and must not change afterwards. Their contents are trusted, as they may be memory maps
    too large to scan; `from_coo` checks its input.

    Args:
        indptr: int64 `[rows + 1]`, rising from 0 to `nnz`.
        indices: Each entry's column, `[nnz]`: int32 where the columns fit, else int64.
        num_cols: The number of columns.
        values: `[nnz]`, or `None` for ones. They may require grad. Any dtype but fp64 becomes fp32.
    """

    def __init__(self, indptr: Tensor, indices: Tensor, num_cols: int, values: Tensor | None = None) -> None:
        if indptr.dtype != torch.int64 or indptr.dim() != 1 or len(indptr) == 0:
            raise ValueError(f"'indptr' must be int64 of shape [rows + 1], but is {_describe(indptr)}.")
        _check_ids("indices", indices)
        if indices.device != indptr.device:
            raise ValueError(f"'indices' is on {indices.device}, but 'indptr' is on {indptr.device}.")
        if runs_numba(indptr) and (ends := as_array(indptr)[[0, -1]].tolist()) != [0, len(indices)]:
            raise ValueError(f"'indptr' must run from 0 to {len(indices)}, but runs from {ends[0]} to {ends[1]}.")
        if index_dtype(num_cols) == torch.int64:
            indices = indices.long()
        self._assign(Pattern(indptr.contiguous(), indices.contiguous(), int(num_cols)), values)

    def _assign(self, pattern: Pattern, values: Tensor | None) -> None:
        """Plain attributes, since each product reads them several times."""
        self.pattern = pattern
        self.indptr = pattern.indptr
        self.indices = pattern.indices
        self.shape = pattern.shape
        self.num_cols = pattern.shape[1]
        self.nnz = pattern.indices.shape[0]
        self.device = pattern.indptr.device
        self._check_vector("values", values, self.nnz)
        self.values = values if values is None or values.dtype is torch.float32 else values.to(_promote(values))
        self._transpose: Callable[[], Csr] | None = None

    @staticmethod
    def from_coo(row: Tensor, col: Tensor, shape: tuple[int, int]) -> tuple[Csr, Tensor]:
        """Sort coordinates by row, stably.

        Returns:
            The matrix of ones, and the input position of each of its entries (int32 where that fits).
        """
        for name, ids, size in (("row", row, shape[0]), ("col", col, shape[1])):
            _check_ids(name, ids)
            _check_range(name, ids, size)
        if len(row) != len(col):
            raise ValueError(f"'row' has {len(row)} entries, but 'col' has {len(col)}.")
        with torch.inference_mode(False):
            indptr, indices, order = sorting.sort_by_row(row, col, shape)
        return Csr(indptr, indices, shape[1]), order

    def __repr__(self) -> str:
        values = None if self.values is None else self.values.dtype
        return f"Csr(shape={self.shape}, nnz={self.nnz}, values={values}, device={self.device})"

    def to(self, device: torch.device | str) -> Csr:
        """The matrix on `device`: itself, if it is there already."""
        with torch.inference_mode(False):
            indptr, indices = self.indptr.to(device), self.indices.to(device)
        if indptr is self.indptr:
            return self
        return Csr(indptr, indices, self.num_cols, None if self.values is None else self.values.to(device))

    def with_values(self, values: Tensor | None) -> Csr:
        """The same pattern, and its caches, with other values."""
        return self.pattern.matrix(values)

    def t(self) -> Csr:
        """The transpose. Its pattern is cached, and so are values that need no gradient."""
        pattern, values = self.pattern, self.values
        if values is not None and values.requires_grad:
            return pattern.t().matrix(passes.take(values, pattern.order()))
        if self._transpose is None:
            self.derive_transpose(
                lambda: pattern.t().matrix(None if values is None else passes.take(values, pattern.order()))
            )
        assert self._transpose is not None
        return self._transpose()

    def derive_transpose(self, make: Callable[[], Csr]) -> None:
        """`make` has a quicker way to `t()`, with each row's entries in any order."""
        self._transpose = _once(make)

    def row_indices(self) -> Tensor:
        """Each entry's row, int64 `[nnz]`."""
        return passes.row_indices(self.indptr, self.nnz)

    def row_sums(self) -> Tensor:
        """Each row's sum, `[rows]`: fp32 counts if there are no values."""
        return self.indptr.diff().float() if self.values is None else passes.row_sums(self.indptr, self.values)

    def scaled(self, rows: Tensor | None = None, cols: Tensor | None = None) -> Csr:
        """The matrix with entry `(r, c)` multiplied by `rows[r] * cols[c]`."""
        if rows is None and cols is None:
            return self
        self._check_vector("rows", rows, self.shape[0])
        self._check_vector("cols", cols, self.shape[1])
        dtype = _promote(self.values, rows, cols)
        scaled = self.with_values(passes.scale(self.indptr, self.indices, self.values, rows, cols, dtype))
        if self.pattern.known is not None and self.values is None:
            scaled.derive_transpose(lambda: self.t().scaled(cols, rows))
        return scaled

    def diagonal_entries(
        self, first_row: int, first_col: int, count: int, found: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The positions of the entries at `(first_row + d, first_col + d)` for `d < count`, and their `d`.

        Args:
            found: How many there are, if that is known. The host then need not wait for a device.
        """
        self._check_diagonal(first_row, first_col, count)
        return passes.find_diagonal(self.indptr, self.indices, first_row, first_col, count, found)

    def with_diagonal(self, first_row: int, first_col: int, diagonal: Tensor) -> Csr:
        """Append an entry of value `diagonal[d]` and column `first_col + d` to row `first_row + d`, for each `d`."""
        count = diagonal.numel()
        self._check_vector("diagonal", diagonal, count)
        self._check_diagonal(first_row, first_col, count)
        pattern = self.pattern.with_diagonal(first_row, first_col, count)
        dtype = _promote(self.values, diagonal)
        values = None if self.values is None else self.values.to(dtype)
        return pattern.matrix(passes.append(pattern.indptr, values, self.nnz, first_row, diagonal.to(dtype)))

    def take_rows(self, rows: Tensor) -> Csr:
        """The matrix of these rows, in any order and with any repeats. Its values have no gradient."""
        self._check_selection("rows", rows, self.shape[0])
        with torch.inference_mode(False):
            values = None if self.values is None else self.values.detach()
            indptr, indices, values = selecting.take_rows(self.indptr, self.indices, values, rows)
        return Pattern(indptr, indices, self.num_cols).matrix(values)

    def without(self, entries: Tensor) -> Csr:
        """The matrix without the entries at these ascending positions. Its values have no gradient."""
        with torch.inference_mode(False):
            indptr, indices = (
                self.indptr - torch.searchsorted(entries, self.indptr),
                passes.without(self.indices, entries),
            )
            values = None if self.values is None else passes.without(self.values.detach(), entries)
        return Pattern(indptr, indices, self.num_cols).matrix(values)

    def used_columns(self) -> Tensor:
        """The columns that have an entry, as ascending int64 ids."""
        with torch.inference_mode(False):
            return selecting.used_columns(self.indices, self.num_cols)

    def keep_columns(self, ids: Tensor) -> Csr:
        """The matrix with each column renumbered to its position in `ids`, which must hold every used column once."""
        self._check_selection("ids", ids, self.num_cols)
        with torch.inference_mode(False):
            indices = passes.take(selecting.column_positions(ids, self.num_cols), self.indices)
        if runs_numba(indices) and self.nnz and indices.min() < 0:
            raise ValueError(f"'ids' leaves out column {int(self.indices[indices.argmin()])}, which has entries.")
        return Pattern(self.indptr, indices, len(ids)).matrix(self.values)

    def _check_selection(self, name: str, ids: Tensor, size: int) -> None:
        _check_ids(name, ids)
        self._check_vector(name, ids, len(ids))
        # Elsewhere torch's indexing checks the range, without making the host wait.
        if runs_numba(ids):
            _check_range(name, ids, size)

    def _check_vector(self, name: str, vector: Tensor | None, size: int) -> None:
        if vector is not None and (vector.shape != (size,) or vector.device != self.device):
            raise ValueError(f"'{name}' must have shape [{size}] on {self.device}, but is {_describe(vector)}.")

    def _check_diagonal(self, first_row: int, first_col: int, count: int) -> None:
        if min(first_row, first_col, count, self.shape[0] - first_row - count, self.shape[1] - first_col - count) < 0:
            raise ValueError(
                f"A diagonal of {count} entries from ({first_row}, {first_col}) leaves a matrix of shape {self.shape}."
            )


def _promote(*tensors: Tensor | None) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors if tensor is not None)
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"


def _check_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64) or ids.dim() != 1:
        raise ValueError(f"'{name}' must be an int32 or int64 vector, but is {_describe(ids)}.")


def _check_range(name: str, ids: Tensor, size: int) -> None:
    for extreme in map(int, ids.aminmax() if len(ids) else ()):
        if not 0 <= extreme < size:
            raise IndexError(f"'{name}' holds the index {extreme}, outside the valid range [0, {size}).")
