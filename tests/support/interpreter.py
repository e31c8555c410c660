"""Triton's interpreter, made more like a card."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def programs_backwards():
    """A card runs a launch's programs in any order. The interpreter runs them first to last."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def set_grid_idx(*place):
        builder.grid_idx = tuple(size - 1 - at for size, at in zip(builder.grid_dim, place, strict=True))

    with mock.patch.object(builder, "set_grid_idx", set_grid_idx):
        yield
