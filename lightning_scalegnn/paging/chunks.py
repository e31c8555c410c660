"""Runs one of torch's operators on one chunk of its operands after another, below autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.paging.offloader import Offloader
from lightning_scalegnn.paging.paged import Paged, backing

# What becomes of the chunks' results: they are joined along a dim, or combined two at a time.
Placing = int | Callable[[Tensor, Tensor], Tensor]


def add_widely(total: Tensor, part: Tensor) -> Tensor:
    """Thousands of sums in 16 bits would lose the later ones."""
    if total.is_floating_point():
        total = total.to(torch.promote_types(total.dtype, torch.float32))
    return total + part


def spans(offloader: Offloader, length: int, row_bytes: int) -> list[slice]:
    """Near-equal chunks, and at least one."""
    count = max(1, min(length, -(-length * row_bytes // max(1, offloader.chunk_bytes))))
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def in_chunks(
    offloader: Offloader,
    function: Callable[..., Sequence[Tensor | None]],
    operands: Sequence[Any],
    dims: Sequence[int | None],
    placings: Sequence[Placing],
    result_bytes: int = 0,
    writes_first: bool = False,
) -> list[Tensor | None]:
    """The results of `function(*operands)`, as paged tensors with no gradient.

    Args:
        dims: For each operand, the dim that is cut, or `None` if each chunk needs all of it.
        placings: One for each result.
        result_bytes: What the results take for each row, if that may be more than the widest operand does.
        writes_first: Whether `function` changes its first operand.
    """
    operands = [backing(operand) for operand in operands]
    cut = [(operand, dim) for operand, dim in zip(operands, dims, strict=True) if dim is not None]
    length = cut[0][0].size(cut[0][1])
    widths = [operand.nbytes // max(1, length) for operand, _ in cut]
    result_bytes, is_slow = max(result_bytes, *widths), any(offloader.is_slow(operand) for operand, _ in cut)
    new_bytes = length * result_bytes if placings else 0  # Work in place has no result.
    fits = not is_slow and offloader.has_room(new_bytes)
    chunks = [slice(0, length)] if fits else spans(offloader, length, sum(widths) + result_bytes)
    # A scalar on the host is a valid operand on any device.
    whole = [
        offloader.load(o) if dim is None and isinstance(o, Tensor) and o.ndim else o
        for o, dim in zip(operands, dims, strict=True)
    ]

    def load(span: slice) -> tuple[slice, list[Any]]:
        pairs = zip(whole, dims, strict=True)
        return span, [o if dim is None else offloader.load(_narrow(o, dim, span)) for o, dim in pairs]

    results: list[Any] = [None] * len(placings)
    for span, visitors in offloader.visits("Row-wise pass", chunks, load, ahead=is_slow):
        parts = function(*visitors)
        if writes_first:
            assert dims[0] is not None
            place = _narrow(operands[0], dims[0], span)
            offloader.store(place, place if _is(visitors[0], place) else visitors[0])
        for index, (part, placing) in enumerate(zip(parts, placings, strict=True)):
            if part is None:
                continue
            if not isinstance(placing, int):
                results[index] = part if results[index] is None else placing(results[index], part)
            elif len(chunks) == 1 and not any(_overlap(part, operand) for operand in operands):
                results[index] = part
            else:
                if results[index] is None:
                    shape = [*part.shape[:placing], length, *part.shape[placing + 1 :]]
                    results[index] = offloader.empty(shape, part.dtype)
                offloader.store(_narrow(results[index], placing, span), part)
        dtypes = [part if part is None else part.dtype for part in parts]
        del parts, visitors
        offloader.release(*(operand for operand, _ in cut), *results)
    offloader.flush(*(operand for operand in operands if isinstance(operand, Tensor)))
    typed = zip(results, dtypes, strict=True)
    return [None if out is None else Paged(offloader.keep(out.to(dtype)), offloader) for out, dtype in typed]


def _narrow(tensor: Tensor, dim: int, span: slice) -> Tensor:
    return tensor.narrow(dim, span.start, span.stop - span.start)


def _is(visitor: Tensor, place: Tensor) -> bool:
    return visitor.device == place.device and visitor.data_ptr() == place.data_ptr()


def _overlap(tensor: Tensor, other: object) -> bool:
    return isinstance(other, Tensor) and tensor.untyped_storage()._cdata == other.untyped_storage()._cdata
