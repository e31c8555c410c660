"""The dense products of a row-wise function, which backward reads where that is cheaper than computing them again."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.ops.chunked.chunks import Chunk
from scalegnn_kernels.dense import products_through

MOST = 4  # of a function's products
_LEAST_INPUTS = 128  # A product over fewer takes less time than writing its result and reading it back.

Compute = Callable[[], Tensor]


class _Made(NamedTuple):
    product: Tensor
    version: int
    inputs: int


class _Call(NamedTuple):
    """The product that is computed in this turn on the chunk with these rows."""

    start: int
    stop: int
    turn: int


class Products:
    """A function on pieces, in the form that forward runs and in the one that backward runs.

    Args:
        may_keep: Whether slow memory is fast enough to keep products in.
    """

    def __init__(self, function: Callable[..., Tensor], may_keep: bool) -> None:
        self._function = function
        self._may_keep = may_keep
        self._kept: set[_Call] = set()
        self._final: set[_Call] = set()  # Each is the function's result, whose values backward does not read.

    @property
    def saves_work(self) -> bool:
        return bool(self._kept or self._final)

    def record(self, chunk: Chunk, *pieces: Tensor) -> list[Tensor | None]:
        """The function's result, and then for each of `MOST` turns the product to keep."""
        made: list[_Made] = []

        def note(x: Tensor, weight: Tensor, compute: Compute) -> Tensor:
            product = compute()
            made.append(_Made(product, product._version, x.size(1)))
            return product

        with products_through(note):
            out = self._function(*pieces)
        kept: list[Tensor | None] = [None] * MOST
        for turn, (product, version, inputs) in enumerate(made):
            if product._version != version:
                continue
            if product is out:
                self._final.add(_call(chunk, turn))
            elif self._may_keep and turn < MOST and inputs >= _LEAST_INPUTS and len(product) == len(out):
                self._kept.add(_call(chunk, turn))
                kept[turn] = product
        return [out, *kept]

    def replay(self, chunk: Chunk, *pieces: Tensor) -> list[Tensor]:
        """The result, for its history alone. The last `MOST` pieces are of the kept products."""
        kept, turn = pieces[-MOST:], -1

        def recall(x: Tensor, weight: Tensor, compute: Compute) -> Tensor:
            nonlocal turn
            turn += 1
            if _call(chunk, turn) in self._kept:
                return kept[turn].detach()
            if _call(chunk, turn) in self._final:
                return kernels.empty((len(x), len(weight)), x.dtype, x.device)
            return compute()

        with products_through(recall):
            return [self._function(*pieces[:-MOST])]


def _call(chunk: Chunk, turn: int) -> _Call:
    assert isinstance(chunk.edges, slice)
    return _Call(chunk.edges.start, chunk.edges.stop, turn)
