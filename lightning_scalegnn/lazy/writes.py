"""Keeps recorded work from seeing a later write to its inputs."""

import torch
from torch import Tensor

from lightning_scalegnn.lazy import ops, saved
from lightning_scalegnn.lazy.graph import Node, known, waiting
from lightning_scalegnn.lazy.run import all_rows
from lightning_scalegnn.utils.memory import memory_of


def before_write(target: Tensor) -> None:
    """Compute whatever still has to read the memory of `target`, and copy what backward will read of it."""
    memory = memory_of(target)
    for node in waiting():  # A view comes before its users, which then read that memory too.
        if not any(source.value is not None and memory_of(source.value) == memory for source in node.rows):
            continue
        if node.op is ops.GATHER:
            _copy_source(node)
        else:
            all_rows(node)
    saved.copy_saved(memory)


def _copy_source(gather: Node) -> None:
    """A gather's source is smaller than its result."""
    (source,) = gather.rows
    with torch.inference_mode(False), torch.set_grad_enabled(gather.records_grad):
        copy = all_rows(source).clone()
    gather.rows = (known(source.executor, copy, source.row_dim),)
