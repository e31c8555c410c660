"""The class paths by which checkpoints and saved configs name the ready-made models."""

import sys

from lightning_scalegnn.models import recommenders

_PUBLIC = "lightning_scalegnn.models"
_RELEASED = "lightning_scalegnn.recommenders"  # where the files of 0.1.0 and 0.2.0 look for the link models


def register_released_paths() -> None:
    """Lightning and jsonargparse both look a stored path up in `sys.modules`, so this serves every reader."""
    sys.modules[_RELEASED] = recommenders


def public_path(class_path: str) -> str:
    """The path that a new checkpoint should hold for the class at `class_path`."""
    module, _, name = class_path.rpartition(".")
    if module == _RELEASED:
        return f"{_PUBLIC}.{name}"
    return class_path
