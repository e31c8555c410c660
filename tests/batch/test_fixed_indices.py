"""An index that the module keeps names other nodes in each sample, which the user is told."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F

from lightning_scalegnn import ScaleGNNDataModule, check
from lightning_scalegnn.batch.fixed_indices import FixedIndexWarning
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.sampling import GridRank
from support import graphs
from support.shards import on_ranks
from support.training import Classifier

SAMPLES, REORDERED = {"batch_size": 22}, {"seeds_first": True}
IDS, FIRST = torch.tensor([1, 2, 7, 11, 12]), torch.arange(9)
LIST, ARRAY, MASK = FIRST.tolist(), FIRST.numpy(), torch.isin(torch.arange(22), IDS)
TRAIN_IDS = graphs.directed(66).train_mask.nonzero()[:, 0]
WEIGHTS, ONES = torch.rand(66, 1), torch.ones(66, 1)

FIXED = {
    "ids": (SAMPLES, lambda b: b.x[IDS]),
    "copied": (SAMPLES, lambda b: b.x[IDS.clone(), :2]),
    "the first nodes, as in Cora": (SAMPLES, lambda b: b.y[FIRST]),
    "list": (SAMPLES, lambda b: b.x[LIST]),
    "array": (SAMPLES, lambda b: b.x[ARRAY]),
    "mask": (SAMPLES, lambda b: b.x[MASK]),
    "matrix": (SAMPLES, lambda b: b.x[IDS[:4].view(2, 2)]),
    "index_select": (SAMPLES, lambda b: torch.index_select(b.x, 0, index=IDS)),
    "assignment": (SAMPLES, lambda b: b.x.__setitem__(IDS, 0)),
    "several on a line": (SAMPLES, lambda b: [b.x[ids] for ids in (IDS, FIRST)]),
    "a split, shuffled": (SAMPLES | {"input_val_nodes": FIRST}, lambda b: b.x[torch.randperm(9)]),
    "shuffled": (SAMPLES, lambda b: b.x[IDS[torch.randperm(5)]]),
    "reordered, part of the split": (REORDERED, lambda b: b.x[TRAIN_IDS[torch.randperm(len(TRAIN_IDS))[:-1]]]),
    "reordered, kept weights": (REORDERED, lambda b: b.x * WEIGHTS),
    "reordered": (REORDERED, lambda b: b.x[IDS]),
    "reordered, a copy of the split": (REORDERED, lambda b: b.x[TRAIN_IDS.clone()]),
}
HARMLESS = {
    "whole graph": ({}, lambda b: b.x[IDS]),
    "mask of the batch": (SAMPLES, lambda b: b.x[b.train_mask]),
    "its array": (SAMPLES, lambda b: b.x[b.train_mask.numpy()]),
    "arange": (SAMPLES, lambda b: b.x[torch.arange(9)]),
    "every other": (SAMPLES, lambda b: b.x[torch.arange(0, b.num_nodes, 2)]),
    "reversed": (SAMPLES, lambda b: b.x[torch.arange(b.num_nodes).flip(0)]),
    "drawn": (SAMPLES, lambda b: b.x[torch.randperm(b.num_nodes)[:9]]),
    "columns": (SAMPLES, lambda b: b.x[:, FIRST]),
    "seeds": (SAMPLES | REORDERED, lambda b: (b.x[: b.batch_size], b.x[torch.arange(b.batch_size)])),
    "reordered, kept ones": (REORDERED, lambda b: b.x * ONES),
    "reordered, noise": (REORDERED, lambda b: b.x * torch.rand(66, 1)),
    "reordered, kept weights by id": (REORDERED, lambda b: b.x * WEIGHTS[b.n_id]),
    "reordered, computed": (REORDERED, lambda b: b.x[b.val_mask.numpy()]),
    "seeds that stay in place": (REORDERED | {"input_train_nodes": FIRST}, lambda b: b.x[FIRST]),
}


def steps(grid, options):
    sampler, batch = ScaleGNNDataModule(graphs.directed(66), **options).train_dataloader().source, None
    for epoch in range(3):
        local = sampler.local_batch(epoch, 0, 0, GridRank.of(grid))
        batch = batch if batch and local.is_whole else ShardedBatch(local, grid)
        yield batch.data()


def warned(grid, cases):
    found = {}
    for name, (options, step) in cases.items():
        torch.manual_seed(0)
        grid.run.fixed_indices.clear(), grid.run.watched_lines.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for batch in steps(grid, options):
                step(batch)
        found[name] = [(w.lineno, str(w.message)) for w in caught if w.category is FixedIndexWarning]
    return found


def test_a_fixed_index_gets_one_warning_with_its_line_and_the_fix():
    first, *others = on_ranks((1, 3, 1), warned, FIXED)
    assert {name: [line for line, _ in found] for name, found in first.items()} == {
        name: [step.__code__.co_firstlineno] for name, (_, step) in FIXED.items()
    }
    assert "`input_train_nodes`" in first["ids"][0][1] and "`batch.train_mask`" in first["ids"][0][1]
    assert not any(any(found.values()) for found in others)


def test_the_function_that_pyg_wraps_has_its_rule():
    on_ranks((1, 3, 1), lambda grid: torch.index_select(next(steps(grid, {})).x, 0, IDS).shape, strict=True)


def test_other_indices_get_none():
    assert on_ranks((1, 3, 1), warned, HARMLESS)[0] == {name: [] for name in HARMLESS}


def test_ids_beyond_the_sample_raise_with_the_same_advice():
    def run(grid):
        batch = next(steps(grid, SAMPLES))
        for index in (TRAIN_IDS, TRAIN_IDS.tolist(), torch.ones(66, dtype=torch.bool)):
            with pytest.raises(IndexError, match=r"22 rows.*`input_train_nodes`"):
                batch.x[index]

    on_ranks((1, 3, 1), run)


class KeepsItsSplit(Classifier):
    def training_step(self, batch, _):
        return F.cross_entropy(self(batch)[FIRST], batch.y[FIRST])


def test_the_check_fails_and_names_the_line():
    report = check(KeepsItsSplit(), ScaleGNNDataModule(graphs.directed(), 30), (1, 1, 1))
    line = f"{__file__}:{inspect.getsourcelines(KeepsItsSplit.training_step)[1] + 1}"
    assert not report.passed and report.error is None and report.fixed_indices == [line]
    assert line in str(report) and "`input_train_nodes`" in str(report)
