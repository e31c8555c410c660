"""Finds the line of the user's code that led to the current call."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_LIBRARIES = frozenset(
    {"lightning_scalegnn", "scalegnn_kernels", "torch", "torch_geometric", "torchmetrics", "lightning_utilities"}
    | sys.stdlib_module_names
)
_TRAINERS = frozenset({"lightning", "pytorch_lightning"})


class Callsite(NamedTuple):
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"

    @property
    def portable(self) -> str:
        """The same on hosts that keep the code in different folders."""
        return f"{os.path.basename(self.filename)}:{self.lineno}"


def frames() -> Iterator[tuple[str, FrameType]]:
    """The stack from the inside out, each frame with its top-level package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__", "").partition(".")[0], frame
        frame = frame.f_back


def callsite() -> Callsite:
    """The innermost line outside the libraries or, for a ready-made module, the hook that the Trainer called."""
    inner = sys._getframe(1)
    for package, frame in frames():
        if package in _TRAINERS:
            break
        inner = frame
        # PyG generates a layer's `propagate` into a module named after the layer's own.
        if package not in _LIBRARIES and not frame.f_globals.get("__name__", "").endswith(("_propagate", "_updater")):
            break
    else:  # A thread of this package, whose outermost line would differ between versions of Python.
        return Callsite("a thread", 0)
    return Callsite(inner.f_code.co_filename, inner.f_lineno)
