"""Keeps one copy of an in-memory graph on each host, where every rank has run the script and so built its own."""

import mmap
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from lightning_scalegnn.comm import Group
from lightning_scalegnn.graph import Graph
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.utils.memory import as_bytes, is_held_elsewhere

MIN_BYTES = 1 << 20


def share_on_host(graph: Graph, everyone: Group, neighbours: list[int]) -> None:
    """Swap the graph's tensors for the leader's, in anonymous shared files. Collective.

    A tensor that the user still holds stays as it is: sharing it would only add a copy. So does one that differs from
    the leader's, or any on a system without such files.

    Args:
        neighbours: The ranks of this host. The first is the leader.
    """
    # Loaders of one `Data` share its graph for as long as that lives, so one rank may have a new one, and another not.
    if not isinstance(graph, MemoryGraph) or everyone.all_reduce_ints([graph.is_shared], "min")[0]:
        return
    graph.is_shared = True
    leader = neighbours[0]
    tensors = {name: tensor for name, tensor in _tensors(graph) if len(neighbours) > 1 and _is_private(tensor)}
    offered = tensors if everyone.rank == leader else {}
    with ExitStack() as files:
        paths = {}
        for name, tensor in offered.items():
            with suppress(OSError, AttributeError):
                file = files.enter_context(open(os.memfd_create("scalegnn-graph"), "wb"))
                file.write(as_bytes(tensor).data)
                file.flush()
                _adopt(tensor, path := f"/proc/{os.getpid()}/fd/{file.fileno()}")
                paths[name] = path
        for name, path in everyone.all_gather_object(paths)[leader].items():
            if name in tensors and everyone.rank != leader:
                with suppress(OSError, ValueError):
                    _adopt(tensors[name], path)
        everyone.all_reduce_ints([0])  # The files have no names, so the leader keeps them open until now.


def _tensors(graph: MemoryGraph) -> Iterator[tuple[str, Tensor]]:
    yield from {".indptr": graph.adjacency.indptr, ".indices": graph.adjacency.indices, ".ids": graph.edge_ids}.items()
    yield from ((name, value) for name, (_, value, _) in graph.attributes.items() if isinstance(value, Tensor))


def _is_private(tensor: Tensor) -> bool:
    is_only_holder = tensor._base is None and not is_held_elsewhere(tensor)
    return tensor.nbytes >= MIN_BYTES and is_only_holder and not tensor.is_shared() and not _is_mapped(tensor)


def _is_mapped(tensor: Tensor) -> bool:
    """A file's pages are shared already, and a copy of them may not fit in memory."""
    with suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for span, _, _, _, inode, *_ in map(bytes.split, mappings):
            start, end = (int(address, 16) for address in span.split(b"-"))
            if start <= tensor.data_ptr() < end:
                return int(inode) != 0
    return False


def _adopt(tensor: Tensor, path: str) -> None:
    """The file is compared by reading it, so that this rank maps only the pages that it will use."""
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # A graph is never written to.
        runs = torch.from_numpy(as_bytes(tensor)).split(MIN_BYTES)
        if all(file.read(len(run)) == run.numpy().tobytes() for run in runs) and not file.read(1):
            shared = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            tensor.data = torch.frombuffer(shared, dtype=tensor.dtype).view(tensor.shape)
