"""Which models sum over neighbours: by their layers, and by a watched step on ordinary and on sharded tensors."""

import random
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
import torchmetrics
from torch import nn
from torch.nn.functional import l1_loss
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.nn import global_add_pool
from torch_geometric.nn.attention import SGFormerAttention
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import (
    degree,
    dropout_edge,
    get_laplacian,
    negative_sampling,
    one_hot,
    scatter,
    softmax,
    spmm,
    to_dense_adj,
    to_scipy_sparse_matrix,
    to_torch_csr_tensor,
)
from torchmetrics.functional import accuracy, auroc, pearson_corrcoef, r2_score
from torchmetrics.retrieval import RetrievalMRR

from lightning_scalegnn import NeighborLoader, rank_links
from lightning_scalegnn.layers import sums
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.sums import Verdict
from lightning_scalegnn.layers.watch import Watch
from lightning_scalegnn.models import NodeClassifier
from lightning_scalegnn.session.batches import made_whole
from support import graphs
from support.cases.layer_sweep import LAYERS, RELATION
from support.graphs import CLASSES, FEATURES
from support.shards import make_grid, on_ranks, plain_batch, sharded_batch

pytestmark = pytest.mark.filterwarnings("ignore")

SUMMING = "CGConv GINConv GINEConv GatedGraphConv GraphConv LEConv MFConv NNConv PNAConv ResGatedGraphConv"


def watched(function, module, grid=None):
    """A step on ordinary tensors, or else on this grid."""
    random.seed(0)  # A session would keep the ranks' generators equal.
    torch.manual_seed(0)
    data = graphs.directed()
    data.edge_type = torch.arange(data.num_edges) % 3
    data.adj_t = to_torch_csr_tensor(data.edge_index.flip(0), size=data.num_nodes)
    sample, watch = graphs.sample_of(data), Watch(module, is_rescaled=False)
    batch = plain_batch(sample) if grid is None else sharded_batch(sample, grid)
    with adapted(module if grid else nn.Module()):
        watch.run(lambda batch: function(module, batch), batch)
    return watch


def culprit(function, module, grid=None):
    cause = watched(function, module, grid).cause
    return cause and cause.text


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"WLConv", "MeshCNNConv"}))
def test_each_of_pygs_layers_has_the_same_verdict_unseen_and_in_a_step(name):
    arguments, call = LAYERS[name]

    def step(layer, batch):
        names = {"x": batch.x, "e": batch.edge_index, "w": batch.edge_weight, "a": batch.edge_attr, "y": batch.y}
        return layer(*eval(f"({call})", names | {"t": batch.edge_type, "torch": torch, "RELATION": RELATION}))

    layer = getattr(gnn, name)(*arguments())
    expected = name if name in SUMMING.split() else None
    assert sums.first_that_sums(layer) == expected
    assert culprit(step, layer) == culprit(step, layer, make_grid((1, 1, 1))) == expected


@pytest.mark.parametrize(
    "layer",
    [
        gnn.GCNConv(4, 4, normalize=False),
        gnn.GATConv(4, 4, aggr="mean"),
        gnn.SAGEConv(4, 4, aggr=["mean", "sum"]),
        gnn.SAGEConv(4, 4, aggr="lstm"),
        gnn.GeneralConv(4, 4),
        gnn.EGConv(4, 8, ["sum"]),
        gnn.RGATConv(4, 4, 2, mod="additive"),
        gnn.RGCNConv(4, 4, 2, aggr="add"),
    ],
    ids=repr,
)
def test_an_option_makes_a_layer_depend_on_the_degree(layer):
    assert sums.verdict(layer) is Verdict.SUMS


class Messages(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_j - x_i).tanh()


class Rows(gnn.MessagePassing):
    """Its `propagate` is fused."""

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


class Attending(gnn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j, index, size_i):
        return x_j * softmax((x_i * x_j).sum(-1, keepdim=True), index, num_nodes=size_i)


class TutorialGCN(gnn.MessagePassing):
    def forward(self, x, edge_index):
        row, col = edge_index
        scale = degree(col, x.size(0), dtype=x.dtype).pow(-0.5)
        scale[scale == float("inf")] = 0
        return self.propagate(edge_index, x=x, norm=scale[row] * scale[col])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


