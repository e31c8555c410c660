"""A `LocalBatch` never changes, and nothing that a module keeps holds the rest of its batch."""

import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch_geometric.nn import GATConv, SAGEConv

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm import Grid, GridShape, World
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.sampling import GridRank
from lightning_scalegnn.tensor import whole
from support import graphs

LOADING = {
    "samples": {"batch_size": 30},
    "seeds first": {"batch_size": 30, "seeds_first": True},
    "neighbourhoods": {"batch_size": 6, "num_neighbors": [3, 3]},
}
each_kind = pytest.mark.parametrize("loading", LOADING.values(), ids=LOADING)


def local_batch(loading):
    """With its grid."""
    grid = Grid(World(torch.device("cpu"), distributed=False), GridShape())
    sampler = ScaleGNNDataModule(graphs.directed(), **loading).train_dataloader().source
    return sampler.local_batch(0, 0, 0, GridRank.of(grid)), grid


def features(local):
    return local.ahead[None].tensors["x"]


@each_kind
def test_what_a_step_does_to_its_batch_leaves_the_local_batch_as_it_was(loading):
    local, grid = local_batch(loading)
    before = {name: tensor.clone() for name, tensor in local.ahead[None].tensors.items()}
    first = ShardedBatch(local, grid).data()
    expected = {name: whole(first[name]).clone() for name in ("x", "train_mask", "edge_index")}
    for name in expected:
        first[name].to_local().numpy().fill(0)
    torch.testing.assert_close(local.ahead[None].tensors, before)
    second = ShardedBatch(local, grid).data()
    torch.testing.assert_close({name: whole(second[name]) for name in expected}, expected)


@each_kind
def test_features_that_were_read_ahead_are_not_copied(loading):
    local, grid = local_batch(loading)
    address = features(local).data_ptr()
    batch = ShardedBatch(local, grid).data()
    del local
    assert batch.x.to_local().data_ptr() == address


@each_kind
def test_features_that_were_read_ahead_do_not_outlive_their_cast(loading):
    local, grid = local_batch(loading)
    memory = StorageWeakRef(features(local).untyped_storage())
    sharded = ShardedBatch(local, grid, torch.float64)
    del local
    assert sharded.data().x.to_local().dtype == torch.float64
    assert memory.expired()


def computed(tensor):
    tensor.to_local()
    return tensor


KEPT = {
    "all scores": lambda batch, sage, _: computed(sage(batch.x, batch.edge_index).detach()),
    "masked scores": lambda batch, sage, _: computed(sage(batch.x, batch.edge_index)[batch.train_mask].detach()),
    "labels that were never read": lambda batch, *_: batch.y,
    "ids that were never read": lambda batch, *_: batch.n_id,
    "scores of edges": lambda batch, *_: computed((batch.x[batch.edge_index[0]] * batch.x[batch.edge_index[1]]).sum(1)),
    "attention": lambda batch, _, gat: computed(gat(batch.x, batch.edge_index, return_attention_weights=True)[1][1]),
}


@each_kind
@pytest.mark.parametrize("keep", KEPT.values(), ids=KEPT)
def test_a_kept_tensor_holds_neither_the_features_nor_the_edges(loading, keep):
    local, grid = local_batch(loading)
    layers = torch.nn.ModuleList([SAGEConv(graphs.FEATURES, 3), GATConv(graphs.FEATURES, 3)])
    memories = [StorageWeakRef(t.untyped_storage()) for t in (features(local), local.edges[None].block().indices)]
    subgraph = weakref.ref(local.edges[None])
    with adapted(layers), torch.no_grad():
        expected = whole(keep(ShardedBatch(local, grid).data(), *layers)).clone()
        batch = ShardedBatch(local, grid).data()
        del local
        kept = keep(batch, *layers)
    del batch
    grid.memo.clear()  # as two later batches do
    gc.collect()
    assert [memory.expired() for memory in memories] == [True, True] and subgraph() is None
    torch.testing.assert_close(whole(kept), expected)
