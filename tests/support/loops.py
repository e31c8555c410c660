"""Plain loops under Fabric, with the strategy and without."""

import os
from contextlib import contextmanager

import lightning.fabric
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, SAGEConv

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNFabricStrategy
from support import graphs

NODES = graphs.directed().num_nodes
USERS_LINE = r"[Aa]t (?!\S*(?:lightning_scalegnn/|site-packages))\S+:\d+"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # Sums run in another order.


def rank():
    return int(os.environ.get("RANK", 0))


@contextmanager
def launched(strategy=None, package=lightning.fabric, precision=None, **options):
    """On all of the pool's ranks. `strategy` names one of Fabric's own."""
    devices = int(os.environ.get("WORLD_SIZE", 1))
    chosen = strategy or ScaleGNNFabricStrategy(**options)
    fabric = package.Fabric(accelerator="cpu", devices=devices, strategy=chosen, precision=precision)
    fabric.launch()
    yield fabric
    if isinstance(fabric.strategy, ScaleGNNFabricStrategy):
        fabric.strategy.teardown()


class Net(nn.Module):
    def __init__(self, dropout=0.0, table=False, norm=False):
        super().__init__()
        self.table = nn.Embedding(NODES, graphs.FEATURES) if table else None
        self.first = GCNConv(graphs.FEATURES, 10, bias=not norm)
        self.norm = nn.BatchNorm1d(10) if norm else nn.Identity()
        self.second = SAGEConv(10, graphs.CLASSES)
        self.dropout = dropout

    def embed(self, x, edge_index, n_id=None):
        if self.table is not None:
            x = x + self.table(n_id)
        return F.dropout(self.norm(self.first(x, edge_index)).relu(), self.dropout, self.training)

    def forward(self, x, edge_index, n_id=None):
        return self.second(self.embed(x, edge_index, n_id), edge_index)


def built(seed=0, **options):
    torch.manual_seed(seed)
    net = Net(**options)
    return net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def whole_graph(**options):
    data = graphs.directed(**options)
    data.n_id = torch.arange(data.num_nodes)
    return data


def sampled(**options):
    return ScaleGNNDataModule(graphs.directed(), **options).train_dataloader()


def small_graphs(count=8, **options):
    """A loader of the user's own."""
    return DataLoader([whole_graph(num_nodes=20 + seed, num_edges=80, seed=seed) for seed in range(count)], **options)


def scores_of(model, batch):
    return model(batch.x, batch.edge_index, batch.n_id)


def loss_of(model, batch):
    return F.cross_entropy(scores_of(model, batch), batch.y)


def step(fabric, model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    fabric.backward(loss)
    optimizer.step()
    return loss.item()


def weights_of(model):
    """After `teardown`, when its tables are whole."""
    return {name: value.clone() for name, value in model.state_dict().items()}
