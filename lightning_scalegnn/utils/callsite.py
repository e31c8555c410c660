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
# How the files of code that `torch.fx` writes begin, as for `to_hetero` and e3nn, and those of SymPy's.
_GENERATED = ("<eval_with_key>", "fx_generated_", "<lambdifygenerated")
_INSTALLED = frozenset({"site-packages", "dist-packages"})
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


def line_behind_package() -> Callsite | None:
    """Where `callsite` is in an installed package, such as e3nn, the line of the step that has called that."""
    frame: FrameType | None = sys._getframe(1)
    is_in_package = False
    while frame is not None and (owner := _owner(frame.f_globals.get("__name__", ""))) != "trainer":
        filename = frame.f_code.co_filename
        if owner == "user" and not filename.startswith(_GENERATED):
            if _INSTALLED.isdisjoint(filename.split(os.sep)):
                return Callsite(filename, frame.f_lineno) if is_in_package else None
            is_in_package = True
        frame = frame.f_back
    return None


def is_users(module: str) -> bool:
    return _owner(module) == "user"


def _owner(module: str) -> str:
    package = module.partition(".")[0]
    if package in _TRAINERS:
        return "trainer"
    return "library" if package in _LIBRARIES or _is_from_template(module) else "user"


def _is_from_template(module: str) -> bool:
    """Whether PyG has generated it, as for a layer's `propagate`. Its file is the module's name and a random end."""
    if module not in sys.modules:
        return module.endswith(("_propagate", "_updater"))  # Its functions have come by value from another process.
    return os.path.basename(getattr(sys.modules[module], "__file__", None) or "").startswith(f"{module}_")
