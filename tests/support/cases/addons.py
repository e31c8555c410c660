"""Calls of `torch_scatter`, `torch_sparse` and `torch_cluster`, each compared with the add-on itself."""

import importlib

import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric import utils

from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.addons import lower_addons
from lightning_scalegnn.session.batches import made_whole
from support import graphs
from support.cases.layers import Differences, Squared, with_message_hook
from support.graphs import FEATURES as F
from support.shards import Cases, compare, plain_batch, sharded_batch

# `h` has a row for each edge, with ties, and `i` is its index. `s` is an ascending index of them, and `p` its pointers.
# `few` is the edges' index into three groups. `fixed` is the batch's edges as an ordinary tensor.
SCATTER = """
ts.scatter(h, i, 0, dim_size=n), ts.scatter_add(h, i, dim=0), ts.scatter_sum(w, i), ts.scatter(h, few, 0)
ts.scatter_sum(x[e[0]] * w[:, None], i, 0, dim_size=n), ts.scatter_mean(x[e[0]], i, 0, dim_size=n)
ts.scatter_mean(h, i, 0, dim_size=n), ts.scatter_mean(h, few, 0), ts.scatter_mean(i - 20, e[0])
ts.scatter_mean(h, i[:, None].expand_as(h), 0, dim_size=n), ts.scatter_mean(h.t(), i), ts.scatter_mean(h, i[:, None], 0)
ts.scatter_max(h, i, 0, dim_size=n), ts.scatter_min(h, i, 0, dim_size=n), ts.scatter_max(w, i)
ts.scatter_max(h, few, 0), ts.scatter_min(e[0], few, dim_size=5), ts.scatter(h, i, 0, reduce="max")
ts.scatter_max(h.t(), i), ts.scatter_min(torch.stack([h, -h]), i, 1, dim_size=n), ts.scatter_sum(h.t(), i)
ts.scatter_max(h, fixed[1], 0, dim_size=n), ts.scatter_sum(h, fixed[1], 0), ts.scatter_min(fixed[0].float(), i)
ts.scatter_max(h.masked_fill(h > 1, torch.nan).masked_fill(h < 0.5, -torch.inf), i, 0, dim_size=n)
ts.scatter_min(h.masked_fill(h > 1, torch.nan).masked_fill(h == 0, -torch.inf), i, 0, dim_size=n)
ts.scatter_max(x, torch.arange(11) % 3, 1), ts.scatter_sum(x, (x > 0).long(), 1), ts.scatter_mean(x, (x > 0).long(), 1)
ts.scatter_max(h[w < 0], i[w < 0], 0, dim_size=n), ts.scatter_sum(h[w < 0], i[w < 0], 0), ts.scatter_max(w[:0], i[:0])
ts.scatter_mul(h.clamp(-1, 1), i, 0, dim_size=n), ts.scatter(w, i, reduce="mul")
ts.scatter_sum(h, i, 0, x * 2), ts.scatter_mean(h, i, 0, x.detach() * 2), ts.scatter_sum(h, i, 0, torch.ones(n, 11))
ts.scatter_max(h, i, 0, torch.ones_like(x)), ts.scatter_min(h, few, 0, torch.full((4, 11), -2.0))
ts.scatter_max(h.bfloat16(), i, 0), ts.scatter_max(x, torch.zeros_like(b.y), 0, None, n)
ts.scatter_max(x[e[0]], i, 0)[0].relu_(), ts.scatter_max(h, i, 0, dim_size=len(h)), ts.scatter_min(h.double(), i, -2)
ts.scatter_mul(w, i, 0, torch.full_like(x[:, 0], 2))
ts.scatter_softmax(h, i, 0), ts.scatter_softmax(w, few), ts.scatter_softmax(x[e[0]], i, 0, n)
ts.scatter_log_softmax(h, i, 0), ts.scatter_log_softmax(w, few)
ts.scatter_logsumexp(h, i, 0, dim_size=n), ts.scatter_logsumexp(h.masked_fill(h < 1, -torch.inf), i, 0).detach()
ts.scatter_std(h + w[:, None], few, 0), ts.scatter_std(h, i, 0, dim_size=n, unbiased=False).detach()
[ts.segment_coo(h, s, reduce=how) for how in HOW], ts.segment_max_coo(h, s, dim_size=n), ts.segment_mean_coo(i - 20, s)
[ts.segment_csr(h, p, reduce=how) for how in HOW], ts.segment_min_csr(h, p), ts.segment_mean_csr(i - 20, p)
ts.segment_csr(h[None], p[None]), ts.segment_coo(h[None], s[None]), ts.segment_max_csr(x, torch.tensor([0, 9, 9, n]))
ts.segment_sum_csr(h, p, torch.ones_like(x)), ts.segment_mean_csr(h, p, torch.ones_like(x))
ts.segment_sum_coo(h, s, torch.ones_like(x)), ts.segment_mean_coo(h, s, torch.ones_like(x))
ts.gather_coo(x, s), ts.gather_csr(x, p), ts.gather_csr(x[None], p[None]), ts.gather_coo(torch.arange(n), s)
utils.segment(h, p, "max"), utils.scatter(h, i, 0, n, "max"), utils._scatter.scatter_argmax(w, i, 0, n)
"""
SCATTER_GATHERING = """
ts.scatter_max(h, (h > 0).long(), 0), ts.scatter_sum(h, (h > 0).long(), 0), ts.scatter_mean(h, (h > 0).long(), 0)
ts.segment_csr(x.detach(), torch.tensor([3, 9, 20])), ts.segment_max_csr(x, torch.tensor([0, 9, 20]))
"""
# `a` is built of the edges and their weights, and `u` of the edges alone. `d` has no repeated entries.
SPARSE = """
a @ x, u @ x, a.matmul(x, "mean"), sp.matmul(u, x, "mean"), a.t() @ x, a @ torch.ones(n, 2), a @ x.double()
[utils.spmm(each, x, how) for how in HOW for each in (d, u)], sp.matmul(d, x.round(), "max"), a.spmm(x, "min")
a @ torch.stack([x, -x]), d.matmul(torch.stack([x, x.relu()]), "max"), u.matmul(x[None, None], "mean")
d.coo(), d.csr(), d.csc(), d.t().coo(), u.coo(), u.storage.rowcount(), u.storage.colcount(), a.nnz(), a.sizes()
[each.sum(dim) for each in (a, u) for dim in (0, 1, None)], d.mean(1), d.max(0), d.min(1), d.get_diag()
d.set_diag().coo(), d.fill_diag(3.0).coo(), u.set_diag().coo(), d.set_diag(x[:, 0]).coo(), d.remove_diag().coo()
d.set_diag(k=2).coo(), d.fill_diag(2.0, k=-3).coo(), d.sparse_resize((n + 3, n)).set_diag().coo()
(a * x[:, :1]) @ x, (u * x[:, 0].view(1, -1)) @ x, (a + x[:, :1]) @ x, d.mul_nnz(d.coo()[0] + 1, "coo") @ x
(lambda g: g * g.sum(1).rsqrt().view(-1, 1) * g.sum(1).rsqrt().view(1, -1))(a.set_diag()) @ x
a.coalesce().coo(), u.coalesce().coo(), a.coalesce("max").coo(), a.to_symmetric("mean").coo(), (a + a.t()).coo()
u.fill_value(2.0) @ x, a.set_value(None) @ x, a.detach() @ x, a.clone() @ x, a.double().coo()[:2], a.to(x.device) @ x
u.set_value(torch.arange(u.nnz()).float(), "coo") @ x, d.masked_select_nnz(d.coo()[2] > 0.5, "coo") @ x
S(rowptr=d.csr()[0], col=d.coo()[1], value=d.coo()[2], sparse_sizes=(n, n), is_sorted=True) @ x
S.from_edge_index(e[:, e[0] < 9], w[e[0] < 9]).sizes(), S.from_edge_index(e[:, e[0] < 9], None, (9, n)) @ x
S.from_edge_index(e[:, :0], w[:0], (n, n)).set_diag() @ x, S.from_edge_index(e[:, :0], None, (n, n)) @ x
k @ x, k.matmul(x, "max"), (k * x[:, :1]) @ x, S(row=fixed[1], col=fixed[0], value=w, sparse_sizes=(n, n)) @ x
sp.spmm(e, w, n, n, x), d
(lambda v: (S(row=u.coo()[0], col=u.coo()[1], value=v, sparse_sizes=(n, n)), v.mul_(2))[0] @ x)(w.detach() + 1)
[each.dtype == torch.bfloat16 for g in (a, u) for each in (g @ x.bfloat16(), utils.spmm(g, x.bfloat16(), "mean"))]
(u @ x[:, :1]).relu_(), (u * x[:, :1]).t().set_diag().t() @ x, u.set_value(h, "coo").fill_diag(2.0).coo()
u @ x.detach(), u.set_diag().coo()[1].zero_(), u.set_diag() @ x.detach(), u.coo()[1].fill_(3), u @ x.detach()
d @ x, d.set_value_(d.coo()[2] * 2, "coo").mul_(x[:, :1].detach()) @ x, u @ x, u.fill_value_(3.0) @ x
"""
SPARSE_GATHERING = """
d.to_dense(), (d @ d).coo(), d.to_torch_sparse_coo_tensor().to_dense(), d.is_coalesced(), u.is_symmetric()
S(row=e[1] // 2, col=e[0] // 2) @ x.detach(), d[3:9].coo(), d[:, b.train_mask].coo(), d[torch.tensor([4, 2])].coo()
"""
CLUSTER = """
by_ends(tc.radius_graph(x[:, :3], 1.5, part, max_num_neighbors=99)), by_ends(tc.radius_graph(x, 4.0, None, True, 99))
by_ends(tc.radius_graph(x[:, 0], 0.1, flow="target_to_source")), by_ends(tc.radius(x[:, :2], x[:9, 2:4], 0.7))
by_ends(torch.ops.torch_cluster.radius(x, x + 0.1, *[torch.tensor([0, 9, 9, n])] * 2, 4.0, 99, 1))
"""
EACH = "[m(x, each) for each in (a, u, k)]"
LAYERS = {
    "gcn": (lambda: gnn.GCNConv(F, 4), EACH),
    "gcn improved": (lambda: gnn.GCNConv(F, 4, improved=True, cached=True), "m(x, u)"),
    "gcn without loops": (lambda: gnn.GCNConv(F, 4, add_self_loops=False), EACH),
    "gcn with a message": (lambda: Squared(F, 4), EACH),
    "sage": (lambda: gnn.SAGEConv(F, 4), EACH),
    "sage max": (lambda: gnn.SAGEConv(F, 4, aggr="max"), "m(x.round() + x - x.detach(), a)"),
    "sage bipartite": (lambda: gnn.SAGEConv(F, 4), "m((x, x[:9]), S.from_edge_index(e[:, e[0] < 9], None, (9, n)))"),
    "sage aggregations": (lambda: gnn.SAGEConv(F, 4, aggr=["mean", "var"]), EACH),
    "graph": (lambda: gnn.GraphConv(F, 4, aggr="mean"), EACH),
    "gin": (lambda: gnn.GINConv(nn.Linear(F, 4)), EACH),
    "gine": (lambda: gnn.GINEConv(nn.Linear(F, 4)), "m(x, u.set_value(h, 'coo')), m(x, a, h)"),
    "gat": (lambda: gnn.GATConv(F, 4, 2), EACH),
    "gat weights": (lambda: gnn.GATConv(F, 4, 2), "m(x, u, return_attention_weights=True)"),
    "gatv2": (lambda: gnn.GATv2Conv(F, 4, 2), EACH),
    "transformer": (lambda: gnn.TransformerConv(F, 4, 2), EACH),
    "transformer with features": (lambda: gnn.TransformerConv(F, 4, edge_dim=F), "m(x, u.set_value(h, 'coo'))"),
    "appnp": (lambda: gnn.APPNP(2, 0.1), EACH),
    "gcn2": (lambda: gnn.GCN2Conv(F, 0.1), "m(x, x, a)"),
    "sgc": (lambda: gnn.SGConv(F, 4, 2), EACH),
    "tag": (lambda: gnn.TAGConv(F, 4, 2), EACH),
    "lightgcn": (gnn.LGConv, EACH),
    "cluster": (lambda: gnn.ClusterGCNConv(F, 4), EACH),
    "agnn": (gnn.AGNNConv, EACH),
    "eg": (lambda: gnn.EGConv(F, 8, ["symnorm", "mean", "max"]), "m(x, d)"),
    "gen": (lambda: gnn.GENConv(F, F), "m(x, u)"),
    "edge": (lambda: gnn.EdgeConv(nn.Linear(2 * F, 4)), EACH),
    "rgcn": (lambda: gnn.RGCNConv(F, 4, 3), "m(x, u.set_value(few, 'coo'))"),
    "fast rgcn": (lambda: gnn.FastRGCNConv(F, 4, 3), "m(x, u.set_value(few, 'coo'))"),
    "own layer": (Differences, EACH),
    "message hook": (lambda: with_message_hook(gnn.EdgeConv(nn.Linear(2 * F, 4))), EACH),
    "in a batch": (lambda: gnn.GCNConv(F, 4), "m(x, b.adj_t), b.adj_t @ x, b.adj_t, b.num_edges"),
    "in a batch, without values": (lambda: gnn.GCN(F, 8, 2), "m(x, b.adj_t.set_value(None)), b.to(x.device).adj_t @ x"),
}


