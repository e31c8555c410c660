"""Sharded tables against plain Lightning: lookups, optimizers, replicas, the `meta` device and checkpoints."""

import copy
import os
import shutil

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, export_checkpoint
from lightning_scalegnn.cli import main
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.paging import Paged
from lightning_scalegnn.session.batches import made_whole
from support import DATA, graphs, ranks
from support.graphs import FEATURES
from support.marks import sweep
from support.trainers import trainer_on
from support.training import (
    NODES,
    Embedded,
    assert_same,
    on_grid,
    on_plain_lightning,
    seed_each_rank_differently,
)

SAMPLED = {"batch_size": 30}


class Penalised(Embedded):
    def training_step(self, batch, index):
        return super().training_step(batch, index) + 0.01 * sum(p.square().sum() for p in self.parameters())


class ByHand(Embedded):
    automatic_optimization = property(lambda self: False)

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().step()
        with torch.no_grad():
            self.table.weight.clamp_(-1, 1)
            self.table.weight.data[3].zero_()


class Direct(Embedded):
    """As PyG's LightGCN reads its table, with two ways to freeze rows."""

    def __init__(self):
        super().__init__(lambda self, _: self.table.weight)
        self.table.weight.register_hook(lambda grad: grad * (torch.arange(NODES) % 2)[:, None])

    def on_train_start(self):
        self.table.weight.register_hook(lambda grad: grad * 3)

    def on_after_backward(self):
        self.table.weight.grad[3].zero_()


def hooked():
    module = Embedded(sparse=True)
    module.table.weight.register_hook(lambda grad: grad * 3)
    return module


def tied():
    module = Embedded(lambda self, batch: self.table(batch.n_id) + self.other(batch.y))
    module.other = nn.Embedding(NODES, FEATURES)
    module.other.weight = module.table.weight
    return module


def with_lists():
    data, generator = graphs.directed(), torch.Generator().manual_seed(0)
    lengths = torch.randint(4, (NODES,), generator=generator)
    data.tags, data.tags_offsets = (
        torch.randint(NODES, (int(lengths.sum()),), generator=generator),
        lengths.cumsum(0) - lengths,
    )
    return data


def bagged(read, **options):
    return lambda: Embedded(read, table=nn.EmbeddingBag, **options)


def pairs(batch):
    return torch.stack([batch.n_id, batch.y], 1)


CASES = {
    "adam, clipped": (lambda: Embedded(optimizer="adam"), SAMPLED, {"gradient_clip_val": 0.05}),
    "sparse adam, padding": (lambda: Embedded(optimizer="sparse adam", sparse=True, padding_idx=3), SAMPLED, {}),
    "sparse adagrad": (lambda: Embedded(lambda s, b: s.table(pairs(b)).sum(1), "adagrad", sparse=True), SAMPLED, {}),
    "sparse sgd, accumulated": (lambda: Embedded(sparse=True), SAMPLED, {"accumulate_grad_batches": 2}),
    "whole weight": (lambda: Embedded(lambda s, _: s.table.weight * 2, "adagrad", padding_idx=0), {}, {}),
    "straight into a layer, with hooks": (Direct, {}, {}),
    "sparse, with a hook": (hooked, SAMPLED, {}),
    "indexed weight": (lambda: Penalised(lambda s, b: s.table.weight[b.n_id - NODES]), SAMPLED, {}),
    "ordinary ids": (
        lambda: Embedded(lambda s, _: s.table(torch.arange(NODES).flip(0)) + s.table(torch.tensor(2))),
        {},
        {},
    ),
    "by hand": (ByHand, SAMPLED, {}),
    "tied, in double": (tied, SAMPLED, {"precision": "64-true"}),
    "bags of two": (bagged(lambda s, b: s.table(pairs(b), per_sample_weights=b.x[:, :2]), mode="sum"), SAMPLED, {}),
    "slots": (bagged(lambda s, b: s.table(b.tags, b.tags_offsets), padding_idx=1, sparse=True), SAMPLED, {}),
    "ordinary bags": (bagged(lambda s, _: s.table(with_lists().tags, with_lists().tags_offsets), mode="max"), {}, {}),
}


