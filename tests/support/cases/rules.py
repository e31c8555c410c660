"""Operations on sharded tensors against plain torch, values and gradients.

Each case is the source of an expression, or of statements that set `out`. It sees the batch's `x`, `y`, `e`
(`edge_index`), `w` (`edge_weight`), `m` (`train_mask`), the node count `n`, and an ordinary weight `p`.
"""

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
import torch_geometric.utils as utils
import torchmetrics.functional as metrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import graphs
from support.shards import Cases, compare


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x**3 * scale - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return 3 * x**2 * scale * grad - grad.mean(0), (x**3 * grad).sum(0)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divisor):
        ctx.mark_dirty(x.div_(divisor))
        return x

    @staticmethod
    def backward(ctx, grad):
        wants_x, _ = ctx.needs_input_grad
        return grad / 2 if wants_x else None, None


# A registered operator, as torch_scatter's compiled ones are.
OPERATORS = torch.library.Library("tests", "FRAGMENT")
OPERATORS.define("scatter_max(Tensor src, Tensor index, int size) -> Tensor")
OPERATORS.impl("scatter_max", lambda s, i, n: utils.scatter(s, i, 0, n, "max"), "CompositeImplicitAutograd")

SHARDED = """
x * 2 + p[0] - x / (p[1].abs() + 1) + (1 - x) ** 2 + 2**x + (-x).abs() % 3
x + torch.arange(n).view(-1, 1)
x[:, 0] * torch.arange(n) + x[:, :1].squeeze(1)
torch.where(x > 0, x, p[0]), torch.where(m[:, None], x, 0.0), x.masked_fill(~m.view(-1, 1), 1.0)
x.clamp(-p[0].abs(), p[1].abs()), torch.max(x, p[0]), torch.lerp(x, p[0], 0.3), torch.addcmul(x, x, p[0])
x - x[:1], x - x[2], x * x[-1, 3]
x.double(), x.to(torch.float64).float(), y.float(), y.type_as(x), p.to(x), m.long()
x.sum(), x.sum(0), x.sum(1), x.sum((0, 1), keepdim=True), y.sum(), m.sum(), x.sum(axis=0), x.t().sum(0)
x.mean(), x.mean(0), x.mean(-1, keepdim=True), x.masked_fill(x > 1, torch.nan).detach().nanmean(0)
x.var(), x.std(0), x.var(0, unbiased=False), x.std(1), x.var(dim=0, correction=2), torch.std_mean(x, 0), x.std(False)
x.max(), x.min(0), x.max(1), x.amax(0), x.relu().amin(0), x.argmax(0), x.argmin(), x.argmax(-1), y.max(0), m.max()
x.detach().aminmax(dim=0), m.any(), m.all(), (x > 0).any(1), (x > 0).all(0), x.relu().count_nonzero()
x.norm(), x.norm(dim=0), x.norm(p=1, dim=1), torch.linalg.norm(x, dim=0), torch.linalg.vector_norm(x, torch.inf)
x.logsumexp(0), x.softmax(0), F.log_softmax(x, dim=0), x.log_softmax(-1), F.softmin(x, 0), F.normalize(x, dim=0)
x.cumsum(1), x.sort(1), x.topk(3), x.flip(1), x.roll(2, 1), x.prod(1), x.median(1), F.glu(x[:, :10]), x.diff()
F.normalize(x), F.cosine_similarity(x, p[:1]), F.pairwise_distance(x, x.flip(1)), torch.cdist(x, p), torch.cdist(p, x)
x @ p.t(), p @ x.t(), x.t() @ x, x @ p[0], x[:, 0] @ x, torch.ones(3, n) @ x, x[:, 0].dot(x[:, 1])
torch.addmm(p[:, 0], x, p.t(), beta=0.5, alpha=2), F.linear(x, p, p[:, 0]), F.linear(x.t(), torch.ones(2, n))
torch.bmm(x[:, :, None], x[:, None]), x[None] @ p.t().expand(2, -1, -1), torch.outer(x[:, 0], p[0])
torch.einsum("nf,cf->nc", x, p), torch.einsum("nf,ng", x, x), torch.einsum("...f,...f->...", x, x)
torch.einsum("nf,cf->cn", [x, p]), F.bilinear(x, x, p[:, None] * p[:, :, None])
x[:, :10].view(-1, 2, 5), x[:, :10].reshape(n, 5, 2).mean(1), x.flatten(), x.view(-1).view(n, -1), x.unsqueeze(0)
x[:, :10].reshape(-1, 5) @ p[:, :5], x.t().contiguous().t(), x[:, :6].unflatten(1, (2, 3)).permute(1, 0, 2), x.T, x.mT
y.view(-1, 1).squeeze(), y[:, None].expand(-1, 3), y.view(-1, 1).expand_as(x), p[0].expand_as(x), x.repeat(2, 2)
x.repeat_interleave(2, 0), x.repeat_interleave(2, dim=1), F.pad(x, (1, 2)), x.chunk(3, -1), x.split(4), x.unbind(1)
a = x[:, :9].view(n, 3, 3).tanh() + 4 * torch.eye(3).to(x.device); out = a.det(), a.logdet(), torch.linalg.slogdet(a), a.triu(1), (a * 1).tril_(), torch.linalg.matrix_norm(a)
a = x[:, :9].view(n, 3, 3).tanh() + 4 * torch.eye(3).to(x.device); out = a.inverse(), torch.linalg.solve(a, x[:, :3]), torch.linalg.solve(a, a.mT), (a / 9).matrix_exp()
a = x[:, :9].view(n, 3, 3).tanh() + 4 * torch.eye(3).to(x.device); out = torch.linalg.cholesky(a @ a.mT), torch.linalg.eigvalsh(a + a.mT), torch.linalg.svdvals(a), torch.linalg.qr(a)
a = x[:, :9].view(n, 3, 3).tanh() + 4 * torch.eye(3).to(x.device); a.diagonal(dim1=1, dim2=2).mul_(2); out = a, torch.linalg.diagonal(a, offset=1), x.diag_embed(), a.diag_embed(1, 1)
a = torch.eye(2).to(x.device) * x[:, :1, None].exp(); a[n - 1] = 0; out = x * (f"element {n - 1})" in failure(torch.linalg.inv, a))
z = torch.complex(x, x.sin()) * torch.polar(x.exp(), x); out = z.real * z.imag, z.sum(0).abs(), x.real, z[e[0]].imag
torch.fft.irfft(torch.fft.rfft(x) * 2, 11), torch.fft.fft(x, norm="ortho").abs(), torch.fft.ifft(x.t(), 4, 0).real
z = torch.exp(1j * x); out = (z * z.sum(0).conj()).real, (z.t() @ z).imag, (z * z).sum(0).abs()
torch.special.bessel_j0(x.detach()), torch.special.i1(x), torch.searchsorted(torch.arange(3.0), x.detach(), right=True)
torch.atleast_1d(y), torch.atleast_2d(y), torch.atleast_3d(x), F.pad(x, (0, 0, 0, 1)), F.pad(x, (1, 0, 2, 3), value=2.0)
torch.cat([x, x.relu()], 1), torch.cat([x, torch.ones(n, 2)], -1), torch.cat([x, p, x[m]]), torch.hstack([x, x])
torch.stack([x, x * 2]), torch.stack([x, x * 2], -1).max(-1), torch.stack([y, torch.arange(n)], 1), torch.vstack([x, p])
torch.cat([torch.tensor([]), x[:, 0]]), torch.column_stack([y, y]), torch.cat([x[m], x[~m]]) + x
x[m], y[m], x[m] * y[m].view(-1, 1), x[y > 1] * y[y > 1][:, None], x[m, 2], x[m, :3], x[x > 0], x[m][y[m] > 1]
x[torch.arange(n) % 3 == 0], p[0].expand(n, -1)[m], x.t()[:, m], x.masked_select(x > 0), x[y < 0].sum(0)
x[torch.tensor([4, 0, 4, -1])], x[[1, 3]], x[np.array([2, 1])], x[torch.tensor([[0, 1, 5], [2, 3, 3]])], x[[]]
x[:4], x[2:], x[1::2], x[-3:, :2], x[:0], x[3], x[..., 1], x[None, :3], x.narrow(0, 1, 3), x[:, [0, 2]], x[1:] - x[:-1]
x[torch.arange(n), y], x[m, y[m]], x.gather(1, y[:, None]), x[:, torch.arange(11) > 4], p[y], p[y, y], p[:, y]
x[e[0]] * x[e[1]], x[e], x.index_select(0, e[0]), x.index_select(0, torch.tensor([2, 1])), x[y - 3], y[e[0]][:3]
x.gather(0, e[0][:, None].expand(-1, 11)), x[e[0]][w > 0.5][1:], w[y % len(w)], F.embedding(y, p), F.one_hot(y)
m.nonzero(), torch.where(m), (x > 1).nonzero(), x[m.nonzero().view(-1)], y.unique(return_inverse=True, return_counts=True)
y.bincount(), y.bincount(x[:, 0].detach(), minlength=9), torch.equal(x, x + 0), torch.allclose(x, x + 1), 3 in y
[utils.scatter(x[e[0]], e[1], dim_size=n, reduce=r) for r in ("sum", "mean", "max", "min", "mul")]
[utils.scatter(x[e[1]].relu(), e[0], dim_size=n, reduce=r) for r in ("sum", "mean", "max")]
[utils.scatter(x, y, reduce=r) for r in ("sum", "mean", "max")], utils.scatter(x, torch.arange(n) % 3)
torch.zeros(n, 11).index_add(0, e[1], x[e[0]], alpha=2), x.index_add(0, e[0], x[e[1]]), x.index_add(0, torch.tensor([1]), p[:1])
torch.zeros_like(x).scatter(1, y[:, None], 1.0), x.index_fill(0, y, 2.0), x.index_copy(0, torch.tensor([3, 1]), p[:2])
utils.degree(e[0], n), utils.softmax(w, e[1], num_nodes=n), utils.softmax(x[e[0]], e[0], num_nodes=n)
utils.add_self_loops(e, w, 2.0, n), utils.remove_self_loops(e, w), utils.add_remaining_self_loops(e, w, 2.0, n)
utils.add_self_loops(e, x[e[0]], "mean", n), gnn.conv.gcn_conv.gcn_norm(e, w, n), gnn.conv.gcn_conv.gcn_norm(e, None, n)
e.flip(0), torch.cat([e, e.flip(0)], 1), e[:, w > 0.5], e.t(), e.max(), tuple(e), gnn.global_mean_pool(x, None)
x.tolist(), y.numpy().sum(), np.asarray(y).tolist(), len(x[m]), int(m.sum()), x[:1, 0].item()
h = x * 1; h[m] = 0; h[:, 1] = y; h[2] = p[0]; h[1:3] *= 2; h[[0, 4]] = p[:2]; h[h > 1] = 1; out = h
h = x * 1; h[m] = x[m] * 3; h[:, [0, 2]] = x[:, 3:5]; h[y.unique()] += 1; h[torch.arange(n), y] = 7; out = h
h = x.detach() * 1; h[e[1]] = x.detach()[e[0]]; out = h
h = x * 1; h[e[1]] = x[e[0]] * 2; k = x * 1; k[[1, 4, 1]] = x[:3]; out = h, k, x.index_copy(0, e[1], x[e[0]])
h = x * 1; h.add_(p[0]); h += x; h.clamp_(max=2); F.leaky_relu(h, inplace=True); out = h
h = x * 1; h[:3].mul_(2); v = h[1:]; v[1:].add_(1); h[4].zero_(); h[5][1] = 3; out = h, v
h = x * 1; v, row = h[:4], h[1]; h.mul_(2); out = v + 0, row + 0
h = x * 1; h.view(-1).mul_(2); h.t()[0].zero_(); h[:, 1:3].view(-1, 1, 2).add_(1); h.narrow(1, 2, 3).neg_(); out = h
h = x * 1; h[:, :3].contiguous().add_(1); h[:, :3].reshape(-1).add_(1); h.contiguous().mul_(2); out = h
h = x.detach() * 1; h.data.mul_(2); h.detach()[:2].zero_(); torch.add(h, 1, out=h); out = h
h = x * 1; h.unsqueeze_(1); out = h, h.size(), h.sum(1), h.stride()
k = m.clone(); first = x.detach()[k]; k[:2] = True; k[3] = False; out = first, x[k]
i = e.clone(); first = x.detach()[i[0]]; i[0] = i[1]; out = first, x[i[0]]
x.new_zeros(n, 3) + 1, x.new_ones(4), x.new_full((n,), 2.0), w.new_ones(len(w)), torch.full_like(x, 3), x.new_tensor([1])
torch.autograd.grad((x[e[0]] @ p.t()).tanh().sum(), (x, p), create_graph=True)
h = x @ p.t(); h.register_hook(lambda g: g - g.mean(0)); out = h.tanh()
checkpoint(lambda h: (h[e[0]] @ p.t()).relu()[w > 0.3], x * 2, use_reentrant=False)
Cubed.apply(x, p[0]), Reversed.apply(x)
with torch.inference_mode(): out = x[m].sum(0), utils.degree(e[0], n), x[:2] + 1
metrics.accuracy(x[:, :5], y, "multiclass", num_classes=5), metrics.f1_score(x > 0, x > 1, "multilabel", num_labels=11)
metrics.accuracy(x[:, :5], y, "multiclass", num_classes=5, top_k=2), metrics.confusion_matrix(x[:, 0], m, "binary")
metrics.auroc(x.detach()[:, 0], m.long(), "binary"), metrics.average_precision(x.detach()[:, :5], y, "multiclass", num_classes=5)
metrics.mean_squared_error(x, x.relu()), metrics.r2_score(x[:, 0], x[:, 1]), metrics.pearson_corrcoef(x[:, 0], x[:, 1])
h = (p @ x.t()).t() + 1; h[h < 0] = 0; k = (x[:, :6].view(n, 2, 3).mT * 2).contiguous(); k.view(n, -1).zero_(); out = h, k
y == np.arange(n) % 3, torch.cat([torch.tensor([]), y]), torch.where(condition=m)
h = x * 1; a, b = h[0], h[0]; a += 1; b *= 2; torch.relu_(input=h); out = h, a + 0, x[:1].quantile(0.5, dim=1)
Halved.apply(x * 1, 2)
"""
LOSSES = """
F.cross_entropy(x, y, reduction=r), F.nll_loss(x, y, p[0].detach().abs(), ignore_index=1, reduction=r)
F.cross_entropy(x, y, p[0].detach().abs(), label_smoothing=0.2, reduction=r), F.cross_entropy(x, x.flip(1).softmax(1), reduction=r)
F.cross_entropy(x, torch.arange(n) % 4, reduction=r), F.cross_entropy(x[:, :10].reshape(n, 5, 2), torch.stack([y, y], 1), reduction=r)
[loss(reduction=r)(x, x.flip(1).detach()) for loss in (nn.L1Loss, nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss)]
nn.BCELoss(p[0].detach().abs(), reduction=r)(x.sigmoid(), (x > 1).float()), nn.KLDivLoss(reduction=r)(x, x.detach().softmax(1))
nn.BCEWithLogitsLoss(pos_weight=p[0].detach().abs(), reduction=r)(x, (x > 1).float()), nn.KLDivLoss(reduction="batchmean")(x, x.exp())
[loss(reduction=r)(x, x.detach().flip(1).sign()) for loss in (nn.SoftMarginLoss, nn.HingeEmbeddingLoss)]
nn.MarginRankingLoss(0.5, reduction=r)(x[:, 0], x[:, 1], m * 2 - 1), nn.GaussianNLLLoss(reduction=r)(x, x.flip(1), x[:, 0].exp())
[loss(x, x.flip(1), reduction=r, weight=x.detach().abs()) for loss in (F.l1_loss, F.mse_loss, F.huber_loss)], F.l1_loss(x, x * 2, reduction=r, weight=torch.rand(n, 11).to(x))
nn.MultiMarginLoss(reduction=r)(x, y), nn.MultiLabelSoftMarginLoss(reduction=r)(x, (x > 1).float())
nn.MultiLabelMarginLoss(reduction=r)(x, F.pad(y[:, None], (0, 10), value=-1)), nn.CosineEmbeddingLoss(reduction=r)(x, x.relu() + 1, m * 2 - 1)
[loss(reduction=r)(x[e[0]], x[e[1]] + 1, x[e[0]].flip(1)) for loss in (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)]
"""
GATHERED = """
x @ x.t(), x[:, None] - x[None]
x.cumsum(0), x.roll(1, 0), x[:, 0].sort(), x.median(0), x.flip(0)
h = x * 1; h.cumsum_(0); out = h
h = x * 1; h.t().contiguous().view(-1)[::2].zero_(); h.diagonal().zero_(); h.view(11, n)[1].mul_(2); out = h
h = x * 1; v = h.view(11, n); h.mul_(2); out = v + 0
h = torch.zeros(n, 11); h[m] = x[m]; h += x; out = h
utils.to_dense_adj(e, max_num_nodes=n), utils.to_undirected(e, num_nodes=n), list(y)
torch.tensor(y) + 1, torch.tensor(x.detach(), requires_grad=True).requires_grad, torch.as_tensor(x, dtype=torch.float64)
torch.sparse.mm(torch.sparse_coo_tensor(e, w, (n, n)), x)
utils.to_torch_coo_tensor(e, w, (n, n)) @ x
torch.ops.tests.scatter_max(x[e[0]], e[1], n)
f = nn.Tanh(); f.register_full_backward_pre_hook(lambda _, g: (g[0] / g[0].norm(),)); out = f(x)
"""
ACTIVATIONS = [name for name in nn.modules.activation.__all__ if name not in ("MultiheadAttention", "Softmax2d")]
LAYERS = [
    *(f"nn.{name}()" for name in ACTIVATIONS if name not in ("Threshold", "RReLU", "GLU")),
    *(f"nn.{name}(inplace=True)" for name in ("ReLU", "ELU", "SiLU", "Hardswish")),
    "nn.Threshold(0.1, 2)",
    "nn.RReLU().eval()",
    "nn.PReLU(11)",
    "nn.Sequential(nn.Linear(11, 6), nn.GLU())",
    *(f"nn.{name}(11)" for name in ("LayerNorm", "RMSNorm", "BatchNorm1d")),
    "nn.LayerNorm(11, elementwise_affine=False)",
    "nn.BatchNorm1d(11, momentum=None, affine=False)",
    "nn.BatchNorm1d(11).eval()",
    "nn.LazyBatchNorm1d()",
    *(
        f"nn.Sequential(nn.Linear(11, 12), nn.Unflatten(1, (4, 3)), {layer}, nn.Flatten())"
        for layer in (
            "nn.BatchNorm1d(4)",
            "nn.GroupNorm(2, 4)",
            "nn.InstanceNorm1d(4, affine=True, track_running_stats=True)",
            "nn.LocalResponseNorm(2)",
            "nn.Conv1d(4, 2, 2)",
            "nn.MaxPool1d(2)",
        )
    ),
    *(f"gnn.{name}(11)" for name in ("BatchNorm", "LayerNorm", "GraphNorm", "InstanceNorm")),
    'gnn.LayerNorm(11, mode="node")',
    "gnn.InstanceNorm(11, affine=True, track_running_stats=True)",
    "gnn.DiffGroupNorm(11, 3)",
    *(f"gnn.{name}()" for name in ("PairNorm", "GraphSizeNorm", "MeanSubtractionNorm")),
    "nn.GRUCell(11, 4)",
    "gnn.MLP([11, 8, 3])",
]
BY_GRAPH = ["gnn.LayerNorm(11)", "gnn.GraphNorm(11)", "gnn.InstanceNorm(11)", "gnn.PairNorm()", "gnn.GraphSizeNorm()"]

