"""A function of each row under `memory_budget`, as a pass whose chunks are runs of rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from lightning_scalegnn.ops.chunked.chunks import Access, Chunk
from lightning_scalegnn.ops.chunked.derivatives import Tensors
from lightning_scalegnn.ops.chunked.memory import OffloadedMemory
from lightning_scalegnn.ops.chunked.passes import Pass
from lightning_scalegnn.ops.chunked.products import MOST, Products
from lightning_scalegnn.paging import Offloader, backing, loaded, paged
from lightning_scalegnn.paging.chunks import spans

_BACKWARD_GROWTH = 1.5  # Backward also holds the result's gradient.


def map_rows(
    offloader: Offloader,
    function: Callable[..., Tensor],
    rows: Sequence[Tensor],
    weights: Sequence[Tensor | None] = (),
    row_bytes: int = 0,
    summed: bool = False,
    may_keep_products: bool = False,
) -> Tensor:
    """`function(*rows, *weights)`, which gets plain tensors.

    Args:
        row_bytes: What the function makes of each row, along the way and as its result.
        summed: Whether the result is a sum over the rows, rather than a row for each.
        may_keep_products: Whether slow memory is so fast that backward should read a costly product from it.
    """
    row_bytes = max(row_bytes, *map(_row_bytes, rows))
    if _fits(offloader, rows, row_bytes):
        out = function(*map(loaded, rows), *map(loaded, weights))
        return paged(out, offloader, made_from=rows)
    work = Pass(
        function=lambda _, *pieces: [function(*pieces)],
        cut=partial(_chunks, offloader, row_bytes),
        memory=OffloadedMemory(offloader, "Row-wise pass"),
        reads=[Access.EDGES] * len(rows) + [Access.ALL] * len(weights),
        writes=[Access.ALL if summed else Access.EDGES],
        lengths=[len(rows[0])],
    )
    operands = [*rows, *weights]
    has_gradient = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands)
    if has_gradient and not summed:
        [result] = _sparing_products(offloader, work, Products(function, may_keep_products), operands, row_bytes)
    else:
        [result] = work(operands)
    assert result is not None
    return result


def _sparing_products(offloader: Offloader, work: Pass, products: Products, inputs: Tensors, row_bytes: int) -> Tensors:
    """`work`, with a backward that computes only those products that it needs and cannot read."""
    operands = work.placed(inputs)
    rows = [tensor for tensor, access in zip(operands, work.reads, strict=True) if access is Access.EDGES]
    chunks = _chunks(offloader, int(_BACKWARD_GROWTH * row_bytes), cast(list[Tensor], rows))

    def same_chunks(cut: Sequence[Tensor]) -> Sequence[Chunk]:
        """A product is known only on the chunk that made it. A second derivative needs smaller ones."""
        needed = work.cut(cut)
        return chunks if len(needed) <= _BACKWARD_GROWTH * len(chunks) else needed

    kept_access = [Access.EDGES] * MOST
    recording = work._replace(
        function=products.record,
        cut=lambda _: chunks,
        writes=[*work.writes, *kept_access],
        lengths=[*work.lengths] * (1 + MOST),
    )
    with torch.no_grad():
        out, *kept = recording(operands)
    if not products.saves_work:
        return work._replace(known=[out])(operands)
    replaying = work._replace(function=products.replay, cut=same_chunks, reads=[*work.reads, *kept_access], known=[out])
    return replaying([*operands, *kept])


def _row_bytes(rows: Tensor) -> int:
    return rows.nbytes // max(1, len(rows))


def _fits(offloader: Offloader, operands: Sequence[Tensor], row_bytes: int) -> bool:
    """Whether all rows can be worked on at once."""
    is_slow = any(offloader.is_slow(backing(operand)) for operand in operands)
    return not is_slow and offloader.has_room(len(operands[0]) * row_bytes)


def _chunks(offloader: Offloader, row_bytes: int, operands: Sequence[Tensor]) -> list[Chunk]:
    length, widths = len(operands[0]), [_row_bytes(operand) for operand in operands]
    row_bytes = max(row_bytes, *widths)
    if _fits(offloader, operands, row_bytes):
        return [Chunk(slice(0, length))]
    return [Chunk(span) for span in spans(offloader, length, sum(widths) + row_bytes)]
