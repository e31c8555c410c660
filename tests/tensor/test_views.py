"""Views share memory, copies do not, and nothing that is cached outlives the values that it came from."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.sampling import GridRank
from lightning_scalegnn.tensor import whole
from support import graphs
from support.graphs import FEATURES
from support.shards import Cases, compare, make_grid, on_ranks, sharded_batch
from support.trainers import trainer_on
from support.training import Classifier

# Each ends with what is compared. `h` is a deferred tensor, and `edges` and `adj_t` are ordinary ones.
PROGRAMS = [
    "h[0][1] = 5.0; out = h.log_softmax(1)",
    "h[::2].contiguous().zero_(); out = h",
    "(t := h.t() * 2).contiguous().zero_(); out = t",
    "h.t()[:, 2:9].t().view(-1)[5:30].zero_(); out = h",
    "h[: len(h)].unsqueeze_(0); out = h",
    "h[:].register_hook(lambda grad: grad * 2); out = h",
    "first, second = h[1], h[:3][1]; first += 1; out = second * 1, h",
    "with torch.no_grad(): h[2].zero_()\nh[0] = b.x[1]; out = h",
    "out = h[b.edge_index.t()]; out.register_hook(lambda grad: grad * 2); out += 1",
    "out = h[:, :2].reshape(-1); out.register_hook(lambda grad: -grad); out *= 2",
    "out = h.view(-1, 1).expand(-1, 7).reshape(7, -1); h *= 2",
    "rows = h[:9]; rows *= 2; out = torch.autograd.grad(rows.square().sum(), h, retain_graph=True)",
    "out = h.detach() @ torch.rand(11, 67); (t := out.t()).data = out * 2; out = t",
    "out = h.logsumexp(0).detach_()",
    "row = h[1]; h *= 2; out = row * 1",
    "h[2].data.zero_(); out = h.detach()",
    "old = h.data; h.data = old + 1; h.data = old; out = h, old",
    "row = h[0].detach(); h.data = h.detach() * 2; out = h, row",
    "new = b.x.detach() * 3; row = new[0]; h.data = new; h.detach().add_(1); out = row * 1, new",
    "m.gcn(h, edges); edges.data = edges.flip(0); out = m.gcn(h, edges)",
    "m.gcn(h, edges); edges.numpy()[0] = 0; out = m.gcn(h, edges)",
    "adj_t @ h; adj_t.values().data.mul_(2); out = adj_t @ h",
    "e = b.edge_index; m.gcn(h, e); e.data = e.flip(0); out = m.gcn(h, e)",
    "e = b.edge_index; m.gcn(h, e); f = e.clone(); e.data = f; m.gcn(h, e); f[0] = 0; out = m.gcn(h, e)",
    "x = b.x.detach() * 1; old = x * 2; x.numpy()[:9] = 0; out = old, m.lin(x)",
    "x = b.x.detach() * 1; a = x.numpy(); a[0] = torch.nan; x *= 2; a[1] += a[2]; out = x[1:] * 1, torch.tensor(a)",
    "x = b.x.detach() * 1; x[3:].t().__array__()[2] = 1; torch.from_dlpack(x[:, 0]).add_(1); out = x",
    "x = b.x.detach() * 1; x.numpy().sum(); x += 1; x += 1; x.__array__('float64')[0] = 0; out = x",
    "e = b.edge_index.clone(); m.gcn(h, e); e.numpy()[0] = 0; out = m.gcn(h, e)",
    "x = b.x.detach() * 1; arrays = [x.numpy() for _ in range(40)][::13]; arrays[0][5] = 1; out = x * 1",
    "x = b.x.detach() * 1; y = torch.ones(x.shape); x.data = y; y[2] = 3; x[4:] *= 2; out = x, y",
    "y = b.x.detach() * 1; x = y[:9] * 1; x.data = y[9:18]; y[10] = 3; x[4:] *= 2; out = x, y",
    "y = b.x.detach()[:11] * 1; x = y * 1; x.data = y.t(); y[10] = 3; x[4:] *= 2; out = x, y",
    "out = h * 2; assert out.grad_fn.name() and out.grad_fn == out.grad_fn and b.x.grad_fn is None",
    "out = []; torch.autograd.graph.register_multi_grad_hook([h], out.extend); h.sum().backward(retain_graph=True)",
    *(
        f"x = b.x.detach() * 1; v = x[:9]; w = v[2]; {middle}; out = torch.autograd.grad(v.sum() + w[0] + x.sum(), x)"
        for middle in ("x.requires_grad_()", "x *= 2; x.requires_grad_()", "v += 1; x.requires_grad = True")
    ),
    "out = checkpoint(m.gcn, b.x.detach(), b.edge_index, use_reentrant=True), h",
    "with torch.no_grad(): v = h[:9]\n"
    "checkpoint(m.gcn.lin, v, use_reentrant=True).sum().backward(); out = m.gcn.lin.weight.grad",
    "rows = [h[i % 5].mul_(1.1) for i in range(40)][::13]; out = h, torch.stack(rows)",
]


def check(grid, program):
    def run(m, b):
        edges = graphs.directed().edge_index
        adj_t = torch.sparse_coo_tensor(edges, torch.ones(edges.size(1)), (b.num_nodes,) * 2).to_sparse_csr()
        names = {"torch": torch, "checkpoint": checkpoint, "m": m, "b": b, "edges": edges, "adj_t": adj_t}
        names["h"] = m.lin(b.x)
        exec(program, names)
        return names["out"]

    def build():
        return nn.ModuleDict({"lin": nn.Linear(FEATURES, FEATURES), "gcn": gnn.GCNConv(FEATURES, 3)})

    compare(grid, graphs.sample_of(graphs.directed()), run, build)


CASES = Cases({program: program for program in PROGRAMS}, check)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1)])
def test_program_equals_torch(program, axes):
    CASES.result(program, axes)  # It raises unless the values and gradients are torch's.


@pytest.mark.parametrize("budget", [None, 12_000])
def test_steps_on_the_whole_graph_share_memory_only_while_nobody_can_tell(budget):
    def steps(grid):
        data = graphs.directed()
        batches = ShardedBatch(graphs.sample_of(data).local_batch(GridRank.of(grid)), grid)
        memories = {batches.data().x.to_local().untyped_storage()._cdata for _ in range(3)}
        kept, unread = batches.data().x.detach(), batches.data()
        batches.data().x.zero_()
        assert_close(whole(kept), data.x)
        kept.fill_(1)
        assert_close(whole(unread.x), data.x)
        assert_close(whole(batches.data().x), data.x)
        return len(memories)

    assert on_ranks((2, 1, 1), steps, budget=budget) == [1, 1]


def test_a_trainer_keeps_no_batch_that_would_cost_a_copy():
    class Noting(Classifier):
        def forward(self, batch):
            self.memories.add(batch.x.to_local().untyped_storage()._cdata)
            return super().forward(batch)

    module = Noting()
    module.memories = set()
    trainer_on((1, 1, 1), max_epochs=3).fit(module, ScaleGNNDataModule(graphs.directed()))
    assert len(module.memories) == 1


def test_a_row_is_saved_and_copied_as_a_plain_tensor():
    row = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x[3]
    for other in (pickle.loads(pickle.dumps(row)), copy.deepcopy(row), row + 0):
        assert type(other) is torch.Tensor
        assert_close(other, graphs.directed().x[3])


def test_rows_that_nobody_holds_are_forgotten():
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    for number in range(200):
        x[number % 67] = number
    assert len(x.mirrors) < 64 and x[0, 0] == 134


def test_an_ordinary_tensor_refuses_sharded_data():
    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    with pytest.raises(RuntimeError, match=r"Use `tensor.data.copy_\(value\)`"):
        torch.zeros(x.shape).data = x


@pytest.mark.parametrize("way", ["register_hook", "register_prehook", "of a module"])
def test_a_hook_that_would_get_one_ranks_rows_is_refused(way):
    x, layer = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x, nn.Linear(FEATURES, 3)
    with pytest.raises(RuntimeError, match=r"test_views.py:\d+.*Use the tensor's own `register_hook`"):
        if way == "of a module":
            layer.register_backward_hook(print)
            layer(x)
        else:
            getattr(layer(x).grad_fn, way)(print)


def test_an_array_that_one_rank_keeps_follows_the_tensor_and_the_others_keep_nothing():
    def run(grid):
        x = sharded_batch(graphs.directed(), grid).x * 1
        arrays = [x.numpy()][: grid.replica.rank]
        x += 1
        x *= 2
        return arrays, sum(link.copy.numel() for link in x.mirrors)

    (_, kept), ([array], _) = on_ranks((2, 1, 1), run)
    assert kept == 0
    assert_close(torch.from_numpy(array), (graphs.directed().x + 1) * 2)


@pytest.mark.parametrize("write", ["x.data.mul_(2)", "x.numpy()[:] = 0", "h.data.sign_()", "layer.weight.data.mul_(2)"])
def test_a_write_that_autograd_cannot_see_leaves_the_gradient_of_the_loss_that_was_computed(write):
    def gradient(x, write):
        torch.manual_seed(0)
        layer = nn.Linear(FEATURES, FEATURES)
        h = layer(layer(x)).tanh()
        loss = h.sum()
        exec(write, {"x": x, "h": h, "layer": layer})
        x.sum()
        return torch.autograd.grad(loss, layer.weight)

    x = sharded_batch(graphs.directed(), make_grid((1, 1, 1))).x
    assert_close(gradient(x * 1, write), gradient(graphs.directed().x, ""), rtol=1e-4, atol=1e-4)
