"""Layers and models in the many forms in which people use them."""

import random

import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch import nn
from torch_geometric.nn import models
from torch_geometric.utils import to_torch_csr_tensor

from support import graphs
from support.graphs import FEATURES as F
from support.shards import Cases, compare, plain_batch


class Doubled(gnn.GCNConv):
    def forward(self, x, edge_index, edge_weight=None):
        return 2 * super().forward(x, edge_index[:, edge_index[0] > 1], None)


class Squared(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return super().message(x_j, edge_weight).square()


class Differences(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr=["max", "sum"])
        self.norm = nn.BatchNorm1d(F)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, gate=self.edge_updater(edge_index, x=x))

    def edge_update(self, x_i, x_j):
        return self.norm(x_i - x_j).sigmoid()

    def message(self, x_j, gate):
        return gate * x_j


def hooked(layer):
    layer.lin.register_forward_hook(lambda module, inputs, out: out.tanh())
    return layer


def with_message_hook(layer):
    layer.register_message_forward_hook(lambda module, inputs, out: out.relu())
    return layer


def sequential():
    random.seed("sequential")  # PyG names the generated code by a random number, which another test may have drawn.
    steps = [(gnn.GCNConv(F, 8), "x, e -> a"), nn.ReLU(inplace=True), (gnn.SAGEConv(8, 8), "a, e -> b")]
    return gnn.Sequential("x, e", [*steps, (lambda a, b: [a, b], "a, b -> c"), gnn.JumpingKnowledge("max")])


def sgformer():
    return models.SGFormer(F, 8, 4, trans_num_heads=2, trans_dropout=0, gnn_dropout=0)


def global_polynormer():
    model = models.Polynormer(F, 8, 4, 2, 2, 0, 0, 0, local_attn=True)
    model._global = True
    return model


