"""The cut of a block in plain torch, which the kernels must agree with."""

import torch
from torch import Tensor

from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries


def split_in_torch(indptr: Tensor, rows: Tensor, piece: int, most_pieces: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' pieces, as what stands for `indptr` and `rows`, and each row's first piece. Spare pieces are empty."""
    starts = indptr[rows]
    stops = indptr[rows + 1]
    firsts = torch.cat([rows.new_zeros(1), ((stops - starts + piece - 1) // piece).cumsum(0)])
    at = row_indices(firsts, int(firsts[-1]))
    own_starts = starts[at] + (torch.arange(len(at), device=rows.device) - firsts[at]) * piece
    bounds = indptr.new_zeros(most_pieces, 2)
    bounds[: len(at)] = torch.stack([own_starts, torch.minimum(own_starts + piece, stops[at])], 1)
    return bounds.view(-1), torch.arange(0, 2 * most_pieces, 2, device=rows.device), firsts


def count_in_torch(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, cols: Tensor) -> Tensor:
    """The block's `indptr`. It first enters the columns in the table."""
    table.index_copy_(0, cols, torch.arange(base, base + len(cols), dtype=table.dtype, device=table.device))
    scanned, entries = row_entries(indptr, rows)
    return torch.searchsorted((table[indices[entries]] >= base).nonzero().squeeze(1), scanned)


def write_in_torch(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, ends: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    _, entries = row_entries(indptr, rows)
    columns = table[indices[entries]] - base
    return columns[columns >= 0], entries[columns >= 0]
