"""Finds the line of the user's code that led to the current call."""

import os
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = frozenset(
    {"lightning_scalegnn", "scalegnn_kernels", "torch", "torch_geometric", "torchmetrics", "lightning_utilities"}
    | {"pyg_lib", "torch_cluster", "torch_scatter", "torch_sparse"}
    | sys.stdlib_module_names
)
_TRAINERS = frozenset({"lightning", "lightning_fabric", "pytorch_lightning"})
_GENERATED = "<eval_with_key>"  # the file of code that `torch.fx` writes, as for `to_hetero`
_OWNERS: dict[str, str] = {}  # by module, since every collective asks about each frame of its stack


class Callsite(NamedTuple):
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"

    @property
    def portable(self) -> str:
        """The same on hosts that keep the code in different folders."""
        return f"{os.path.basename(self.filename)}:{self.lineno}"


def callsite() -> Callsite:
    """The innermost line outside the libraries or, for a ready-made module, the hook that the Trainer called."""
    frame: FrameType | None
    inner = frame = sys._getframe(1)
    while frame is not None:
        if (owner := _OWNERS.get(module := frame.f_globals.get("__name__", ""))) is None:
            owner = _OWNERS[module] = _owner(module)
        if owner != "library" and not frame.f_code.co_filename.startswith(_GENERATED):
            inner = frame if owner == "user" else inner
            return Callsite(inner.f_code.co_filename, inner.f_lineno)
        inner, frame = frame, frame.f_back
    return Callsite("a thread", 0)  # of this package, whose outermost line would differ between versions of Python


def users_line() -> Callsite:
    """The innermost line of the user's own code, even if Lightning's stands between."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_globals.get("__name__", "")) and not frame.f_code.co_filename.startswith(_GENERATED):
            return Callsite(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return callsite()


def is_users(module: str) -> bool:
    return _owner(module) == "user"


def _owner(module: str) -> str:
    package = module.partition(".")[0]
    if package in _TRAINERS:
        return "trainer"
    # PyG generates a layer's `propagate` into a module named after the layer's own.
    return "library" if package in _LIBRARIES or module.endswith(("_propagate", "_updater")) else "user"
