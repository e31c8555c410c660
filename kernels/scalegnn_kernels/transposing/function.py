"""The transposes of corners: which of them are made together, and the choice of a form for their device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Pattern, Transpose
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.transposing.reference import transpose_in_torch

Corner = tuple[int, int]  # its entries and its columns


@dataclass
class CornersAsked:
    """How many of the first corners have been asked for, of any of the patterns that share this."""

    count: int = 0


class Corners:
    """Those of one pattern, with their transposes. It does not refer to the pattern, which may therefore hold it.

    Args:
        corners: Those that are likely to be asked for, from the smallest. They are transposed together.
    """

    def __init__(self, pattern: Pattern, corners: Sequence[Corner], asked: CornersAsked | None = None) -> None:
        self._indptr = pattern.indptr
        self._indices = pattern.indices
        self._corners = list(corners)
        self._asked = CornersAsked() if asked is None else asked
        self._made: dict[Corner, tuple[Tensor, Tensor, Tensor]] = {}

    def make_ahead(self) -> list[Tensor]:
        """Transpose those that earlier patterns were asked for. Returns the new tensors."""
        self._make(self._corners[: self._asked.count])
        return [tensor for tensors in self._made.values() for tensor in tensors]

    def transpose(self, num_rows: int, nnz: int, num_cols: int) -> Transpose:
        """That of the first rows, which have so many entries and columns. It is made when it is first needed."""
        corner = nnz, num_cols
        return Transpose.cached(lambda: Pattern(*self._of(corner)[:2], num_rows), lambda: self._of(corner)[2])

    def _of(self, corner: Corner) -> tuple[Tensor, Tensor, Tensor]:
        is_likely = corner in self._corners
        if is_likely:
            self._asked.count = max(self._asked.count, self._corners.index(corner) + 1)
        if corner not in self._made:
            self._make(self._corners if is_likely else [corner])
        return self._made[corner]

    def _make(self, corners: Sequence[Corner]) -> None:
        missing = [corner for corner in dict.fromkeys(corners) if corner not in self._made]
        if not missing:
            return
        sizes = np.array(missing, np.int64)
        nnz = int(sizes[:, 0].sum())
        dtype = index_dtype(max(nnz + 1, len(self._indptr)))
        with torch.inference_mode(False):
            if nnz:
                tensors = _transpose_in_triton(self._indptr, self._indices, sizes, dtype)
                made = list(zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True))
            else:
                none = self._indptr.new_empty(0, dtype=dtype)
                made = [(self._indptr.new_zeros(num_cols + 1), none, none) for _, num_cols in missing]
        self._made.update(zip(missing, made, strict=True))


def _example(indptr: Tensor, indices: Tensor, corners: np.ndarray, dtype: torch.dtype) -> tuple[Any, ...]:
    indptr, indices = examples.pattern(np.random.default_rng(0), indices)
    indices[:12] = 2  # A column's entries then share a bucket.
    return indptr, indices, np.array([(3, 5), (0, 1), (len(indices), examples.COLUMNS)]), dtype


_transpose_in_triton = guard.Guard("transposing.transpose", transpose_in_torch, _example)
