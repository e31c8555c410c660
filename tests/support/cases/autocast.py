"""Expressions for `support.mixed_precision`, in the form of `rules`."""

import ast

from support.cases import rules

# What is on CUDA's lists, or is made of such operations. They use only `x` and `p`, so `x` may have any rows.
LISTED = """
x.sum(), x.sum(0), x.sum(1), x.sum(0, dtype=x.dtype), x.nansum(), x.nansum(0), x.mean(0), x.mean(1), x.nanmean(0)
x.norm(), x.norm(1), x.norm(dim=0), x.norm(dim=1), torch.linalg.norm(x), torch.linalg.vector_norm(x, 3, 0)
x.norm(torch.inf, 0), x.norm(0, 0) + x.mean(0), x.norm(dim=0, dtype=torch.float64), F.normalize(x, dim=0), F.normalize(x), x.std(0)
x.softmax(0), x.log_softmax(0), F.softmin(x, 0), x.softmax(0, dtype=x.dtype), x.logsumexp(0), x.logsumexp((0, 1))
x.softmax(1), x.log_softmax(1), F.softmin(x, 1), x.logsumexp(1), torch.special.log_softmax(x, 0), x.max(0)
x.cumsum(1), x.tanh().cumprod(1), x.tanh().prod(1), x.cumsum(0), x.tanh().prod(0), x.renorm(2, 0, 1.0), x.dist(p[0])
x.exp(), x.expm1(), x.cosh(), x.sinh(), x.tanh().tan(), (x.tanh() / 2).acos(), (x.tanh() / 2).erfinv(), F.softplus(x)
(x.abs() + 1).log(), x.abs().log1p(), (x.abs() + 1).rsqrt(), 1 / (x.abs() + 1), x**2, x.square(), 2**x, (x * 1).exp_()
F.layer_norm(x, [11]), F.layer_norm(x, [11], p[0], p[1]).relu() + x, F.rms_norm(x, [11], p[0]), F.group_norm(x, 1)
F.layer_norm(x, x.shape), F.batch_norm(x, None, None, p[0], p[1], True), F.instance_norm(x.t()[None]), x.prelu(p[0])
x @ p.t(), x.t() @ x, x.t() @ x.float(), x[:, 0] @ x, x[:, 0].dot(x[:, 1]), x[:, 0].dot(x[:, 1].float()), x.mv(p[0])
F.linear(x, p, p[:, 0]), F.linear(x.t(), x.t().float(), p[0]), F.linear(p, x, x[:, 0].float()), F.linear(x[:, None], p)
torch.addmm(p[:, 0], x, p.t()), torch.addmm(p[0], x.t(), x), torch.addmv(x[:, 0], x, p[0]), torch.addr(x, x[:, 0], p[0])
(x[:, :5].float() + 1).addmm_(x.float(), p.t()), torch.mm(x.detach().float(), p.detach().t(), out=x.detach()[:, :5].float() * 1)
torch.einsum("nf,cf->nc", x, p), torch.einsum("nf,nf->f", x, x.float()), torch.linalg.vecdot(x, p[0]), x[:, 0].outer(p[0])
torch.addcmul(x, x, p[0]), torch.addcmul(x, x, x), torch.atan2(x, p[0]), torch.cross(x[:, :3], p[:1, :3], 1)
F.bilinear(x, x, p[:, None] * p[:, :, None]), torch.tensordot(x, x, ([0], [0])), F.cosine_similarity(x, p[:1]), torch.cdist(x, p)
x.scatter_add(1, torch.ones_like(x).long(), x.float()), x.float().scatter_add(0, (x[:, :1] > 0).long().expand_as(x), x)
x.index_put((x[:, 0] > 0,), p[0]), torch.cat([x, x.float()], 1), torch.cat([x, p]), torch.stack([x, x.float()]), torch.where(x > 0, x, p[0])
x + p[0], x + p[0, 0], x + x.float(), (x * 1).add_(p[0]), F.gelu(x + p[0]) + x, x * p[0], x * p[0, 0]
F.triplet_margin_with_distance_loss(x, x + 1, -x, distance_function=lambda a, b: (a - b).amax(1), reduction="sum")
F.mse_loss(x, x.flip(1), weight=x.detach().abs()), F.l1_loss(x, x.flip(1), reduction="sum", weight=x.detach().abs())
""".strip().splitlines()


def _parts(source):
    """Each expression of a line by itself, so that one which torch refuses does not hide the others."""
    if " out = " in source:
        return [source]
    expression = ast.parse(source, mode="eval").body
    if isinstance(expression, ast.Tuple):
        return [ast.unparse(part) for part in expression.elts]
    if isinstance(expression, ast.ListComp) and isinstance(expression.elt, ast.Tuple):
        return [ast.unparse(ast.ListComp(part, expression.generators)) for part in expression.elt.elts]
    return [source]


# From a name to the cases of `rules.check`.
CASES = {name: [(part, layer) for part in _parts(source)] for name, (source, layer) in rules.SOURCES.items()}
CASES |= {line: [(part, None) for part in _parts(line)] for line in LISTED}
# Work on gathered rows is deferred by other rules.
CASES |= {f"on edges: {line}": [(f"x = x[e[0]]; out = {part}", None) for part in _parts(line)] for line in LISTED}