def added(b, x=None):
    x = b.x if x is None else x
    return torch.zeros_like(x).index_add_(0, b.edge_index[1], x[b.edge_index[0]])


def degrees(b):
    return degree(b.edge_index[1], b.num_nodes)[:, None]


def inverse_degrees(b):
    counts = degrees(b)
    return torch.where(counts > 0, 1 / counts, torch.zeros_like(counts))


def add_rows(x: torch.Tensor, edge_index: torch.Tensor):
    return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])


class Adding(nn.Module):
    def forward(self, x, edge_index):
        return add_rows(x, edge_index)


def reduced(b, how):
    return scatter(b.x[b.edge_index[0]], b.edge_index[1], 0, b.num_nodes, how)


def dense(b):
    return to_dense_adj(b.edge_index, max_num_nodes=b.num_nodes)[0]


def ones(b):
    return torch.sparse_coo_tensor(b.edge_index.flip(0), torch.ones(b.num_edges), (b.num_nodes, b.num_nodes))


def counted(b):
    targets, counts = b.edge_index[1].unique(return_counts=True)
    return torch.ones(b.num_nodes).index_put_([targets], counts.float())[:, None]


def without_known(b):
    scores = b.x @ b.x.t()
    scores[b.edge_index[0], b.edge_index[1]] = -torch.inf
    return scores.topk(3).values


def in_scipy(b):
    return to_scipy_sparse_matrix(b.edge_index, num_nodes=b.num_nodes).T.tocsr()


def added_in_place_by_numpy(b):
    out, (sources, targets) = torch.zeros(b.x.shape), b.edge_index.numpy()
    np.add.at(out.numpy(), targets, b.x.numpy()[sources])
    return out + b.x


def incidence(b):
    return F.one_hot(b.edge_index[1], b.num_nodes).float()


def messages(b):
    return b.x[b.edge_index[0]]


def pointers(b):
    return b.adj_t.crow_indices()


def with_negatives(m, b):
    z, negatives = called(m, b), negative_sampling(b.edge_index, b.num_nodes)
    scores = (z[negatives[0]] * z[negatives[1]]).sum(-1)
    return F.binary_cross_entropy_with_logits(scores, torch.zeros_like(scores)) + b.y.float().mean()


def contrasted(b):
    similar = (b.x @ b.x.t()).exp()
    return -(similar.diag() / similar.sum(1)).log().mean()


def balanced(b):
    return (F.cross_entropy(b.x[:, :CLASSES], b.y, reduction="none") / b.y.bincount()[b.y]).mean()


def mean_rows(x: torch.Tensor, edge_index: torch.Tensor):
    counts = torch.zeros(len(x)).index_add(0, edge_index[1], torch.ones(edge_index.size(1)))
    return add_rows(x, edge_index) / counts.clamp(min=1).unsqueeze(1)


def as_wide_as_the_batch(m, b):
    h = m[1](m[0](b.x).relu()) @ m[1].weight.t()
    return (h[b.edge_index[0]] * h[b.edge_index[1]]).sum(-1).tanh()


def called(m, b):
    return m(b.x, b.edge_index)


def none():
    return nn.Identity()


