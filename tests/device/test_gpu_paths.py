"""Each path of a device on a real GPU, against the same run on the CPU. One GPU is enough."""

import math
import os
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

from lightning_scalegnn import NeighborLoader, ScaleGNNDataModule, ScaleGNNFabricStrategy, ScaleGNNStrategy
from support import graphs, loops, ranks
from support.cases import forces
from support.cases.device import CASES, Case, Custom
from support.graphs import CLASSES, FEATURES
from support.shards import make_grid
from support.training import QUIET, Classifier, Embedded, Residual, assert_same

pytestmark = pytest.mark.gpu


def on_the_first_gpu():
    """A strategy's options. NCCL lets ranks share a card only if it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank {os.environ.get('RANK', 0)}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    warnings.filterwarnings("error", "The Triton kernel")  # Its torch form would pass in its place.
    devices = [torch.device("cuda", 0)] * int(os.environ.get("WORLD_SIZE", 1))
    return {"parallel_devices": devices, "process_group_backend": "nccl"}


def fit(case, accelerator, grid=(1, 1, 1), steps=3, variables=(), **options):
    torch.manual_seed(0)
    module = case.build()
    where = on_the_first_gpu() if accelerator == "cuda" else {}
    strategy = ScaleGNNStrategy(grid, strict=True, memory_budget=case.budget, **where)
    options |= {"accelerator": accelerator, "max_steps": steps, "check_val_every_n_epoch": steps}
    trainer = L.Trainer(**QUIET | options, strategy=strategy, devices=1 if accelerator == "cpu" else "auto")
    try:
        with mock.patch.dict(os.environ, variables):
            trainer.fit(module, datamodule=ScaleGNNDataModule(case.graph(), **case.loading))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(module.losses) == steps
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return {"losses": module.losses, "metrics": metrics, "weights": module.state_dict()}


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 1)], ids=["alone", "nccl"])
@pytest.mark.parametrize("name", CASES)
def test_training_on_a_gpu_equals_the_cpus(name, grid):
    [expected] = ranks.run(1, fit, CASES[name], "cpu")
    assert_same(ranks.run(math.prod(grid), fit, CASES[name], "cuda", grid), expected)


def with_hubs(num_nodes=30_000, num_edges=600_000):
    """Large enough for the kernels' programs to race, for the card to pick, and for the streams to overlap."""
    generator = torch.Generator().manual_seed(0)
    ends = (torch.rand(2, num_edges, generator=generator) ** 4 * num_nodes).long()
    masks = torch.rand(num_nodes, generator=generator) < 0.3
    x = torch.randn(num_nodes, FEATURES, generator=generator)
    return Data(x=x, edge_index=ends, y=x[:, :CLASSES].argmax(1), train_mask=masks, val_mask=~masks)


LARGE_MODELS = {
    "gcn": lambda: Classifier(Residual(dropout=0.3)),
    "sage": lambda: Classifier(gnn.GraphSAGE(FEATURES, 64, 3, CLASSES, dropout=0.3)),
    "gat": lambda: Classifier(gnn.GAT(FEATURES, 32, 2, CLASSES, heads=2)),
}
LARGE_LOADINGS = {"samples": {"batch_size": 12_000}, "neighbourhoods": {"batch_size": 700, "num_neighbors": [9, 7, 5]}}


@pytest.mark.parametrize("loading", LARGE_LOADINGS)
@pytest.mark.parametrize("model", LARGE_MODELS)
def test_a_large_graph_gives_the_cpus_numbers_with_any_room(model, loading):
    case = Case(LARGE_MODELS[model], LARGE_LOADINGS[loading], with_hubs)
    [expected] = ranks.run(1, fit, case, "cpu", steps=8)
    for variables in [{}, {"SCALEGNN_RESIDENT": "4MiB"}, {"SCALEGNN_RESIDENT": "0"}]:
        assert_same(ranks.run(1, fit, case, "cuda", steps=8, variables=variables), expected)