class Names(dict):
    """What a case's source may use. Each is made when it is first named."""

    def __init__(self, given, lazy):
        super().__init__(given)
        self._lazy = lazy

    def __missing__(self, name):
        self[name] = eval(self._lazy[name], self)
        return self[name]


MADE = {
    "ts": "imported('torch_scatter')",
    "sp": "imported('torch_sparse')",
    "tc": "imported('torch_cluster')",
    "S": "imported('torch_sparse').SparseTensor",
    "i": "e[1]",
    "few": "e[0] % 3",
    "h": "(lambda h: h + (h.round() - h).detach())(x[e[0]] * w[:, None])",
    "s": "torch.zeros_like(e[0]) + ascending",
    "p": "torch.searchsorted(ascending, torch.arange(n + 1, device=x.device))",
    "part": "torch.zeros_like(b.y) + torch.arange(n, device=x.device) // 20",
    "a": "S(row=e[1], col=e[0], value=w, sparse_sizes=(n, n))",
    "u": "S.from_edge_index(e.flip(0), sparse_sizes=(n, n))",
    "d": "a.coalesce()",
    "k": "S(row=fixed[1], col=fixed[0], sparse_sizes=(n, n))",
}


def by_ends(edge_index):
    edge_index = torch.tensor(edge_index.tolist())
    return edge_index[:, (edge_index[0] * 1000 + edge_index[1]).argsort()]


