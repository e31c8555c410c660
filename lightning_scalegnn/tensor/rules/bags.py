"""`embedding_bag`: each rank pools its own lists."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.tensor.cache import CacheKey
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor
from scalegnn_kernels.selecting import row_entries


class Bags(NamedTuple):
    """Says which rows a batch's offsets cut into lists, and where among this rank's each starts."""

    items: Layout
    starts: Tensor


BAGS = CacheKey[Bags]()


class LocalBags(NamedTuple):
    rows: Layout
    ids: Tensor
    starts: Tensor
    weights: Tensor | None

    def pooled(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor:
        # torch's kernels mishandle a table without rows, and then no id names this one.
        table = table if len(table) else torch.cat([table, table.new_zeros(1, table.size(1))])
        starts = self.starts if len(self.starts) else self.starts.new_zeros(1)
        out = F.embedding_bag(ids, table, starts.to(ids.dtype), per_sample_weights=self.weights, **options)
        return ShardedTensor(out[: len(self.starts)], self.rows)


def local_bags(input: Tensor, like: Layout, options: dict[str, Any], is_of_rows: bool = False) -> LocalBags:
    """`is_of_rows`: whether ordinary offsets have a list for each row of `like`."""
    offsets, weights = options["offsets"], options["per_sample_weights"]
    require(weights is None or weights.shape == input.shape)
    if input.ndim == 2 and offsets is None:
        rows = input.rows if isinstance(input, ShardedTensor) else like.block_distributed(len(input))
        ids = like.executor.plain(share(input, rows, 0)).reshape(-1)
        weights = None if weights is None else like.executor.plain(share(weights, rows, 0)).reshape(-1)
        return LocalBags(rows, ids, torch.arange(rows.size, device=ids.device) * input.size(1), weights)
    require(input.ndim == 1 and offsets is not None and offsets.ndim == 1)
    if isinstance(offsets, ShardedTensor):
        bags = offsets.recall(BAGS)
        if bags is None or len(input) != bags.items.length or options["include_last_offset"]:
            raise NoRule
        ids, weights = (like.executor.plain(share(tensor, bags.items, 0)) for tensor in (input, weights))
        return LocalBags(offsets.rows, ids, bags.starts, weights)
    require(not isinstance(input, ShardedTensor) and not isinstance(weights, ShardedTensor))
    bounds = offsets.long() if options["include_last_offset"] else F.pad(offsets.long(), (0, 1), value=len(input))
    require(len(bounds) and bounds[0] == 0 and bounds[-1] <= len(input) and (bounds.diff() >= 0).all())
    rows = like if is_of_rows else like.block_distributed(len(bounds) - 1)
    starts, entries = row_entries(bounds, rows.positions().to(bounds.device))
    return LocalBags(rows, input[entries], starts[:-1], None if weights is None else enter(weights, rows.grid)[entries])


@rule("F.embedding_bag")
def embedding_bag(func: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    require(options["max_norm"] is None and not options["scale_grad_by_freq"] and not isinstance(weight, ShardedTensor))
    bags = local_bags(input, first_sharded(input, options["offsets"]).rows, options)
    kept = {name: options[name] for name in ("mode", "sparse", "padding_idx")}
    return bags.pooled(bags.ids, share(weight, bags.rows, None), **kept)


def pooled_by_rows(rows: Layout, input: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor | None:
    """`embedding_bag` of ordinary lists, one for each of `rows`, as a sharded tensor. `None` for any other call."""
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        return None
    if input.ndim != 1 or len(options["offsets"]) - options["include_last_offset"] != rows.length:
        return None
    try:
        bags = local_bags(input, rows, options, is_of_rows=True)
    except NoRule:
        return None
    return bags.pooled(bags.ids, share(weight, rows, None), mode=options["mode"], padding_idx=options["padding_idx"])
