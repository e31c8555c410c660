"""A session in a plain loop, with a plain module and no Trainer, against plain PyG."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GCNConv, SAGEConv

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.comm import CollectiveError, World
from lightning_scalegnn.session import TRAINING, Driver, Flags, Options, Position, Session
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.grids import GridOptions
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs, ranks

EPOCHS = 2
LOADING = {
    "samples": {"batch_size": 24},
    "neighbourhoods": {"batch_size": 8, "num_neighbors": [3, 3]},
    "the whole graph": {},
}


class Net(nn.Module):
    def __init__(self, num_nodes):
        super().__init__()
        self.table = nn.Embedding(num_nodes, graphs.FEATURES)
        self.first = GCNConv(graphs.FEATURES, 10)
        self.second = SAGEConv(10, graphs.CLASSES)

    def forward(self, batch):
        x = batch.x + self.table(batch.n_id)
        return self.second(self.first(x, batch.edge_index).relu(), batch.edge_index)


def built(seed=0):
    data = graphs.directed()
    torch.manual_seed(seed)
    net = Net(data.num_nodes)
    return data, net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def loss_of(net, batch):
    return F.cross_entropy(net(batch), batch.y)


def whole_graph(data):
    whole = data.clone()
    whole.n_id = torch.arange(data.num_nodes)
    return whole


def plain(loading, replicas):
    """One process, which takes the mean over the batches that the replicas get."""
    data, net, optimizer = built()
    loader = ScaleGNNDataModule(data, **loading).train_dataloader()
    loaders = [loader.taken_over(loader._batcher, replica, replicas) for replica in range(replicas)]
    losses = []
    for _ in range(EPOCHS):
        for batches in zip(*loaders, strict=True):
            own = torch.stack([loss_of(net, batch) for batch in batches])
            optimizer.zero_grad()
            own.mean().backward()
            optimizer.step()
            losses.append(own.detach())
    return torch.stack(losses), net.state_dict(), net(whole_graph(data)).detach()


def session_of(net, optimizer, grid, num_nodes=0, **options):
    world = World(torch.device("cpu"), distributed=dist.is_initialized())
    driver = Driver(optimizers=lambda: [optimizer], node_counts={num_nodes})
    return Session(net, Options(GridOptions(grid), strict=True, **options), world, driver)


def in_a_session(loading, grid, is_bare=False):
    data, net, optimizer = built(seed=int(os.environ.get("RANK", 0)))  # Rank 0's weights must reach the others.
    losses = []
    with session_of(net, optimizer, grid, data.num_nodes) as session:
        assert isinstance(net.table.weight, ShardedTensor)
        loader = session.take_over(ScaleGNNDataModule(data, **loading).train_dataloader(), TRAINING)
        session.start_training()
        for epoch in range(EPOCHS):
            for number, batch in enumerate(loader):
                batch = session.shard(batch, TRAINING)
                assert isinstance(batch.x, ShardedTensor)
                with session.training_step(Position(epoch, number)):
                    loss = loss_of(net, batch)
                optimizer.zero_grad()
                if is_bare:
                    loss.backward()
                else:
                    with session.backward():
                        loss.backward()
                session.before_optimizer_step(optimizer)
                optimizer.step()
                session.after_optimizer_step()
                session.end_training_step()
                losses.append(loss.item())
            session.end_epoch(epoch)
        session.start_evaluation("test")
        batch = session.shard(whole_graph(data), "test")
        with torch.no_grad(), session.evaluation_step("test"):
            scores = made_whole(net(batch))
        session.end_evaluation_step()
        session.finish()
        replica = session.replicas(training=True).rank
    assert type(net.table.weight) is nn.Parameter and "forward" not in vars(net.first)
    return replica, torch.tensor(losses), net.state_dict(), scores


@pytest.mark.parametrize(
    "name, grid, replicas, is_bare",
    [
        ("samples", (1, 1, 1), 1, False),
        ("neighbourhoods", (1, 1, 1), 1, False),
        ("samples", (1, 2, 1), 1, False),
        ("the whole graph", (2, 1, 1), 1, False),
        ("neighbourhoods", (1, 1, 1), 2, False),
        ("samples", (1, 1, 1), 2, True),
        ("samples", (2, 1, 1), 1, True),
    ],
)
def test_a_plain_loop_has_pygs_losses_weights_and_scores(name, grid, replicas, is_bare):
    losses, weights, scores = plain(LOADING[name], replicas)
    size = grid[0] * grid[1] * replicas
    for replica, *got in ranks.run(size, in_a_session, LOADING[name], grid, is_bare):
        assert_close(got, [losses[:, replica], weights, scores], rtol=1e-4, atol=1e-4)  # sums in another order


def test_a_flag_of_one_rank_reaches_all_in_one_collective():
    def run():
        _, net, optimizer = built()
        with session_of(net, optimizer, (2, 1, 1)) as session:
            own = Flags(requeue_signal=10) if session.world.rank == 0 else Flags(should_stop=1)
            with session.training_step(Position()):
                pass
            before = session.world.ledger.calls.total()
            flags = session.end_training_step(own)
            return flags, session.world.ledger.calls.total() - before

    assert ranks.run(2, run) == [(Flags(0, 10, 1), 1)] * 2


def test_ranks_that_ran_other_collectives_all_raise_at_the_steps_end():
    def run():
        _, net, optimizer = built()
        with session_of(net, optimizer, (2, 1, 1)) as session:
            with session.training_step(Position()):
                session.world.ledger.digest = session.world.rank
            with pytest.raises(CollectiveError, match="different collectives"):
                session.end_training_step()

    ranks.run(2, run)


def test_an_error_leaves_the_module_as_it_was():
    data, net, optimizer = built()
    expected = loss_of(net, whole_graph(data))
    session = session_of(net, optimizer, (1, 1, 1), data.num_nodes)
    with pytest.raises(KeyError), session, session.training_step(Position()):
        raise KeyError
    assert not session.world.ledger.is_in_step
    assert type(net.table.weight) is nn.Parameter and "forward" not in vars(net.first)
    assert_close(loss_of(net, whole_graph(data)), expected)