@sweep(CASES, {(2, 1, 1): CASES, (3, 1, 1): ["adam, clipped", "slots"], (1, 1, 1): [], (2, 2, 2): []})
def test_tables_train_as_plain_ones(name, grid):
    build, loading, options = CASES[name]
    if "precision" in options:  # Plain Lightning does not cast a `Data`.
        [expected] = on_grid((1, 1, 1), build, with_lists(), loading, {"shard_tables": False}, **options)
    else:
        expected = on_plain_lightning(build, with_lists(), loading, **options)
    assert_same(on_grid(grid, build, with_lists(), loading, **options), expected)


@pytest.mark.parametrize(
    "name",
    ["adam, clipped", "sparse adam, padding", "whole weight", "indexed weight", "straight into a layer, with hooks"],
)
def test_replicas_share_one_table(name):
    build, loading, options = CASES[name]
    expected = on_grid((1, 1, 1), build, with_lists(), loading, {"shard_tables": False}, replicas=3, **options)
    for got, theirs in zip(
        on_grid((1, 1, 1), build, with_lists(), loading, replicas=3, **options), expected, strict=True
    ):
        assert_same([got], theirs)


@pytest.mark.parametrize("name", ["adam, clipped", "sparse adam, padding", "sparse adagrad", "whole weight"])
def test_cold_rows_stay_in_the_slow_tier(name):
    build, loading, options = CASES[name]

    def watched():
        def check(trainer, module, *_):
            state = trainer.optimizers[0].state[weight := module.table.weight]
            of_rows = [value.to_local() for value in state.values() if getattr(value, "ndim", 0)]
            assert of_rows
            for tensor in (weight.to_local(), *of_rows):
                assert isinstance(tensor, Paged) and tensor.offloader.is_slow(tensor.backing)

        module = build()
        module.configure_callbacks = lambda: L.pytorch.callbacks.LambdaCallback(on_train_batch_end=check)
        return module

    expected = on_plain_lightning(build, with_lists(), loading, **options)
    assert_same(on_grid((1, 1, 1), watched, with_lists(), loading, {"memory_budget": 4000}, **options), expected)


def fitted(build, grid, strategy=None, ckpt_path=None, loading=SAMPLED, **options):
    seed_each_rank_differently()
    module, trainer = build(), trainer_on(grid, strategy, **options)
    trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(), **loading), ckpt_path=ckpt_path)
    return module, trainer


def test_a_rank_holds_its_rows_and_sends_each_id_once():
    class Looking(Embedded):
        def training_step(self, batch, index):
            sent = self.trainer.strategy._pool.world.ledger.bytes_sent
            ids, before = torch.zeros_like(batch.edge_index[0]), sum(sent.values())
            self.table(ids)
            self.sent = sum(sent.values()) - before
            return super().training_step(batch, index)

    def sizes():
        module, trainer = fitted(lambda: Looking(optimizer="adam"), (3, 1, 1), loading={}, max_epochs=1)
        state = trainer.optimizers[0].state[module.table.weight]
        return module.sent, len(state["exp_avg"].to_local()), module.table.weight.shape

    for sent, rows, shape in ranks.run(3, sizes):
        assert sent < 300 and rows in (22, 23) and shape == (NODES, FEATURES)


def on_meta():
    return Embedded(optimizer="adam", device="meta", padding_idx=5)


def test_a_meta_table_is_the_same_on_any_grid():
    def weights(grid):
        module, trainer = fitted(on_meta, grid)
        was_sharded = isinstance(module.table.weight, TableWeight)
        [scores] = trainer.test(module, ScaleGNNDataModule(graphs.directed()), verbose=False)
        return was_sharded, scores, made_whole(module.state_dict())

    [(_, *expected)] = ranks.run(1, weights, (1, 1, 1))
    table = expected[1]["table.weight"]
    assert not table[5].any() and 0.9 < table.std() < 1.1
    for was_sharded, *got in ranks.run(3, weights, (1, 3, 1)):
        assert was_sharded
        assert_same([got], expected)


