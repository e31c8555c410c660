"""Sorts sharded integers. No row moves: the rows only get new positions."""

import torch

from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.route import Route
from lightning_scalegnn.tensor.sharded import ShardedTensor, outside_inference_mode
from lightning_scalegnn.utils.brackets import no_model

LARGEST_SPAN = 1 << 62  # from the lowest value to the highest


@no_model
@outside_inference_mode()
def sorting_order(values: ShardedTensor) -> ShardedTensor:
    """As a stable `argsort` of a flat tensor. Collective."""
    rows = values.rows
    plain = rows.executor.plain
    old = plain(rows.positions())
    if rows.length == 0:
        return ShardedTensor(old.to(values.device, copy=True), rows)
    lowest = int(values.min())
    local = plain(values.to_local()).to(old.device, torch.long) - lowest
    # Each rank puts one range of the values in order.
    ranges = rows.block_distributed(int(values.max()) - lowest + 1, like_nodes=False)
    route = Route(ranges, local, merge=False)
    order = route.send(old).argsort()
    order = order[route.indices[order].argsort(stable=True)]
    before = sum(rows.group.all_gather_int(len(order))[: rows.group.rank])
    new = torch.arange(before, before + len(order), device=order.device)
    new = route.answer(torch.empty_like(new).index_copy_(0, order, new))
    in_order = Layout(rows.grid, rows.length, rows.length, new, rows.nodes)
    in_order.known_counts = rows.counts()
    return ShardedTensor(old.to(values.device, copy=True), in_order)


@no_model
def is_in_order(order: ShardedTensor) -> bool:
    """Whether this result of `sorting_order` leaves every row where it was. Collective."""
    rows = order.rows
    has_moved = not torch.equal(rows.executor.plain(order.to_local()), rows.positions().to(order.device))
    return not rows.group.all_reduce_ints([has_moved])[0]


@no_model
@outside_inference_mode()
def running_count(mask: ShardedTensor) -> ShardedTensor:
    """As the `cumsum` of a flat mask. Collective."""
    runs = mask.rows.block_distributed(len(mask), like_nodes=False)
    local = runs.executor.plain(share(mask, runs, 0))
    before = sum(runs.group.all_gather_int(int(local.sum()))[: runs.group.rank])
    return ShardedTensor(local.cumsum(0) + before, runs)