NAMES = {"torch": torch, "np": np, "F": F, "nn": nn, "gnn": gnn, "utils": utils, "metrics": metrics}
NAMES |= {"checkpoint": checkpoint, "Cubed": Cubed, "Reversed": Reversed, "Halved": Halved}
SOURCES = {source: (source, None) for source in (SHARDED + GATHERED).strip().splitlines() if source}
SOURCES |= {source: (f"[({source}) for r in ('mean', 'sum', 'none')]", None) for source in LOSSES.strip().splitlines()}
SOURCES |= {layer: ("layer(x * 1)", layer) for layer in LAYERS}
SOURCES |= {f"{layer} by graph": ("layer(x, m.long())", layer) for layer in BY_GRAPH}


def failure(function, *args):
    try:
        function(*args)
    except torch.linalg.LinAlgError as error:
        return str(error)
    return ""


class Weight(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.randn(5, graphs.FEATURES))


def check(grid, case, graph):
    source, layer = case

    def evaluate(module, batch):
        names = NAMES | {"x": batch.x, "y": batch.y, "e": batch.edge_index, "w": batch.edge_weight, "layer": module}
        names |= {"m": batch.train_mask, "n": batch.num_nodes, "p": getattr(module, "p", None), "failure": failure}
        exec(source if " out = " in source else f"out = {source}", names)
        return names["out"]

    data = getattr(graphs, graph)()
    sample = (
        graphs.sample_of(data, torch.arange(57), seeds="val_mask") if graph == "directed" else graphs.sample_of(data)
    )
    return compare(grid, sample, evaluate, (lambda: eval(layer, NAMES)) if layer else Weight, ("x", "edge_weight"))


CASES = Cases(SOURCES, check)