def opened(value):
    if isinstance(value, tuple | list):
        return [opened(item) for item in value]
    return (value.coo(), value.sizes()) if hasattr(value, "coo") else value


def names_of(module, batch, fixed):
    given = {"m": module, "b": batch, "x": batch.x, "n": len(batch.x), "e": batch.edge_index, "w": batch.edge_weight}
    given |= {"torch": torch, "utils": utils, "imported": importlib.import_module, "by_ends": by_ends}
    given |= {"HOW": ("sum", "mean", "min", "max"), "fixed": fixed}
    return Names(given | {"ascending": None if fixed is None else fixed[1].sort().values}, MADE)


def sample_for(call):
    data = graphs.directed()
    if "adj_t" in call:
        data = T.ToSparseTensor()(data)
    return graphs.sample_of(data, torch.arange(10, 67) % 64, seeds="val_mask")


def check(grid, case):
    build, call = case
    sample = sample_for(call)
    fixed = plain_batch(sample).edge_index
    if "tc." in call:
        importlib.import_module("torch_cluster")
        lower_addons()

    def apply(module, batch):
        return opened(eval(call, names_of(module, batch, fixed)))

    return compare(grid, sample, apply, build, ("x",) if "adj_t" in call else ("x", "edge_weight"))


def check_on_device(grid, case):
    """The add-ons have no code for the simulated device, so the host works out what to expect."""
    build, call = case
    sample = sample_for(call)
    plain = plain_batch(sample)
    grid.memo.next_batch()
    results = []
    for batch, device in ((plain, "cpu"), (sharded_batch(sample, grid), grid.device)):
        torch.manual_seed(0)
        module = (build or nn.Identity)().to(device)
        fixed = None if plain.edge_index is None else plain.edge_index.to(device)
        x = batch.x.requires_grad_()
        with adapted(module):
            outputs = tree_leaves(opened(eval(call, names_of(module, batch, fixed))))
        loss = sum(out.sin().sum() for out in outputs if getattr(out, "requires_grad", False))
        outputs += torch.autograd.grad(loss, x, allow_unused=True) if torch.is_tensor(loss) else []
        results.append([out.cpu() if torch.is_tensor(out) else out for out in made_whole(outputs)])
    assert_close(*results, rtol=1e-3, atol=1e-3, equal_nan=True)  # The sine's slope magnifies the rounding of a sum.
    return dict(grid.run.gathers)


def _of_lines(source):
    return {line: (None, line) for line in source.strip().splitlines()}


SHARDED = _of_lines(SCATTER) | _of_lines(SPARSE) | _of_lines(CLUSTER) | LAYERS
GATHERING = _of_lines(SCATTER_GATHERING) | _of_lines(SPARSE_GATHERING)
CASES = Cases(SHARDED | GATHERING, check)