@pytest.mark.parametrize("loading", LARGE_LOADINGS)
@pytest.mark.parametrize("model", LARGE_MODELS)
def test_a_deterministic_run_on_a_gpu_repeats_its_bits(model, loading):
    case = Case(LARGE_MODELS[model], LARGE_LOADINGS[loading], with_hubs)
    first, second = (ranks.run(1, fit, case, "cuda", steps=8, deterministic=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def with_adjacency():
    data = graphs.directed()
    adjacency = to_torch_csr_tensor(data.edge_index.flip(0), size=data.num_nodes)
    return Data(x=data.x, y=data.y, adj_t=adjacency, train_mask=data.train_mask)


def on_adjacency():
    return Custom(gnn.SAGEConv(FEATURES, CLASSES), lambda net, b: F.cross_entropy(net(b.x, b.adj_t), b.y))


def lazy():
    net = gnn.Sequential("x, edges", [(gnn.SAGEConv(-1, 8), "x, edges -> x"), nn.LazyLinear(CLASSES)])
    module = Classifier(net)
    for layer in net.modules():  # A GPU's generator would draw other weights.
        layer.register_forward_pre_hook(fill_new_weights)
    return module


def fill_new_weights(layer, _):
    if not vars(layer).setdefault("is_filled", False):
        layer.is_filled = True
        for weight in layer.parameters(recurse=False):
            weight.data.copy_(torch.linspace(-0.3, 0.3, weight.numel()).sin().view_as(weight))


SPARSE_AND_LAZY = {
    "sparse gradients": Case(
        lambda: Embedded(optimizer="sparse adam", sparse=True), {"batch_size": 25}, graphs.directed
    ),
    "a sparse adjacency": Case(on_adjacency, {}, with_adjacency),
    "lazy layers": Case(lazy, {"batch_size": 25}, graphs.directed),
}


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 1)], ids=["alone", "nccl"])
@pytest.mark.parametrize("name", SPARSE_AND_LAZY)
def test_what_the_simulated_device_lacks(name, grid):
    [expected] = ranks.run(1, fit, SPARSE_AND_LAZY[name], "cpu")
    assert_same(ranks.run(math.prod(grid), fit, SPARSE_AND_LAZY[name], "cuda", grid), expected)


def in_double():
    data = graphs.directed()
    data.x = data.x.double()
    return data


@pytest.mark.parametrize("model", LARGE_MODELS)
def test_double_precision_on_a_gpu(model):
    case = Case(LARGE_MODELS[model], {"batch_size": 25}, in_double)
    [expected] = ranks.run(1, fit, case, "cpu", precision="64-true")
    assert_same(ranks.run(1, fit, case, "cuda", precision="64-true"), expected, tolerance=1e-7)


@pytest.mark.parametrize("keeps", [True, False], ids=["whole", "in chunks"])
@pytest.mark.parametrize("model", forces.MODELS)
def test_forces_on_a_gpu_equal_torchs(model, keeps):
    def run(case):
        warnings.filterwarnings("error", "The Triton kernel")
        return forces.check(make_grid((1, 1, 1), device="cuda:0"), case, keeps)

    assert ranks.run(1, run, forces.CASES[f"{model}, forces"]) == [{}]


def train_in_a_loop(accelerator, replicas):
    where = on_the_first_gpu() if accelerator == "cuda" else {}
    strategy = ScaleGNNFabricStrategy(data_parallel=replicas, **where)
    fabric = L.Fabric(accelerator=accelerator, strategy=strategy, devices=2 if accelerator == "cpu" else "auto")
    fabric.launch()
    model = fabric.setup_module(loops.built(table=True, dropout=0.5)[0])
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    loader = fabric.setup_dataloaders(NeighborLoader(graphs.directed(), [3, 3], batch_size=20, shuffle=True))
    losses = [loops.step(fabric, model, optimizer, batch) for batch in loader]
    fabric.strategy.teardown()
    return torch.tensor(losses)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_plain_loop_under_nccl_equals_the_cpus(replicas):
    expected = ranks.run(2, train_in_a_loop, "cpu", replicas)
    torch.testing.assert_close(ranks.run(2, train_in_a_loop, "cuda", replicas), expected, **loops.CLOSE)
