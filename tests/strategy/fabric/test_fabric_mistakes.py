"""What a plain loop can get wrong gives the right result, or an error that names the line and the fix."""

import re

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import GraphSAGE, to_hetero

from lightning_scalegnn import NeighborLoader, ScaleGNNFabricStrategy
from lightning_scalegnn.comm import CollectiveError
from support import graphs, loops, ranks
from support.loops import CLOSE, built, launched, loss_of, scores_of, step, weights_of, whole_graph

HERE = loops.USERS_LINE


def test_a_loop_that_leaves_early_with_a_bare_backward_and_a_bare_optimizer():
    def run(strategy):
        with launched(strategy) as fabric:
            net, optimizer = built(table=True)
            model = fabric.setup(net)
            loader = loops.sampled(batch_size=8, num_neighbors=[3, 3])
            loader = loader if strategy else fabric.setup_dataloaders(loader)
            kept = iter(loader)
            next(kept)
            for _ in range(3):
                for number, batch in enumerate(loader):
                    if number == 0:
                        continue
                    optimizer.zero_grad()
                    loss_of(model, batch).backward()
                    optimizer.step()
                    if number == 2:
                        break
        return weights_of(model)

    assert_close(ranks.run(2, run, None), ranks.run(1, run, "auto") * 2, **CLOSE)


@pytest.mark.parametrize("replicas", [1, 2])
def test_ranks_that_leave_at_different_steps_all_raise(replicas):
    def run():
        with launched(data_parallel=replicas) as fabric:
            model, optimizer = fabric.setup(*built())
            loader = fabric.setup_dataloaders(loops.sampled(batch_size=12))
            moves = "rank 0 starts to train on loader 1, but rank 1 asks for batch 1 of loader 1"
            with pytest.raises(RuntimeError, match=f"{HERE}, {moves}.*reduce_boolean_decision"):
                for _ in range(2):
                    for batch in loader:
                        step(fabric, model, optimizer, batch)
                        if fabric.is_global_zero:
                            break

    ranks.run(2, run)


@pytest.mark.long
def test_a_rank_that_leaves_for_a_barrier_ends_the_wait():
    def run():
        with pytest.raises(CollectiveError, match="out of step") as caught, launched() as fabric:
            model, optimizer = fabric.setup(*built())
            for batch in fabric.setup_dataloaders(loops.sampled(batch_size=12)):
                step(fabric, model, optimizer, batch)
                if fabric.is_global_zero:
                    break
            fabric.barrier()
        return str(caught.value)

    try:
        assert "reduce_boolean_decision" in ranks.run(2, run, seconds=90)[1]
    finally:
        ranks.stop(2)


def test_a_model_that_was_not_set_up():
    def run():
        with launched() as fabric:
            loader = fabric.setup_dataloaders(loops.sampled(batch_size=24))
            with pytest.raises(RuntimeError, match=f"{HERE}, a `Linear` gets a sharded batch.*`fabric.setup`"):
                scores_of(built(seed=loops.rank())[0], next(iter(loader)))
            alike = built()[0]
            graph = fabric.strategy.batch_to_device(whole_graph())
            assert_close(torch.tensor(scores_of(alike, graph).tolist()), scores_of(alike, whole_graph()), **CLOSE)
            with pytest.raises(RuntimeError, match=f"{HERE}, backward reaches a parameter.*`fabric.setup`"):
                loss_of(alike, next(iter(loader))).backward()
            model, _ = fabric.setup(*built())
            head = nn.Linear(graphs.CLASSES, graphs.CLASSES)
            with pytest.raises(RuntimeError, match=f"{HERE}, backward reaches a parameter of shape \\[5"):
                fabric.backward(F.cross_entropy(head(scores_of(model, graph)), graph.y))

    ranks.run(2, run)


def test_random_numbers_after_one_rank_has_drawn_alone():
    def run():
        with launched() as fabric:
            model, optimizer = fabric.setup(*built(dropout=0.5))
            graph = fabric.strategy.batch_to_device(whole_graph())
            for _ in range(2):  # It does no harm while the step draws only for its dropout.
                step(fabric, model, optimizer, graph)
                torch.rand(int(fabric.is_global_zero) * 9)
            with pytest.raises(CollectiveError, match="drew different random numbers"):
                fabric.backward(scores_of(model, graph).sum() * torch.rand(()))
            fabric.strategy._stop(None)

    ranks.run(2, run)


def test_mistakes_with_replicas():
    def run():
        with launched(data_parallel=2) as fabric:
            model, optimizer = fabric.setup(*built())
            with torch.no_grad():
                graph = fabric.strategy.batch_to_device(whole_graph())
            with pytest.raises(RuntimeError, match=r"sharded for evaluation.*`model.train\(\)`"):
                scores_of(model, graph)
            uneven = torch.utils.data.DataLoader([torch.ones(1)] * (1 + loops.rank()))
            with pytest.raises(RuntimeError, match="rank 0 finds no batch 1 in loader 1, but rank 1 asks for batch 1"):
                list(fabric.setup_dataloaders(uneven, use_distributed_sampler=False))
            with pytest.raises(ValueError, match=r"`model\.second\.lin_l\.bias` after epoch"):
                for batch in fabric.setup_dataloaders(loops.sampled(batch_size=40)):
                    step(fabric, model, optimizer, batch)
                    model.second.lin_l.bias.data += loops.rank()

    ranks.run(2, run)