SUMS = {
    "messages": (Messages, called),
    "rows": (Rows, called),
    "messages on a sparse matrix": (Messages, lambda m, b: m(b.x, b.adj_t)),
    "forward called directly": (Rows, lambda m, b: m.forward(b.x, b.edge_index)),
    "attention that is then averaged": (lambda: Attending("mean"), called),
    "scatter": (none, lambda m, b: reduced(b, "sum")),
    "dropped edges": (Messages, lambda m, b: m(b.x, dropout_edge(b.edge_index)[0])),
    "index_add": (none, lambda m, b: added(b)),
    "normalised by the root": (none, lambda m, b: added(b) * degrees(b).clamp(min=1).rsqrt()),
    "divided too late": (none, lambda m, b: added(b).tanh() / degrees(b)),
    "divided by a capped degree": (none, lambda m, b: added(b) / degrees(b).clamp(1, 3)),
    "layer norm": (none, lambda m, b: F.layer_norm(b.x + added(b), [FEATURES])),
    "a mean, then a sum": (lambda: gnn.SimpleConv("mean"), lambda m, b: added(b, called(m, b))),
    "a sum, then a mean": (lambda: gnn.SimpleConv("mean"), lambda m, b: m(added(b), b.edge_index)),
    "the degree as a feature": (none, lambda m, b: torch.cat([b.x, degrees(b).log1p()], 1)),
    "only read": (none, lambda m, b: [added(b).mean().item(), b.x][1]),
    "only kept": (none, lambda m, b: [added(b).detach(), b.x][1]),
    "sparse product": (none, lambda m, b: b.adj_t @ b.x),
    "torch.sparse.mm": (none, lambda m, b: torch.sparse.mm(b.adj_t, b.x)),
    "dense product": (none, lambda m, b: dense(b) @ b.x),
    "a binarised dense product": (none, lambda m, b: (dense(b) > 0).float() @ b.x),
    "an EdgeIndex": (Messages, lambda m, b: m(b.x, EdgeIndex(b.edge_index))),
    "edges by way of NumPy": (Messages, lambda m, b: m(b.x, torch.from_numpy(b.edge_index.numpy()))),
    "edges by way of a list": (none, lambda m, b: add_rows(b.x, torch.tensor(b.edge_index.tolist()))),
    "counts as a feature": (none, lambda m, b: b.x * counted(b)),
    "pooled by a sum": (none, lambda m, b: b.x + gnn.global_add_pool(b.x, None)),
    "pooled by a sum for each class": (none, lambda m, b: gnn.global_add_pool(b.x, b.y)),
    "pooled by a module": (gnn.SumAggregation, lambda m, b: m(b.x, b.y)),
    "scripted": (none, lambda m, b: torch.jit.script(add_rows)(b.x, b.edge_index)),
    "a scripted module": (lambda: torch.jit.script(Adding()), called),
    "the graph's weights": (gnn.SimpleConv, lambda m, b: m(b.x, b.edge_index, b.edge_weight)),
    "in SciPy": (none, lambda m, b: b.x + torch.from_numpy(in_scipy(b) @ b.x.numpy())),
    "a matrix from SciPy": (none, lambda m, b: torch.FloatTensor(in_scipy(b).toarray()) @ b.x),
    "in place by NumPy": (none, lambda m, b: added_in_place_by_numpy(b)),
    "counted by NumPy": (none, lambda m, b: b.x * torch.tensor(np.bincount(b.edge_index[1], minlength=67))[:, None]),
    "pooled by NumPy": (none, lambda m, b: (b.x + torch.as_tensor(b.x.numpy().sum(0))).mean()),
    "over all nodes": (none, lambda m, b: (b.x + b.x.sum(0)).mean()),
    "over some nodes": (none, lambda m, b: (b.x + b.x[b.train_mask].sum(0).tanh()).mean()),
    "over all edges": (none, lambda m, b: (b.x * messages(b).sum()).tanh().mean()),
    "over all nodes, into weights": (lambda: nn.Linear(FEATURES, 1), lambda m, b: m(b.x.sum(0).relu()).sum()),
    "over all nodes, by a product": (none, lambda m, b: (b.x @ (b.x.t() @ b.x)).mean()),
    "over all nodes, by einsum": (none, lambda m, b: torch.einsum("nf,mf,mg->ng", b.x, b.x, b.x).mean()),
    "over all nodes, into a mean": (lambda: gnn.SimpleConv("mean"), lambda m, b: m(b.x + b.x.sum(0), b.edge_index)),
    "over each class": (none, lambda m, b: scatter(b.x, b.y, 0, CLASSES)[b.y].mean()),
    "over each class, by the root": (none, lambda m, b: scatter(b.x, b.y, 0, CLASSES) / b.y.bincount().sqrt()[:, None]),
    "a mean times the count": (none, lambda m, b: (b.x + b.x.mean(0) * len(b.x)).mean()),
    "divided by the norm of all": (none, lambda m, b: (b.x / b.x.norm()).tanh().mean()),
    "a softmax over the nodes": (none, lambda m, b: (b.x * b.x.softmax(0)).mean()),
    "an incidence matrix": (none, lambda m, b: incidence(b).t() @ messages(b)),
    "PyG's incidence matrix": (none, lambda m, b: (one_hot(b.edge_index[1], 67).t() @ messages(b)).mean()),
    "rows of the identity": (none, lambda m, b: (torch.eye(67)[b.edge_index[1]].t() @ messages(b)).mean()),
    "compared ends": (none, lambda m, b: (b.edge_index[1] == torch.arange(67)[:, None]).float() @ messages(b)),
    "degrees from pointers": (none, lambda m, b: b.x * pointers(b).diff()[:, None]),
    "embedded degrees": (lambda: nn.Embedding(999, 2), lambda m, b: m(pointers(b)[1:] - pointers(b)[:-1])),
    "a scripted GINConv": (lambda: torch.jit.script(gnn.GINConv(nn.Linear(FEATURES, 4))), called),
    "a layer that this step leaves out": (lambda: gnn.GINConv(none()), lambda m, b: b.x),
}
STEADY = {
    **{f"messages, {how}": (lambda how=how: Messages(how), called) for how in ("mean", "max", "std", "median")},
    "rows, mean": (lambda: Rows("mean"), called),
    "attention": (Attending, called),
    "attention on a sparse matrix": (Attending, lambda m, b: m(b.x, b.adj_t)),
    "gcn": (TutorialGCN, called),
    **{f"scatter, {how}": (none, lambda m, b, how=how: reduced(b, how)) for how in ("mean", "max")},
    "divided": (none, lambda m, b: added(b) / degrees(b).clamp(min=1)),
    "divided with the root": (none, lambda m, b: (added(b) + b.x).div_(degrees(b) + 1)),
    "divided by a count": (none, lambda m, b: added(b) / b.edge_index[1].bincount(minlength=67)[:, None]),
    "times the inverse": (none, lambda m, b: added(b) * inverse_degrees(b)),
    "a fused sum, divided": (Rows, lambda m, b: called(m, b) / degrees(b).clamp(min=1)),
    "normalised outside": (
        lambda: gnn.GCNConv(FEATURES, 4, normalize=False),
        lambda m, b: m(b.x, *gcn_norm(b.edge_index, num_nodes=b.num_nodes)),
    ),
    "normalised twice": (lambda: gnn.GCNConv(FEATURES, 4), lambda m, b: m(b.x, *gcn_norm(b.edge_index))),
    "a normalised Laplacian": (gnn.SimpleConv, lambda m, b: m(b.x, *get_laplacian(b.edge_index, None, "sym"))),
    "clamped by position": (none, lambda m, b: added(b) / torch.clamp(degrees(b), 1, None)),
    "divided by a maximum": (none, lambda m, b: added(b) / torch.max(degrees(b), torch.ones(1))),
    "divided by counts": (none, lambda m, b: added(b) / counted(b)),
    "heads averaged first": (none, lambda m, b: added(b)[:, None].mean(1) / degrees(b)),
    "divided by sparse sums": (none, lambda m, b: ones(b) @ b.x / torch.sparse.sum(ones(b), 1).to_dense()[:, None]),
    "rows normalised to 1": (none, lambda m, b: F.normalize(dense(b), p=1) @ b.x),
    "attention under a mask": (none, lambda m, b: (b.x @ b.x.t()).where(dense(b) > 0, -9e15).softmax(1) @ b.x),
    "known edges masked": (none, lambda m, b: without_known(b)),
    "the adjacency as a target": (none, lambda m, b: F.binary_cross_entropy_with_logits(b.x @ b.x.t(), dense(b))),
    "pooled by a mean": (none, lambda m, b: gnn.global_mean_pool(b.x, b.y)),
    "sparse mean": (none, lambda m, b: spmm(b.adj_t, b.x, "mean")),
    "dense mean": (none, lambda m, b: F.normalize((adj := dense(b)) / adj.sum(1, keepdim=True).clamp(min=1) @ b.x)),
    "pooled by class": (none, lambda m, b: scatter(b.x, b.y, 0, CLASSES) / b.y.bincount()[:, None]),
    "a scripted mean": (none, lambda m, b: torch.jit.script(mean_rows)(b.x, b.edge_index)),
    "a scripted SAGEConv": (lambda: torch.jit.script(gnn.SAGEConv(FEATURES, 4)), called),
    "a scripted GCNConv": (lambda: torch.jit.script(gnn.GCNConv(FEATURES, 4)), called),
    "a scripted sum, divided": (none, lambda m, b: torch.jit.script(add_rows)(b.x, b.edge_index) / degrees(b)),
    "GraphUNet": (lambda: gnn.GraphUNet(FEATURES, 4, 4, 2), called),
    "a normalised matrix": (none, lambda m, b: gcn_norm(b.adj_t, num_nodes=b.num_nodes)[0] @ b.x),
    "a matrix normalised outside": (
        lambda: gnn.GCNConv(FEATURES, 4, normalize=False),
        lambda m, b: m(b.x, gcn_norm(b.adj_t, num_nodes=b.num_nodes)[0]),
    ),
    "divided by degrees from pointers": (none, lambda m, b: b.adj_t @ b.x / pointers(b).diff().clamp(min=1)[:, None]),
    "a normalised incidence matrix": (none, lambda m, b: incidence(b).t() @ messages(b) / incidence(b).sum(0)[:, None]),
    "labels at the ends": (none, lambda m, b: b.y[b.edge_index[0]].float()),
    "negatives by way of NumPy": (lambda: gnn.SAGEConv(FEATURES, 4), with_negatives),
    "a metric in NumPy": (none, lambda m, b: b.x.mean() + torch.tensor(b.x.numpy().max())),
    "a mean over all nodes": (none, lambda m, b: (b.x + b.x.sum(0) / len(b.x)).tanh()),
    "a covariance": (none, lambda m, b: b.x @ (b.x.t() @ b.x / (len(b.x) - 1))),
    "a mean under a mask": (none, lambda m, b: b.x - (b.x * b.train_mask[:, None]).sum(0) / b.train_mask.sum()),
    "attention over all nodes": (none, lambda m, b: (b.x @ b.x.t()).softmax(-1) @ b.x),
    "linear attention": (lambda: SGFormerAttention(FEATURES), lambda m, b: m(b.x[None])),
    "graph norms": (
        lambda: nn.ModuleList([gnn.GraphNorm(FEATURES), gnn.LayerNorm(FEATURES)]),
        lambda m, b: m[1](m[0](b.x), b.y),
    ),
    "a summed loss": (none, lambda m, b: b.x.square().sum(1).sum().sqrt() + (b.x.t() @ b.x).square().mean()),
    "a contrastive loss": (none, lambda m, b: contrasted(b)),
    "a balanced loss": (none, lambda m, b: balanced(b)),
    "as wide as the batch": (lambda: nn.ModuleList([nn.Linear(FEATURES, 67), nn.Linear(67, 67)]), as_wide_as_the_batch),
    "a metric": (none, lambda m, b: torchmetrics.functional.confusion_matrix(b.y, b.y, "multiclass", num_classes=5)),
    "a sum over all edges": (none, lambda m, b: (b.x[b.edge_index[0]] * b.x[b.edge_index[1]]).sum()),
}


