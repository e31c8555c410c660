"""The gather: the checks of its tables, their view as words, and the choice of a form for their device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.gather.reference import gather_in_torch
from scalegnn_kernels.gpu import examples, guard

_WORDS = (torch.int32, torch.int16, torch.uint8)
_HALVES = (torch.float16, torch.bfloat16)


class SplitRows:
    """A table of any dtype, in two contiguous parts with rows along their first dim.

    Args:
        on_host: Rows in page-locked memory that the device can read. It must stay locked until the device has.
        cached: Rows on the device, if there are any.
        places: With `cached`, and on its device: for each id, its row there, or else -1 minus its row in `on_host`.
            Without them, `on_host` has the rows of all ids, in order.
        first: The lowest id.
        widens: Whether 16-bit floats come out as float32.
    """

    def __init__(
        self,
        on_host: Tensor,
        cached: Tensor | None = None,
        places: Tensor | None = None,
        first: int = 0,
        widens: bool = False,
    ) -> None:
        if (cached is None) != (places is None):
            raise ValueError("'cached' and 'places' must be given together.")
        if cached is not None and (cached.shape[1:] != on_host.shape[1:] or cached.dtype != on_host.dtype):
            raise ValueError(
                f"'cached' is {cached.dtype} of shape {list(cached.shape)}, but must have rows like those of "
                f"'on_host', which is {on_host.dtype} of shape {list(on_host.shape)}."
            )
        if on_host.numel() == 0 or (cached is not None and cached.numel() == 0):
            raise ValueError("'on_host' and 'cached' must not be empty.")
        self._row_shape = on_host.shape[1:]
        if widens and on_host.dtype in _HALVES:
            self._dtype = torch.float32
            word = on_host.dtype
        else:
            self._dtype = on_host.dtype
            row_bytes = math.prod(self._row_shape) * on_host.itemsize
            word = next(word for word in _WORDS if row_bytes % word.itemsize == 0)
        self._first = first
        self._places = places
        self._cached = None if cached is None else _as_words(cached, word)
        self._on_host = _as_words(on_host, word)

    def take(self, ids: Tensor) -> Tensor:
        """The rows of these ids, which are on the device and are trusted. It is one launch, and no wait."""
        shape = (len(ids), *self._row_shape)
        if len(ids) == 0:
            return torch.empty(shape, dtype=self._dtype, device=ids.device)
        words = _gather_in_triton(ids.contiguous(), self._first, self._places, self._cached, self._on_host)
        return words.view(self._dtype).view(shape).detach()  # It is then no view, like any other new tensor.


def _as_words(table: Tensor, word: torch.dtype) -> Tensor:
    return table.view(-1).view(word).view(len(table), -1)


def _example(ids: Tensor, first: int, places: Tensor | None, cached: Tensor | None, on_host: Tensor) -> tuple[Any, ...]:
    """Both of its tables are on the device, which the compiled code cannot tell."""
    rng = np.random.default_rng(0)
    count = examples.DENSE_ROWS

    def table() -> Tensor:
        return torch.tensor(rng.integers(0, 100, (count, on_host.size(1))), dtype=on_host.dtype, device=ids.device)

    chosen = examples.like(rng.integers(0, count, count) + 5, ids)
    if places is None:
        return chosen, 5, None, None, table()
    return chosen, 5, examples.like(rng.integers(-count, count, count), places), table(), table()


_gather_in_triton = guard.Guard("gather.gather", gather_in_torch, _example)
