"""How public projects write their models. Each idiom stays sharded, and gives plain Lightning's values and gradients.

A case is the source of statements that set `out`. It sees `x` `[N, F]`, `series` `[B, N, F]`, the edges' `src` and
`dst`, messages `m` `[E, F]`, and `wide`, which is `dst` repeated along the features.
"""

import collections
import dataclasses
import functools
import types
from typing import NamedTuple
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_geometric.utils import scatter

from lightning_scalegnn.batch import tensors
from lightning_scalegnn.session.batches import is_same_on, made_whole
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.fallback import GatherError
from support import graphs, ranks, simulated_ranks
from support.marks import long, needs_triton
from support.shards import on_ranks, sharded_batch, small_chunks
from support.trainers import trainer_on

B, F, LEAST = 2, 4, 20
FOLDED = "s, d = (torch.cat([end, end + N]) for end in (src, dst)); h = series.flatten(0, 1); "
SHARDED = [
    # A batch folded into the nodes
    FOLDED + "out = torch.zeros_like(h).index_add(0, d, h[s].tanh()).view(B, N, F)",
    FOLDED + "out = scatter(h[s] * h[d], d, 0, B * N, 'mean').unflatten(0, (B, N)) + series",
    FOLDED + "out = zeros(B * N, F).index_add_(0, d, h[s]).reshape(B, N, -1).transpose(0, 1).flatten(1)",
    "offsets = N * torch.arange(B, device=x.device); h = series.view(-1, F); s = (src + offsets[:, None]).view(-1); "
    "d = dst.repeat(B) + offsets.repeat_interleave(E); out = scatter(h[s], d, 0, B * N, 'max').view(B, N, F)",
    "out = series.reshape(-1).view(B * N, F).cumsum(1).view(B, N * F).view(B, N, F)",
    "out = torch.stack([series, -series]).flatten(0, 2).sin().view(2, B * N, F).flatten(0, 1)[3:]",
    "out = x.expand(B, N, F).reshape(B * N, F) + x.repeat(B, 1) + series.transpose(0, 1).reshape(N * B, F)",
    "h = series * 1; v = h.view(-1, F); v[:, 0] = 1; v[5].zero_(); h.mul_(2); out = h + v.view(B, N, F)",
    "out = folded.view(B, N, F) * series",
    "h = folded * 1; v = h.view(B, N, F); v[1].mul_(x); h.add_(1); out = v + h.view(B, N, F)",
    "h = (folded * 1).t(); v = h.unflatten(1, (N, B)); v[0].zero_(); out = h.t() + v.flatten(1).t()",
    # Repeated indices
    "out = zeros(N, F).scatter_reduce_(0, wide, m, 'sum', include_self=False)[src] - m",
    "out = sum(zeros(N, F).scatter_reduce(0, wide, m, how, include_self=own) for how in HOW for own in (True, False))",
    "out = torch.zeros_like(x).scatter_add_(0, dst[:, None].expand(E, F).contiguous(), m) + x.scatter_add(0, wide, m)",
    "out = x.gather(0, wide) * x.gather(0, dst.unsqueeze(1).repeat_interleave(F, 1))",
    "i = dst * 1; w = i[:, None].repeat(1, F); i.zero_(); out = zeros(N, F).scatter_add_(0, w, m) + w.sum() / E",
    "wide.fill_(3); out = zeros(N, F).scatter_add_(0, wide, m)",
    "out = zeros(B, N, F).scatter_add_(1, dst.view(1, E, 1).repeat(B, 1, F), series[:, src])",
    "out = x * zeros(5, F).scatter_reduce_(0, wide % 4, m, 'mean', include_self=False).square().sum(0)",
    # Blanks
    "out = zeros(N, F); out.index_add_(0, dst, m); out.index_add_(0, src, m, alpha=2); out[0] = 1; out.relu_()",
    "out = zeros(N, F); same = [out]; out.scatter_add_(0, wide, m); same[0].mul_(3)",
    "out = torch.full((N, F), -9.0, device=x.device); out.scatter_reduce_(0, wide, m, 'amax')",
    "out = torch.ones(N, F, device=x.device).scatter_reduce_(0, wide, m, 'mean', include_self=False)",
    "out = zeros(N, F); out.index_put_((dst - N,), m, accumulate=True); out = out.index_put((src,), x[0], True)",
    "out = zeros(N, F); out += x; out -= x.sin()",
    "out = zeros(N, 2 * F); out[:, :F] = x; out[:, F:] = x.cos()",
    "out = zeros(N, F); mask = x[:, 0] > 0; out[mask] = x[mask]",
    "out = torch.empty(3, B, N, F, device=x.device).normal_()\nfor t in range(3): out[t] = series * t",
    "out = zeros(N, 3, 3); out[:, 0, 0] = 1; out[:, 1, 2] = x[:, 0]; out = out @ x[:, :3, None]",
    "out = torch.nan * zeros(N, F); out[x[:, 0] > 0] = x[x[:, 0] > 0]; out = out.nan_to_num()",
    "out = zeros(E, F).scatter_(1, dst[:, None] % F, 1.0); out.scatter_add_(1, src[:, None] % F, m[:, :1])",
    "out = checkpoint(lambda h: zeros(N, F).index_add_(0, dst, h[src]) * h, zeros(N, F).index_add_(0, src, m), "
    "use_reentrant=False)",
    "e = zeros(N, F).index_add_(0, dst, m.sin()).square().sum(); "
    "out = torch.autograd.grad(e, x, create_graph=True)[0] if x.requires_grad else x",
]
WHOLE = [
    "whole = zeros(N, F); out = whole[1:]; whole.index_add_(0, dst, m)",
    "out = zeros(N + 1, F); out[1:].index_add_(0, dst, m)",
    "out = zeros(N, F); alias = out.detach(); out.index_add_(0, dst, m); out = out + alias",
    "out = torch.eye(N, F, device=x.device).scatter_reduce_(0, wide, m, 'sum', include_self=False)",
    "out = zeros(N).index_add_(0, dst, m[:, 0]).cumsum(0)",
]
GATHERED = [
    "wide[:, 1] = src; out = zeros(N, F).scatter_add_(0, wide, m)",
    "wide[3, 1] = N - 1; out = x.gather(0, wide)",
]


