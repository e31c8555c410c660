"""What follows the graph's numbering names other nodes in a renumbered batch, and is refused at the first step."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.utils import dropout_edge, index_to_mask, to_torch_csr_tensor

from lightning_scalegnn import ScaleGNNDataModule, check
from lightning_scalegnn.batch.fixed_indices import FixedIndexError
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.sampling import GridRank
from support import graphs, ranks
from support.shards import on_ranks
from support.trainers import trainer_on
from support.training import NODES, Classifier, Embedded

SAMPLES, REORDERED, HOPS = {"batch_size": 22}, {"seeds_first": True}, {"batch_size": 12, "num_neighbors": [3]}
GRAPH = graphs.directed(66)
IDS, FIRST = torch.tensor([1, 2, 7, 11, 12]), torch.arange(9)
LIST, ARRAY, MASK = IDS.tolist(), IDS.numpy(), torch.isin(torch.arange(22), IDS)
TRAIN_IDS = GRAPH.train_mask.nonzero()[:, 0]
WEIGHTS, ONES, SCRATCH = torch.rand(66, 1), torch.ones(66, 1), torch.zeros(66, dtype=torch.long)
NESTED = SimpleNamespace(splits={"train": [IDS]})
HALVES = [torch.nn.Parameter(torch.rand(33, graphs.FEATURES)) for _ in range(2)]
ADJACENCY = to_torch_csr_tensor(GRAPH.edge_index, size=66).to_sparse_coo()
CONV, LINEAR = gnn.GCNConv(graphs.FEATURES, 2), torch.nn.Linear(graphs.FEATURES, graphs.FEATURES)


def by_scratch(batch):
    """As in PyG's example of TGN."""
    n_id = torch.tensor(batch.n_id.tolist())
    SCRATCH[n_id] = torch.arange(len(n_id))
    return batch.x[SCRATCH[n_id[IDS]]]


