"""`radius` and `radius_graph` of PyG, `torch_cluster` and `pyg-lib`. On sharded positions they need no add-on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_scalegnn.layers.addons.pointers import index_of
from lightning_scalegnn.layers.radius import RadiusQuery, edges_within, radius_graph
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.rules.registry import first_sharded

Search = Callable[..., Tensor]


def _has_shards(*values: object) -> bool:
    return any(isinstance(value, ShardedTensor) for value in values)


def _in_place_of_radius_graph(plain: Search) -> Search:
    def search(x: Tensor, r: float, batch: Tensor | None, loop: bool, limit: int, flow: str, *others: Any) -> Tensor:
        if not _has_shards(x, batch):
            return plain(x, r, batch, loop, limit, flow, *others)
        return radius_graph(x, r, batch, loop, limit, flow)

    return search


def _in_place_of_radius(plain: Search) -> Search:
    def search(
        x: Tensor,
        y: Tensor,
        r: float,
        batch_x: Tensor | None,
        batch_y: Tensor | None,
        limit: int,
        num_workers: int,
        batch_size: int | None,
        *skips_itself: bool,  # only in some versions
    ) -> Tensor:
        if not _has_shards(x, y, batch_x, batch_y):
            return plain(x, y, r, batch_x, batch_y, limit, num_workers, batch_size, *skips_itself)
        query = RadiusQuery(float(r), limit, any(skips_itself), centres_first=True)
        return edges_within(x, y, batch_x, batch_y, query)[0]

    return search


def _radius(
    func: TorchFunction,
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    like = first_sharded(y, x, ptr_y, ptr_x).operand().rows
    batch_x = None if ptr_x is None else index_of(ptr_x, like, len(x))
    batch_y = None if ptr_y is None else index_of(ptr_y, like, len(y))
    query = RadiusQuery(float(r), max_num_neighbors, ignore_same_index, centres_first=True)
    return edges_within(x, y, batch_x, batch_y, query)[0]


OPERATORS = {"pyg::radius": _radius, "torch_cluster::radius": _radius}
FUNCTIONS = {
    "torch_geometric.nn.pool:radius": _in_place_of_radius,
    "torch_geometric.nn.pool:radius_graph": _in_place_of_radius_graph,
    "torch_cluster.radius:radius": _in_place_of_radius,
    "torch_cluster.radius:radius_graph": _in_place_of_radius_graph,
}
