"""A row-wise part under `torch.compile` runs compiled on a rank's rows, and any other as written. Both equal torch."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs, simulated_ranks
from support.compiling import Counter, in_a_step
from support.graphs import FEATURES
from support.shards import Cases, compare, make_grid, on_ranks, sharded_batch

pytestmark = pytest.mark.filterwarnings("ignore")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(FEATURES, 8)
        self.last = nn.Linear(8, FEATURES)
        self.norm = nn.LayerNorm(8)
        self.batch_norm = nn.BatchNorm1d(8)
        self.conv = gnn.GCNConv(8, 8)
        self.register_buffer("scale", torch.ones(8))


def mlp(m, x):
    return m.last(F.relu(m.norm(m.first(x)), inplace=True))


def gated(m, x):
    left, right = m.first(x).view(len(x), 2, -1).unbind(1)
    h = torch.cat([left * right.sigmoid(), 1 - x[:, :4]], -1).softmax(-1) / x.size(0)
    h += torch.einsum("ni,oi->no", x, m.first.weight).type_as(x)
    return torch.where(h > 0.1, h, -h).sum(1, keepdim=True), h > 0


def with_views(m, x):
    h = m.first(x)
    return h, h[:, 2:4], x.unsqueeze(-1), m.last(h)[:, :1].squeeze(-1)


def writing_to_its_scale(m, x):
    h = m.first(x) + m.scale
    m.scale += 1
    return h + m.scale


def writing_through_a_view(m, x):
    h = m.first(x)
    h[:, :2].mul_(2)
    return h


def under_no_grad(m, x):
    h = m.first(x)
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def plainly(part, m, b):
    return part(m, b.x)


def then_writes(part, m, b):
    x = b.x * 2
    h, columns, alias, last = part(m, x)
    with torch.no_grad():
        columns.add_(1)
        alias.mul_(3)
    return h.detach(), x.detach(), last.detach()


def with_forces(part, m, b):
    h = b.x.sin()
    energy = part(m, h, h * h).square().sum()
    return energy, torch.autograd.grad(energy, b.x, create_graph=True)


def twice_backward(part, m, b):
    out = part(m, b.x)
    return out, torch.autograd.grad(out.square().sum(), [b.x, m.first.weight], retain_graph=True)


def on_one_row(part, m, b):
    """One rank has a row, and the other none."""
    return part(m, b.x[b.n_id == 3]), part(m, b.x[b.n_id < 3])


def autocast(part, m, b):
    with torch.autocast("cpu", torch.bfloat16):
        return part(m, b.x) > 10


# Each has a part, how a step calls it, and a piece of the cause if it runs as written.
PARTS = {
    "an MLP": (mlp, plainly, None),
    "gates and views": (gated, plainly, None),
    "norms": (lambda m, x: F.rms_norm(F.group_norm(m.batch_norm.eval()(m.first(x)), 2), [8]), plainly, None),
    "views as results": (with_views, plainly, None),
    "writes to its results": (with_views, then_writes, None),
    "a residual in place": (mlp, lambda part, m, b: part(m, b.x).add_(b.x).relu_(), None),
    "a write to a buffer": (writing_to_its_scale, plainly, None),
    "forces": (lambda m, a, b: m.first(a * b).tanh(), with_forces, None),
    "two backward passes": (mlp, twice_backward, None),
    "hardly any rows": (mlp, on_one_row, None),
    "an unused result": (lambda m, x: (m.first(x), m.last(x[:, :1] * m.scale)), lambda *a: plainly(*a)[0], None),
    "rows in the second dim": (mlp, lambda part, m, b: part(m, torch.stack([b.x, -b.x])), None),
    "edges": (mlp, lambda part, m, b: part(m, b.x[b.edge_index[0]]), None),
    "a batch": (lambda m, b: mlp(m, b.x), lambda part, m, b: part(m, b), None),
    "autocast": (mlp, autocast, None),
    "a mean of the rows": (lambda m, x: m.first(x) - m.first(x).mean(0), plainly, "`mean` at "),
    "batch statistics": (lambda m, x: m.batch_norm(m.first(x)).relu(), plainly, "`batch_norm` at "),
    "a graph layer": (lambda m, b: m.conv(m.first(b.x), b.edge_index).relu(), lambda f, m, b: f(m, b), " at "),
    "an ordinary tensor with rows": (lambda m, x: x.exp() * torch.arange(len(x))[:, None], plainly, "`mul` at "),
    "two layouts": (lambda m, a, b: a.exp() + b, lambda f, m, b: f(m, b.x[:9], b.x[9:18]), "in another way"),
    "a write to its argument": (lambda m, x: x.exp() + x.mul_(2), lambda f, m, b: f(m, b.x + 1), "writes to"),
    "a write through a view": (writing_through_a_view, plainly, "writes to"),
    "no_grad": (under_no_grad, plainly, "`no_grad`"),
    "a checkpoint": (mlp, lambda f, m, b: checkpoint(f, m, b.x, use_reentrant=False), "`checkpoint`"),
    "ordinary tensors": (mlp, lambda part, m, b: part(m, b.x.mean(0)), "no sharded tensor"),
}


def check(grid, case, backend="aot_eager"):
    written, step, _ = case
    counter = Counter(backend)
    compiled = torch.compile(written, backend=counter)

    def either(m, b):
        return step(compiled if isinstance(b.x, ShardedTensor) else written, m, b)

    with in_a_step() as causes:
        assert compare(grid, graphs.sample_of(graphs.directed()), either, Layers) == {}
    return causes, counter.graphs


CASES = Cases(PARTS, check)
QUICK = ("an MLP", "forces", "hardly any rows")


@pytest.mark.parametrize("axes", [pytest.param((1, 1, 1), marks=pytest.mark.long), (2, 1, 1)])
@pytest.mark.parametrize("name", PARTS)
def test_values_and_gradients_equal_torch(name, axes):
    [cause], compiled = CASES.result(name, axes, "aot_eager" if name in QUICK else "eager")
    expected = PARTS[name][2]
    if expected is None:
        assert cause is None
        assert compiled == 1 or name == "hardly any rows"
    else:
        assert expected in cause
        assert "test_compiled_parts.py" in cause or "dynamic-code" in cause or name == "ordinary tensors"
        assert compiled == 0


@pytest.mark.long
@pytest.mark.parametrize("name", ["an MLP", "gates and views", "forces", "two backward passes"])
def test_inductor_equals_torch(name):
    assert CASES.result(name, (2, 1, 1), "inductor") == ([None], 1)


@pytest.mark.long
def test_parts_run_compiled_on_the_simulated_device():
    def run():
        from support.simulated_device import DEVICE

        grid = make_grid((2, 1, 1), device=DEVICE)
        return [check(grid, PARTS[name], "eager") for name in ("an MLP", "gates and views", "forces")]

    assert simulated_ranks.run(2, run, triton=False) == [[([None], 1)] * 3] * 2


def test_batches_of_any_size_share_one_graph_and_the_code_runs_once_for_each():
    def run(grid):
        counter = Counter()
        net = nn.Sequential(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, 2))
        seen = []
        net[1].register_forward_hook(lambda layer, args, out: seen.append(out))
        net.compile(backend=counter)
        batches = [sharded_batch(graphs.directed(num_nodes=size), grid) for size in (67, 16, 40)]
        with in_a_step():
            for batch in batches:
                net(batch.x)
        for batch, hidden in zip(batches, seen, strict=True):
            assert_close(made_whole(hidden), net[0](made_whole(batch.x)).relu())
        assert counter.rows == [batch.x.rows.size for batch in batches]
        return counter.graphs

    assert on_ranks((2, 1, 1), run) == [1, 1]


def test_dropout_draws_what_it_draws_uncompiled_on_any_grid():
    def run(grid, is_compiled):
        torch.manual_seed(0)
        counter = Counter()
        net = nn.Sequential(nn.Dropout(0.2), nn.Linear(FEATURES, 8), nn.Dropout(0.5, inplace=True))
        x = sharded_batch(graphs.directed(), grid).x
        with in_a_step():
            out = (torch.compile(net, backend=counter) if is_compiled else net)(x)
        assert counter.graphs == is_compiled
        return made_whole([out, F.dropout(x)])

    assert_close(on_ranks((2, 1, 1), run, True), on_ranks((1, 1, 1), run, False) * 2)


def test_a_number_that_keeps_changing_ends_the_compiling():
    counter = Counter()
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    scaled = torch.compile(lambda x, factor: x * factor, backend=counter)
    with in_a_step() as causes, torch._dynamo.config.patch(recompile_limit=2):
        for factor in range(5):
            assert_close(made_whole(scaled(x, factor)), made_whole(x) * factor)
    assert counter.graphs == 2
    assert "keep changing" in causes[-1]


def test_an_error_is_torchs_own_and_afterwards_the_function_is_as_it_was():
    counter = Counter()
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    product = torch.compile(lambda x, weight: x.relu() @ weight, backend=counter)
    code = product.__code__
    with in_a_step(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        product(x, torch.ones(FEATURES + 1, 2))
    assert product.__code__ is code
    product(torch.ones(3, 2), torch.ones(2, 2))
    assert counter.rows == [3]


def test_the_latest_of_two_open_runs_is_in_charge():
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    part = torch.compile(lambda x: x.relu(), backend=Counter())
    with in_a_step() as outer:
        with in_a_step() as inner:
            part(x)
        assert (outer, inner) == ([], [None])
        part(x)
        assert (outer, inner) == ([None], [None])


def test_a_run_leaves_torchs_classes_as_they_were():
    classes = torch._dynamo.eval_frame.OptimizeContext.__mro__
    before = [vars(kind).get("__call__") for kind in classes]
    with in_a_step():
        pass
    assert [vars(kind).get("__call__") for kind in classes] == before
