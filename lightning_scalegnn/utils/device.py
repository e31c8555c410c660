"""Memory, streams, pinning and generators of any accelerator. A device may lack any of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import islice

import torch
from torch import Tensor

# torch rounds a pinned block up to a power of two, and keeps it. So larger tensors pass through blocks of this size.
_UPLOADED_AT_ONCE = 32 << 20  # bytes


def is_in_use() -> bool:
    """Whether this process has started an accelerator's runtime. Asking does not start it."""
    module = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
    return module is not torch.cpu and hasattr(module, "is_initialized") and module.is_initialized()


def using(device: torch.device) -> AbstractContextManager[None]:
    """A new thread starts on device 0, whichever its rank uses."""
    return torch.accelerator.device_index(None if device.type == "cpu" else device.index)


@contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Unlike `with stream`, which keeps the earlier stream in that object, it serves several threads at once."""
    with using(stream.device):
        earlier = torch.accelerator.current_stream(stream.device)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(earlier)


@cache
def side_stream(device: torch.device) -> torch.Stream:
    """The one on which batches are made beside a step. Its priority is high, since the host waits for its kernels."""
    return torch.Stream(device, priority=-1)


def default_stream(device: torch.device) -> torch.Stream:
    return getattr(torch.get_device_module(device), "default_stream", torch.accelerator.current_stream)(device)


@cache
def can_pin(device: torch.device) -> bool:
    if device.type != "cpu":
        with suppress(NotImplementedError), using(device):
            torch.empty(1, device="cpu", pin_memory=True)
            return True
    return False


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor from which a copy to `device` need not block."""
    return tensor.pin_memory() if can_pin(device) else tensor


def upload(tensor: Tensor, device: torch.device, may_wait: bool = False) -> Tensor:
    """`tensor.to(device)`, for which the host does not wait. For `may_wait`, see `fill_in_pieces`."""
    if not tensor.is_cpu:
        return tensor.to(device)
    if device.type == "cpu" or not _is_large(tensor):
        return pinned(tensor, device).to(device, non_blocking=True)
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    fill_in_pieces(out.view(-1), 0, tensor.view(-1).__getitem__, may_wait)
    return out


def _is_large(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.nbytes > _UPLOADED_AT_ONCE and tensor.is_contiguous()


def fill_in_pieces(out: Tensor, dim: int, piece_at: Callable[[slice], Tensor], may_wait: bool = False) -> None:
    """Fill `out` with the host's tensors for runs along `dim`. One piece travels while the host makes the next.

    Args:
        may_wait: Whether to wait for each piece before the next leaves. Only two are then pinned at any time.
    """
    length = out.size(dim)
    step = max(1, _UPLOADED_AT_ONCE * length // max(1, out.nbytes))
    for start in range(0, length, step):
        piece = pinned(piece_at(slice(start, start + step)), out.device)
        if may_wait:
            finish_stream(out.device)
        out.narrow(dim, start, piece.size(dim)).copy_(piece, non_blocking=True)


def read_together(vectors: Sequence[Tensor]) -> list[list[int]]:
    """With one wait."""
    filled = [vector for vector in vectors if len(vector)]
    values = iter((filled[0] if len(filled) == 1 else torch.cat(filled)).tolist() if filled else ())
    return [list(islice(values, len(vector))) for vector in vectors]


def finish_stream(device: torch.device) -> None:
    """Wait for this thread's work on the device."""
    torch.accelerator.current_stream(device).synchronize()


def finish_all_streams(device: torch.device) -> None:
    getattr(torch.get_device_module(device), "synchronize", finish_stream)(device)


def release_idle_memory(device: torch.device) -> None:
    """Give back to the driver what torch keeps for later tensors."""
    module = torch.get_device_module(device)
    if hasattr(module, "empty_cache"):
        module.empty_cache()


def own_memory(device: torch.device) -> int | None:
    """In bytes, or `None` for a device that has the host's."""
    return getattr(_properties(device), "total_memory", None)


def identity(device: torch.device) -> str:
    """The same for ranks that share a card, even if a scheduler numbers the cards differently for each."""
    return str(getattr(_properties(device), "uuid", device))


def model_name(device: torch.device) -> str:
    return getattr(_properties(device), "name", device.type)


def _properties(device: torch.device) -> object:
    module = torch.get_device_module(device)
    return module.get_device_properties(device) if hasattr(module, "get_device_properties") else None


def generator(device: torch.device) -> torch.Generator | None:
    """The one that torch draws from on `device`, unless that is the host's."""
    module = torch.get_device_module(device)
    if not hasattr(module, "default_generators"):
        return None
    module.init()  # It fills the list.
    return module.default_generators[device.index]
