"""Keeps a module's parameters and buffers equal on all ranks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from lightning_scalegnn.comm import Group
from lightning_scalegnn.tensor import ShardedTensor


def broadcast(tensors: Iterable[Tensor], group: Group) -> None:
    with broadcasting(tensors, group):
        pass


@contextmanager
def broadcasting(tensors: Iterable[Tensor], group: Group) -> Iterator[None]:
    """Overwrite the tensors with rank 0's, in one message for each dtype and device. They travel during the block."""
    if group.size == 1:
        yield
        return
    buckets: dict[tuple[torch.dtype, str], list[Tensor]] = {}
    for tensor in tensors:
        is_replicated = not is_lazy(tensor) and not isinstance(tensor, ShardedTensor)
        if is_replicated and tensor.layout == torch.strided:
            buckets.setdefault((tensor.dtype, tensor.device.type), []).append(tensor)
    sizes = [[tensor.numel() for tensor in bucket] for bucket in buckets.values()]
    if not group.agree(repr(sizes)):
        raise ValueError(
            "The module's parameters or buffers differ in size between ranks. Build it alike on every rank."
        )
    flats = [torch.cat([tensor.detach().reshape(-1) for tensor in bucket]) for bucket in buckets.values()]
    waits = [group.start_broadcast(flat) for flat in flats]
    yield
    for bucket, lengths, flat, wait in zip(buckets.values(), sizes, flats, waits, strict=True):
        wait()
        for tensor, values in zip(bucket, flat.split(lengths), strict=True):
            if not torch.equal(tensor, values.view_as(tensor)):  # A buffer may be a read-only or expanded view.
                tensor.detach().copy_(values.view_as(tensor))


@contextmanager
def lazy_layers_broadcast(module: nn.Module, group: Group) -> Iterator[None]:
    """Replicas have different generators, so a lazy layer takes rank 0's weights once it has them."""

    def watch(layer: nn.Module) -> RemovableHandle:
        def after_initialisation(*_: object) -> None:
            handle.remove()
            broadcast(layer.parameters(recurse=False), group)  # PyG draws a bias again, although it is not lazy.

        handle = layer.register_forward_pre_hook(after_initialisation)
        return handle

    with ExitStack() as hooks:
        for layer in module.modules():
            if any(map(is_lazy, layer.parameters(recurse=False))):
                hooks.enter_context(watch(layer))
        yield