FIXED = {
    "ids": (SAMPLES, lambda b: b.x[IDS]),
    "copied": (SAMPLES, lambda b: b.x[IDS.clone().to(torch.int), :2]),
    "the first nodes, as in Cora": (SAMPLES, lambda b: b.y[FIRST]),
    "list": (SAMPLES, lambda b: b.x[LIST]),
    "copied list": (SAMPLES, lambda b: b.x[list(LIST)]),
    "list as a tensor": (SAMPLES, lambda b: b.x[torch.tensor(LIST)[:3]]),
    "array": (SAMPLES, lambda b: b.x[ARRAY]),
    "shuffled array": (SAMPLES, lambda b: b.x[np.random.permutation(ARRAY)]),
    "nested": (SAMPLES, lambda b: b.x[NESTED.splits["train"][0] + 1]),
    "mask": (SAMPLES, lambda b: b.x[~MASK]),
    "mask from ids": (SAMPLES, lambda b: b.x[index_to_mask(IDS, 22)]),
    "ids from a mask": (SAMPLES, lambda b: b.x[MASK.nonzero().view(-1)]),
    "matrix": (SAMPLES, lambda b: b.x[IDS[:4].view(2, 2)]),
    "index_select": (SAMPLES, lambda b: torch.index_select(b.x, 0, index=IDS)),
    "assignment": (SAMPLES, lambda b: b.x.__setitem__(IDS, 0)),
    "a split, built anew": (SAMPLES | {"input_val_nodes": FIRST}, lambda b: b.x[torch.randperm(9)]),
    "shuffled": (SAMPLES, lambda b: b.x[IDS[torch.randperm(5)]]),
    "edges": (SAMPLES, lambda b: b.edge_index[:, IDS[:2]]),
    "features along the batch's edges": (SAMPLES, lambda b: CONV(GRAPH.x, b.edge_index)),
    "features at the batch's edges": (SAMPLES, lambda b: LINEAR(GRAPH.x)[b.edge_index[0]]),
    "hops": (HOPS, lambda b: b.x[IDS]),
    "hops, a split of the first nodes": (HOPS | {"input_train_nodes": FIRST}, lambda b: b.x[FIRST]),
    "hops, labels of the seeds": (HOPS, lambda b: GRAPH.y[: b.batch_size]),
    "hops, some edges": (HOPS, lambda b: CONV(GRAPH.x, dropout_edge(b.edge_index)[0])),
    "reordered": (REORDERED, lambda b: b.x[IDS]),
    "reordered, a copy of the split": (REORDERED, lambda b: b.x[TRAIN_IDS.tolist()]),
    "reordered, part of the split": (REORDERED, lambda b: b.x[TRAIN_IDS[torch.randperm(len(TRAIN_IDS))[:-1]]]),
    "reordered, kept weights": (REORDERED, lambda b: b.x * WEIGHTS),
    "reordered, weights computed from them": (REORDERED, lambda b: b.x * (1 - WEIGHTS).exp()),
    "reordered, weights that are cast": (REORDERED, lambda b: torch.cat([b.x.double(), WEIGHTS], 1)),
    "reordered, kept labels": (REORDERED, lambda b: F.cross_entropy(b.x, GRAPH.y)),
    "reordered, kept labels under a mask": (REORDERED, lambda b: GRAPH.y[b.val_mask]),
    "reordered, a mask from kept labels": (REORDERED, lambda b: b.x[GRAPH.y == 1]),
    "reordered, two parameters": (REORDERED, lambda b: CONV(torch.cat(HALVES), b.edge_index)),
    "reordered, kept edges": (REORDERED, lambda b: CONV(b.x, GRAPH.edge_index)),
    "reordered, a kept matrix": (REORDERED, lambda b: torch.sparse.mm(ADJACENCY, b.x)),
    "reordered, a kept matrix in a layer": (REORDERED, lambda b: CONV(b.x, ADJACENCY)),
}
HARMLESS = {
    "whole graph": ({}, lambda b: (b.x[IDS], b.x * WEIGHTS, CONV(GRAPH.x, b.edge_index))),
    "mask of the batch": (SAMPLES, lambda b: b.x[b.train_mask]),
    "its array": (SAMPLES, lambda b: b.x[b.train_mask.numpy()]),
    "arange": (SAMPLES, lambda b: b.x[torch.arange(9)]),
    "a literal": (SAMPLES, lambda b: b.x[[0, 3, 4, 9]]),
    "every other": (SAMPLES, lambda b: b.x[torch.arange(0, b.num_nodes, 2)]),
    "reversed": (SAMPLES, lambda b: b.x[torch.arange(b.num_nodes).flip(0)]),
    "drawn": (SAMPLES, lambda b: b.x[torch.randperm(b.num_nodes)[:9]]),
    "columns": (SAMPLES, lambda b: b.x[:, FIRST]),
    "ids by n_id": (SAMPLES, lambda b: b.x[torch.isin(b.n_id, IDS)]),
    "ids by n_id, as ordinary tensors": (SAMPLES, lambda b: b.x[torch.isin(torch.tensor(b.n_id.tolist()), IDS)]),
    "a kept mask by n_id": (SAMPLES, lambda b: b.x[GRAPH.val_mask[b.n_id.tolist()]]),
    "a map to positions": (SAMPLES, by_scratch),
    "features at the ids of edges": (SAMPLES, lambda b: GRAPH.x[b.n_id[b.edge_index[0]]]),
    "seeds": (SAMPLES | REORDERED, lambda b: (b.x[: b.batch_size], b.x[torch.arange(b.batch_size)])),
    "hops, the first seeds": (HOPS, lambda b: b.x[FIRST[:3]]),
    "reordered, kept ones": (REORDERED, lambda b: b.x * ONES),
    "reordered, noise": (REORDERED, lambda b: b.x * torch.rand_like(WEIGHTS) + LINEAR(torch.rand(b.x.shape))),
    "reordered, kept weights by id": (REORDERED, lambda b: b.x * WEIGHTS[b.n_id] * WEIGHTS[b.n_id.tolist()]),
    "reordered, the kept graph by id": (REORDERED, lambda b: CONV(GRAPH.x, GRAPH.edge_index)[b.n_id] + b.x[:, :2]),
    "reordered, scores for all nodes": (REORDERED, lambda b: b.x[: b.batch_size] @ GRAPH.x.T),
    "reordered, computed": (REORDERED, lambda b: b.x[b.val_mask.numpy()]),
    "seeds that stay in place": (REORDERED | {"input_train_nodes": FIRST}, lambda b: (b.x[FIRST], b.x * WEIGHTS)),
}


def steps(grid, options):
    sampler, batch = ScaleGNNDataModule(graphs.directed(66), **options).train_dataloader().source, None
    for epoch in range(3):
        local = sampler.local_batch(epoch, 0, 0, GridRank.of(grid))
        batch = batch if batch and local.is_whole else ShardedBatch(local, grid)
        yield batch


