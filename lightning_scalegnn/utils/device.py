"""Memory, streams, pinning and generators of any accelerator. A device may lack any of them."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def using(device: torch.device) -> AbstractContextManager[object]:
    """A new thread starts on device 0, whichever its rank uses."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor from which a copy to `device` need not block."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def own_memory(device: torch.device) -> int | None:
    """In bytes, or `None` for a device that has the host's."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