def verdicts(grid, cases):
    torch.manual_seed(0)
    return {name: culprit(step, build(), grid) is not None for name, (build, step) in cases.items()}


@pytest.mark.parametrize("axes", [None, (1, 1, 1), (2, 1, 1)], ids=str)
def test_a_step_shows_what_the_users_own_code_does(axes):
    cases = SUMS | STEADY
    found = [verdicts(None, cases)] if axes is None else on_ranks(axes, verdicts, cases)
    for of_rank in found:
        assert of_rank == {name: name in SUMS for name in cases}


class Pooled(Messages):
    def update(self, inputs):
        return inputs + inputs.sum(0)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows.relu() * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class Running(torchmetrics.MeanMetric):
    """A user's metric that runs the model."""

    def update(self, model, x):
        super().update(model(x + x.sum(0)))


def scores(b):
    return b.x[:, :CLASSES].softmax(1)


def collection():
    kinds = torchmetrics.AUROC, torchmetrics.AveragePrecision, torchmetrics.F1Score
    return torchmetrics.MetricCollection([kind("multiclass", num_classes=CLASSES) for kind in kinds])


def updated(metric, *values):
    metric.update(*values)
    return metric.compute()


def after_a_refused_metric(b):
    with pytest.raises(RuntimeError, match="same shape"):
        r2_score(b.x[:, 0], b.x[:, :2])
    return b.x + b.x.sum(0)


