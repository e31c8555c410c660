"""`NeighborLoader` and `LinkNeighborLoader` under a Trainer and under Fabric, with our strategy and with stock ones."""

import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch.testing import assert_close
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler
from torch_geometric.utils import is_undirected

from lightning_scalegnn import LinkNeighborLoader, NeighborLoader, ScaleGNNDataModule
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs, ranks
from support.graphs import BUYS
from support.marks import long
from support.neighbourhoods import Linked, Seeds, TypedSeeds
from support.trainers import trainer_on
from support.training import assert_same, on_grid, on_plain_lightning, seed_each_rank_differently

ALL = list(range(67))


def with_target(batch):
    batch.target = (torch.arange(1000) % graphs.CLASSES)[batch.input_id]
    batch.x = 2 * batch.x
    return batch


def with_stars(batch):
    batch[BUYS].edge_label_stars = 1.0
    return batch


class Targets(Seeds):
    def rows(self, batch, _):
        assert isinstance(batch.x, ShardedTensor) == hasattr(self.trainer.strategy, "data_parallel")
        return self(batch)[: batch.batch_size], batch.target


def of_nodes(**options):
    options = {"batch_size": 25, "transform": with_target, "seed": 1} | options
    return NeighborLoader(graphs.directed(), [3, 2], **options)


def of_typed_nodes(**options):
    return NeighborLoader(graphs.shop(), [3, 2], "user", batch_size=25, seed=1, **options)


def of_pairs(**options):
    return LinkNeighborLoader(graphs.shop(), [3, 2], BUYS, batch_size=60, transform=with_stars, seed=1, **options)


CASES = {
    "replaced": (Targets, lambda: of_nodes(replace=True, shuffle=True, drop_last=True)),
    "bidirectional": (Targets, lambda: of_nodes(subgraph_type="bidirectional")),
    "induced, seeds twice": (Targets, lambda: of_nodes(subgraph_type="induced", input_nodes=[0, 2, 0, 9] * 9)),
    "sampler": (Targets, lambda: of_nodes(sampler=WeightedRandomSampler(torch.arange(67.0), 50))),
    "pyg's transforms": (
        Targets,
        lambda: of_nodes(transform=T.Compose([T.NormalizeFeatures(), T.AddSelfLoops(), with_target])),
    ),
    "no hop": (Targets, lambda: NeighborLoader(graphs.directed(), [], batch_size=25, transform=with_target)),
    "typed bidirectional": (TypedSeeds, lambda: of_typed_nodes(subgraph_type="bidirectional")),
    "pairs": (lambda: Linked(True), lambda: of_pairs(neg_sampling_ratio=0.5, exclude_seed_edges=True, shuffle=True)),
}


def outcome(case, grid):
    seed_each_rank_differently()
    build, loader = CASES[case]
    module, trainer = build(), trainer_on(grid)
    trainer.fit(module, loader(), loader())
    found = {"losses": module.losses, "validation": float(trainer.callback_metrics["val_loss"])}
    return found | {"weights": module.state_dict(), "predictions": trainer.predict(module, loader())}


@pytest.mark.parametrize("case", ["replaced", *long(*list(CASES)[1:])])
def test_sharded_batches_give_the_numbers_of_ordinary_ones(case):
    [expected] = ranks.run(1, outcome, case, None)
    assert_same(ranks.run(1, outcome, case, (1, 1, 1)), expected)
    assert_same(ranks.run(2, outcome, case, (2, 1, 1)), expected)


@pytest.mark.long
def test_the_datamodules_transform_reaches_every_stage_sharded_or_not():
    loading = {"batch_size": 9, "num_neighbors": [3, 2], "replace": True, "drop_last": True, "transform": with_target}
    expected = on_plain_lightning(Targets, graphs.directed(), loading)
    assert_same(on_grid((2, 1, 1), Targets, graphs.directed(), loading), expected)


def test_a_later_evaluation_follows_the_subgraph_type_of_training():
    class Symmetric(Seeds):
        def score(self, batch, split):
            self.log("is_symmetric", float(is_undirected(batch.edge_index)), batch_size=1)

    def run():
        data, module, trainer = graphs.directed(), Symmetric(), trainer_on(None, max_steps=1)
        trainer.fit(module, ScaleGNNDataModule(data, 9, num_neighbors=[2, 2], subgraph_type="bidirectional"))
        return trainer.test(module, ScaleGNNDataModule(data), verbose=False)

    assert ranks.run(1, run) == [[{"is_symmetric": 1.0}]]


class Records(Seeds):
    """Makes its loader in the hook, where Lightning records the arguments."""

    def __init__(self):
        super().__init__(gnn.SAGEConv(graphs.FEATURES, graphs.CLASSES))
        self.seen = []

    def train_dataloader(self):
        return NeighborLoader(graphs.directed(), [2], batch_size=10, shuffle=True)

    def training_step(self, batch, _):
        self.seen.append((self.current_epoch, batch.input_id.tolist(), batch.num_edges, batch.num_nodes))
        return F.cross_entropy(*self.rows(batch, "train"))

    validation_step = None


def epochs_of(seen):
    return [[seed for epoch, seeds, *_ in seen if epoch == wanted for seed in seeds] for wanted in range(2)]


def fit(grid, resume=None, **options):
    torch.seed()
    module = Records()
    trainer = trainer_on(grid, **options)
    trainer.fit(module, module.train_dataloader(), ckpt_path=resume)
    return module.seen


def under_ddp(is_passed):
    module = Records()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 2}
    trainer = L.Trainer(accelerator="cpu", strategy="ddp", devices=2, **options)
    trainer.fit(module, module.train_dataloader() if is_passed else None)
    predictions = trainer.predict(module, NeighborLoader(graphs.directed(), [2], batch_size=10))
    return module.seen, sum(map(len, predictions))


