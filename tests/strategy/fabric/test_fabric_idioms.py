"""What scripts commonly do around their loop keeps plain Fabric's numbers."""

import copy
import gc
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch_geometric.nn import SAGEConv, to_hetero
from torch_geometric.nn.models import GCN, GraphSAGE

from lightning_scalegnn import NeighborLoader, ScaleGNNDataModule
from support import graphs, loops, ranks
from support.loops import CLOSE, built, launched, scores_of, step, whole_graph


def best_weights_and_an_average(fabric):
    net, optimizer = built(table=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    average = AveragedModel(net)
    model, optimizer = fabric.setup(net, optimizer)
    graph = fabric.strategy.batch_to_device(whole_graph())
    for epoch in range(3):
        step(fabric, model, optimizer, graph)
        schedule.step()
        average.update_parameters(model)
        if epoch == 1:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    with torch.no_grad():
        return [scores_of(each, graph).tolist() for each in (model, average)]


def several_runs(fabric):
    torch.manual_seed(0)
    model = fabric.setup(GraphSAGE(graphs.FEATURES, 8, 2, graphs.CLASSES))
    graph = fabric.strategy.batch_to_device(graphs.directed())
    losses = []
    for run in range(2):
        torch.manual_seed(run)
        model.reset_parameters()
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(graph.x, graph.edge_index)[graph.train_mask], graph.y[graph.train_mask])
            fabric.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    return losses


def a_sparse_table_read_outside_forward(fabric):
    torch.manual_seed(0)
    parts = nn.ModuleDict({"table": nn.Embedding(loops.NODES, 6, sparse=True), "conv": SAGEConv(6, graphs.CLASSES)})
    optimizers = torch.optim.SparseAdam(parts.table.parameters(), 0.1), torch.optim.SGD(parts.conv.parameters(), 0.1)
    model, *optimizers = fabric.setup(parts, *optimizers)
    training = fabric.strategy.batch_to_device(whole_graph())
    losses = []
    for _ in range(3):
        loss = F.cross_entropy(model.conv(model.table(training.n_id), training.edge_index), training.y)
        fabric.backward(loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            other = fabric.strategy.batch_to_device(whole_graph(seed=4))
            losses += [loss.item(), model.conv(model.table.weight, other.edge_index).sum().item()]
    return losses


def links_with_random_negatives(fabric):
    model, optimizer = fabric.setup(*built())
    data = graphs.directed()
    graph = fabric.strategy.batch_to_device(data)
    losses = []
    for _ in range(3):
        negatives = torch.randint(data.num_nodes, (2, 50))
        z = model.embed(graph.x, graph.edge_index)
        right, wrong = ((z[ends[0]] * z[ends[1]]).sum(-1).mean() for ends in (graph.edge_index, negatives))
        optimizer.zero_grad()
        fabric.backward(F.softplus(wrong - right))
        optimizer.step()
        losses.append([right.item(), wrong.item()])
    return losses


def a_lazy_typed_model(fabric):
    data = graphs.shop()
    loader = NeighborLoader(data, [-1, -1], input_nodes=("user", data["user"].train_mask), batch_size=16)
    loader = fabric.setup_dataloaders(loader)
    model = fabric.setup(to_hetero(GraphSAGE(-1, 8, 2, graphs.CLASSES), data.metadata()))
    with torch.no_grad():
        batch = next(iter(loader))
        model(batch.x_dict, batch.edge_index_dict)
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number)) / 9)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
    losses = []
    for batch in loader:
        size = batch["user"].batch_size
        loss = F.cross_entropy(model(batch.x_dict, batch.edge_index_dict)["user"][:size], batch["user"].y[:size])
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def learned_attributes_of_a_held_graph(fabric):
    torch.manual_seed(0)
    data = graphs.directed()
    data.x = nn.Parameter(data.x)
    data.edge_weight = nn.Parameter(data.edge_weight)
    net = GCN(graphs.FEATURES, 8, 2, graphs.CLASSES)
    model, optimizer = fabric.setup(net, torch.optim.SGD([data.x, data.edge_weight, *net.parameters()], 0.5))
    graph = fabric.strategy.batch_to_device(data)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(graph.x, graph.edge_index, graph.edge_weight), graph.y)
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return [*losses, *data.x.flatten().tolist(), *data.edge_weight.tolist()]


def a_first_use_in_inference_mode(fabric):
    model, optimizer = fabric.setup(*built(table=True))
    model.mark_forward_method(model.embed)
    with torch.inference_mode():
        total = scores_of(model, fabric.strategy.batch_to_device(whole_graph())).sum().item()
    graph = fabric.strategy.batch_to_device(whole_graph())
    return [total, *(step(fabric, model, optimizer, graph) for _ in range(2))]


def weights_drawn_again_without_a_seed(fabric):
    torch.manual_seed(0)
    net = GraphSAGE(graphs.FEATURES, 8, 2, graphs.CLASSES)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    graph = fabric.strategy.batch_to_device(graphs.directed())
    losses = []
    for number in range(6):
        if number == 2:
            model.reset_parameters()
        if number == 4:
            nn.init.normal_(net.convs[0].lin_l.weight)
            optimizer = fabric.setup_optimizers(torch.optim.SGD(net.parameters(), 0.1))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(graph.x, graph.edge_index), graph.y)
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def a_training_graph_with_the_edges_of_an_evaluation_graph(fabric):
    model, optimizer = fabric.setup(*built(table=True))
    own = fabric.strategy.batch_to_device(whole_graph())
    model.eval()
    shared = fabric.strategy.batch_to_device(whole_graph(seed=3))
    found = []
    for first, second in [(own, shared), (shared, own)]:
        scores = model(first.x, second.edge_index, first.n_id)
        others = scores_of(model, second)
        loss = F.cross_entropy((scores_of(model, first) + others)[first.val_mask], second.y[first.val_mask])
        optimizer.zero_grad()
        fabric.backward(loss + scores.square().mean())
        optimizer.step()
        found += [*scores[:, 0].tolist(), *others[first.edge_index[0]][:, 0].tolist(), loss.item()]
    return found + model.first.lin.weight.flatten().tolist()


