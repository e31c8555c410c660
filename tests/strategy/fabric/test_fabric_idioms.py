"""What scripts commonly do around their loop keeps plain Fabric's numbers."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch_geometric.nn import SAGEConv, to_hetero
from torch_geometric.nn.models import GraphSAGE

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


ON_A_GRID = [links_with_random_negatives, a_lazy_typed_model]  # Replicas would each have other batches.
ANYWHERE = [best_weights_and_an_average, several_runs, a_sparse_table_read_outside_forward]


@pytest.mark.long
@pytest.mark.parametrize(
    "script, replicas", [*((script, 1) for script in ON_A_GRID + ANYWHERE), *((script, 2) for script in ANYWHERE)]
)
def test_a_script_has_plain_fabrics_numbers(script, replicas):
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
                    gc.collect()
                    counts.append(sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects()))
            return counts

    for earlier, later in ranks.run(2, run):
        assert 0 < later <= earlier