BACKWARDS = {"flow": "target_to_source"}
LEARNT_LOOPS = "m(x, torch.cat([e, e, e], 1), torch.cat([w, 3 * w, 2 * w]))"
# What builds the module, and the source of its call. `fixed` is the batch's edges as an ordinary tensor.
SHARDED = {
    "gcn improved": (lambda: gnn.GCNConv(F, 4, improved=True), "m(x, e), m(x, e, w.detach()), m(x, e, edge_weight=w)"),
    "gcn without loops": (lambda: gnn.GCNConv(F, 14, add_self_loops=False), "m(x, e), m(x, e, w)"),
    "gcn unnormalised": (lambda: gnn.GCNConv(F, 4, normalize=False), "m(x, e), m(x, e, w.view(-1, 1))"),
    "gcn backwards": (lambda: gnn.GCNConv(F, 4, **BACKWARDS), "m(x, e), m(x, e, w), m(x, e.flip(0))"),
    "gcn mean": (lambda: gnn.GCNConv(F, 4, aggr="mean"), "m(x, e, w)"),
    "gcn weights from nodes": (lambda: gnn.GCNConv(F, 4), "m(x, e, (x[e[0]] * x[e[1]]).sum(1).sigmoid())"),
    "gcn ordinary weights": (lambda: gnn.GCNConv(F, 4), "m(x, e, torch.linspace(1, 2, len(w)))"),
    "gcn ordinary edges": (lambda: gnn.GCNConv(F, 4), "m(x, fixed), m(x, fixed, w), m(torch.ones(len(x), 11), e)"),
    "gcn several loops": (lambda: gnn.GCNConv(F, 4), "m(x, torch.cat([e, e], 1), torch.cat([w, 2 * w]).detach())"),
    "gcn several learnt loops": (lambda: gnn.GCNConv(F, 4), LEARNT_LOOPS),
    "gcn several learnt loops, backwards": (lambda: gnn.GCNConv(F, 4, **BACKWARDS), LEARNT_LOOPS),
    "several learnt loops on the general tier": (lambda: Squared(F, 4), LEARNT_LOOPS),
    "gcn no edges": (lambda: gnn.GCNConv(F, 4), "m(x, e[:, :0]), m(x, e[:, w < 0], w[w < 0])"),
    "gcn batched": (lambda: gnn.GCNConv(F, 4), "m(torch.stack([x, x.relu()]), e)"),
    "gcn double": (lambda: gnn.GCNConv(F, 4).double(), "m(x.double(), e), m(x.double(), e, w)"),
    "gcn with double weights": (lambda: gnn.GCNConv(F, 2 * F), "m(x, e, w.double())"),
    "gcn hooked": (lambda: hooked(gnn.GCNConv(F, 14)), "m(x, e)"),
    "message hook": (lambda: with_message_hook(gnn.GCNConv(F, 4)), "m(x, e)"),
    "lazy": (lambda: nn.ModuleList([gnn.GCNConv(-1, 4), gnn.SAGEConv(-1, 4)]), "[[c(x, e), c(x, e)] for c in m]"),
    "sage options": (lambda: gnn.SAGEConv(F, 4, normalize=True, root_weight=False, bias=False), "m(x, e)"),
    "sage projected": (lambda: gnn.SAGEConv(F, 4, project=True, **BACKWARDS), "m(x, e)"),
    "sage bipartite": (lambda: gnn.SAGEConv(F, 4), "m((x, x[:4]), e[:, e[1] < 4]), m((x, None), e, (len(x), 99))"),
    "sage aggregations": (lambda: gnn.SAGEConv(F, 4, aggr=["min", "var", "softmax"]), "m(x, e), m(x, fixed)"),
    "weighted mean": (lambda: gnn.GraphConv(F, 14, aggr="mean"), "m(x, e, w), m(x, e, w.detach())"),
    "subclass with a forward": (lambda: Doubled(F, 4), "m(x, e)"),
    "subclass with a message": (lambda: Squared(F, 4), "m(x, e, w)"),
    "own layer": (Differences, "m(x, e)"),
    "attention weights": (lambda: gnn.GATConv(F, 4, 2), "m(x, e, return_attention_weights=True)"),
    "sequential": (sequential, "m(x, e)"),
    "GCN": (lambda: models.GCN(F, 8, 3, 4, jk="lstm", norm="graph_norm"), "m(x, e, w)"),
    "GraphSAGE": (lambda: models.GraphSAGE(F, 8, 2, 4, jk="cat", norm="batch_norm"), "m(x, e)"),
    "GIN": (lambda: models.GIN(F, 8, 2, act="gelu"), "m(x, e)"),
    "GAT": (lambda: models.GAT(F, 8, 2, 4, heads=2, v2=True), "m(x, e)"),
    "EdgeCNN": (lambda: models.EdgeCNN(F, 8, 2), "m(x, e)"),
    "PNA": (lambda: models.PNA(F, 8, 2, aggregators=["max"], scalers=["attenuation"], deg=torch.ones(5)), "m(x, e)"),
    "PMLP": (lambda: models.PMLP(F, 8, 4, 2).eval(), "m(x, e)"),
    "GAE": (lambda: models.GAE(gnn.GCNConv(F, 4)), "m.recon_loss(m.encode(x, e), e, e.flip(0))"),
    "DeepGCNLayer": (lambda: models.DeepGCNLayer(gnn.GENConv(F, F), nn.LayerNorm(F), nn.ReLU()), "m(x, e)"),
    "LightGCN": (lambda: models.LightGCN(57, 4, 2), "m(e)"),
    "NeuralFingerprint": (lambda: models.NeuralFingerprint(F, 8, 4, 2), "m(x, e)"),
    "AttentiveFP": (lambda: models.AttentiveFP(F, 8, 4, 3, 2, 1), "m(x, e, b.edge_attr, b.train_mask.long())"),
    "RECT_L": (lambda: models.RECT_L(F, 8), "m(x, e, w)"),
    "SGFormer": (sgformer, "m(x, e, b.y * 0), m(x, e, torch.zeros(len(x), dtype=torch.long))"),
    "Polynormer": (global_polynormer, "m(x, e, b.y * 0)"),
    "MaskLabel": (lambda: models.MaskLabel(5, F), "m(x, b.y, b.train_mask)"),
}
GATHERING = {
    "LabelPropagation": (lambda: models.LabelPropagation(2, 0.9), "m(b.y, e, b.train_mask)"),
    "TorchScript": (lambda: torch.jit.script(nn.Linear(F, 4)), "m(x)"),
    "a C++ operator": (nn.Identity, "torch.ops.aten.cumsum(x, 0)"),
    "sage lstm": (lambda: gnn.SAGEConv(F, 4, aggr="lstm"), "m(x, e[:, e[1].argsort(stable=True)])"),
    "own sparse matrix": (lambda: gnn.GCNConv(F, 4), "m(x, to_csr(e.flip(0), w.detach(), len(x)))"),
    "LINKX": (lambda: models.LINKX(57, F, 8, 4, 2), "m(x, e)"),
    "SGFormer on several graphs": (sgformer, "m(x, e, b.y % 2)"),
    "Set2Set": (lambda: gnn.Set2Set(F, 2), "m(x, b.y * 0)"),
    "TopKPooling": (lambda: gnn.TopKPooling(F), "m(x, e)[:2]"),
}
ADJACENCY = {
    "gcn": (lambda: gnn.GCNConv(F, 4, improved=True), "m(x, b.adj_t), m(x, b.adj_t.to(x.device)), b.num_edges"),
    "sage": (lambda: gnn.SAGEConv(F, 4), "m(x, b.adj_t)"),
    "sage max": (lambda: gnn.SAGEConv(F, 4, aggr="max"), "m(x, b.adj_t)"),
    "gin": (lambda: gnn.GINConv(nn.Linear(F, 4)), "m(x, b.adj_t)"),
    "appnp": (lambda: gnn.APPNP(2, 0.1), "m(x, b.adj_t)"),
    "transformer": (lambda: gnn.TransformerConv(F, 4), "m(x, b.adj_t)"),
    "own layer": (Differences, "m(x, b.adj_t)"),
    "products": (nn.Identity, "b.adj_t @ x, torch.sparse.mm(b.adj_t, x), torch.eye(len(x)).to_sparse() @ x"),
    "gat": (lambda: gnn.GATConv(F, 4), "m(x, b.adj_t)"),
}


def check(grid, case):
    build, call = case
    data = graphs.directed()
    if "adj_t" in call:
        del data.edge_attr
        data = T.ToSparseTensor(layout=torch.sparse_csr)(T.RemoveDuplicatedEdges()(data))
    sample = graphs.sample_of(data, torch.arange(10, 67) % 64, seeds="val_mask")
    fixed = plain_batch(sample).to(grid.device).edge_index

    def apply(module, batch):
        names = {"m": module, "b": batch, "x": batch.x, "e": batch.edge_index, "w": batch.edge_weight, "fixed": fixed}
        return eval(call, names | {"torch": torch, "to_csr": to_torch_csr_tensor})

    return compare(grid, sample, apply, build, ("x",) if "adj_t" in call else ("x", "edge_weight"))


CASES = Cases(SHARDED | GATHERING | {f"adj_t {name}": case for name, case in ADJACENCY.items()}, check)
