"""What follows the graph's numbering names other nodes in a renumbered batch, and is refused at the first step."""

import inspect
import itertools
import pickle
import re
import weakref
from functools import partial
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from lightning.pytorch.utilities import CombinedLoader
from torch.testing import assert_close
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import CachedLoader, PrefetchLoader
from torch_geometric.transforms import Constant
from torch_geometric.utils import dropout_edge, index_to_mask, scatter, subgraph, to_torch_csr_tensor

from lightning_scalegnn import ScaleGNNDataModule, check
from lightning_scalegnn.batch.fixed_indices import FixedIndexError
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.loaders.renumbering import FETCHING
from lightning_scalegnn.sampling import GridRank
from support import graphs, ranks
from support.shards import on_ranks
from support.trainers import trainer_on
from support.training import NODES, QUIET, Classifier, Embedded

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

TABLE, NEGATIVES = torch.nn.Embedding(66, 2), IDS[:4].view(2, 2).clone()
FEATURES, LABELS, HISTORY = GRAPH.x.numpy().copy(), GRAPH.y.numpy().copy(), torch.rand(66, graphs.FEATURES)
DRAWN, NOISE = torch.zeros(9, dtype=torch.long), torch.rand(66, 1)
ARANGE, FEATURES_BY_ID = torch.arange(22), GRAPH.x.clone()
DATASET = InMemoryDataset()
DATASET.data, DATASET.slices = DATASET.collate([graphs.directed(66)])


class Config:
    ids = IDS.clone()


class Slotted:
    __slots__ = ("ids", "unset")

    def __getattr__(self, name):
        raise KeyError(name)


SLOTTED = Slotted()
SLOTTED.ids = IDS.clone()
ODD = [weakref.proxy(Config()), np.arange(5, dtype=np.uint32), range(10**12), torch.nn.LazyLinear(2)]


def swish(h):
    return h * h.sigmoid()


def along_edges(x, edge_index):
    return x[edge_index[0]]


def score(h, index):
    return (h.relu() @ torch.ones(h.size(1), 2)).log_softmax(1)[index.int()].sum()


def by_columns(h, columns):
    return h[:, columns]


def by_id(h, table, n_id):
    return h + table[n_id]


