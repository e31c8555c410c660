"""The gather in Triton. Triton's launcher turns a pointer to page-locked memory into the device's own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024  # words
# Programs mostly wait for the bus. More of them would read no faster, and would crowd out the step beside them.
_MAX_PROGRAMS = 512


def gather(ids: Tensor, first: int, places: Tensor | None, cached: Tensor | None, on_host: Tensor) -> Tensor:
    width = on_host.size(1)
    dtype = torch.float32 if on_host.is_floating_point() else on_host.dtype
    out = ids.new_empty((len(ids), width), dtype=dtype)
    columns = min(triton.next_power_of_2(width), _TILE)
    rows = _TILE // columns
    slices = triton.cdiv(width, columns)
    programs = min(triton.cdiv(len(ids), rows), triton.cdiv(_MAX_PROGRAMS, slices))
    _gather[programs, slices](ids, places, cached, on_host, out, len(ids), first, width, rows, columns)
    return out


@triton.jit(do_not_specialize=["count", "first"], do_not_specialize_on_alignment=["ids"])
def _gather(
    ids: tl.tensor,
    places: tl.tensor,
    cached: tl.tensor,
    on_host: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    first: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    start = tl.program_id(0).to(tl.int64) * ROWS
    while start < count:
        at = (start + tl.arange(0, ROWS))[:, None]
        is_wanted = at < count
        inside = is_wanted & (columns < WIDTH)
        row = tl.load(ids + at, is_wanted, 0).to(tl.int64) - first
        if places is None:
            values = tl.load(on_host + row * WIDTH + columns, inside).to(out.dtype.element_ty)
        else:
            place = tl.load(places + row, is_wanted, 0).to(tl.int64)
            far = tl.load(on_host + (-1 - place) * WIDTH + columns, inside & (place < 0))
            near = tl.load(cached + place * WIDTH + columns, inside & (place >= 0))
            values = tl.where(place < 0, far.to(out.dtype.element_ty), near.to(out.dtype.element_ty))
        tl.store(out + at * WIDTH + columns, values, inside)
        start += tl.num_programs(0).to(tl.int64) * ROWS