def beside(score, b):
    """A step that logs a score, and then uses a tensor that torch did not see being made."""
    return score, (b.x * torch.from_numpy(np.ones(FEATURES, "float32"))).mean()


def one_score():
    return nn.Linear(FEATURES, 1)


def transforming(transform, kind=torchmetrics.MeanMetric):
    return torchmetrics.wrappers.LambdaInputTransformer(kind(), transform)


def all_nodes(**options):
    """A loader that the step reads beside its own batch."""
    return NeighborLoader(OTHER_GRAPH, [-1], batch_size=OTHER_GRAPH.num_nodes, **options)


OTHER_GRAPH = graphs.directed()
SCALES = torch.ones(FEATURES).numpy()
PAIRS = torch.arange(40).view(2, 20)
CORRELATION = torchmetrics.PearsonCorrCoef()  # No module holds it.
BY_THE_MODEL = {
    "into a metric": (none, lambda m, b: r2_score((b.x + b.x.sum(0))[:, 0], b.x[:, 1])),
    "after a metric": (none, lambda m, b: [r2_score(b.x[:, 0], b.x[:, 1]), (b.x + b.x.sum(0)).mean()]),
    "after a metric that raised": (none, lambda m, b: after_a_refused_metric(b)),
    "run by the user's metric": (lambda: nn.Linear(FEATURES, 1), lambda m, b: Running().update(m, b.x)),
    "by the same in a collection": (one_score, lambda m, b: torchmetrics.MetricCollection(Running()).update(m, b.x)),
    "by the same in a formula": (one_score, lambda m, b: (Running() + 1).update(m, b.x)),
    "by a metric's transform": (one_score, lambda m, b: transforming(lambda x: m(x + x.sum(0))).update(b.x)),
    "a degree into a metric": (none, lambda m, b: r2_score(added(b)[:, 0], b.x[:, 1])),
    "a sum into rank_links": (none, lambda m, b: rank_links(added(b), b.x, PAIRS, 3)),
    "in a loader's transform": (none, lambda m, b: next(iter(all_nodes(transform=lambda _: b.x + b.x.sum(0))))),
    "in a layer's update": (lambda: Pooled("mean"), lambda m, b: called(m, b).mean()),
    "pooled by name, into a loss": (none, lambda m, b: (global_add_pool(b.x, None) - 1).square().mean()),
    "classes pooled by name, into a loss": (none, lambda m, b: global_add_pool(b.x, b.y).square().mean()),
}
BY_OTHERS = {
    "accuracy": (none, lambda m, b: accuracy(scores(b), b.y, "multiclass", num_classes=CLASSES, average=None)),
    "auroc": (none, lambda m, b: auroc(scores(b), b.y, "multiclass", num_classes=CLASSES)),
    "a correlation": (none, lambda m, b: pearson_corrcoef(b.x[:, 0], b.x[:, 1])),
    "r2_score": (none, lambda m, b: r2_score(b.x[:, :2], b.x[:, 2:4], multioutput="raw_values")),
    "a collection": (collection, lambda m, b: m(scores(b), b.y)),
    "a metric outside the module": (none, lambda m, b: updated(CORRELATION, b.x[:, 0], b.x[:, 1])),
    "rank_links": (none, lambda m, b: beside(rank_links(b.x, b.x, PAIRS, 3, exclude=b.edge_index), b)),
    "rank_links of the edges": (none, lambda m, b: beside(rank_links(b.x, b.x, b.edge_index, 3), b)),
    "retrieval by edges": (RetrievalMRR, lambda m, b: m(b.edge_weight, b.edge_weight > 0.5, b.edge_index[0])),
    "a wrapped metric": (lambda: transforming(torch.tanh, torchmetrics.R2Score), lambda m, b: m(*b.x.t()[:2])),
    "a batch that the step draws": (lambda: gnn.SAGEConv(FEATURES, 4), lambda m, b: called(m, next(iter(all_nodes())))),
    "a batch of chosen seeds": (lambda: gnn.SAGEConv(FEATURES, 4), lambda m, b: called(m, all_nodes()([*range(67)]))),
    "an array after a loader": (none, lambda m, b: [next(iter(all_nodes())), b.x * torch.from_numpy(SCALES)]),
    "as many classes as nodes": (lambda: NodeClassifier(FEATURES, 67), lambda m, b: m.predict_step(b, 0)),
    "a gathered result": (lambda: gnn.SAGEConv(FEATURES, 4), lambda m, b: beside(made_whole(called(m, b)), b)),
    "a custom function": (lambda: gnn.SAGEConv(FEATURES, 4), lambda m, b: beside(Doubled.apply(called(m, b)), b)),
    "routed messages": (lambda: Messages("mean"), lambda m, b: beside(called(m, b), b)),
    "a weight for each class": (lambda: gnn.HeteroLinear(FEATURES, 4, CLASSES), lambda m, b: beside(m(b.x, b.y), b)),
    "the same sum by hand, into a loss": (none, lambda m, b: (b.x.sum(dim=-2, keepdim=True) - 1).square().mean()),
}


