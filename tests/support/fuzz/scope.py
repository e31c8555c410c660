"""What a program sees: a batch's tensors, a module's layers and a few helpers."""

from functools import cache, partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils
from torch_geometric.data import Data, HeteroData

# Nodes, edges and features. Equal sizes make a tensor's role ambiguous, and small ones leave ranks without rows.
SHAPES = [(13, 31, 4), (13, 31, 4), (6, 6, 6), (7, 19, 7), (9, 9, 4), (11, 5, 5), (2, 2, 2), (23, 60, 3)]
_NAMES = {"x": "x", "y": "y", "e": "edge_index", "w": "edge_weight", "a": "edge_attr", "m": "train_mask"}
_VARIABLES = {*_NAMES, "u", "g", *(f"v{number}" for number in range(20))}


def graph(shape, is_typed=False, noise=0.0):
    n, e, f = shape
    generator = torch.Generator().manual_seed(n * 1000 + e)
    randn, randperm = partial(torch.randn, generator=generator), partial(torch.randperm, generator=generator)
    edges, mask = randperm(n * n)[:e], torch.zeros(n, dtype=torch.bool)
    mask[randperm(n)[: max(1, n // 3)]] = True
    x, features = (randn(rows, f) * (1 + noise * randn(rows, f)) for rows in (n, e))
    nodes = {"x": x, "y": torch.randint(min(n, f), (n,), generator=generator), "train_mask": mask}
    links = {"edge_index": torch.stack([edges // n, edges % n]), "edge_attr": features}
    links["edge_weight"] = torch.rand(e, generator=generator) + 0.1
    if not is_typed:
        return Data(**nodes, **links)
    others = n if n % 3 == 0 else n // 2 + 2
    pairs = randperm(others * n)[: e + 1]
    between = {"edge_index": torch.stack([pairs // n, pairs % n])}
    return HeteroData({"v": nodes, "u": {"x": randn(others, f)}, ("v", "to", "v"): links, ("u", "to", "v"): between})


def variables_of(batch):
    if isinstance(batch, Data):
        return {variable: batch[name] for variable, name in _NAMES.items()}
    values = batch["v"].to_dict() | batch["v", "to", "v"].to_dict()
    others = {"u": batch["u"].x, "g": batch["u", "to", "v"].edge_index}
    return {variable: values[name] for variable, name in _NAMES.items()} | others


def variables(names):
    return {name: value for name, value in names.items() if name in _VARIABLES}


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda rows, factors, power=2: rows * factors**power)

    @staticmethod
    def setup_context(ctx, inputs, output):
        rows, factors, ctx.power = inputs
        ctx.save_for_backward(rows, factors)

    @staticmethod
    def backward(ctx, grad):
        rows, factors = ctx.saved_tensors
        return grad * factors**ctx.power, (grad * rows).sum(0), None


_SCRIPTS = """
def swish(h):
    return h * torch.sigmoid(h)

def blend(h):
    return 0.5 * h + 0.25 * h.relu()

def affine(h, weight, bias):
    return (h @ weight + bias).tanh()

def summed(parts: List[Tensor], edges):
    return torch.zeros_like(parts[0]).index_add(0, edges[1], parts[0][edges[0]] * parts[1][edges[1]])

def doubled(h):
    return h.mul_(2)

def first(h):
    return h[:2]
"""


@cache
def compiled(f, device):
    """They last for all programs, since TorchScript optimises a function only from its second call on."""
    unit = torch.jit.CompilationUnit(_SCRIPTS)
    names = {function.name: function for function in unit.get_functions()}
    rows = torch.ones(3, f, device=device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(3)
        layers = nn.Sequential(nn.Linear(f, f), nn.SiLU()).to(device).requires_grad_(False)
    names["scripted"] = torch.jit.script(layers)
    names["traced"] = torch.jit.trace(layers, rows)
    names["gated"] = torch.jit.trace(lambda h, gate: h * gate.sigmoid() + h.mean(0), (rows, rows))
    return names


def halve(leaf):
    leaf.grad.clamp_(max=0.5).mul_(0.5)


def inferred(layer, *args):
    with torch.inference_mode():
        out = layer(*args)
    return out.clone()


class Passing(gnn.MessagePassing):
    def forward(self, x, edge_index, edge_attr, message):
        return self.propagate(edge_index, x=x, t=edge_attr, function=message)

    def message(self, x_i, x_j, t, index, function):
        return function(x_i, x_j, t, index)


class Net(nn.Module):
    def __init__(self, n, f):
        super().__init__()
        self.p, self.b, self.q = (nn.Parameter(torch.randn(size) / 2) for size in ((f, f), (f,), (n, f)))
        self.lin, self.emb = nn.Linear(f, f), nn.Embedding(n, f)
        self.ln, self.bn = nn.LayerNorm(f, eps=0.1), nn.BatchNorm1d(f, eps=0.1)
        self.gat, self.sage, self.gc = gnn.GATConv(f, f), gnn.SAGEConv(f, f), gnn.GraphConv(f, f)
        self.gate, self.tr = gnn.GATv2Conv(f, f, edge_dim=f), gnn.TransformerConv(f, f, edge_dim=f)
        self.gine, self.lg, self.gcn = gnn.GINEConv(nn.Identity()), gnn.LGConv(), gnn.GCNConv(f, f)
        self.noisy = gnn.GATConv(f, f, dropout=0.3)
        self.wide, self.top = nn.Linear(3 * f, f), gnn.SimpleConv("max")
        self.own = nn.ModuleList(map(Passing, ["sum", "mean", "max", "min", "var", "softmax", ["sum", "max"]]))
        # Otherwise their means are 0 up to rounding, and torch halves the gradient of a maximum that is exactly 0.
        nn.init.normal_(self.bn.bias)
        nn.init.normal_(self.ln.bias)


@cache
def _first_net(n, f, device):
    torch.manual_seed(0)
    return Net(n, f).to(device)


def new_net(shape, device="cpu"):
    return _copied(_first_net(shape[0], shape[2], device))


def _copied(layer):
    """A deep copy would take longer than a program."""
    new = object.__new__(type(layer))
    vars(new).update(vars(layer), _modules={name: child and _copied(child) for name, child in layer._modules.items()})
    new._buffers = {name: buffer.clone() for name, buffer in layer._buffers.items()}
    new._parameters = {
        name: p if p is None else nn.Parameter(p.detach().clone()) for name, p in layer._parameters.items()
    }
    return new


def scope(net, next_batch):
    n, f = net.q.shape
    names = {"torch": torch, "F": F, "nn": nn, "gnn": gnn, "utils": utils, "checkpoint": checkpoint, "n": n, "f": f}
    names |= {"net": net, "Reverse": Reverse, "Scale": Scale, "halve": halve, "inferred": inferred}
    for name in ("arange", "ones", "tensor", "zeros"):
        names[name] = partial(getattr(torch, name), device=net.q.device)
    names |= dict(net.named_children()) | dict(net.named_parameters(recurse=False))
    names |= compiled(f, net.q.device)
    names["keep"] = lambda tensor: names.update(v19=tensor) or tensor
    # Under the strategy, one rank of a replica alone computes what is looked at.
    names |= {"look_at": lambda tensor: tensor, "finish_step": lambda: None}
    names["fresh"] = lambda: variables_of(next_batch())
    return names | names["fresh"]()
