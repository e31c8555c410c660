"""The transposes of corners in Triton. Each row of one has its entries in their first order, in every run.

The entries of each column are counted. A column with d of a corner's E entries gets d *buckets*, and its entry e falls
into the bucket e·d / E. So a bucket has about one entry, and never much over the root of E. The entries of each bucket
are counted and linked. An entry's place is then the count of the earlier buckets, plus that of the earlier entries
in its own. Only the order of the links depends on the order in which the programs run.

The grid's second axis runs over the corners, which lie behind one another in every vector.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.indexing import count_below, for_any_sizes, programs_for

_TILE = 256
_ALIGNMENT = 4  # values. Other kernels would compile again for a corner that starts at no multiple of 16 bytes.


def transpose(indptr: Tensor, indices: Tensor, corners: np.ndarray, dtype: torch.dtype) -> list[Tensor]:
    rooms = (corners + _ALIGNMENT) // _ALIGNMENT * _ALIGNMENT  # An `indptr` has one more.
    layout = np.concatenate([corners, rooms.cumsum(0) - rooms], 1)
    all_entries, all_columns = rooms.sum(0).tolist()
    most_entries, most_columns = corners.max(0).tolist()
    on_host = torch.from_numpy(layout)
    on_device = (on_host.pin_memory() if indptr.is_cuda else on_host).to(indptr.device, non_blocking=True)

    zeros = indptr.new_zeros(all_columns + 2 * all_entries, dtype=dtype)
    column_starts, bucket_starts, heads = zeros.split([all_columns, all_entries, all_entries])
    links = zeros.new_empty(all_entries)
    by_entries = *programs_for(most_entries, _TILE), len(corners)
    _count_columns[by_entries](on_device, indices, column_starts, _TILE)
    column_starts.cumsum_(0)
    buckets = on_device, indices, column_starts, bucket_starts, heads, links
    _link[by_entries](*buckets, _TILE)
    bucket_starts.cumsum_(0)

    bounds = indptr.new_empty(all_columns)
    rows = zeros.new_empty(all_entries)
    order = zeros.new_empty(all_entries)
    by_either = *programs_for(max(most_entries, most_columns + 1), _TILE), len(corners)
    _place[by_either](*buckets, indptr, len(indptr) - 1, bounds, rows, order, _TILE)
    out = []
    for nnz, num_cols, first, first_col in layout.tolist():
        out += [bounds.narrow(0, first_col, num_cols + 1), rows.narrow(0, first, nnz), order.narrow(0, first, nnz)]
    return out


@for_any_sizes
def _count_columns(layout: tl.tensor, indices: tl.tensor, counts: tl.tensor, TILE: tl.constexpr) -> None:
    nnz, _num_cols, _first, first_col = _corner(layout)
    entries = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = first_col + tl.load(indices + entries, entries < nnz, 0)
    tl.atomic_add(counts + columns + 1, 1, entries < nnz, sem="relaxed")


@for_any_sizes
def _link(
    layout: tl.tensor,
    indices: tl.tensor,
    column_starts: tl.tensor,
    counts: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A link is one more than an entry, so that zero ends a list."""
    nnz, _num_cols, first, first_col = _corner(layout)
    entries = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = entries < nnz
    buckets = _buckets(entries, nnz, indices, column_starts + first_col)
    tl.atomic_add(counts + buckets + 1, 1, inside, sem="relaxed")
    earlier = tl.atomic_xchg(heads + buckets, (entries + 1).to(heads.dtype.element_ty), inside, sem="relaxed")
    tl.store(links + first + entries, earlier, inside)


@for_any_sizes
def _place(
    layout: tl.tensor,
    indices: tl.tensor,
    column_starts: tl.tensor,
    bucket_starts: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    indptr: tl.tensor,
    num_rows: tl.int64,
    bounds: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    nnz, num_cols, first, first_col = _corner(layout)
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)  # a column's number, and an entry's
    before = tl.load(column_starts + first_col)  # the entries of the earlier corners
    starts = tl.load(column_starts + first_col + at, at <= num_cols, 0)
    tl.store(bounds + first_col + at, starts - before, at <= num_cols)
    if tl.program_id(0).to(tl.int64) * TILE < nnz:
        inside = at < nnz
        buckets = _buckets(at, nnz, indices, column_starts + first_col)
        places = first + tl.load(bucket_starts + buckets, inside, 0) - before
        link = tl.load(heads + buckets, inside, 0)
        while tl.max(link) > 0:
            places += ((link > 0) & (link <= at)).to(tl.int64)
            link = tl.load(links + first + link - 1, link > 0, 0)
        tl.store(order + places, at, inside)
        tl.store(rows + places, count_below(indptr + 1, num_rows, at + 1), inside)


@triton.jit
def _corner(layout: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its entries and its columns, and where each of those start."""
    own = layout + 4 * tl.program_id(1)
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)


@triton.jit
def _buckets(entries: tl.tensor, nnz: tl.tensor, indices: tl.tensor, column_starts: tl.tensor) -> tl.tensor:
    inside = entries < nnz
    columns = tl.load(indices + entries, inside, 0)
    start = tl.load(column_starts + columns, inside, 0)
    count = tl.load(column_starts + columns + 1, inside, 0) - start
    return start + entries * count // tl.maximum(nnz, 1)
