"""A tensor's memory, and which tensors share it."""

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata


def shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return memory_of(tensor) == memory_of(other)


def is_held_elsewhere(tensor: Tensor) -> bool:
    """Whether any tensor but this one and its base keeps its memory alive."""
    storage = tensor.untyped_storage()  # It counts as a holder too.
    return torch._C._storage_Use_Count(storage._cdata) > 2 + (tensor._base is not None)


def as_bytes(values: Tensor) -> np.ndarray:
    """Flat bytes, since NumPy lacks some of torch's dtypes."""
    flat = values.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()  # one element may have any stride


def checksum(values: Tensor) -> int:
    """Of a host tensor's values, to tell whether they were written to."""
    return xxh3_64_intdigest(as_bytes(values).data)
