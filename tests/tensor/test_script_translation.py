"""A script's operators run on the shards, and give what TorchScript gives on whole tensors."""

import enum
import io
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.testing import assert_close

from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.blanks import start_adopting
from lightning_scalegnn.tensor.fallback import GatherError
from lightning_scalegnn.tensor.scripted.translation import translate
from lightning_scalegnn.tensor.scripted.values import DTYPES
from support import graphs, simulated_ranks
from support.graphs import FEATURES
from support.shards import Cases, compare, make_grid, on_ranks, sharded_batch

pytestmark = pytest.mark.filterwarnings("ignore")


class Pair(NamedTuple):
    rows: Tensor
    sizes: tuple[int, int]


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


def total(h, edges):
    return torch.zeros([h.size(0), h.size(1)], dtype=h.dtype).index_add(0, edges[1], h[edges[0]].tanh())


def loops(h, edges):
    other = h * 2
    for step in range(1, 9, 2):
        if step == 3:
            continue
        h, other = other.sin(), h + step
        if step > 4:
            break
    count = 0
    while count < h.size(1) // 2:
        count += 1
        other = other * 0.5
    for _ in range(0):
        h = h * 0
    return h - other


def branches(h, edges, weight: Tensor | None = None, scale: float = 2, mode: Mode = Mode.SUBTRACT):
    if weight is not None:
        return h * weight
    if h.sum() > 1e6:
        raise ValueError("too large")
    if h.dtype == torch.float32 and h.device == edges.device and h.layout == torch.strided and mode != Mode.ADD:
        return torch.sub(h, 1.5, alpha=3) * scale**-1 + 7 // -2 + 7 % -2
    return h


def containers(h, edges):
    parts: list[Tensor] = []
    for piece in h.split([1, h.size(1) - 1], dim=1):
        parts.append(piece.exp())
    parts.insert(0, h.chunk(2, 1)[-1])
    parts += [parts.pop()]
    parts[1] = -parts[1]
    named = {"first": parts[0]}
    named["all"] = torch.cat(parts[::-1], -1)
    shape = list(h.shape[:-1]) + [-1, 1]  # noqa: RUF005
    for name, value in named.items():
        if name in ["all"]:
            named[name] = value.reshape(shape)
    pair = Pair(named.get("none", h), (len(named), max(h.shape)))
    return named, pair.rows * pair.sizes[0], pair


def indexing(h, edges):
    out = h.clone()
    out[:, 1:3] = h[..., :2] * 3
    out[:, 0] += 1
    out[h[:, 0] > 0] = 0.5
    return out, h[:, None, -1], h[edges[0]][:, ::2], edges[:, edges[0] != edges[1]], h[:, torch.tensor([2, 0])]


def in_place(h, edges):
    h = h * 2
    alias = h[:]
    alias.mul_(3).clamp_(min=-1.0)
    F.leaky_relu(h, 0.2, inplace=True)
    return h


def functions(h, edges):
    outs = [
        F.silu(h),
        F.elu(h, 0.5),
        F.gelu(h, approximate="tanh"),
        F.softplus(h, 2.0),
        F.logsigmoid(h),
        1 - h,
        2 / (h.abs() + 1),
    ]
    outs += [F.normalize(h, dim=-1), h.norm(p=1, dim=1, keepdim=True), F.pad(h, [1, 0], value=2.0), h.softmax(-1)]
    outs += [h.to(torch.float64), h.double().to(h), h.max(1)[0], h.var(0), h.mean([0, 1]), torch.where(h > 0, h, 0.1)]
    outs += [torch.einsum("ni,nj->nij", h, h), F.mse_loss(h, h * h), F.cross_entropy(h, h.argmax(1)), h.T, 2**h]
    outs.append(torch.cdist(h, torch.ones(2, h.size(1))))
    values, counts = torch.unique(edges[0], return_counts=True)
    return outs, values, counts


