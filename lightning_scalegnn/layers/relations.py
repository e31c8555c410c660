"""Layers with a weight for each type or relation. PyG sorts their rows by type, which would gather them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_geometric
from torch import Tensor, nn
from torch_geometric.nn import FastRGCNConv, HeteroLinear
from torch_geometric.utils import scatter

from lightning_scalegnn.tensor import Layout, ShardedTensor, checked_positions, share
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.patching import replaced


def without_segment_matmul() -> AbstractContextManager[None]:
    """`pyg-lib`'s products take sorted, whole tensors."""
    return replaced(torch_geometric.backend, "use_segment_matmul", False)


def dict_linear(_: nn.Module, plain: Callable[..., object], x_dict: dict[str, Tensor]) -> object:
    """In place of `HeteroDictLinear.forward`."""
    if not any(isinstance(x, ShardedTensor) for x in x_dict.values()):
        return plain(x_dict)
    with without_segment_matmul():
        return plain(x_dict)


def typed_linear(layer: HeteroLinear, plain: Callable[..., Tensor], x: Tensor, type_vec: Tensor) -> Tensor:
    """In place of `HeteroLinear.forward`. Each rank sorts its own rows."""
    lead = next((tensor for tensor in (x, type_vec) if isinstance(tensor, ShardedTensor)), None)
    if lead is None or lead.row_dim or x.ndim != 2 or type_vec.shape != x.shape[:1]:
        return plain(x, type_vec)
    return _on_own_rows(layer, lead, x, type_vec)


@no_model
def _on_own_rows(layer: HeteroLinear, lead: ShardedTensor, x: Tensor, type_vec: Tensor) -> Tensor:
    rows, count = lead.rows, layer.num_types
    types = checked_positions(rows.block_distributed(count, like_nodes=False), share(type_vec, rows, 0))
    if layer.is_sorted:
        _require_sorted(types, rows, count)
    order, sizes = types.argsort(stable=True), types.bincount(minlength=count).tolist()
    groups = rows.executor.plain(share(x, rows, 0)).index_select(0, order).split(sizes)
    products = [group @ weight for group, weight in zip(groups, share(layer.weight, rows, None), strict=True)]
    out = torch.cat(products).to(x.dtype).index_select(0, order.argsort())
    return lead.like(out if layer.bias is None else out.add_(share(layer.bias, rows, None)[types]))


def _require_sorted(types: Tensor, rows: Layout, count: int) -> None:
    """Each type's rows must end before the next type's begin."""
    keys = rows.executor.plain(rows.keys).to(types.device)
    ends = keys.new_full((2, count), -rows.span)
    ends.scatter_reduce_(1, types.expand(2, -1), torch.stack([-keys, keys]), "amax")
    bounds = rows.group.all_reduce_ints(ends.flatten().tolist(), "max")
    spans = [(-first, last) for first, last in zip(bounds[:count], bounds[count:], strict=True) if last >= 0]
    if any(last > first for (_, last), (first, _) in pairwise(spans)):
        raise ValueError(
            f"At {callsite()}, a `HeteroLinear` with `is_sorted=True` gets types that are not sorted. PyG then mixes "
            "up their weights. Pass `is_sorted=False`."
        )


def by_relation(layer: FastRGCNConv, messages: Tensor, edge_type: Tensor, index: Tensor, dim_size: int) -> Tensor:
    """In place of `FastRGCNConv.aggregate`, which writes all edges' types into one ordinary matrix."""
    if layer.aggr == "mean":
        is_of_type = F.one_hot(edge_type.long(), layer.num_relations).to(messages.dtype)
        counts = (scatter(is_of_type, index, 0, dim_size)[index] * is_of_type).sum(1, keepdim=True)
        messages = messages * counts.reciprocal()
    return scatter(messages, index, layer.node_dim, dim_size)