@pytest.mark.parametrize("axes", [None, (1, 1, 1), (2, 1, 1)], ids=str)
def test_only_the_models_sums_count(axes):
    cases = BY_THE_MODEL | BY_OTHERS
    CORRELATION.reset()
    found = [verdicts(None, cases)] if axes is None else on_ranks(axes, verdicts, cases)
    for of_rank in found:
        assert of_rank == {name: name in BY_THE_MODEL for name in cases}


@pytest.mark.parametrize("package", ["graph_blocks", "torchmetrics"])
def test_a_sum_in_an_installed_helper_is_the_models_whatever_its_name(package, tmp_path):
    path = tmp_path / "site-packages" / package / "context.py"
    path.parent.mkdir(parents=True)
    path.write_text("def with_context(x):\n    return x + x.sum(0)\n")
    with_context = runpy.run_path(str(path), run_name=f"{package}.context")["with_context"]
    assert watched(lambda m, b: with_context(b.x).mean(), none()).cause.grows_with_batch


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_watched_loss_keeps_its_weight(is_sharded):
    def step(_, b):
        assert_close(l1_loss(b.x, -b.x, weight=b.x.relu()), 2 * b.x.relu().square().sum() / b.x.relu().sum())

    watched(step, none(), make_grid((1, 1, 1)) if is_sharded else None)