def forces(h, edges):
    energy = (h[edges[0]] - h[edges[1]]).square().sum(-1).cos().sum()
    force = torch.autograd.grad([energy], [h], create_graph=True)[0]
    assert force is not None
    with torch.no_grad():
        scale = h.abs().max()
    return force / scale


def with_matrix(h, adj_t):
    return (adj_t @ h) / adj_t.size(0) if adj_t.layout != torch.strided else h


@torch.jit.ignore
def in_python(h: Tensor) -> Tensor:
    return h.tanh()


def calls_python(h, edges):
    return in_python(h * 2) + h


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES), nn.LayerNorm(FEATURES)])
        self.table = nn.Embedding(2, FEATURES, padding_idx=0)
        self.calls = 0
        self.widths = [1, 2]

    def forward(self, h, edges):
        self.calls += 1
        for layer in self.layers:
            h = layer(h).relu() * self.calls
        return h[:, : self.widths[1]] + self.table((h[:, 0] > 0).long())[:, :2]


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [0]

    def forward(self, h, edges):
        self.seen.append(1)
        return h * len(self.seen)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(1)

    def forward(self, h):
        self.hidden = h.tanh()

    @torch.jit.export
    def penalty(self):
        none: list[int] = []
        return self.hidden.square().mean(), torch.tensor(none)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.TransformerConv(FEATURES, 4, heads=2)

    def forward(self, h, edges):
        return self.conv(h, edges)


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(FEATURES, 4)

    def forward(self, h, edges):
        h = torch.mul(0.5, self.lin(h)).view(h.size(0), 2, -1)[:, 1:].to(torch.float64)
        return h.new_zeros(h.shape).index_add_(0, edges[1], 1 - h[edges[0]]) / h.size(0), edges * 0.5


def loaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


def traced():
    return torch.jit.trace(Traced(), (torch.ones(3, FEATURES), torch.zeros(2, 5, dtype=torch.long)))


def twice(m, b):
    return [m(b.x, b.edge_index) for _ in range(2)]


def of_function(function):
    return lambda m, b: twice(torch.jit.script(function), b), None


def of_module(build):
    return twice, lambda: torch.jit.script(build())


FUNCTIONS = (total, loops, branches, containers, indexing, in_place, functions, forces, calls_python)
SHARDED = {
    **{function.__name__: of_function(function) for function in FUNCTIONS},
    "keywords": (lambda m, b: torch.jit.script(branches)(b.x, scale=4, edges=b.edge_index), None),
    "attributes": of_module(Counting),
    "a kept tensor": (lambda m, b: [m(b.x), m.penalty()], lambda: torch.jit.script(Keeping())),
    "loaded": (twice, lambda: loaded(torch.jit.script(Counting()))),
    "traced": (twice, traced),
    "traced and loaded": (twice, lambda: loaded(traced())),
    "GCNConv": of_module(lambda: gnn.GCNConv(FEATURES, 4)),
    "SAGEConv": of_module(lambda: gnn.SAGEConv(FEATURES, 4)),
    "TransformerConv": of_module(Attending),
}
GATHERED = {"a list of the module's": of_module(Collecting)}
CASES = Cases(SHARDED | GATHERED, lambda grid, case: compare(grid, graphs.sample_of(graphs.directed()), *case))


@pytest.mark.parametrize("axes", [pytest.param((1, 1, 1), marks=pytest.mark.long), (2, 1, 1)])
@pytest.mark.parametrize("name", SHARDED)
def test_a_script_stays_sharded(name, axes):
    assert CASES.result(name, axes) == {}


def test_what_has_no_translation_gathers():
    assert list(CASES.result("a list of the module's", (2, 1, 1))) == ["forward"]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_script_takes_a_sparse_matrix(layout):
    data = graphs.directed()
    adj_t = torch.sparse_coo_tensor(data.pop("edge_index"), data.pop("edge_weight"), (67, 67)).coalesce()
    data.adj_t = adj_t.to_sparse(layout=layout)
    del data.edge_attr
    script = torch.jit.script(with_matrix)
    assert compare(make_grid((1, 1, 1)), graphs.sample_of(data), lambda m, b: script(b.x, b.adj_t)) == {}


