"""TorchScript, and other code that passes `__torch_function__` by, keeps a shard's gradient or says that it cannot."""

from typing import NamedTuple

import pytest
import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn

from support import graphs
from support.graphs import FEATURES
from support.shards import Cases, compare, make_grid, sharded_batch
from support.training import HIDDEN, Classifier, assert_same, on_grid, on_plain_lightning

pytestmark = pytest.mark.filterwarnings("ignore")


def swish(h):
    return h * torch.sigmoid(h)


def blend(h):
    return 0.5 * h + 0.25 * h.relu()


def scaled(h, factors):
    return (h * factors).tanh() + h


class Parts(NamedTuple):
    rows: Tensor
    gate: Tensor


def of_containers(parts: Parts, more: dict[str, list[Tensor]]):
    return {"sum": parts.rows * parts.gate.sigmoid() + more["rest"][0]}


def with_adjacency(adj_t, h):
    return torch.sparse.mm(adj_t, h) * h


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.held = torch.zeros(1, FEATURES)

    def forward(self):
        return blend(self.held)


class Subclass(Tensor):
    pass


def mlp():
    return nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.SiLU(), nn.LayerNorm(FEATURES))


def weights():
    return nn.Linear(1, FEATURES)


def thrice(script, call=lambda script, m, b: script(b.x * 2)):
    """TorchScript optimises from the second call on."""
    return lambda m, b: [call(compiled, m, b) for compiled in [script()] * 3]


ROWS = torch.ones(3, FEATURES)
EXACT = {
    "swish": (thrice(lambda: torch.jit.script(swish)), None),
    "blend": (thrice(lambda: torch.jit.script(blend)), None),
    "traced": (thrice(lambda: torch.jit.trace(swish, ROWS)), None),
    "with a weight": (thrice(lambda: torch.jit.script(scaled), lambda f, m, b: f(b.x, factors=m.bias)), weights),
    "containers": (
        thrice(lambda: torch.jit.script(of_containers), lambda f, m, b: f(Parts(b.x, -b.x), {"rest": [b.x * b.x]})),
        None,
    ),
    "scripted module": (lambda m, b: [m(b.x) for _ in range(3)], lambda: torch.jit.script(mlp())),
    "traced module": (lambda m, b: [m(b.x) for _ in range(3)], lambda: torch.jit.trace(mlp(), ROWS)),
    "scripted layer": (
        lambda m, b: [m(b.x, b.edge_index) for _ in range(3)],
        lambda: torch.jit.script(gnn.GCNConv(FEATURES, 4)),
    ),
    "as_tensor": (lambda m, b: torch.as_tensor(b.x * 2, dtype=torch.float64), None),
    "asarray": (lambda m, b: torch.asarray(b.x * 2, dtype=torch.float64, requires_grad=True), None),
    "torch.tensor cuts it off": (lambda m, b: torch.tensor(b.x * 2) * b.x, None),
    "assigned to an ordinary tensor": (lambda m, b: torch.zeros(b.x.shape).copy_(b.x * 2), None),
}
CASES = Cases(EXACT, lambda grid, case: compare(grid, graphs.sample_of(graphs.directed()), *case))


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1)])
@pytest.mark.parametrize("name", EXACT)
def test_values_and_gradients_equal_torch(name, axes):
    assert CASES.result(name, axes) is not None


def test_a_sparse_adjacency_reaches_a_script():
    data = graphs.directed()
    data.adj_t = torch.sparse_coo_tensor(data.pop("edge_index"), data.pop("edge_weight"), (67, 67)).coalesce()
    del data.edge_attr
    step = thrice(lambda: torch.jit.script(with_adjacency), lambda f, m, b: f(b.adj_t, b.x))
    assert compare(make_grid((1, 1, 1)), graphs.sample_of(data), step) == {}


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 1)])
def test_a_scripted_activation_goes_on_learning(grid):
    def build():
        module = Classifier()
        activations = torch.jit.script(swish), torch.jit.trace(blend, torch.ones(2, HIDDEN))
        module.net.first.register_forward_hook(lambda _, __, out: activations[0](out) + activations[1](out))
        return module

    expected = on_plain_lightning(build, graphs.directed(), max_epochs=4)
    assert_same(on_grid(grid, build, graphs.directed(), strategy={"strict": False}, max_epochs=4), expected)


def held_by_a_script(x):
    script = torch.jit.script(Holder())
    script.held = x
    return script()


def past_torch_function(call):
    def route(x):
        with torch._C.DisableTorchFunctionSubclass():
            return call(x)

    return route


@pytest.mark.parametrize(
    "route",
    [
        held_by_a_script,
        lambda x: torch.Tensor(x),
        lambda x: x.as_subclass(Subclass),
        past_torch_function(lambda x: x * torch.ones(FEATURES, requires_grad=True)),
        past_torch_function(lambda x: x.t()),
        past_torch_function(lambda x: torch.zeros(x.shape).add_(x)),
    ],
)
def test_a_route_that_would_lose_the_gradient_is_refused(route):
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x.requires_grad_()
    with pytest.raises(RuntimeError, match=r"test_scripted\.py:\d+, .*would lose its gradient"):
        route(x * 2)


def test_tracing_a_batch_is_refused():
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    with pytest.raises(RuntimeError, match=r"test_scripted\.py:\d+, `torch.jit.trace` records"):
        torch.jit.trace(swish, x)