@pytest.mark.parametrize("is_passed", [True, *long(False)])
def test_under_ddp_each_rank_gets_the_share_that_it_would_from_pyg(is_passed):
    for rank, (seen, predicted) in enumerate(ranks.run(2, under_ddp, is_passed)):
        sampler = DistributedSampler(ALL, 2, rank)
        for epoch, seeds in enumerate(epochs_of(seen)):
            sampler.set_epoch(epoch)
            assert seeds == list(sampler)
        assert predicted == 34 - rank


def test_ranks_without_a_seed_agree_and_replicas_share_an_epoch():
    one, other = ranks.run(2, fit, (2, 1, 1))
    assert one == other and epochs_of(one)[0] != epochs_of(one)[1]
    one, other = map(epochs_of, ranks.run(2, fit, (1, 1, 1)))
    assert [sorted(a + b) for a, b in zip(one, other, strict=True)] == [ALL, ALL]


@pytest.mark.parametrize(
    ("grid", "step"),
    [((2, 1, 1), 3), pytest.param(None, 3, marks=pytest.mark.long), pytest.param((2, 1, 1), 7, marks=pytest.mark.long)],
)
def test_a_trainer_without_a_seed_resumes_with_the_batches_of_an_unbroken_run(grid, step, tmp_path):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step == 3:
                trainer.save_checkpoint(tmp_path / "a.ckpt")

        def on_train_epoch_end(self, trainer, _):
            if trainer.global_step == step:
                trainer.save_checkpoint(tmp_path / "a.ckpt")

    unbroken = ranks.run(1 if grid is None else 2, fit, grid, callbacks=[Saves()])[0]
    [resumed] = ranks.run(1, fit, grid and (1, 1, 1), resume=tmp_path / "a.ckpt")
    assert resumed == unbroken[step:]


def test_a_trainers_first_epoch_is_epoch_0_of_a_sampler_even_after_a_look_at_the_loader():
    def run(looks):
        module = Records()
        loader = NeighborLoader(graphs.directed(), [2], batch_size=10, sampler=DistributedSampler(ALL, 1, 0), seed=0)
        if looks:
            next(iter(loader))
        trainer_on(None).fit(module, loader)
        return module.seen

    assert ranks.run(1, run, True) == ranks.run(1, run, False)


def under_fabric(stop, is_launched_with_function):
    """Inside such a function Fabric records a loader's arguments, and all that is assigned to it."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    fabric = L.Fabric(accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto")
    if is_launched_with_function:
        return fabric.launch(fabric_loop, stop)
    fabric.launch()
    return fabric_loop(fabric, stop)


def fabric_loop(fabric, stop):
    """The nodes of an unbroken loop after step `stop`, and those of a loop that resumes there."""
    size = fabric.world_size
    loader, resumed = (NeighborLoader(graphs.directed(), [2], batch_size=20 // size, shuffle=True) for _ in range(2))
    next(iter(loader))
    served, served_again = fabric.setup_dataloaders(loader, resumed)
    unbroken = []
    for _ in range(3):
        for batch in served:
            unbroken.append(batch.n_id.tolist())
            if len(unbroken) == stop:
                resumed.load_state_dict(loader.state_dict())
    return unbroken[stop:], [batch.n_id.tolist() for _ in range(3 - stop // 4) for batch in served_again]


@pytest.mark.parametrize(("size", "is_launched_with_function"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("stop", [4, 6], ids=["at an epoch's end", "in mid-epoch"])
def test_a_loop_under_fabrics_own_strategies_resumes(size, is_launched_with_function, stop):
    results = ranks.run(size, under_fabric, stop, is_launched_with_function)
    for unbroken, resumed in results:
        assert len(unbroken) == 12 - stop
        assert_close(resumed, unbroken)
    assert size == 1 or results[0] != results[1]


@pytest.mark.long
def two_passes_at_once():
    fabric = L.Fabric(strategy="scalegnn", accelerator="cpu", devices=1)
    fabric.launch()
    loader = fabric.setup_dataloaders(of_nodes(batch_size=9, sampler=RandomSampler(ALL)))
    with torch.no_grad():
        steps = [(one.input_id.tolist(), other.input_id.tolist()) for one, other in zip(loader, loader, strict=True)]
    fabric.strategy.teardown()
    return [[seed for batch in batches for seed in batch] for batches in zip(*steps, strict=True)]


def test_two_sharded_passes_at_once_each_keep_their_samplers_order():
    [(one, other)] = ranks.run(1, two_passes_at_once)
    assert sorted(one) == sorted(other) == ALL and one != other


def test_our_strategy_refuses_what_it_would_get_wrong():
    def refusals():
        learned = graphs.directed()
        learned.x.requires_grad_()
        split = NeighborLoader(graphs.directed(), [2], sampler=DistributedSampler(ALL, 2, 0))
        for loader, named in [(NeighborLoader(learned, [2]), "`x` needs a gradient"), (split, "splits the seeds 2")]:
            with pytest.raises(ValueError, match=named):
                trainer_on((1, 1, 1)).fit(Records(), loader)

    def split_by_hand():
        loader = NeighborLoader(graphs.directed(), [2], ALL[int(os.environ["RANK"]) :: 2])
        with pytest.raises(ValueError, match="Pass all seeds on every rank"):
            trainer_on((1, 1, 1)).fit(Records(), loader)

    ranks.run(1, refusals)
    ranks.run(2, split_by_hand)
    ranks.stop(2)
