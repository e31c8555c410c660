"""A function of each row under `memory_budget`, as a pass whose chunks are runs of rows."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from lightning_scalegnn.ops.chunked.chunks import Chunk
from lightning_scalegnn.ops.chunked.memory import OffloadedMemory
from lightning_scalegnn.ops.chunked.passes import Access, Pass
from lightning_scalegnn.paging import Offloader, backing, loaded, paged
from lightning_scalegnn.paging.chunks import spans


def map_rows(
    offloader: Offloader,
    function: Callable[..., Tensor],
    rows: Sequence[Tensor],
    weights: Sequence[Tensor | None] = (),
    row_bytes: int = 0,
    summed: bool = False,
) -> Tensor:
    """`function(*rows, *weights)`, which gets plain tensors.

    Args:
        row_bytes: What the function makes of each row, along the way and as its result.
        summed: Whether the result is a sum over the rows, rather than a row for each.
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
    [result] = work([*rows, *weights])
    assert result is not None
    return result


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