def graph(num_nodes):
    """Its edges are in no order. They end in the first nodes and in the last, so a rank in between gets none."""
    generator = torch.Generator().manual_seed(num_nodes)
    num_edges = 3 * num_nodes + 1
    dst = torch.randint(num_nodes // 4, (num_edges,), generator=generator)
    dst[5] = num_nodes - 2
    sizes = {"x": (num_nodes, F), "series": (B, num_nodes, F), "folded": (B * num_nodes, F)}
    values = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
    return values | {"src": torch.randint(num_nodes, (num_edges,), generator=generator), "dst": dst}


class Idiom(L.LightningModule):
    def __init__(self, source):
        super().__init__()
        torch.manual_seed(0)
        self.lin = nn.Linear(F, F)
        self.source = source
        self.seen = []
        self.are_split = set()

    def forward(self, batch):
        names = {name: self.lin(value) if value.is_floating_point() else value for name, value in batch.items()}
        names |= {"N": len(batch["x"]), "E": len(batch["src"]), "B": B, "F": F, "HOW": ("sum", "mean", "amin")}
        names |= {"m": names["x"][batch["src"]].tanh(), "wide": batch["dst"][:, None].repeat(1, F), "self": self}
        names |= {"torch": torch, "scatter": scatter, "checkpoint": checkpoint}
        names["zeros"] = lambda *size: torch.zeros(size, device=self.device)
        exec(self.source, names)
        return names["out"]

    def training_step(self, batch):
        out = self(batch)
        self.are_split.add(isinstance(out, ShardedTensor))
        self.seen.append(made_whole(out).detach().cpu())
        return (out + 1).square().mean()

    def validation_step(self, batch):
        self.training_step(batch)

    def on_before_optimizer_step(self, _):
        self.seen.append(self.lin.weight.grad.cpu().clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def fit(module, grid, strategy=None, collate=graph, **options):
    """On two graphs of one size, and then on one of another."""
    trainer = trainer_on(grid, {"shard_tensors": True} | (strategy or {}), max_epochs=1, **options)
    with mock.patch.object(tensors, "MIN_LENGTH", LEAST), small_chunks():
        trainer.fit(
            module, DataLoader([41, 41, 30], None, collate_fn=collate), DataLoader([37], None, collate_fn=collate)
        )
    return module


def assert_as_plain(source, grid, strategy=None, **options):
    module = fit(Idiom(source), grid, {"strict": source not in GATHERED} | (strategy or {}), **options)
    assert_close(module.seen, fit(Idiom(source), None).seen, rtol=1e-4, atol=1e-4)
    assert module.are_split == {source in SHARDED}


@pytest.mark.filterwarnings("ignore:.*has no sharded form")
@pytest.mark.parametrize("source", SHARDED + WHOLE + GATHERED)
@pytest.mark.parametrize("world_size", [*long(1), 3])
def test_idiom_equals_plain_lightning(source, world_size):
    ranks.run(world_size, assert_as_plain, source, (world_size, 1, 1))


@pytest.mark.long
@pytest.mark.parametrize("source", SHARDED + WHOLE)
def test_idiom_under_a_budget(source):
    ranks.run(2, assert_as_plain, source, (2, 1, 1), {"memory_budget": "1MB"})


@pytest.mark.long
@needs_triton
@pytest.mark.parametrize("source", SHARDED + WHOLE)
def test_idiom_on_the_simulated_device(source):
    def check():
        from support.simulated_device import SimulatedAccelerator

        assert_as_plain(source, (2, 1, 1), accelerator=SimulatedAccelerator())

    simulated_ranks.run(2, check, triton=False)


def test_a_blank_over_an_array_stays_ordinary():
    source = "a = zeros(N, F).numpy().copy(); out = torch.from_numpy(a).index_add_(0, dst, m) + float(a.sum())"
    ranks.run(3, assert_as_plain, source, (3, 1, 1))


def test_a_running_sum_is_whole_after_each_step():
    class Summing(Idiom):
        def on_train_batch_end(self, *_):
            assert type(self.sums[0]) is torch.Tensor

    def sums(grid):
        module = Summing("out = x; self.sums[N != 41].index_add_(0, dst, m.detach())[0].sum()")
        module.sums = [torch.zeros(41, F), torch.zeros(37, F)]
        return fit(module, grid).sums

    def check():
        got = sums((3, 1, 1))
        assert {type(tensor) for tensor in got} == {torch.Tensor}
        assert_close(got, sums(None))

    ranks.run(3, check)


def test_a_table_that_outlives_its_steps_is_told_to_gather():
    def check():
        module = Idiom("out = x; self.history[x[:, 0] > 0] = x[x[:, 0] > 0].detach()")
        module.history = torch.eye(41, F)
        with pytest.raises(GatherError, match="__setitem__"):
            fit(module, (1, 1, 1), {"strict": True})
        assert type(module.history) is torch.Tensor

    ranks.run(1, check)


def test_a_kept_blank_keeps_its_gradient():
    class Keeping(Idiom):
        def on_after_backward(self):
            self.seen.append(made_whole(self.kept.grad))

    def seen(grid):
        source = "out = self.kept = zeros(N, F).index_add_(0, dst, m); out.requires_grad and out.retain_grad()"
        return fit(Keeping(source), grid).seen

    ranks.run(3, lambda: assert_close(seen((3, 1, 1)), seen(None)))


def batch_classes():
    """Each is made from a tensor, and has it as `x`."""

    @dataclasses.dataclass(slots=True)
    class Slots:
        given: dataclasses.InitVar[torch.Tensor]
        x: torch.Tensor = dataclasses.field(init=False)
        __unset: int = dataclasses.field(init=False)

        def __post_init__(self, given):
            self.x = given

        def to(self, device):
            self.x = self.x.to(device)

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: torch.Tensor

        def to(self, device):
            return Frozen(self.x.to(device))

    class Named(NamedTuple):
        x: torch.Tensor

    class Nested:
        def __init__(self, x):
            self._parts = collections.UserDict(first=[Named(x), None])
            self.owner = self

        x = property(lambda self: self._parts["first"][0].x)

    class Attributes(dict):
        def __init__(self, items):
            super().__init__(items)
            self.__dict__ = self

    class WithFunctions:
        def __init__(self, x):
            self.x = x
            self.functions = [lambda h: h + 1, self.scaled, functools.partial(self.scaled, 2)]

        def scaled(self, factor):
            return self.x * factor

    class ReadOnly(dict):
        x = property(lambda self: self["x"])

        def __setitem__(self, key, value):
            raise TypeError("It is read-only.")

    mappings = [lambda x: Attributes({"x": x}), lambda x: ReadOnly({"x": x})]
    return [Slots, Frozen, Named, Nested, WithFunctions, *mappings, lambda x: types.SimpleNamespace(x=x)]


def test_a_batch_of_its_own_class_is_split_and_left_as_it_was():
    class Own(Idiom):
        def forward(self, batch):
            assert type(batch) is type(batches[0])
            return self.lin(batch.x)

    def check(make):
        batches[:] = [make(graph(size)["x"]) for size in (41, 30, 37)]
        options = {"collate": lambda size: batches[(41, 30, 37).index(size)]}
        module = fit(Own(""), (1, 1, 1), **options)
        assert module.are_split == {True}
        assert {type(batch.x) for batch in batches} == {torch.Tensor}
        assert_close(module.seen, fit(Own(""), None, **options).seen)

    batches = []
    ranks.run(1, lambda: [check(make) for make in batch_classes()])


def test_ranks_tell_whether_they_have_loaded_the_same_object():
    def check(grid):
        for make in batch_classes()[:5]:
            assert is_same_on(grid.replica, make(torch.ones(3)))
            assert not is_same_on(grid.replica, make(torch.ones(3) * grid.replica.rank))

    on_ranks((3, 1, 1), check)


def test_outputs_are_gathered_alike_whatever_their_order_on_a_rank():
    def check(grid):
        data = graphs.directed()
        x = sharded_batch(data, grid).x
        outputs = [("energy", x), ("forces", -x)][:: -1 if grid.replica.rank else 1]
        assert_close(made_whole(dict(outputs)), {"energy": data.x, "forces": -data.x})

    on_ranks((3, 1, 1), check)