def refusal(grid, options, step, owners):
    """The step that failed, and the line that its error names."""
    torch.manual_seed(0)
    grid.run.watched_lines.clear()
    provenance = Provenance(owners)
    try:
        for number, batch in enumerate(steps(grid, options)):  # noqa: B007
            data = batch.data()
            with adapted(CONV), provenance.step("train", batch.node_layouts):
                step(data)
    except FixedIndexError as error:
        assert "batch.n_id" in str(error) or "attribute of the graph's edges" in str(error)
        return number, int(re.match(r"At .*?:(\d+), ", str(error))[1])
    finally:
        provenance.close()


def refusals(grid, table):
    return {name: refusal(grid, options, step, {"step": step}) for name, (options, step) in globals()[table].items()}


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 3, 1)])
def test_what_is_kept_is_refused_in_the_first_step_on_every_rank(grid):
    expected = {name: (0, step.__code__.co_firstlineno) for name, (_, step) in FIXED.items()}
    for found in on_ranks(grid, refusals, "FIXED"):
        assert found == expected


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 3, 1)])
def test_what_a_step_builds_for_itself_works(grid):
    assert on_ranks(grid, refusals, "HARMLESS")[0] == dict.fromkeys(HARMLESS)


def test_an_index_that_is_kept_out_of_sight_is_refused_when_it_comes_again():
    assert on_ranks((1, 1, 1), refusal, SAMPLES, lambda b: b.x[IDS], {})[0][0] == 1


def test_the_function_that_pyg_wraps_has_its_rule():
    on_ranks((1, 3, 1), lambda grid: torch.index_select(next(steps(grid, {})).data().x, 0, IDS).shape, strict=True)


def test_ids_beyond_the_sample_raise_with_the_same_advice():
    def run(grid):
        batch = next(steps(grid, SAMPLES)).data()
        for index in (TRAIN_IDS, TRAIN_IDS.tolist(), torch.ones(66, dtype=torch.bool)):
            with pytest.raises(IndexError, match=r"22 rows.*`input_train_nodes`"):
                batch.x[index]

    on_ranks((1, 3, 1), run)


CHOSEN = torch.tensor([50, 17, 3])
MISREAD = [
    lambda self, batch: self.table.weight,
    lambda self, batch: F.dropout(2 * self.table.weight, 0.1, self.training) + batch.x,
    lambda self, batch: batch.x + self.table.weight,
    lambda self, batch: self.table(torch.arange(NODES)),
]


def predicted(module, grid, shard_tables=True, **options):
    trainer = trainer_on(grid, {"shard_tables": shard_tables})
    return trainer.predict(module, ScaleGNNDataModule(graphs.directed(), **options))[0]


@pytest.mark.parametrize(("grid", "world_size"), [((1, 1, 1), 1), ((2, 1, 1), 2)])
def test_a_table_gives_chosen_nodes_their_own_predictions_or_an_error(grid, world_size):
    def run():
        for read in MISREAD:
            for shard_tables in (True, False):
                with pytest.raises(FixedIndexError, match=r"graph's order.*embedding\(batch.n_id\)"):
                    predicted(Embedded(read), grid, shard_tables, input_pred_nodes=CHOSEN)
        for read in (lambda self, b: self.table(b.n_id), lambda self, b: self.table(torch.arange(NODES))[b.n_id]):
            module = Embedded(read)
            assert_close(predicted(module, grid, input_pred_nodes=CHOSEN)[:3], predicted(module, grid)[CHOSEN])

    ranks.run(world_size, run)


class KeepsItsSplit(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("test_idx", graphs.directed().test_mask.nonzero()[:, 0])

    def training_step(self, batch, _):
        return F.cross_entropy(self(batch)[FIRST], batch.y[FIRST])

    def test_step(self, batch, _):
        self.log("loss", F.cross_entropy(self(batch)[self.test_idx], batch.y[self.test_idx]), batch_size=1)


def test_a_single_batch_of_exact_evaluation_logs_nothing():
    def run():
        trainer = trainer_on((1, 1, 1))
        with pytest.raises(FixedIndexError, match=r"`self\.test_idx`.*`input_test_nodes`"):
            trainer.test(KeepsItsSplit(), ScaleGNNDataModule(graphs.directed(), **HOPS), verbose=False)
        return trainer.callback_metrics

    assert ranks.run(1, run) == [{}]


def test_the_check_fails_and_names_the_line():
    report = check(KeepsItsSplit(), ScaleGNNDataModule(graphs.directed(), 30), (1, 1, 1))
    line = f"{__file__}:{inspect.getsourcelines(KeepsItsSplit.training_step)[1] + 1}"
    assert not report.passed and report.fixed_indices == [line]
    assert line in str(report) and "`input_train_nodes`" in str(report)
