"""`GPSConv` attends within each of a batch's graphs, padded to one size. Here the ranks share out the graphs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.nn.conv import gps_conv
from torch_geometric.utils import to_dense_batch

from lightning_scalegnn.tensor import ShardedTensor, shard, share
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.patching import replaced


def forward(_: nn.Module, plain: Callable[..., object], *args: object, **kwargs: object) -> object:
    with replaced(gps_conv, "to_dense_batch", _padded):
        return plain(*args, **kwargs)


@no_model
def _padded(x: Tensor, batch: Tensor | None) -> tuple[Tensor, Tensor]:
    """`[graphs, longest, features]`, and the mask of its real rows."""
    if not isinstance(x, ShardedTensor) or x.row_dim or batch is None or batch.shape != x.shape[:1]:
        return to_dense_batch(x, batch)
    graph = shard(batch, x.rows)
    sizes = graph.bincount()
    offsets = x.like(x.rows.positions()) - (sizes.cumsum(0) - sizes)[graph]
    if len(sizes) < 2 or ((offsets < 0) | (offsets >= sizes[graph])).any():  # one graph, or an unsorted batch
        return to_dense_batch(x, batch)
    graphs, longest = x.rows.block_distributed(len(sizes), like_nodes=False), int(sizes.max())
    places = graphs.merged(longest)
    zeros = torch.zeros(places.size, *x.shape[1:], dtype=x.dtype, device=x.device)
    padded = ShardedTensor(zeros, places).index_add_(0, graph * longest + offsets, x)
    mask = torch.arange(longest, device=x.device) < share(sizes, graphs, 0)[:, None]
    return padded.view(len(sizes), longest, *x.shape[1:]), ShardedTensor(mask, graphs)