@pytest.mark.parametrize("build", [on_meta, pytest.param(Embedded, marks=pytest.mark.long)])
def test_forked_ranks_hand_a_table_back(build):
    def weights(strategy, devices):
        torch.manual_seed(0)
        module, trainer = (
            build(),
            L.Trainer(strategy=strategy, devices=devices, barebones=True, max_steps=2, accelerator="cpu"),
        )
        trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(), 30))
        return module.state_dict()

    def both():
        from lightning_scalegnn import ScaleGNNStrategy

        return weights(ScaleGNNStrategy(start_method="fork"), 2), weights("scalegnn", 1)

    [(got, expected)] = ranks.run(1, both)
    ranks.stop(1)  # Lightning leaves the launcher's variables in the environment.
    assert_same([got], expected)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_checkpoints_resume_on_another_grid(is_sharded, tmp_path):
    path, strategy = tmp_path / "half.ckpt", {"sharded_checkpoints": is_sharded}

    def first_half():
        trainer = fitted(on_meta, (3, 1, 1), strategy, max_epochs=1)[1]
        trainer.save_checkpoint(path)
        trainer.save_checkpoint(path)

    def weights(**options):
        return fitted(on_meta, (1, 1, 1), **options)[0].state_dict()

    ranks.run(3, first_half)
    assert path.is_dir() == is_sharded and [*tmp_path.iterdir()] == [path]
    assert_same(ranks.run(1, weights, ckpt_path=path), ranks.run(1, weights)[0])
    if is_sharded:
        assert len([*path.iterdir()]) == 2
        main(["export", str(path), str(path := tmp_path / "plain.ckpt")])
    # Plain Lightning goes on from it, optimizer included.
    [plain] = ranks.run(
        1, lambda: fitted(lambda: Embedded(optimizer="adam", padding_idx=5), None, ckpt_path=path)[0].state_dict()
    )
    assert_same([plain], ranks.run(1, weights)[0])


def test_sharded_format_1_still_opens(tmp_path):
    """Its table's row i holds i, and was written by three ranks."""
    folder = DATA / "tables_version_1.ckpt"
    export_checkpoint(folder, tmp_path / "plain.ckpt", weights_only=True)
    state = torch.load(tmp_path / "plain.ckpt", weights_only=True)
    assert_close(state["state_dict"]["table.weight"], torch.arange(NODES).float()[:, None].expand(-1, FEATURES))
    assert "optimizer_states" not in state
    damaged = shutil.copytree(folder, tmp_path / "damaged.ckpt")
    os.remove(min(damaged.glob("tables-*/*.distcp")))
    with pytest.raises(OSError, match="incomplete or damaged"):
        export_checkpoint(damaged, tmp_path / "other.ckpt")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: Embedded(lambda s, b: s.table(b.n_id + 40 * (b.n_id == 60))),
            IndexError,
            "id 100 is beyond the table `table`",
        ),
        (lambda: Embedded(lambda s, b: s.table(b.n_id - 1)), IndexError, "id -1 is beyond"),
        (lambda: Embedded(device="meta", max_norm=1.0), ValueError, "exists only in shards, which `max_norm`"),
    ],
)
def test_bad_input_is_named_on_every_rank(build, error, message):
    def attempt():
        with pytest.raises(error, match=message):
            fitted(build, (3, 1, 1), loading={})

    ranks.run(3, attempt)


def test_a_copy_of_the_module_has_its_own_table():
    class Copying(Embedded):
        def on_train_start(self):
            self.__dict__["first"] = copy.deepcopy(self.table)

        def validation_step(self, batch, _):
            self.log("moved", F.l1_loss(self.first(batch.n_id), self.table(batch.n_id)), batch_size=1)

    moved = [fitted(Copying, grid)[1].callback_metrics["moved"] for grid in (None, (1, 1, 1))]
    assert moved[0] > 0
    assert_close(*moved)


def test_a_state_kept_in_a_run_loads_after_it():
    def train():
        module, kept = Embedded(), []
        keep = L.pytorch.callbacks.LambdaCallback(
            on_train_start=lambda *_: kept.append(copy.deepcopy(module.state_dict()))
        )
        first = copy.deepcopy(module.state_dict())
        trainer_on((3, 1, 1), callbacks=[keep]).fit(module, ScaleGNNDataModule(graphs.directed()))
        module.load_state_dict(kept[0])
        return first, module.state_dict()

    outcomes = ranks.run(3, train)
    assert_same([after for _, after in outcomes], outcomes[0][0])