DEPTHS = [
    (none, lambda m, b: added(b, added(b).relu()), 2),
    (none, lambda m, b: added(b) + added(b), 1),
    (none, lambda m, b: b.adj_t @ (b.adj_t @ b.x), 2),
    (lambda: gnn.GIN(FEATURES, 4, 2), lambda m, b: called(m, b) - m(-b.x, b.edge_index), 2),
    (lambda: gnn.GCN(FEATURES, 4, 3), called, 3),
    (lambda: gnn.GatedGraphConv(FEATURES, 3), called, 3),
    (lambda: gnn.APPNP(4, 0.1), lambda m, b: added(b, called(m, b)), 5),
    (lambda: Messages("mean"), lambda m, b: m(called(m, b), b.edge_index), 2),
]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_depth_is_that_of_the_longest_path(is_sharded):
    grid = make_grid((1, 1, 1)) if is_sharded else None
    assert [watched(step, build(), grid).depth.deepest for build, step, _ in DEPTHS] == [each[2] for each in DEPTHS]


def test_the_culprit_is_a_layer_or_a_line():
    assert culprit(called, Messages()) == "Messages"
    assert culprit(lambda m, b: added(b), none()) == f"the code at test_sums.py:{added.__code__.co_firstlineno + 2}"


def test_unseen_layers_of_the_users_own_are_judged_by_their_code():
    found = [sums.verdict(layer) for layer in (Messages(), Messages("mean"), Attending(), TutorialGCN())]
    assert found == [Verdict.SUMS, Verdict.UNKNOWN, Verdict.UNKNOWN, Verdict.UNKNOWN]


def test_a_step_that_raises_leaves_nothing_behind():
    layer, call = gnn.SAGEConv(3, 3), torch._C.ScriptFunction.__call__
    code = global_add_pool.__code__, auroc.__code__
    with pytest.raises(RuntimeError, match="shapes"):
        culprit(called, layer)
    assert not (layer._forward_hooks or layer._forward_pre_hooks or torch.overrides.has_torch_function([torch.ones(1)]))
    assert torch._C.ScriptFunction.__call__ is call
    assert (global_add_pool.__code__, auroc.__code__) == code


def test_an_error_in_a_script_keeps_its_text():
    with pytest.raises(RuntimeError, match=r"(?s)add_rows.*out of bounds"):
        culprit(lambda m, b: torch.jit.script(add_rows)(b.x[:3], b.edge_index), none())
