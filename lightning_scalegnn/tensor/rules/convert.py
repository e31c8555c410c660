"""Metadata, casts, new tensors, and handing the values to Python or NumPy."""

from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.tensor.arrays import lend
from lightning_scalegnn.tensor.redistribute import whole
from lightning_scalegnn.tensor.rules.registry import rule
from lightning_scalegnn.tensor.sharded import ShardedTensor

METADATA = """
    __len__ __dir__ __hash__ dense_dim device dim dim_order dtype element_size get_device is_complex is_conj
    is_contiguous is_cpu is_cuda is_floating_point is_inference is_meta is_mkldnn is_mps is_neg is_nested is_quantized
    is_same_size is_signed is_sparse is_sparse_csr is_xla is_xpu itemsize layout names nbytes ndim ndimension nelement
    numel result_type shape size sparse_dim storage_offset stride _base
"""


@rule(METADATA)
def metadata(func: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@rule("_version data_ptr is_pinned is_shared record_stream")
def of_local_memory(func: Any, input: ShardedTensor, *args: Any) -> Any:
    return func(input.to_local(), *args)


@rule("__format__")
def formatted(func: Any, input: ShardedTensor, spec: str) -> str:
    return format(repr(input), spec)


@rule("__bool__ __float__ __index__ __int__ __reduce_ex__ is_nonzero item tolist")
def export(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """The caller asked for all the values, so there is nothing to warn of."""
    return func(whole(input), *args, **kwargs)


@rule("__array__ __dlpack__ numpy")
def export_memory(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    return lend(lambda tensor: func(tensor, *args, **kwargs), input)


@rule("__deepcopy__")
def deep_copy(func: Any, input: ShardedTensor, memo: dict) -> Tensor:
    return input.like(input.to_local().__deepcopy__(memo))  # An offloaded tensor has its own.


def _stand_in(value: Any) -> Any:
    return torch.empty(0, dtype=value.dtype, device=value.device) if isinstance(value, ShardedTensor) else value


@rule("""
    bfloat16 bool byte char cpu cuda double float half int long pin_memory resolve_conj resolve_neg short to to_dense
    type type_as
""")
def cast(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(_stand_in, args)), {name: _stand_in(value) for name, value in kwargs.items()}
    if not isinstance(input, ShardedTensor):
        return func(input, *args, **kwargs)
    probe = _stand_in(input)
    if func(probe, *args, **kwargs) is probe:
        return input  # Moving a batch to the device that it is on leaves its edges uncut.
    out = func(input.to_local(), *args, **kwargs)
    return input.like(out) if "memory_format" in kwargs else input.like_in_order(out, input.row_dim)


@rule("new_empty new_full new_ones new_zeros")
def new(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Sharded where a size is the node count or the source's length, as PyG scatters into these."""
    if "size" in kwargs:
        size = kwargs.pop("size")
    elif func is Tensor.new_full or isinstance(args[0], tuple | list):
        size, args = args[0], args[1:]
    else:
        size, args = args, ()
    size = [int(length) for length in size]
    for dim in (input.row_dim, 0) if len(size) == input.ndim else (0,):
        if size and (rows := input.rows.known_rows(size[dim])) is not None:
            size[dim] = rows.size
            like = input.executor.place(_stand_in(input))
            return ShardedTensor(func(like, size, *args, **kwargs), rows, dim)
    return func(_stand_in(input), size, *args, **kwargs)


@rule("new new_tensor")
def new_from_values(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(_stand_in(input), *args, **kwargs)