class HoldsItsIndex(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ids", IDS.clone())

    def forward(self, h):
        return h.index_select(0, self.ids)


GATHERING, ALONG_EDGES, SCORE, BY_COLUMNS, BY_ID, HOLDER = map(
    torch.jit.script, (swish, along_edges, score, by_columns, by_id, HoldsItsIndex())
)


def put_back(batch, empty=torch.empty_like, convert=lambda tensor: tensor):
    rows = convert(batch.x)
    whole = empty(rows)
    whole[convert(batch.n_id)] = rows
    doubled = 2 * whole
    assert_close(torch.as_tensor(doubled[ARRAY]).tolist(), (2 * GRAPH.x[IDS]).tolist())


def by_history(batch):
    HISTORY.index_copy_(0, batch.n_id, batch.x)
    assert_close(HISTORY[batch.n_id].tolist(), batch.x.tolist())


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
    "a class's attribute": (SAMPLES, lambda b: b.x[Config.ids[:2]]),
    "a slot": (SAMPLES, lambda b: b.x[SLOTTED.ids[:2]]),
    "a data set's labels": (HOPS, lambda b: DATASET[0].y[: b.batch_size]),
    "negatives after the batch's edges": (SAMPLES, lambda b: torch.cat([b.edge_index, NEGATIVES], 1)),
    "labels at a mask's rows": (SAMPLES, lambda b: GRAPH.y[b.train_mask.nonzero().view(-1)]),
    "a table at the rows' numbers": (SAMPLES, lambda b: TABLE(torch.arange(b.num_nodes))),
    "a table's first rows": (SAMPLES, lambda b: TABLE.weight[: b.num_nodes]),
    "features from an array": (SAMPLES, lambda b: CONV(torch.tensor(FEATURES), b.edge_index)),
    "the kept graph's output": (SAMPLES, lambda b: CONV(GRAPH.x, GRAPH.edge_index)[b.edge_index[0]]),
    "labels from an array": (REORDERED, lambda b: F.cross_entropy(b.x, torch.from_numpy(LABELS))),
    "an output as an array": (SAMPLES, lambda b: b.x.numpy().argmax(1)[ARRAY]),
    "an array under a kept mask": (REORDERED, lambda b: (b.x.numpy() > 0)[GRAPH.val_mask.numpy()]),
    "a gathered output": (REORDERED, lambda b: GATHERING(b.x).log_softmax(1)[IDS]),
    "a gathered output and kept labels": (REORDERED, lambda b: F.cross_entropy(GATHERING(b.x), GRAPH.y)),
    "kept edges in a script": (REORDERED, lambda b: ALONG_EDGES(b.x, GRAPH.edge_index)),
    "kept features in a script": (SAMPLES, lambda b: ALONG_EDGES(GRAPH.x, b.edge_index)),
    "a kept index in a script": (SAMPLES, lambda b: SCORE(b.x, IDS)),
    "a script's own buffer": (REORDERED, lambda b: HOLDER(b.x)),
    "an array under the batch's mask": (REORDERED, lambda b: LABELS[b.val_mask.numpy()]),
    "an array under that mask as a tensor": (REORDERED, lambda b: LABELS[b.val_mask]),
    "a kept tensor's array under it": (REORDERED, lambda b: GRAPH.y.numpy()[~b.val_mask.numpy()]),
    "an array at that mask's rows": (SAMPLES, lambda b: LABELS[np.where(b.train_mask.numpy())[0]]),
    "an array at the batch's edges": (SAMPLES, lambda b: FEATURES[b.edge_index.numpy()[0]]),
    "an array cut to the seeds": (HOPS, lambda b: LABELS[: b.batch_size]),
    "an array that is compared": (REORDERED, lambda b: b.x.numpy().argmax(1) == LABELS),
    "an array that comes first": (REORDERED, lambda b: LABELS - b.y.numpy()),
    "an array in array_equal": (REORDERED, lambda b: np.array_equal(LABELS, b.y.numpy())),
    "on a line that writes by id": (REORDERED, lambda b: scatter(b.x * WEIGHTS, b.n_id, 0, 66)),
    "an index on such a line": (REORDERED, lambda b: scatter(b.x, b.n_id, 0, 66).sum() + b.x[IDS]),
    "einsum row by row": (REORDERED, lambda b: torch.einsum("nd,nd->nd", b.x, GRAPH.x)),
    "a layer's output": (REORDERED, lambda b: CONV(b.x, b.edge_index).relu()[IDS]),
    "a table's rows": (SAMPLES, lambda b: TABLE(b.n_id)[IDS]),
    "the first nodes, shuffled": (SAMPLES, lambda b: b.x[FIRST[torch.randperm(9)]]),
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
    "rows put back": (REORDERED, put_back),
    "rows put back in an array": (REORDERED, lambda b: put_back(b, np.empty_like, lambda tensor: tensor.numpy())),
    "rows scattered back": (REORDERED, lambda b: scatter(b.x, b.n_id, 0, 66).relu()[GRAPH.val_mask]),
    "the inverse order": (REORDERED, lambda b: (b.x[b.n_id.argsort()[IDS]], b.n_id.numpy().argsort()[ARRAY])),
    "a history": (REORDERED, by_history),
    "the kept graph's subgraph": (REORDERED, lambda b: subgraph(b.n_id, GRAPH.edge_index, None, True, 66)),
    "a mask of the seeds' ids": (REORDERED, lambda b: GRAPH.y[index_to_mask(b.n_id[:9], 66).nonzero()]),
    "a buffer that is drawn again": (SAMPLES, lambda b: b.x[DRAWN.random_(b.num_nodes)]),
    "a buffer as `out`": (SAMPLES, lambda b: b.x[torch.randint(b.num_nodes, (9,), out=DRAWN)]),
    "a buffer of noise": (REORDERED, lambda b: b.x + NOISE.normal_()),
    "distances to all nodes": (REORDERED, lambda b: torch.cdist(b.x, GRAPH.x)),
    "scores for all pairs": (REORDERED, lambda b: torch.einsum("id,jd->ij", b.x, GRAPH.x)),
    "those, transposed": (REORDERED, lambda b: torch.einsum("id,jd->ij", GRAPH.x, b.x)),
    "a kept arange, shuffled": (SAMPLES, lambda b: b.x[ARANGE[torch.randperm(b.num_nodes)[:9]]]),
    "the batch's mask in a script": (SAMPLES, lambda b: SCORE(b.x, b.train_mask.nonzero()[:, 0])),
    "kept columns in a script": (SAMPLES, lambda b: BY_COLUMNS(b.x, FIRST)),
    "a table by id in a script": (REORDERED, lambda b: BY_ID(b.x, FEATURES_BY_ID, b.n_id)),
    "an array by id": (REORDERED, lambda b: LABELS[b.n_id.numpy()][b.val_mask.numpy()] == b.y[b.val_mask].numpy()),
    "an array at the seeds' ids": (HOPS, lambda b: LABELS[b.n_id[: b.batch_size].numpy()]),
    "an array at the ids of edges": (SAMPLES, lambda b: LABELS[b.n_id.numpy()[b.edge_index.numpy()[0]]]),
    "a kept array under a kept mask": (REORDERED, lambda b: LABELS[GRAPH.val_mask.numpy()]),
    "an array's scores for all nodes": (REORDERED, lambda b: b.x.numpy() @ FEATURES.T),
    "lazy layers": (SAMPLES, lambda b: torch.nn.LazyBatchNorm1d()(torch.nn.LazyLinear(2)(b.x))),
    "tensors without values": (SAMPLES, lambda b: GRAPH.x.to("meta")[GRAPH.y.to("meta")]),
    "odd things that are kept": (SAMPLES, lambda b: (ODD, b.x[torch.randperm(b.num_nodes)[:9]])),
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


class Calls(L.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def training_step(self, batch, _):
        self.step(batch)

    def configure_optimizers(self):
        return None


def refusal_under_plain_lightning(options, step):
    """As `refusal`."""
    torch.manual_seed(0)
    trainer = trainer_on(None, max_steps=1, max_epochs=1, limit_train_batches=1)
    try:
        trainer.fit(Calls(step), ScaleGNNDataModule(graphs.directed(66), **options).train_dataloader())
    except FixedIndexError as error:
        return trainer.global_step, int(re.match(r"At .*?:(\d+), ", str(error))[1])
    finally:
        assert type(LABELS) is np.ndarray and "train_step_context" not in vars(trainer.precision_plugin)


ONLY_SHARDED = {"a split, built anew", "reordered, a kept matrix in a layer", "einsum row by row"}


@pytest.mark.filterwarnings("ignore")
def test_other_strategies_refuse_and_accept_the_same():
    cases = {name: case for name, case in (FIXED | HARMLESS).items() if name not in ONLY_SHARDED}
    expected = {name: (0, step.__code__.co_firstlineno) if name in FIXED else None for name, (_, step) in cases.items()}
    found = {name: refusal_under_plain_lightning(*case) for name, case in cases.items()}
    assert {name: found[name] for name in found if found[name] != expected[name]} == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lightning", [L, pytorch_lightning])
def test_other_strategies_follow_the_steps_batch_and_not_one_that_a_hook_reads(lightning):
    loader = ScaleGNNDataModule(GRAPH, **SAMPLES).train_dataloader()

    class Peeking(lightning.LightningModule):
        def on_predict_start(self):
            for _ in range(2):  # These would use up the steps that are followed.
                next(iter(loader))

        def predict_step(self, batch, _):
            return batch.x[IDS]

    with pytest.raises(FixedIndexError, match="`IDS`"):
        lightning.Trainer(**QUIET, limit_predict_batches=1).predict(Peeking(), loader)
    assert FETCHING.follower is None


def without_length(loader):
    yield from loader


WRAPPERS = {
    "cached": CachedLoader,
    "cached and copied": partial(CachedLoader, transform=Constant()),
    "read ahead": PrefetchLoader,
    "without a length": without_length,
    "every other one": lambda loader: itertools.islice(loader, 1, None, 2),
    "combined": lambda loader: CombinedLoader([PrefetchLoader(loader)], "sequential"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRAPPERS)
def test_other_strategies_follow_the_steps_of_a_wrapped_loader(name):
    def predict(step):
        class Predicting(L.LightningModule):
            def predict_step(self, batch, _):
                step(batch)

        loader = WRAPPERS[name](ScaleGNNDataModule(GRAPH, **SAMPLES).train_dataloader())
        trainer_on(None, limit_predict_batches=1).predict(Predicting(), loader)

    predict(lambda b: b.x * WEIGHTS[b.n_id])
    with pytest.raises(FixedIndexError, match="`IDS`"):
        predict(lambda b: b.x[IDS])


def test_an_index_that_is_kept_out_of_sight_is_refused_when_it_comes_again():
    assert on_ranks((1, 1, 1), refusal, SAMPLES, lambda b: b.x[IDS], {})[0][0] == 1


def test_an_array_in_the_batchs_order_computes_and_is_saved_as_any_other():
    def run(grid):
        batch = next(steps(grid, REORDERED)).data()
        got, expected = batch.x.numpy(), GRAPH.x.numpy()[batch.n_id.tolist()]
        for use in (np.mean, np.argmax, np.unique, repr, lambda a: a[3, 2], lambda a: pickle.loads(pickle.dumps(a))):
            assert np.array_equal(use(got), use(expected))
        assert type(got.mean()) is np.float32 and type(pickle.loads(pickle.dumps(got))) is np.ndarray

    on_ranks((1, 1, 1), run)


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


@pytest.mark.parametrize(("strategy", "devices"), [("scalegnn", 1), ("auto", 1), ("ddp", 2)])
def test_a_single_batch_of_exact_evaluation_logs_nothing(strategy, devices):
    def run():
        trainer = L.Trainer(**QUIET, strategy=strategy, devices=devices)
        with pytest.raises(FixedIndexError, match=r"`self\.test_idx`.*`input_test_nodes`"):
            trainer.test(KeepsItsSplit(), ScaleGNNDataModule(graphs.directed(), **HOPS), verbose=False)
        return trainer.callback_metrics

    assert ranks.run(devices, run) == [{}] * devices


class Scores(L.Callback):
    def __init__(self, convert):
        self.ids, self.convert = CHOSEN.clone(), convert

    def on_test_batch_end(self, trainer, module, outputs, batch, *_):
        self.convert(module(batch))[self.ids]


@pytest.mark.parametrize("convert", [lambda out: out, lambda out: out.cpu().numpy()])
def test_a_callbacks_own_index_is_refused(convert):
    def run():
        trainer = trainer_on((1, 1, 1), callbacks=[Scores(convert)])
        with pytest.raises(FixedIndexError, match=r"`callbacks\[0\]\.ids`"):
            trainer.test(Classifier(), ScaleGNNDataModule(graphs.directed(), **HOPS), verbose=False)

    ranks.run(1, run)


def test_a_copy_of_the_modules_index_is_refused_in_a_callback():
    def run():
        module = Classifier()
        module.ids = CHOSEN.clone()
        score = L.pytorch.callbacks.LambdaCallback(
            on_test_batch_end=lambda trainer, module, _, batch, *__: module(batch)[module.ids.clone()]
        )
        with pytest.raises(FixedIndexError, match="a fixed index"):
            trainer_on((1, 1, 1), callbacks=[score]).test(module, ScaleGNNDataModule(graphs.directed(), **HOPS))

    ranks.run(1, run)


class PreparesInAHook(Classifier):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.index = prepare, IDS.clone()

    def on_train_batch_start(self, batch, _):
        self.index = self.prepare(self, batch)

    def training_step(self, batch, _):
        return F.cross_entropy(self(batch)[self.index], batch.y[self.index])


class RemembersItsOutput(Classifier):
    last = 0

    def training_step(self, batch, _):
        out = self(batch)
        loss = F.mse_loss(out, torch.ones_like(out) + self.last)
        self.last = torch.tensor(out.tolist())
        return loss


def test_what_a_hook_or_an_earlier_step_made_for_the_batch_is_not_kept():
    def weights(grid, build, loading):
        torch.manual_seed(0)
        trainer_on(grid, limit_val_batches=0).fit(module := build(), ScaleGNNDataModule(graphs.directed(), **loading))
        return module.state_dict()

    def run():
        selecting = partial(PreparesInAHook, lambda self, batch: torch.tensor(batch.y.tolist()) > 1)
        for build, loading in ((selecting, SAMPLES), (RemembersItsOutput, REORDERED)):
            assert_close(weights((1, 1, 1), build, loading), weights(None, build, loading), atol=1e-4, rtol=1e-4)
        with pytest.raises(FixedIndexError, match=r"`self\.index`"):
            weights((1, 1, 1), partial(PreparesInAHook, lambda self, batch: self.index.clone()), SAMPLES)

    ranks.run(1, run)


class TwoTables(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.conv = torch.nn.Embedding(67, 4), torch.nn.Embedding(67, 4), gnn.SAGEConv(4, 2)

    def test_step(self, batch, _):
        self.conv((self.items(batch["item"].n_id), self.users.weight), batch["rev_buys"].edge_index)


def test_a_table_is_not_taken_for_that_of_another_type_with_as_many_nodes():
    def run():
        data = graphs.shop()
        data["item"].x = torch.zeros(67, 4)
        with pytest.raises(FixedIndexError, match="a table"):
            trainer_on((1, 1, 1)).test(TwoTables(), ScaleGNNDataModule(data, **REORDERED), verbose=False)

    ranks.run(1, run)


class ItemsAsTheyAre(TwoTables):
    def test_step(self, batch, _):
        users, edges = self.users(batch["user"].n_id), batch["buys"].edge_index
        self.conv((self.items.weight, users), batch["rev_buys"].edge_index)
        sources, targets = edges
        score = (users[sources] * self.items.weight[targets] + self.items(edges[1])).sum()
        self.log("score", score, batch_size=1)


@pytest.mark.parametrize("grid", [None, (1, 1, 1)])
def test_a_table_of_a_type_that_is_in_id_order_works_beside_one_with_as_many_nodes(grid):
    def score(**options):
        torch.manual_seed(0)
        data = graphs.shop()
        data["item"].x = torch.zeros(67, 4)
        return trainer_on(grid).test(ItemsAsTheyAre(), ScaleGNNDataModule(data, **options), verbose=False)

    assert_close(*ranks.run(1, lambda: (score(**REORDERED), score()))[0], rtol=1e-4, atol=1e-4)


class Typed(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(67, 4)
        self.net = gnn.to_hetero(gnn.GraphSAGE(-1, 4, 1), graphs.shop().metadata())

    def test_step(self, batch, _):
        self.net(batch.x_dict | {"user": self.users.weight}, batch.edge_index_dict)


def test_a_refusal_inside_to_hetero_names_the_users_line():
    def run():
        line = Typed.test_step.__code__.co_firstlineno + 1
        with pytest.raises(FixedIndexError, match=rf"test_fixed_indices\.py:{line}, .*a table"):
            trainer_on((1, 1, 1)).test(Typed(), ScaleGNNDataModule(graphs.shop(), **REORDERED), verbose=False)

    ranks.run(1, run)


def test_the_check_fails_and_names_the_line():
    report = check(KeepsItsSplit(), ScaleGNNDataModule(graphs.directed(), 30), (1, 1, 1))
    line = f"{__file__}:{inspect.getsourcelines(KeepsItsSplit.training_step)[1] + 1}"
    assert not report.passed and report.fixed_indices == [line]
    assert line in str(report) and "`input_train_nodes`" in str(report)