def test_what_counts_processes_on_a_grid():
    def run():
        with launched() as fabric:
            assert (fabric.world_size, fabric.strategy.world_size, fabric.global_rank) == (1, 2, loops.rank())
            assert fabric.all_reduce(torch.tensor(3.0), reduce_op="sum") == 3
            with pytest.raises(RuntimeError, match=f"{HERE}.*`fabric.all_reduce"):
                dist.all_reduce(torch.ones(1))
            with pytest.raises(ValueError, match="is given a `group`"):
                fabric.all_gather(torch.ones(1), group=dist.new_group())
            by_process = torch.utils.data.DistributedSampler(range(4))
            with pytest.raises(ValueError, match=r"fabric\.strategy\.distributed_sampler_kwargs"):
                fabric.setup_dataloaders(torch.utils.data.DataLoader(range(4), sampler=by_process))

    ranks.run(2, run)


def test_bad_arguments_and_calls_in_the_wrong_order():
    def run():
        with pytest.raises(ValueError, match="`comm_dtype` is 'half'"):
            ScaleGNNFabricStrategy(comm_dtype="half")
        with pytest.raises(ValueError, match="does not match the job's 1 devices"):
            lightning.Fabric(accelerator="cpu", devices=1, strategy=ScaleGNNFabricStrategy((2, 1, 1)))
        with pytest.raises(RuntimeError, match=f"{HERE}, the strategy is not running.*`fabric.launch"):
            lightning.Fabric(accelerator="cpu", strategy="scalegnn").strategy.batch_to_device(whole_graph())
        with launched(memory_budget="1GiB") as fabric:
            with pytest.raises(TypeError, match=r"given a list.*batch_to_device"):
                fabric.setup_dataloaders([whole_graph()])
            with pytest.raises(ValueError, match="set up already"):
                fabric.setup_dataloaders(fabric.setup_dataloaders(loops.sampled()))
            with pytest.raises(RuntimeError, match=r"call `fabric\.setup` first"):
                fabric.strategy.batch_to_device(whole_graph())

    ranks.run(1, run)


def test_a_replicas_own_values_on_a_graph_that_all_ranks_evaluate():
    def run():
        with launched(data_parallel=2) as fabric:
            model = fabric.setup(built(table=True)[0])
            own_graph = fabric.strategy.batch_to_device(whole_graph())
            model.eval().requires_grad_(False)
            graph = fabric.strategy.batch_to_device(whole_graph())
            scores = scores_of(model, graph)
            rank = loops.rank()
            ids = torch.arange(rank, 60, 2)
            for use in (
                lambda: scores[ids],
                lambda: scores[ids.numpy()],
                lambda: scores[rank * 30 : rank * 30 + 30],
                lambda: scores * (torch.arange(loops.NODES) % 2 == rank)[:, None],
                lambda: scores @ torch.eye(graphs.CLASSES)[rank],
                lambda: model.table(ids),
            ):
                with pytest.raises(RuntimeError, match=f"{HERE}, ids.*differ between.*use_distributed_sampler=False"):
                    use()
            with pytest.raises(RuntimeError, match=f"{HERE}, a tensor of a batch for training.*`batch_to_device`"):
                scores += own_graph.x[:, :1]
            written = torch.full(scores.shape, float(rank))
            written[graph.n_id] = scores
            return written, torch.from_numpy(scores.cpu().numpy())[ids]

    expected = scores_of(built(table=True)[0], whole_graph()).detach()
    assert_close(ranks.run(2, run), [(expected, expected[rank:60:2]) for rank in range(2)], **CLOSE)


def test_drift_is_found_in_a_loop_that_leaves_every_pass_early():
    def run():
        with launched(data_parallel=2) as fabric:
            model, optimizer = fabric.setup(*built())
            loader = fabric.setup_dataloaders(loops.sampled(batch_size=12))
            step(fabric, model, optimizer, next(iter(loader)))
            model.second.lin_l.bias.data += loops.rank()
            with pytest.raises(ValueError, match=r"`model\.second\.lin_l\.bias` after epoch 0"):
                next(iter(loader))

    ranks.run(2, run)


def test_a_loader_that_was_set_up_takes_another_graph_and_transform():
    def run():
        with launched() as fabric:
            loader = fabric.setup_dataloaders(NeighborLoader(graphs.directed(), [2], batch_size=67))
            other = graphs.directed()
            other.x = torch.ones_like(other.x)
            loader.data = other
            loader.transform = lambda batch: batch.update({"x": 2 * batch.x})
            return [float(batch.x.mean()) for batch in loader]

    assert ranks.run(2, run) == [[2.0], [2.0]]


def test_an_error_inside_a_generated_forward_names_the_users_line():
    def run():
        data = graphs.directed().to_heterogeneous(node_type_names=["a"], edge_type_names=[("a", "to", "a")])
        torch.manual_seed(loops.rank())
        model = to_hetero(GraphSAGE(graphs.FEATURES, 2, num_layers=1), data.metadata())
        with launched() as fabric:
            graph = fabric.strategy.batch_to_device(data)
            with pytest.raises(RuntimeError, match="was not set up") as raised:
                model(graph.x_dict, graph.edge_index_dict)
        return str(raised.value)

    for message in ranks.run(2, run):
        assert re.match(HERE, message) and "eval_with_key" not in message
