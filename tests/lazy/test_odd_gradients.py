"""Gradients that have no memory, and writes to the gradient of a tensor that was never stored."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch_geometric.nn import GCNConv

from support import graphs
from support.cases.forces import WIDTH, check, generating, summed
from support.graphs import EDGE_FEATURES, FEATURES
from support.marks import sweep
from support.shards import Cases, make_grid, sharded_batch


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = torch.nn.Linear(FEATURES, WIDTH)
        self.edges = torch.nn.Linear(EDGE_FEATURES, 2 * WIDTH)
        self.conv = GCNConv(FEATURES, WIDTH)


def filtered(m, b):
    """The sums, and two tensors of edges that get taps."""
    sources, targets = b.edge_index
    h = m.nodes(b.x)
    filters = m.edges(b.edge_attr)
    messages = h[sources] * filters[:, :WIDTH]
    return summed(messages * h[targets], targets, h), messages, filters


def rectified(m, b):
    sources, targets = b.edge_index
    return summed((m.nodes(b.x)[sources] + m.edges(b.edge_attr)[:, :WIDTH]).relu(), targets, b.x)


def forces_of_abs(layer):
    """Their gradient at the layer's result is torch's zeros without memory."""
    return lambda m, b: torch.autograd.grad(layer(m, b).abs().sum(), b.x, create_graph=True)


def zeros_as_features(m, b):
    sums, _, _ = filtered(m, b)
    (forces,) = torch.autograd.grad(sums.abs().sum(), b.x, create_graph=True)
    (zeros,) = torch.autograd.grad(forces.sum(), sums)
    sources, targets = b.edge_index
    return summed(zeros[sources] * zeros[targets], targets, zeros)


def between_two_backwards(change):
    def use(m, b):
        sums, *held = filtered(m, b)
        loss = sums.tanh().sum()
        loss.backward(inputs=held, retain_graph=True)
        for tensor in held:
            change(tensor)
        loss.backward(inputs=held)
        return [tensor.grad for tensor in held]

    return use


def large_numbers(m, b):
    sources, targets = b.edge_index
    h = m.nodes(b.x).detach()
    return [summed(h[sources] * h[targets] / scale, targets, h) for scale in (2, 3, 4, 5, 1e39, float("inf"), 2**63)]


USES = {
    "abs of a formula": forces_of_abs(lambda m, b: filtered(m, b)[0]),
    "abs of a rectified sum": forces_of_abs(rectified),
    "abs of a product": forces_of_abs(lambda m, b: m.conv(b.x, b.edge_index)),
    "zeros as features": zeros_as_features,
    "grad read": between_two_backwards(lambda tensor: tensor.grad),
    "grad scaled": between_two_backwards(lambda tensor: tensor.grad.mul_(3)),
    "grad dropped": between_two_backwards(lambda tensor: setattr(tensor, "grad", None)),
    "grad assigned": between_two_backwards(lambda tensor: setattr(tensor, "grad", torch.ones_like(tensor))),
    "large numbers": large_numbers,
}
CASES = Cases({name: (Layers, use) for name, use in USES.items()}, check)


@sweep(CASES, {(1, 1, 1): list(CASES), (2, 1, 1): ["abs of a formula", "grad scaled"]})
@pytest.mark.parametrize("keeps", [True, False])
def test_a_use_equals_torch(grid, name, keeps):
    assert not CASES.result(name, grid, keeps)


@pytest.fixture
def batch():
    with generating():
        yield sharded_batch(graphs.directed(), make_grid((1, 1, 1)))


def test_the_node_of_a_tensor_that_was_not_stored_is_refused(batch):
    sums, messages, _ = filtered(Layers(), batch)
    sums.sum()
    with pytest.raises(RuntimeError, match=r"test_odd_gradients.py.*Pass the tensor itself"):
        get_gradient_edge(messages)


def test_batched_gradients_are_refused(batch):
    layers = Layers()
    totals = filtered(layers, batch)[0].sum(0)

    def gradient(seed, **options):
        return torch.autograd.grad(totals, layers.nodes.bias, seed, retain_graph=True, **options)

    with pytest.raises(RuntimeError, match="in a loop"):
        gradient(torch.eye(WIDTH), is_grads_batched=True)
    with pytest.raises(RuntimeError, match="in a loop"):
        torch.vmap(gradient)(torch.eye(WIDTH))


def test_a_write_to_the_gradient_of_a_tensor_with_selected_rows_lasts():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    h = torch.nn.Linear(graphs.FEATURES, 4)(batch.x)
    loss = h[torch.tensor([3, 5])].sum()
    h.retain_grad()
    assert h.selections
    loss.backward(retain_graph=True)
    h.grad.mul_(3)
    loss.backward()
    assert h.grad.sum() == 4 * 2 * 4
    h.grad = None
    assert h.grad is None