def test_dropout_draws_what_it_draws_in_python():
    def run(grid, wrap):
        torch.manual_seed(0)
        return made_whole(wrap(nn.Dropout())(sharded_batch(graphs.directed(), grid).x))

    assert_close(on_ranks((2, 1, 1), run, torch.jit.script), on_ranks((1, 1, 1), run, lambda layer: layer) * 2)


@pytest.mark.long
def test_scripts_run_on_the_simulated_device():
    def run():
        from support.simulated_device import DEVICE

        grid = make_grid((2, 1, 1), device=DEVICE)
        sample = graphs.sample_of(graphs.directed())
        return [compare(grid, sample, *SHARDED[name]) for name in ("branches", "forces", "attributes", "GCNConv")]

    assert simulated_ranks.run(2, run, triton=False) == [[{}] * 4] * 2


def total_in_place(h, edges):
    out = torch.zeros(h.shape)
    out.index_add_(0, edges[1], h[edges[0]].tanh())
    return out


@pytest.mark.parametrize("function", [total, total_in_place])
def test_a_sum_into_zeros_is_sharded(function):
    def run(grid):
        batch = sharded_batch(graphs.directed(), grid)
        start_adopting(grid.run)  # as a Trainer's step does
        out = torch.jit.script(function)(batch.x, batch.edge_index)
        assert isinstance(out, ShardedTensor)
        assert_close(made_whole(out), function(*made_whole([batch.x, batch.edge_index])))

    on_ranks((2, 1, 1), run, strict=True)


def strict_batch():
    return sharded_batch(graphs.directed(), make_grid((1, 1, 1), strict=True))


def running_sum(h):
    return h.relu().cumsum(0)


def test_a_gather_names_the_operator_and_the_users_line():
    with pytest.raises(GatherError, match=r"`cumsum` at \S+test_script_translation\.py:\d+ .*script `running_sum`"):
        torch.jit.script(running_sum)(strict_batch().x)


def test_a_script_without_a_translation_says_why_before_it_runs():
    script, batch = torch.jit.script(Collecting()), strict_batch()
    with pytest.raises(GatherError, match=r"`Collecting.forward`, because it changes a `List\[int\]`"):
        script(batch.x, batch.edge_index)
    assert script.seen == [0]


def test_a_script_raises_its_own_exception():
    batch = strict_batch()
    with pytest.raises(torch.jit.Error, match="ValueError: too large"):
        torch.jit.script(branches)(batch.x + 1e6, batch.edge_index)


def extends(parts: list[Tensor]):
    parts.append(parts[0])
    return len(parts)


def test_the_callers_list_is_left_alone():
    parts = [strict_batch().x]
    assert torch.jit.script(extends)(parts) == 2
    assert len(parts) == 1


SEEN = []


@torch.jit.ignore
def count_alive(h: Tensor) -> int:
    SEEN.append(weakref.ref(h))
    return sum(seen() is not None for seen in SEEN)


def drops(h, passes: int):
    h = h + 1
    counts = [count_alive(h)]
    for _ in range(passes):
        h = h + 1
        counts.append(count_alive(h))
    if passes > 0:
        h = h + 1
        counts.append(count_alive(h))
    return counts


def test_a_value_is_dropped_after_its_last_use():
    assert translate(torch.jit.script(drops).inlined_graph)(torch.ones(1), 2) == [1, 1, 1, 1]


def test_dtypes_have_torchscripts_numbers():
    for number, dtype in DTYPES.items():
        assert torch.ops.prim.dtype(torch.empty(0, dtype=torch.uint8).view(dtype)) in (number, dtype)
