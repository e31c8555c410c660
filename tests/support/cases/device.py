"""Small trainings that together reach each path of a device, for the simulated one and for a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn import Walks
from support import graphs
from support.graphs import BUYS, CLASSES, FEATURES
from support.training import Classifier, Embedded

NODES = 24  # The interpreter runs a kernel's programs one by one.


def small():
    return graphs.directed(NODES, 70)


def smallest():
    """Under a budget attention has a tile for each few edges, and the interpreter is slow on every one."""
    data = graphs.directed(8, 10)
    data.train_mask = data.val_mask = torch.arange(8) % 3 > 0
    return data


class Block(nn.Module):
    def __init__(self, conv, dropout=0.0):
        super().__init__()
        self.conv, self.norm, self.dropout = conv, nn.LayerNorm(CLASSES), dropout

    def forward(self, *inputs):
        return F.dropout(F.relu(self.norm(self.conv(*inputs))), self.dropout, self.training)


class Custom(Classifier):
    """`loss(net, batch)` is a step."""

    validation_step = None

    def __init__(self, net, loss):
        super().__init__(net)
        self.loss = loss

    def training_step(self, batch, _):
        loss = self.loss(self.net, batch)
        self.losses.append(loss.item())
        return loss


def product():
    return Classifier(Block(gnn.GCNConv(FEATURES, CLASSES), 0.3))


def weighted_product():
    """Its edges' weights are learned."""

    def loss(net, batch):
        return F.cross_entropy(net[0](batch.x, batch.edge_index, net[1](batch.edge_attr).sigmoid()[:, 0]), batch.y)

    return Custom(nn.ModuleList([gnn.GCNConv(FEATURES, CLASSES), nn.Linear(graphs.EDGE_FEATURES, 1)]), loss)


def attention():
    return Classifier(gnn.GATConv(FEATURES, CLASSES, heads=2, concat=False, dropout=0.3))


def attention_with_edges():
    conv = gnn.TransformerConv(FEATURES, CLASSES, 2, concat=False, dropout=0.3, edge_dim=graphs.EDGE_FEATURES)
    return Classifier(conv, ("x", "edge_index", "edge_attr"))


def general():
    return Classifier(gnn.EdgeConv(nn.Linear(2 * FEATURES, CLASSES)))


def batch_norm():
    return Classifier(gnn.GraphSAGE(FEATURES, CLASSES, 2, norm="batch_norm", dropout=0.3))


def table():
    """With dense gradients, since the device has no sparse tensors."""
    return Embedded(optimizer="adam", table=lambda _, width: nn.Embedding(NODES, width))


def typed():
    def loss(net, batch):
        return F.cross_entropy(net(batch.x_dict, batch.edge_index_dict)["user"], batch["user"].y)

    convs = {
        ("item", "rev_buys", "user"): gnn.SAGEConv((4, FEATURES), CLASSES),
        BUYS: gnn.SAGEConv((FEATURES, 4), CLASSES),
    }
    return Custom(gnn.HeteroConv(convs), loss)


def pairs():
    def loss(net, batch):
        ends = net(batch.x, batch.edge_index)[batch.edge_label_index]
        return F.binary_cross_entropy_with_logits((ends[0] * ends[1]).sum(-1), batch.edge_label)

    return Custom(gnn.GCNConv(FEATURES, CLASSES), loss)


def triplets():
    def loss(net, batch):
        h = net(batch.x, batch.edge_index)
        return F.softplus((h[batch.src_index] * (h[batch.dst_neg_index] - h[batch.dst_pos_index])).sum(-1)).mean()

    return Custom(gnn.GCNConv(FEATURES, CLASSES), loss)


def skip_gram():
    def loss(table, batch):
        positive, negative = ((table(windows[:, :1]) * table(windows[:, 1:])).sum(-1) for windows in batch)
        return F.softplus(-positive).mean() + F.softplus(negative).mean()

    return Custom(nn.Embedding(67 + 23 + 1, CLASSES), loss)


class Case(NamedTuple):
    build: Callable
    loading: dict
    graph: Callable = small
    budget: int | None = None


WHOLE, SAMPLED = {}, {"batch_size": 16}
BY_EDGE = {"batch_size": 4, "edge_batch_size": 20, "neg_sampling": "binary", "neg_amount": 2}
WALKS = {"batch_size": 34, "walks": Walks(["buys", "rev_buys"], walk_length=3, context_size=3)}
BUDGET = 2500
CASES = {
    "product": Case(product, SAMPLED),
    "attention": Case(attention, SAMPLED),
    "general": Case(general, SAMPLED),
    "table": Case(table, SAMPLED),
    "typed": Case(typed, {"batch_size": 30}, graphs.shop),
    "pairs": Case(pairs, BY_EDGE),
    "walks": Case(skip_gram, WALKS, graphs.shop),
    "product, budget": Case(product, WHOLE, budget=BUDGET),
    "attention, budget": Case(attention, WHOLE, smallest, BUDGET),
    "product, whole graph": Case(product, WHOLE),
    "product, rescaled": Case(product, SAMPLED | {"rescale": True}),
    "product, seeds first": Case(product, SAMPLED | {"train_fraction": 0.5, "seeds_first": True}),
    "learned weights": Case(weighted_product, SAMPLED),
    "attention with edges": Case(attention_with_edges, SAMPLED),
    "batch norm": Case(batch_norm, SAMPLED),
    "neighbourhoods": Case(product, {"batch_size": 2, "num_neighbors": [2, 2]}),
    "triplets": Case(triplets, SAMPLED | {"neg_sampling": "triplet"}),
    "sampled product, budget": Case(product, SAMPLED, budget=BUDGET),
    "learned weights, budget": Case(weighted_product, WHOLE, budget=BUDGET),
    "attention with edges, budget": Case(attention_with_edges, WHOLE, smallest, 4300),
    "general, budget": Case(general, WHOLE, budget=3000),
    "batch norm, budget": Case(batch_norm, WHOLE, budget=BUDGET),
    "table, budget": Case(table, SAMPLED, budget=BUDGET),
    "typed, budget": Case(typed, {"batch_size": 30}, graphs.shop, BUDGET),
    "pairs, budget": Case(pairs, BY_EDGE, budget=BUDGET),
    "walks, budget": Case(skip_gram, WALKS, graphs.shop, BUDGET),
}
