"""Users keep their own loaders, and the DataModule serves other strategies."""

import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.utils.data import DistributedSampler
from torch_geometric import loader as loaders
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.lightning import LightningNodeData
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import QUIET, Classifier, assert_same


class OneHop(BaseSampler):
    """All in-neighbours. With it PyG's `NodeLoader` yields `NeighborLoader`'s batches, without an add-on."""

    def __init__(self, data):
        self.edge_index, self.num_nodes = data.edge_index, data.num_nodes

    sample_from_edges = None

    def sample_from_nodes(self, inputs):
        edges = torch.isin(self.edge_index[1], inputs.node).nonzero().flatten()
        sources = self.edge_index[0, edges].unique()
        nodes = torch.cat([inputs.node, sources[~torch.isin(sources, inputs.node)]])
        rows = torch.empty(self.num_nodes, dtype=torch.long).index_put((nodes,), torch.arange(len(nodes)))
        return SamplerOutput(nodes, *rows[self.edge_index[:, edges]], edges, metadata=(inputs.input_id, None))


class RandomSubgraphs(torch.utils.data.DataLoader):
    """Built like GraphSAINT's: its own data set, random, and with a `batch_size` that is not the DataLoader's."""

    def __init__(self, data, batch_size, **kwargs):
        self.data, self._nodes = data, batch_size
        super().__init__(self, batch_size=1, collate_fn=self._collate, **kwargs)

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return torch.randperm(self.data.num_nodes)[: self._nodes]

    def _collate(self, items):
        return self.data.subgraph(items[0])


class Stream:
    """Random, and of unknown length."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data.subgraph(torch.randperm(self.data.num_nodes)[:30]) for _ in range(4))


class Seeds(Classifier):
    def rows(self, batch, split):
        return self(batch)[: batch.batch_size], batch.y[: batch.batch_size]


class Pooling(Classifier):
    def rows(self, batch, split):
        out = self(batch)
        return gnn.global_mean_pool(out, batch.batch) + gnn.global_max_pool(out, batch.batch), batch.y


def small_graphs():
    return [graphs.directed(6 + seed, 20, seed).update({"y": torch.tensor([seed % 5])}) for seed in range(8)]


def hops(data, **kwargs):
    return loaders.NodeLoader(data, OneHop(data), input_nodes=torch.arange(32), batch_size=8, **kwargs)


def needs(condition, name):
    return pytest.mark.skipif(not condition, reason=f"needs {name}")


# Each gives a module and a loader of four batches.
LOADERS = {
    "neighbours": lambda data: (Seeds(), hops(data, shuffle=True)),
    "random subgraphs": lambda data: (Classifier(), RandomSubgraphs(data, 30)),
    "random partitions": lambda data: (Classifier(), loaders.RandomNodeLoader(data, 4, shuffle=True)),
    "small graphs": lambda _: (Pooling(), loaders.DataLoader(small_graphs(), 2, shuffle=True)),
    "batch sampler": lambda _: (Pooling(), loaders.DataLoader(small_graphs(), batch_sampler=[[0], [1, 2], [3], [4]])),
    "any iterable": lambda data: (Classifier(), Stream(data)),
}
SAMPLERS = {
    "NeighborLoader": pytest.param(
        lambda data: (Seeds(), loaders.NeighborLoader(data, [-1, -1], torch.arange(32), batch_size=8, shuffle=True)),
        marks=needs(WITH_PYG_LIB or WITH_TORCH_SPARSE, "pyg-lib or torch-sparse"),
    ),
    "ClusterLoader": pytest.param(
        lambda data: (Classifier(), loaders.ClusterLoader(loaders.ClusterData(data, 4, log=False), shuffle=True)),
        marks=needs(WITH_PYG_LIB or WITH_TORCH_SPARSE, "pyg-lib or torch-sparse"),
    ),
    "GraphSAINT": pytest.param(
        lambda data: (Classifier(), loaders.GraphSAINTNodeSampler(data, 30, num_steps=4, log=False)),
        marks=needs(WITH_TORCH_SPARSE, "torch-sparse"),
    ),
}
every_loader = pytest.mark.parametrize("build", (LOADERS | SAMPLERS).values(), ids=LOADERS | SAMPLERS)


def fit(grid, build):
    torch.manual_seed(0)
    module, loader = build(graphs.directed())
    trainer = trainer_on(grid)
    trainer.fit(module, loader, loader)
    return module.losses, module.state_dict(), float(trainer.callback_metrics["val_loss"])


@every_loader
def test_own_loader_trains_as_on_one_device(build):
    assert_same(ranks.run(2, fit, (2, 1, 1), build), ranks.run(1, fit, None, build)[0])


def batches_seen(grid, build):
    module, loader = build(graphs.directed())
    seen = []
    record = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_start=lambda *args: seen.append(args[2].x[:, 0].tolist())
    )
    trainer_on(grid, max_epochs=1, limit_val_batches=0, callbacks=record).fit(module, loader)
    return [tuple(batch) for batch in seen]


@every_loader
def test_replicas_get_different_batches_and_their_ranks_share_one(build):
    seen = ranks.run(4, batches_seen, (1, 1, 2), build)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert len(seen[0]) == len(seen[2]) == 2 and len({*seen[0], *seen[2]}) == 4
    assert min(map(len, seen[0])) > 1


@pytest.mark.long
def test_ranks_share_a_batch_that_workers_draw():
    first, second = ranks.run(
        2, batches_seen, (1, 2, 1), lambda data: (Classifier(), RandomSubgraphs(data, 30, num_workers=1))
    )
    assert first == second


def test_lightning_node_data_trains_as_on_one_device():
    def run(grid):
        torch.manual_seed(0)
        data, module = graphs.directed(), Seeds()
        datamodule = LightningNodeData(data, node_sampler=OneHop(data), batch_size=12)
        trainer = trainer_on(grid)
        trainer.fit(module, datamodule)
        return module.losses, trainer.test(module, datamodule, verbose=False)

    assert_same(ranks.run(2, run, (1, 1, 2)), ranks.run(1, run, None)[0])


def test_a_distributed_sampler_that_would_split_a_replica_is_refused():
    def build(_):
        return Pooling(), loaders.DataLoader(small_graphs(), sampler=DistributedSampler(range(8)))

    def run():
        with pytest.raises(ValueError, match="splits the data 2 ways"):
            fit((2, 1, 1), build)

    ranks.run(2, run)


def test_small_batches_get_one_hint():
    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit((2, 1, 1), LOADERS["small graphs"])
        return sum("data_parallel=2" in str(warning.message) for warning in caught)

    assert ranks.run(2, run) == [1, 0]


class Ordinary(Classifier):
    def training_step(self, batch, _):
        assert type(batch.x) is torch.Tensor
        return F.cross_entropy(*self.rows(batch, "train"))


def test_under_ddp_each_rank_is_a_replica():
    def run(**options):
        torch.manual_seed(0)
        module, trainer = Ordinary(), L.Trainer(max_epochs=2, **QUIET, **options)
        trainer.fit(module, ScaleGNNDataModule(graphs.directed(), 17))
        return module.state_dict(), float(trainer.callback_metrics["val_loss"])

    assert_same(ranks.run(2, run, strategy="ddp", devices=2), ranks.run(1, run, accumulate_grad_batches=2)[0])


def test_a_datasets_transform_runs_once_on_the_whole_graph():
    sizes = []
    dataset = InMemoryDataset(transform=lambda data: sizes.append(data.num_nodes) or data)
    dataset._data = graphs.directed()
    assert len(list(ScaleGNNDataModule(dataset, 17).train_dataloader())) == 4
    assert sizes == [67]
