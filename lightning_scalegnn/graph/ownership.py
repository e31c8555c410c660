"""Who owns a node. A fixed bijection gives each id a *slot*; rank r of P owns the r-th of P runs of slots."""

from torch import Tensor

from scalegnn_kernels import permute

_KEY = 0x5CA1E6AA


def slots_of(ids: Tensor, num_nodes: int) -> Tensor:
    return permute(ids, num_nodes, _KEY)


def ids_of(slots: Tensor, num_nodes: int) -> Tensor:
    return permute(slots, num_nodes, _KEY, inverse=True)
