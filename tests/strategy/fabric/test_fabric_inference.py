"""A model that was set up scores graphs through any of its methods, with plain PyG's numbers."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.nn import SAGEConv

from lightning_scalegnn import NeighborLoader, ScaleGNNDataModule
from lightning_scalegnn.comm import Tier
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs, loops, ranks
from support.loops import CLOSE, built, launched, scores_of, step, whole_graph


def scored(strategy, **options):
    with launched(strategy, **options) as fabric:
        model, optimizer = fabric.setup(*built(table=True, norm=True))
        data = whole_graph()
        training = fabric.strategy.batch_to_device(data)
        model.eval()
        held = fabric.strategy.batch_to_device(whole_graph(seed=3))
        found = []
        for _ in range(2):
            model.train()
            step(fabric, model, optimizer, training)
            model.eval()
            with torch.inference_mode():
                new = fabric.strategy.batch_to_device(whole_graph(num_nodes=30, seed=5))
                found += [scores_of(model, graph) for graph in (training, held, new)]
                found.append(model.embed(held.x, held.edge_index, held.n_id))
                found.append(scores_of(model, training)[torch.tensor([5, 2, 60])])
                found.append(model.second(model.first(new.x, new.edge_index), new.edge_index))
                assert all(isinstance(each, ShardedTensor) for each in found[-6:]) == (strategy is None)
                found.append(scores_of(model, data))
        assert type(data.x) is torch.Tensor
        if strategy is None:
            assert held.x.rows.grid.replica.size == fabric.strategy.world_size
            assert set(held.x.rows.grid.run.layer_tiers.values()) == {Tier.FUSED}
        return [torch.tensor(each.tolist()) for each in found]


@pytest.mark.parametrize("size, options", [(1, {}), (2, {}), (2, {"data_parallel": 2})])
def test_whole_graphs_new_graphs_and_a_few_nodes(size, options):
    [expected] = ranks.run(1, scored, "auto")
    for got in ranks.run(size, scored, None, **options):
        assert_close(got, expected, **CLOSE)


class Layerwise(loops.Net):
    @torch.no_grad()
    def inference(self, x, loader):
        """A layer at a time, as scripts do for graphs that are too large for a call."""
        for layer in (self.extra, self.second):
            x = torch.cat([layer(x[batch.n_id], batch.edge_index)[: batch.batch_size] for batch in loader])
        return x


@pytest.mark.parametrize("size, replicas", [(1, 1), (2, 1), (2, 2)])
def test_a_method_that_runs_a_loader_itself(size, replicas):
    def build():
        torch.manual_seed(0)
        net = Layerwise()
        net.extra = SAGEConv(graphs.FEATURES, 10)
        return net

    def run():
        with launched(data_parallel=replicas) as fabric:
            data = graphs.directed()
            loader = fabric.setup_dataloaders(NeighborLoader(data, [-1], batch_size=20), use_distributed_sampler=False)
            assert loader.data is data and len(loader.dataset) == data.num_nodes and len(loader) == 4
            scores = fabric.setup(build()).inference(data.x, loader)
            correct = (scores.argmax(-1) == data.y)[data.val_mask].sum()
            return torch.tensor(scores.tolist()), int(correct)

    net, data = build(), graphs.directed()
    expected = net.second(net.extra(data.x, data.edge_index), data.edge_index).detach()
    correct = int((expected.argmax(-1) == data.y)[data.val_mask].sum())
    assert_close(ranks.run(size, run), [(expected, correct)] * size, **CLOSE)


def test_the_datamodules_evaluation_covers_the_graph_on_every_replica():
    def run():
        with launched(data_parallel=2) as fabric:
            model = fabric.setup(built()[0]).eval()
            datamodule = ScaleGNNDataModule(graphs.directed())
            [scores] = [scores_of(model, batch) for batch in fabric.setup_dataloaders(datamodule.val_dataloader())]
            return torch.tensor(scores.tolist())

    expected = scores_of(built()[0], whole_graph()).detach()
    assert_close(ranks.run(2, run), [expected, expected], **CLOSE)


def test_replicas_with_graphs_of_their_own_score_those():
    def run():
        with launched(data_parallel=2) as fabric, torch.no_grad():
            model = fabric.setup(built()[0])
            graph = fabric.strategy.batch_to_device(whole_graph(seed=loops.rank()))
            return torch.tensor(scores_of(model, graph).tolist())

    expected = [scores_of(built()[0], whole_graph(seed=seed)).detach() for seed in range(2)]
    assert_close(ranks.run(2, run), expected, **CLOSE)


def test_one_rank_may_call_copy_or_pickle_the_model_alone():
    def run():
        with launched() as fabric:
            model, optimizer = fabric.setup(*built())
            step(fabric, model, optimizer, fabric.strategy.batch_to_device(whole_graph()))
            if fabric.is_global_zero:
                forms = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
                first, *others = [scores_of(form, whole_graph()) for form in forms]
                assert_close(others, [first, first])

    ranks.run(2, run)


@pytest.mark.long
@pytest.mark.parametrize("is_compiled_first", [True, False])
def test_a_compiled_model_runs_as_written(is_compiled_first):
    def run():
        with launched() as fabric:
            net = built()[0]
            model = fabric.setup(torch.compile(net)) if is_compiled_first else torch.compile(fabric.setup(net))
            return torch.tensor(scores_of(model, fabric.strategy.batch_to_device(whole_graph())).tolist())

    expected = scores_of(built()[0], whole_graph()).detach()
    assert_close(ranks.run(2, run), [expected, expected], **CLOSE)


def test_a_copy_and_a_bare_layer_score_a_shared_graph_with_rank_zeros_statistics():
    def run():
        with launched(data_parallel=2) as fabric:
            net, optimizer = built(norm=True)
            model, optimizer = fabric.setup(net, optimizer)
            step(fabric, model, optimizer, fabric.strategy.batch_to_device(whole_graph(seed=loops.rank())))
            forms = [copy.deepcopy(model).eval(), copy.deepcopy(net).eval(), net.eval()]
            on_its_own = scores_of(net, whole_graph()).detach()
            graph = fabric.strategy.batch_to_device(whole_graph())
            return on_its_own, [torch.tensor(scores_of(form, graph).tolist()) for form in forms]

    (expected, first), (other, second) = ranks.run(2, run)
    assert not torch.allclose(expected, other, **CLOSE)
    assert_close([*first, *second], [expected] * 6, **CLOSE)
