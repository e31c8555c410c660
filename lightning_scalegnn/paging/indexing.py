"""Reading and writing a paged tensor's rows by a list, one chunk of the list at a time."""

from torch import Tensor

from lightning_scalegnn.paging.chunks import spans
from lightning_scalegnn.paging.offloader import Combine, Offloader
from lightning_scalegnn.paging.paged import Paged, backing


def take(offloader: Offloader, tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    """`tensor.index_select(dim, index)`."""
    tensor, index = backing(tensor), backing(index)
    out = offloader.empty([*tensor.shape[:dim], len(index), *tensor.shape[dim + 1 :]], tensor.dtype)
    source, target = tensor.movedim(dim, 0), out.movedim(dim, 0)
    is_slow = offloader.is_slow(tensor)

    def load(span: slice) -> tuple[slice, Tensor]:
        return span, offloader.gather(source, index[span].cpu() if is_slow else index[span])

    for span, rows in offloader.visits("Fetching rows", _spans(offloader, target), load, ahead=is_slow):
        offloader.store(target[span], rows)
        offloader.release(out, index)
    offloader.flush()
    return Paged(out, offloader)


def write(offloader: Offloader, tensor: Tensor, dim: int, index: Tensor, values: Tensor, combine: Combine) -> None:
    """`combine(tensor, index, values)` works along dim 0. Rows with one destination reach it in their order."""
    target, index, values = backing(tensor).movedim(dim, 0), backing(index), backing(values).movedim(dim, 0)
    for span in offloader.visits("Writing rows", _spans(offloader, values), lambda span: span, ahead=False):
        offloader.update(target, index[span], values[span], combine)
        offloader.release(values, index)
    offloader.flush()


def _spans(offloader: Offloader, rows: Tensor) -> list[slice]:
    return spans(offloader, len(rows), 2 * rows[:1].nbytes + 24)  # with the index, sorted, and its order