def train_mode_inside_the_loop_and_validation_in_mid_epoch(fabric):
    model, optimizer = fabric.setup(*built(table=True, norm=True))
    loader = fabric.setup_dataloaders(NeighborLoader(graphs.directed(), [-1, -1], batch_size=24))
    found = []
    for _ in range(2):
        for number, batch in enumerate(loader):
            model.train()
            found.append(step(fabric, model, optimizer, batch))
            model.eval()
            if number == 1:
                scores = [scores_of(model, other)[: other.batch_size].detach().cpu() for other in loader]
                found += torch.cat(scores)[:, 0].tolist()
    return found


def a_cycled_loader_beside_another(fabric):
    model, optimizer = fabric.setup(*built(table=True))
    loaders = [NeighborLoader(graphs.directed(), [-1, -1], batch_size=size) for size in (14, 40)]
    longer, shorter = fabric.setup_dataloaders(*loaders)
    losses = []
    for first, second in zip(longer, itertools.cycle(shorter)):
        optimizer.zero_grad()
        loss = loops.loss_of(model, first) + loops.loss_of(model, second)
        fabric.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "script, replicas",
    [
        (learned_attributes_of_a_held_graph, 1),
        (a_first_use_in_inference_mode, 1),
        (weights_drawn_again_without_a_seed, 2),
        (a_training_graph_with_the_edges_of_an_evaluation_graph, 2),
    ],
)
def test_a_held_graph_gives_plain_fabrics_numbers(script, replicas):
    assert_plain_numbers(script, replicas)


ON_A_GRID = [train_mode_inside_the_loop_and_validation_in_mid_epoch, a_cycled_loader_beside_another]
ON_A_GRID += [links_with_random_negatives, a_lazy_typed_model]  # Replicas would each have other batches.
ANYWHERE = [best_weights_and_an_average, several_runs, a_sparse_table_read_outside_forward]


@pytest.mark.long
@pytest.mark.parametrize(
    "script, replicas", [*((script, 1) for script in ON_A_GRID + ANYWHERE), *((script, 2) for script in ANYWHERE)]
)
def test_a_script_has_plain_fabrics_numbers(script, replicas):
    assert_plain_numbers(script, replicas)


def assert_plain_numbers(script, replicas):
    def run(strategy, **options):
        with launched(strategy, **options) as fabric:
            return torch.tensor(script(fabric))

    assert_close(ranks.run(2, run, None, data_parallel=replicas), ranks.run(1, run, "auto") * 2, **CLOSE)


def test_the_datamodules_whole_graph_is_refused_for_a_model_that_sums():
    def run():
        with launched() as fabric, torch.no_grad(), pytest.warns(UserWarning, match="cannot see the model"):
            datamodule = ScaleGNNDataModule(graphs.directed(), batch_size=8, num_neighbors=[2, 2])
            loader = fabric.setup_dataloaders(datamodule.val_dataloader())
            mean = fabric.setup(GraphSAGE(graphs.FEATURES, 8, 2))
            assert [mean(batch.x, batch.edge_index).shape for batch in loader] == [(loops.NODES, 8)]
            summing = fabric.setup(GraphSAGE(graphs.FEATURES, 8, 2, aggr="sum"))
            with pytest.raises(ValueError, match="eval_num_neighbors"):
                for batch in loader:
                    summing(batch.x, batch.edge_index)

    ranks.run(2, run)


def count_live_tensors():
    gc.collect()
    return sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())


@pytest.mark.long
def test_a_held_graph_keeps_nothing_of_earlier_steps():
    def run():
        with launched() as fabric:
            model, optimizer = fabric.setup(*built(dropout=0.5, table=True))
            graph = fabric.strategy.batch_to_device(whole_graph())
            counts = []
            for number in range(12):
                step(fabric, model, optimizer, graph)
                with torch.no_grad():
                    scores_of(model, graph)[torch.arange(number + 1)].sum().item()
                if number in (5, 11):
                    counts.append(count_live_tensors())
            return counts

    for earlier, later in ranks.run(2, run):
        assert 0 < later <= earlier


@pytest.mark.parametrize("is_bare", [False, True])
def test_steps_on_ids_into_a_held_graph_keep_nothing_of_earlier_ones(is_bare):
    """The ids come from a loader that was set up, or else neither the model nor the optimizer is Fabric's."""

    def run():
        with launched() as fabric, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*holds no PyG graph")
            bare = built()
            wrapped = fabric.setup(*bare)
            model, optimizer = bare if is_bare else wrapped
            graph = fabric.strategy.batch_to_device(whole_graph())
            loader = torch.utils.data.DataLoader(range(60), 5)
            counts = []
            for number, ids in enumerate(loader if is_bare else fabric.setup_dataloaders(loader)):
                optimizer.zero_grad()
                scores = scores_of(model, graph)
                fabric.backward((scores[ids] * scores[ids + 1]).mean())
                optimizer.step()
                if number in (5, 11):
                    counts.append(count_live_tensors())
            return counts

    for earlier, later in ranks.run(2, run):
        assert 0 < later <= earlier
