"""`shard_tensors=True`: batches of plain tensors, on a graph in buffers, give plain Lightning's numbers."""

import math
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter

from lightning_scalegnn.batch import tensors
from lightning_scalegnn.tensor import ShardedTensor
from support import ranks, simulated_ranks
from support.marks import long, needs_triton
from support.shards import small_chunks
from support.trainers import trainer_on
from support.training import assert_same

GRID, MESH, WIDTH, LEAST = 61, 25, 6, 20


def mlp(inputs, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(inplace=True), nn.Linear(WIDTH, outputs))


def ring(count):
    nodes = torch.arange(count)
    return torch.cat([torch.stack([(nodes + step) % count, nodes]) for step in (1, -1, 2)], 1)


class Weather(L.LightningModule):
    """From a grid to a coarser mesh, which has no tensor of its own, and back. `meddle` runs before each step."""

    def __init__(self, meddle=None, order=None, recomputes=False):
        super().__init__()
        points, mesh = torch.arange(GRID), torch.arange(MESH) if order is None else order
        near = mesh[points * MESH // GRID]
        self.register_buffer("down", torch.stack([points.repeat(2), torch.cat([near, near.roll(1)])]))
        self.register_buffer("up_receivers", points.repeat(3))
        self.register_buffer("up_senders", torch.cat([near, near.roll(-1), near.roll(2)]))
        self.register_buffer("edge_index", mesh[ring(MESH)])
        self.register_buffer("lengths", torch.rand(3 * MESH, 2), persistent=False)
        self.register_buffer("height", torch.rand(GRID, 1))
        self.encode, self.of_edges, self.process, self.decode = mlp(4), mlp(2), mlp(3 * WIDTH), mlp(2 * WIDTH, 3)
        self.conv, self.meddle, self.recomputes, self.losses = gnn.GCNConv(WIDTH, WIDTH), meddle, recomputes, []

    def on_mesh(self, h):
        (senders, receivers), e = self.edge_index, self.of_edges(self.lengths).expand(len(h), -1, -1)
        messages = self.process(torch.cat([e, h[:, senders], h[:, receivers]], -1))
        return self.conv(h + torch.zeros_like(h).index_add_(1, receivers, messages), self.edge_index)

    def forward(self, state):
        grid = self.encode(torch.cat([state, self.height.expand(len(state), -1, -1)], -1))
        h = scatter(grid[:, self.down[0]], self.down[1], 1, MESH, "mean")
        h = checkpoint(self.on_mesh, h, use_reentrant=False) if self.recomputes else self.on_mesh(h)
        ends = h.index_select(1, self.up_senders), grid[:, self.up_receivers]
        return state + scatter(self.decode(torch.cat(ends, -1)), self.up_receivers, -2, GRID)

    def on_train_batch_start(self, *_):
        if self.meddle is not None and self.meddle.__name__ == "between_steps":
            self.meddle(self)

    def training_step(self, batch):
        if self.meddle is not None and self.meddle.__name__ != "between_steps":
            self.meddle(self)
        loss = F.mse_loss(self(self(batch["state"])), batch["later"])
        self.losses.append(loss.item())
        return loss

    def predict_step(self, batch):
        return self(batch["state"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def between_steps(module):
    module.height.data.mul_(0.5)
    module.edge_index[0, 3] += 1


def write(module):
    module.height.add_(0.3)
    module.edge_index[0].clamp_(max=MESH - 2 - module.global_step)
    module.losses.append(module.state_dict()["height"].numpy().sum().item())


def write_through_a_view(module):
    vars(module).setdefault("view", module.state_dict()["height"][:9]).mul_(2)


def assign(module):
    module.height = module.height.sin() + 1


def assign_data(module):
    module.height.data = module.height.sin() + 1


def transpose(module):
    module.square.add_(module.height).t_()


def differentiate(module):
    if module.height.grad is not None:
        module.losses.append(module.height.grad.sum().item())
    module.height.requires_grad_()


def with_more(meddle=None):
    module = Weather(meddle)
    module.register_buffer("square", torch.rand(GRID, GRID))
    module.register_buffer("hashes", torch.full((2 * GRID + 1,), 2**63 - 1))
    module.scripted = torch.jit.script(nn.Tanh())
    return module


class Carrying(L.LightningModule):
    """It has no buffer until a step assigns one."""

    def __init__(self):
        super().__init__()
        self.linear, self.losses = nn.Linear(3, 3), []
        self.register_buffer("last", None)

    def training_step(self, batch):
        self.last = batch["state"] + 1
        return self.linear(self.last).square().mean()

    def predict_step(self, batch):
        return self.linear(batch["state"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Square(Weather):
    """A dense matrix has two dims of equal length."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.rand(GRID, GRID) / GRID)

    def forward(self, state):
        return super().forward(state) + (self.mixing * state[:, :, :1]).sum(1)[..., None]


MODULES = {
    "plain": Weather,
    "checkpointed": lambda: Weather(recomputes=True),
    "in no order": lambda: Weather(order=torch.randperm(MESH)),
    "two dims of equal length": Square,
    **{f.__name__: lambda f=f: Weather(f) for f in (between_steps, write, write_through_a_view, assign)},
    **{f.__name__: lambda f=f: with_more(f) for f in (assign_data, transpose, differentiate)},
    "a first buffer": Carrying,
}


def batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return [{name: torch.randn(2, GRID, 3, generator=generator) for name in ("state", "later")} for _ in range(count)]


def outcome(name, grid, strategy=None, **options):
    torch.manual_seed(0)
    module, strategy = MODULES[name](), {"shard_tensors": True} | (strategy or {})
    trainer, loader = trainer_on(grid, strategy, max_epochs=1, **options), torch.utils.data.DataLoader(batches(), None)
    with mock.patch.object(tensors, "MIN_LENGTH", LEAST), small_chunks(1024):
        trainer.fit(module, loader)
        predictions = trainer.predict(module, loader)
    assert not any(isinstance(buffer, ShardedTensor) for buffer in module.buffers())
    return {"losses": module.losses, "state": module.state_dict(), "predictions": predictions}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("grid", [(2, 1, 1), *long((1, 1, 1), (1, 3, 1))])
def test_results_are_plain_lightnings(name, grid):
    strategy = {"strict": name not in ("two dims of equal length", "transpose")}
    assert_same(ranks.run(math.prod(grid), outcome, name, grid, strategy), ranks.run(1, outcome, name, None)[0])


def test_a_budget_changes_no_result():
    got = ranks.run(2, outcome, "plain", (2, 1, 1), {"memory_budget": 40_000})
    assert_same(got, ranks.run(1, outcome, "plain", None)[0])


class Ring(L.LightningModule):
    def __init__(self, order):
        super().__init__()
        self.register_buffer("edge_index", order[ring(len(order))])
        self.conv, self.rows, self.sent = gnn.EdgeConv(mlp(2 * 32, 32), "mean"), [], []

    def training_step(self, state):
        self.rows.append((state.to_local().size(1), self.edge_index.to_local().size(1)))
        self.sent.append(sum(state.rows.grid.world.ledger.bytes_sent.values()))
        return self.conv(self.conv(state, self.edge_index), self.edge_index).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def on_a_ring(order, **options):
    module = Ring(order)
    loader = torch.utils.data.DataLoader([torch.ones(2, len(order), 32)] * 3, None)
    trainer_on((2, 1, 1), {"shard_tensors": True}, max_epochs=1, **options).fit(module, loader)
    return module.rows[-1], module.sent[2] - module.sent[1]


def test_each_rank_has_its_share_and_a_mesh_in_order_sends_only_its_halo():
    shuffled = torch.randperm(2400, generator=torch.Generator().manual_seed(0))
    (rows, sent), (_, sent_shuffled) = (ranks.run(2, on_a_ring, order)[0] for order in (torch.arange(2400), shuffled))
    assert rows == (1200, 3600)
    assert sent < sent_shuffled / 10


def test_the_warning_of_a_whole_batch_names_the_option():
    def warned(shard_tensors):
        trainer = trainer_on((2, 1, 1), {"shard_tensors": shard_tensors}, max_steps=1)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(Weather(), torch.utils.data.DataLoader(batches(1), None))
        return " ".join(str(warning.message) for warning in caught)

    assert "`shard_tensors=True`" in ranks.run(2, warned, False)[0]
    assert "no tensor or buffer has a dim of 2,048" in ranks.run(2, warned, True)[0]


@needs_triton
def test_the_simulated_device_gives_the_same_results():
    def run():
        from support.simulated_device import SimulatedAccelerator

        with small_chunks(device=1024):
            got = outcome("plain", (1, 1, 1), accelerator=SimulatedAccelerator())
        return got | {"predictions": [rows.cpu() for rows in got["predictions"]]}

    assert_same(simulated_ranks.run(1, run, triton=False), ranks.run(1, outcome, "plain", None)[0])


@needs_triton
def test_after_its_first_a_step_on_the_simulated_device_waits_for_nothing():
    class Quiet(Weather):
        def training_step(self, batch):
            return F.mse_loss(self(batch["state"]), batch["later"])

    def run():
        from support.simulated_device import COUNTS, SimulatedAccelerator

        counts = []
        note = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: counts.append(COUNTS["waits"]))
        options = {"accelerator": SimulatedAccelerator(), "callbacks": note, "max_epochs": 1}
        loader = torch.utils.data.DataLoader(batches(), None)
        with mock.patch.object(tensors, "MIN_LENGTH", LEAST), small_chunks(device=1024):
            trainer_on((1, 1, 1), {"shard_tensors": True}, **options).fit(Quiet(), loader)
        return counts

    [(first, *later)] = simulated_ranks.run(1, run, triton=False)
    assert first > 0 and later == [first] * 2
