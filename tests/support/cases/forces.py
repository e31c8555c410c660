"""Models of atoms as public projects write them: products on edges, tensors in variables, and second derivatives."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from support import graphs
from support.graphs import EDGE_FEATURES, FEATURES
from support.shards import Cases, compare

WIDTH = 20


def summed(messages, index, like):
    return messages.new_zeros(len(like), *messages.shape[1:]).index_add(0, index, messages)


class Model(nn.Module):
    """`kept` has the tensors of edges whose gradients a test may ask for afterwards."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(FEATURES, WIDTH)
        self.kept = []


class Filters(Model):
    """As PaiNN: one layer makes the filters of all interactions, and everything has a name."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Linear(EDGE_FEATURES, 6 * WIDTH)
        self.context = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, i, j, a):
        direction = x[:, :3][j] - x[:, :3][i] + a
        filters = self.filters(direction.tanh()[:, None]) * direction.square().sum(1)[:, None, None].neg().exp()
        q = self.first(x)[:, None]
        mu = x[:, :3, None] * q
        self.kept = [filters]
        for own in filters.split(3 * WIDTH, -1):
            neighbour = self.context(q)[j]
            messages = own * neighbour
            scalar, along, across = messages.split(WIDTH, -1)
            vector = along * direction[..., None] + across * mu[j]
            q = q + summed(scalar, i, q).tanh()
            mu = mu + summed(vector, i, q).tanh()
            self.kept += [own, neighbour, messages, along, vector]
        return q.sum() + mu.square().sum()


class TensorProduct(Model):
    """As NequIP, with the calls that e3nn generates."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(EDGE_FEATURES, WIDTH) / 2)
        self.last = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH) / 4)
        self.coefficients = nn.Parameter(torch.randn(3, 3, 3))

    def forward(self, x, i, j, a):
        harmonics = F.normalize(x[:, :3][j] - x[:, :3][i] + a, dim=-1)
        h = (self.first(x)[:, :, None] * x[:, None, 3:6]).flatten(1)
        weights = torch.mm(F.silu(torch.mm(harmonics * a, self.hidden)), self.last)
        vectors = h[j].reshape(-1, WIDTH, 3)
        dots = torch.einsum("ecm,em->ec", vectors, 0.577 * harmonics) * weights[:, :WIDTH]
        coupled = torch.tensordot(harmonics, self.coefficients, dims=((1,), (1,)))
        scaled = torch.einsum("ecm,ec->ecm", vectors, weights[:, WIDTH:])
        messages = torch.cat([dots, torch.einsum("emk,ecm->eck", coupled, scaled).flatten(1)], 1)
        self.kept = [weights, vectors, scaled, messages]
        return summed(messages.to(x.dtype), i, x).tanh().sum()


class Joined(Model):
    """As EGNN: a dense layer on both ends."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH + EDGE_FEATURES, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, i, j, a):
        h = self.first(x)
        neighbour = h[j]
        both = torch.cat([h[i], neighbour, a], 1)
        self.kept = [neighbour, both]
        return summed(self.mlp(both) * a[:, :1], i, x).tanh().sum()


class Gated(Model):
    """It adds to the nodes' own rows, scales by the batch's size, and has one end without a gradient."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.unused = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, i, j, a):
        h = self.first(x)
        with torch.no_grad():
            constant = self.unused(h)[j] * h[i]
        gate = 2 * torch.sigmoid(h[i] + h[j] + self.scale)
        messages = gate * h[j] * self.scale / len(x) + constant * (h[i] * gate).sum(1, keepdim=True) / (
            2 + a[:, :1] ** 2
        )
        self.kept = [gate, messages]
        return h.index_add(0, i, messages).tanh().sum()


def energy(m, b):
    sources, targets = b.edge_index
    return m(b.x, targets, sources, b.edge_attr)


def energy_at_the_sources(m, b):
    """On several ranks the edges are with their targets, so these sums travel."""
    return m(b.x, *b.edge_index, b.edge_attr)


def forces(m, b, energy=energy):
    total = energy(m, b)
    return total, torch.autograd.grad(total, [b.x, b.edge_attr], create_graph=True)


def third_derivatives(m, b):
    _, (first, _) = forces(m, b)
    return torch.autograd.grad(first.tanh().sum(), b.x, create_graph=True)


def gradients_of_variables(m, b):
    return torch.autograd.grad(energy(m, b), m.kept, create_graph=True), m.kept


def retained_afterwards(m, b):
    total, (first, _) = forces(m, b)
    for tensor in m.kept:
        tensor.retain_grad()
    (total + first.square().sum()).backward(inputs=[b.x, *m.kept], retain_graph=True)
    return [tensor.grad for tensor in m.kept]


def without_gradients(m, b):
    with torch.no_grad():
        return energy(m, b)


USES = {
    "energy": energy,
    "forces": forces,
    "forces at the sources": lambda m, b: forces(m, b, energy_at_the_sources),
    "forces alone": lambda m, b: forces(m, b)[1][0],
    "third derivatives": third_derivatives,
    "gradients of variables": gradients_of_variables,
    "retained afterwards": retained_afterwards,
    "without gradients": without_gradients,
}
MODELS = {model.__name__: model for model in (Filters, TensorProduct, Joined, Gated)}


@contextmanager
def generating():
    """The tests' graphs then get generated kernels."""
    with (
        mock.patch("scalegnn_kernels.formulas.LEAST_VALUES", 1),
        mock.patch("scalegnn_kernels.formulas.elementwise.LEAST_VALUES", 1),
    ):
        yield


def check(grid, case, keeps=True, data=None):
    """`keeps`: whether programs may do without chunks, as they do for forces on a graph that fits."""
    model, use = case
    sample = graphs.sample_of(data or graphs.directed(30, 150))
    with generating():
        return compare(
            grid, sample, use, model, ("x", "edge_attr"), chunks={"cpu": 16384, "device": 16384, "keeps": keeps}
        )


CASES = Cases({f"{name}, {use}": (MODELS[name], USES[use]) for name in MODELS for use in USES}, check)
