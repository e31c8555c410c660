"""Evaluation sees graphs like training's, and the whole graph wherever that is one."""

import gc
import math
import os
from unittest import mock

import lightning as L
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import degree, scatter

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, rank_links
from lightning_scalegnn.io.memory import source_of_hetero_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.loaders import following
from lightning_scalegnn.session.batches import made_whole
from support import graphs, ranks, simulated_ranks
from support.marks import needs_triton
from support.trainers import trainer_on
from support.training import QUIET

pytestmark = pytest.mark.filterwarnings("ignore")

NODES, DEGREE = 120, 24
HOPS, UNIFORM = {"batch_size": 16, "num_neighbors": [3]}, {"batch_size": 30}
STRATEGIES = pytest.mark.parametrize("grid", [None, (1, 1, 1)], ids=["plain", "scalegnn"])


def regular():
    """Each node has `DEGREE` neighbours, and features of 1."""
    targets = torch.arange(NODES).repeat_interleave(DEGREE)
    edge_index = torch.stack([(targets + 1 + torch.arange(DEGREE).repeat(NODES)) % NODES, targets])
    masks = {f"{split}_mask": torch.arange(NODES) % 3 == rest for rest, split in enumerate(("train", "val", "test"))}
    return Data(x=torch.ones(NODES, 1), edge_index=edge_index, **masks)


def gin():
    return gnn.GINConv(nn.Identity(), eps=-1.0)


class Scatter(nn.Module):
    def __init__(self, how="sum"):
        super().__init__()
        self.how = how

    def forward(self, x, edge_index):
        return scatter(x[edge_index[0]], edge_index[1], 0, len(x), self.how)


class Counter(L.LightningModule):
    """Keeps, for each batch, the ids that the stage's mask selects and what its layer gives them."""

    def __init__(self, layer=gin):
        super().__init__()
        self.layer, self.scale, self.seen = layer(), nn.Parameter(torch.ones(())), {}

    def forward(self, batch):
        return self.layer(batch.x, batch.edge_index)[:, 0]

    def keep(self, batch, split):
        mask = batch[f"{split}_mask"]
        self.seen.setdefault(split, []).append(made_whole((batch.n_id[mask], self(batch)[mask])))

    def training_step(self, batch, _):
        return (self(batch) * self.scale).mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.keep(batch, "val")

    def test_step(self, batch, _):
        self.keep(batch, "test")

    def predict_step(self, batch, _):
        return batch.n_id[: batch.batch_size], self(batch)[: batch.batch_size]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)

    def sums(self, split="test"):
        """After checking that each of the split's nodes was scored once."""
        ids, values = map(torch.cat, zip(*self.seen.pop(split), strict=True))
        assert ids.sort().values.tolist() == regular()[f"{split}_mask"].nonzero()[:, 0].tolist()
        return values


def run(grid, layer, loading, **options):
    module, datamodule = Counter(layer), ScaleGNNDataModule(regular(), **loading)
    trainer = trainer_on(grid, {"strict": False}, max_epochs=1, limit_train_batches=1, **options)
    trainer.fit(module, datamodule)
    trainer.test(module, datamodule, verbose=False)
    return module, trainer, datamodule


def assert_like_training(sums, loading):
    if "num_neighbors" in loading:
        assert set(sums.tolist()) == {3}
    else:  # A node keeps each neighbour with a chance of 29 in 119.
        assert float(sums.mean()) == pytest.approx(DEGREE * 29 / 119, rel=0.15)


@STRATEGIES
@pytest.mark.parametrize("loading", [HOPS, UNIFORM], ids=["hops", "uniform"])
@pytest.mark.parametrize("layer", [gin, Scatter])
def test_sums_keep_the_scale_of_training(layer, loading, grid):
    module, _, _ = run(grid, layer, loading, num_sanity_val_steps=1)
    assert_like_training(module.sums("val"), loading)
    assert_like_training(module.sums("test"), loading)


@STRATEGIES
@pytest.mark.parametrize("loading", [HOPS, UNIFORM], ids=["hops", "uniform"])
@pytest.mark.parametrize("layer", [lambda: gnn.GCNConv(1, 1), lambda: Scatter("mean")], ids=["gcn", "mean"])
def test_other_models_get_the_whole_graph(layer, loading, grid):
    module, _, _ = run(grid, layer, loading)
    data = regular()
    assert len(module.seen["val"]) == len(module.seen["test"]) == 1
    assert_close(module.sums(), module(data)[data.test_mask].detach())


@pytest.mark.parametrize(
    ("loading", "expected"),
    [
        (HOPS | {"eval_num_neighbors": "all"}, DEGREE),
        (UNIFORM | {"eval_num_neighbors": "all"}, DEGREE),
        (HOPS | {"eval_num_neighbors": [7]}, 7),
        (UNIFORM | {"rescale": True}, DEGREE),
        (HOPS | {"num_neighbors": [-1]}, DEGREE),
        ({}, DEGREE),
    ],
    ids=str,
)
def test_a_choice_wins_and_the_whole_graph_stays_where_it_is_right(loading, expected):
    module, _, _ = run((1, 1, 1), gin, loading)
    assert float(module.seen["test"][0][1][0]) == expected
    assert len(module.seen["test"]) == (1 if expected == DEGREE else 3)


@STRATEGIES
def test_a_step_cannot_score_another_split_on_its_neighbourhoods(grid):
    class Both(Counter):
        def test_step(self, batch, _):
            self.keep(batch, "val")

    with pytest.raises(ValueError, match=r"`val_mask` would select mere neighbours.*`test_mask`"):
        trainer_on(grid).test(Both(), ScaleGNNDataModule(regular(), **HOPS))
    trainer_on(grid).test(module := Both(), ScaleGNNDataModule(regular(), **UNIFORM), verbose=False)
    assert_like_training(module.sums("val"), UNIFORM)


def test_rescale_does_not_cover_a_sum_outside_a_layer():
    module, _, _ = run((1, 1, 1), Scatter, UNIFORM | {"rescale": True})
    assert_like_training(module.sums(), UNIFORM)


@pytest.mark.parametrize("option", [{"disjoint": True}, {"eval_batch_size": 8}])
def test_the_whole_graph_is_refused_beside_an_option_that_needs_samples(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` needs samples"):
        ScaleGNNDataModule(regular(), **HOPS, eval_num_neighbors="all", **option)


def test_the_run_says_which_it_took():
    with mock.patch("lightning_scalegnn.loaders.datamodule.rank_zero_info") as say:
        run(None, gin, HOPS)
        run(None, lambda: Scatter("max"), UNIFORM)
    said = [call.args[0] for call in say.call_args_list]
    assert said[1].startswith("ScaleGNN tests on neighbourhoods with training's fan-outs, [3], since GINConv")
    assert said[3] == "ScaleGNN tests on the whole graph."


@STRATEGIES
@pytest.mark.parametrize("loading", [HOPS, UNIFORM], ids=["hops", "uniform"])
def test_a_checkpoint_tells_a_fresh_run_how_it_was_trained(loading, grid, tmp_path):
    _, trainer, _ = run(grid, Scatter, loading)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    fresh, loaded = Counter(Scatter), Counter.load_from_checkpoint(path, layer=Scatter, weights_only=True)
    trainer_on(grid).test(fresh, ScaleGNNDataModule(regular()), ckpt_path=path, verbose=False)
    trainer_on(grid).test(loaded, ScaleGNNDataModule(regular(), 5, num_neighbors=[9]), verbose=False)
    assert_like_training(fresh.sums(), loading)
    assert_like_training(loaded.sums(), loading)


def test_a_record_of_the_first_format_is_read_and_a_later_one_refused():
    entry = {"version": 1, "fan_outs": {None: (3,)}, "seed_types": (None,), "weight_attr": None, "pieces": {}}
    entry |= {"node_pieces": {}, "pair_types": (), "size": 16, "rescale": False}
    entry |= {"culprit": "GINConv", "depth": 1, "is_seen": True}
    following.restore(module := Counter(Scatter), {"scalegnn_training": entry})
    trainer_on(None).test(module, ScaleGNNDataModule(regular()), verbose=False)
    assert_like_training(module.sums(), HOPS)
    with pytest.raises(ValueError, match="format 3"):
        following.restore(module, {"scalegnn_training": entry | {"version": 3}})


def test_a_new_fit_replaces_the_record():
    module, _, _ = run(None, gin, HOPS)
    module.seen.clear()
    trainer_on(None, max_epochs=1, num_sanity_val_steps=1).fit(module, ScaleGNNDataModule(regular()))
    trainer_on(None).test(module, ScaleGNNDataModule(regular(), **HOPS), verbose=False)
    assert set(module.sums("val").tolist()) == set(module.sums("test").tolist()) == {DEGREE}


@STRATEGIES
def test_a_module_that_was_never_trained_is_judged_by_its_layers_or_refused(grid):
    datamodule, trainer = ScaleGNNDataModule(regular(), **HOPS), trainer_on(grid)
    trainer.test(known := Counter(gin), datamodule, verbose=False)
    assert_like_training(known.sums(), HOPS)
    trainer.test(mean := Counter(lambda: Scatter("mean")), datamodule, verbose=False)
    assert len(mean.seen["test"]) == 1
    with pytest.raises(ValueError, match=r"test_evaluation.py:\d+ depends .* `eval_num_neighbors=\[3\]`"):
        trainer.test(Counter(Scatter), datamodule, verbose=False)


def test_only_the_first_step_that_has_a_loss_is_watched():
    watched = []

    class Skipping(Counter):
        def training_step(self, batch, number):
            watched.append(torch.overrides.has_torch_function([self.scale]))
            return super().training_step(batch, number) if number else None

    trainer_on(None, max_epochs=1).fit(module := Skipping(Scatter), ScaleGNNDataModule(regular(), **UNIFORM))
    assert watched == [True, True, False, False]
    assert_like_training(module.sums("val"), UNIFORM)


class WarmingUp(Counter):
    """It takes means in its first epoch, and sums from then on."""

    def forward(self, batch):
        self.layer.how = "sum" if self.global_step > 1 else "mean"
        return super().forward(batch) * self.scale


@STRATEGIES
@pytest.mark.parametrize("validates", [True, False])
def test_a_sum_that_begins_later_is_refused_the_whole_graph_and_then_followed(validates, grid):
    module, datamodule = WarmingUp(Scatter), ScaleGNNDataModule(regular(), **HOPS)
    trainer = trainer_on(grid, max_epochs=2, limit_train_batches=1, limit_val_batches=float(validates))
    with pytest.raises(ValueError, match=r"showed no sum.*test_evaluation.py:\d+ .*`eval_num_neighbors=\[3\]`"):
        trainer.fit(module, datamodule)
        trainer.test(module, datamodule, verbose=False)
    assert trainer.global_step == 2
    module.seen.clear()
    trainer.test(module, datamodule, verbose=False)
    assert_like_training(module.sums(), HOPS)


@STRATEGIES
def test_a_metric_may_count_degrees_and_use_numpy(grid):
    class ByDegree(Counter):
        def validation_step(self, batch, _):
            counts = degree(batch.edge_index[1], batch.num_nodes)
            scores = self(batch) * self.scale
            is_right = torch.from_numpy(scores.numpy().round()) == 1
            self.log("hubs", (is_right * counts.log1p())[counts > 9].mean() + scores.square().sum(), batch_size=1)

    trainer = trainer_on(grid, {"strict": False}, max_epochs=1, limit_train_batches=1)
    trainer.fit(ByDegree(lambda: Scatter("mean")), ScaleGNNDataModule(regular(), **HOPS))
    assert float(trainer.callback_metrics["hubs"]) == pytest.approx(math.log1p(DEGREE) + NODES)


class Total(nn.Module):
    def forward(self, x, edge_index):
        return x * x.sum(0)


@STRATEGIES
def test_a_sum_over_all_nodes_gets_batches_of_trainings_size_even_with_all_neighbours(grid):
    module, _, _ = run(grid, Total, UNIFORM)
    assert set(module.sums().tolist()) <= {29, 30, 31}
    module, trainer, datamodule = run(grid, Total, {"batch_size": 1, "num_neighbors": [-1]})
    assert set(module.sums().tolist()) == {1 + DEGREE}
    with pytest.raises(ValueError, match=r"test_evaluation.py:\d+ may grow with the batch"):
        trainer.predict(module, datamodule)


def test_loaders_that_are_passed_to_the_trainer_follow_too():
    module, datamodule = Counter(Scatter), ScaleGNNDataModule(regular(), **HOPS)
    trainer_on((1, 1, 1), max_epochs=1).fit(module, datamodule.train_dataloader(), datamodule.val_dataloader())
    assert_like_training(module.sums("val"), HOPS)


def test_a_loader_that_cannot_see_the_model_says_so():
    with pytest.warns(UserWarning, match=r"cannot see the model.*`eval_num_neighbors=\[3\]`"):
        [batch] = ScaleGNNDataModule(regular(), **HOPS).test_dataloader()
    assert batch.num_nodes == NODES


@pytest.mark.parametrize("layer", [gin, Scatter])
def test_such_a_loaders_batch_is_refused_to_a_model_that_sums(layer):
    [batch] = ScaleGNNDataModule(regular(), **HOPS).test_dataloader()
    module, refusal = Counter(layer), r"(?s)At \S*test_evaluation.py:\d+.*`eval_num_neighbors=\[3\]`"
    with pytest.raises(ValueError, match=refusal):
        module(batch)
    with pytest.raises(ValueError, match=refusal):
        module.layer(batch.x, batch.edge_index)
    with pytest.raises(ValueError, match=refusal):
        trainer_on(None).test(module, ScaleGNNDataModule(regular(), **HOPS).test_dataloader())
    [chosen] = ScaleGNNDataModule(regular(), **HOPS, eval_num_neighbors="all").test_dataloader()
    assert set(module(chosen).tolist()) == {DEGREE}


@pytest.mark.parametrize("layer", [lambda: gnn.GCNConv(1, 1), lambda: Scatter("mean")], ids=["gcn", "mean"])
def test_such_a_loader_serves_other_models_and_leaves_nothing_behind(layer):
    module, hooks = Counter(layer), nn.modules.module._global_forward_pre_hooks
    earlier = set(hooks)
    [batch] = ScaleGNNDataModule(regular(), **HOPS).test_dataloader()
    with pytest.raises(AttributeError):
        Counter(nn.Module)([batch])
    assert_close(module(batch)[batch.n_id.argsort()], module(regular()))
    assert not torch.overrides.has_torch_function([batch.x])
    del batch
    gc.collect()
    assert set(hooks) <= earlier


class TwoHops(Scatter):
    def forward(self, x, edge_index):
        return super().forward(super().forward(x, edge_index) + 1, edge_index)


@STRATEGIES
def test_hops_outside_a_layer_count_towards_the_depth(grid):
    module, _, _ = run(grid, TwoHops, HOPS | {"num_neighbors": [-1]})
    assert len(module.seen["test"]) == 3


def test_a_sum_in_the_sanity_check_does_not_stop_a_fit():
    class SumsAtOnce(Counter):
        def validation_step(self, batch, *args, **kwargs):
            if self.trainer.sanity_checking:
                return self.training_step(batch, 0)
            return super().validation_step(batch, *args, **kwargs)

    module = SumsAtOnce(Scatter)
    trainer_on(None, max_epochs=1, num_sanity_val_steps=1).fit(module, ScaleGNNDataModule(regular(), **HOPS))
    assert_like_training(module.sums("val"), HOPS)


@pytest.mark.parametrize("grid", [(2, 1, 1), (1, 1, 1)], ids=["one replica", "two replicas"])
def test_all_ranks_follow_a_sum_that_any_of_them_saw(grid):
    class OnOneReplica(Counter):
        def training_step(self, batch, number):
            sums = grid == (2, 1, 1) or self.global_rank == 1
            return super().training_step(batch, number) if sums else (batch.x * self.scale).mean()

    def fit():
        module = OnOneReplica(Scatter)
        trainer_on(grid, max_epochs=1, num_sanity_val_steps=1).fit(module, ScaleGNNDataModule(regular(), **HOPS))
        return module.sums("val")

    for sums in ranks.run(2, fit):
        assert_like_training(sums, HOPS)


@pytest.mark.long
@pytest.mark.parametrize("is_ours", [True, False], ids=["scalegnn", "ddp_fork"])
def test_forked_ranks_return_the_record(is_ours):
    def fit():
        strategy, module = ScaleGNNStrategy(start_method="fork") if is_ours else "ddp_fork", Counter(Scatter)
        with mock.patch.dict(os.environ, clear=True):
            trainer = L.Trainer(**QUIET, devices=2, strategy=strategy, max_epochs=1)
            trainer.fit(module, ScaleGNNDataModule(regular(), **HOPS))
            trainer_on(None).test(module, ScaleGNNDataModule(regular()), verbose=False)
        return module.sums()

    assert_like_training(ranks.run(1, fit)[0], HOPS)


@STRATEGIES
@pytest.mark.parametrize(("hops", "nodes"), [([3, 3], None), ([3, 2], [9, 1, 66])])
def test_prediction_is_one_batch_in_the_order_of_its_nodes(hops, nodes, grid):
    module, trainer, datamodule = run(grid, gin, HOPS | {"num_neighbors": hops, "input_pred_nodes": nodes})
    [(ids, sums)] = trainer.predict(module, datamodule)
    assert ids.tolist() == (nodes or list(range(NODES)))
    assert_like_training(sums, HOPS)


@pytest.mark.parametrize(
    ("loading", "fix"), [(HOPS | {"num_neighbors": [3, 2]}, r"=\[3, 2\]`"), (UNIFORM, r"=\[6\]`.*`rescale=True`")]
)
def test_a_prediction_that_cannot_be_right_in_one_batch_is_refused(loading, fix):
    module, trainer, datamodule = run(None, gin, loading)
    with pytest.raises(ValueError, match=f"GINConv.*`eval_num_neighbors{fix}"):
        trainer.predict(module, datamodule)


CITES, TAGS = ("paper", "cites", "paper"), ("tag", "of", "paper")


def tagged():
    papers, data = regular(), HeteroData()
    data["paper"].update({name: value for name, value in papers if name != "edge_index"})
    data["tag"].x = torch.ones(40, 1)
    data[CITES].edge_index = papers.edge_index
    data[TAGS].edge_index = torch.cartesian_prod(torch.arange(40), torch.arange(NODES)).t()
    data[TAGS].edge_attr = torch.ones(40 * NODES, 2)
    return data


class Tagged(Counter):
    """Counts a paper's tags."""

    def forward(self, batch):
        assert len(batch[TAGS].edge_attr) == batch[TAGS].edge_index.size(1)
        return self.layer((batch["tag"].x, batch["paper"].x), batch[TAGS].edge_index)[:, 0]

    def keep(self, batch, split):
        mask = batch["paper"][f"{split}_mask"]
        self.seen.setdefault(split, []).append(made_whole((batch["paper"].n_id[mask], self(batch)[mask])))
        self.citations = batch[CITES].edge_index.size(1)


def mean():
    return gnn.SimpleConv("mean")


@STRATEGIES
@pytest.mark.parametrize("is_stored", [False, True])
def test_an_edge_type_that_training_never_sampled_is_left_out(is_stored, grid, tmp_path):
    data = write_store(source_of_hetero_data(tagged()), tmp_path / "s", progress=False).path if is_stored else tagged()
    module, datamodule = Tagged(mean), ScaleGNNDataModule(data, 16, num_neighbors={CITES: [3, 3], TAGS: [0, 0]})
    trainer_on(grid, max_epochs=1, limit_train_batches=1).fit(module, datamodule)
    assert set(module.sums("val").tolist()) == {0}
    assert module.citations == NODES * DEGREE


@pytest.mark.parametrize(("fan_outs", "batches"), [([2, 0], 3), ([2, 2], 1)])
def test_an_edge_type_that_some_hops_left_out_leads_to_samples(fan_outs, batches):
    module, datamodule = Tagged(mean), ScaleGNNDataModule(tagged(), 16, num_neighbors={CITES: [3, 3], TAGS: fan_outs})
    trainer_on(None).test(module, datamodule, verbose=False)
    assert len(module.seen["test"]) == batches


def test_a_zero_in_a_hop_that_cannot_reach_the_type_changes_nothing():
    data = tagged()
    data["paper", "has", "tag"].edge_index = data[TAGS].edge_index.flip(0)
    datamodule = ScaleGNNDataModule(data, 16, num_neighbors={CITES: [3, 3], TAGS: [2, 2], "has": [0, 2]})
    [batch] = datamodule.test_dataloader()
    assert batch.num_edges == data.num_edges


@STRATEGIES
@pytest.mark.parametrize(("sizes", "tags"), [({"paper": 30, "tag": 8}, 8), ({"tag": 10}, 10), (40, 10)], ids=str)
def test_typed_samples_have_the_sizes_of_training(sizes, tags, grid):
    module = Tagged(gnn.SimpleConv)
    trainer_on(grid, max_epochs=1, limit_train_batches=1).fit(module, ScaleGNNDataModule(tagged(), sizes))
    assert set(module.sums("val").tolist()) == {tags}


class Links(Counter):
    def keep(self, batch, split):
        pairs = batch.edge_label_index
        self.seen.setdefault(split, []).append(made_whole((batch.n_id[pairs], self(batch)[pairs[1]])))


@STRATEGIES
@pytest.mark.parametrize("loading", [UNIFORM, UNIFORM | {"edge_batch_size": 2}, HOPS], ids=str)
def test_each_pair_is_scored_once_on_graphs_like_trainings(loading, grid):
    pairs = torch.stack([torch.arange(20), torch.arange(20) + 50])
    data = Data(x=regular().x, edge_index=regular().edge_index, val_edge_label_index=pairs)
    module, datamodule = Links(), ScaleGNNDataModule(data, **loading, neg_sampling="binary")
    trainer_on(grid, max_epochs=1, limit_train_batches=1).fit(module, datamodule)
    scored, sums = zip(*module.seen["val"], strict=True)
    assert sorted(torch.cat(scored, 1).t().tolist()) == pairs.t().tolist()
    assert_like_training(torch.cat(sums), loading)


@STRATEGIES
@pytest.mark.parametrize(("layer", "hops"), [(gin, [3]), (mean, [0])], ids=["a sample", "no edges to exclude"])
def test_a_ranking_that_cannot_be_right_is_refused(layer, hops, grid):
    class Ranking(Counter):
        def test_step(self, batch, _):
            z = self(batch)[:, None]
            rank_links(z, z, batch.edge_label_index, 5, exclude=batch.edge_index)

    data = Data(x=regular().x, edge_index=regular().edge_index, test_edge_label_index=torch.tensor([[0], [50]]))
    datamodule = ScaleGNNDataModule(data, 8, num_neighbors=hops, neg_sampling="binary")
    with pytest.raises(ValueError, match="`eval_num_neighbors='all'`"):
        trainer_on(grid).test(Ranking(layer), datamodule)


def test_too_few_hops_are_only_ever_the_users_choice_and_give_pygs_numbers():
    """The run's advice to add a hop is about which batches to ask for. No default takes fewer than training did."""
    layer, data = gnn.GCNConv(graphs.FEATURES, 1), graphs.directed()

    def predicted(grid, **options):
        datamodule = ScaleGNNDataModule(data, 4, num_neighbors=[-1], input_pred_nodes=[9, 1, 30], **options)
        return trainer_on(grid).predict(Counter(lambda: layer), datamodule)[0][1]

    assert_close(predicted((1, 1, 1)), layer(data.x, data.edge_index)[[9, 1, 30], 0].detach())
    with pytest.warns(UserWarning, match="one more hop"):
        assert_close(predicted((1, 1, 1), eval_num_neighbors=[-1]), predicted(None, eval_num_neighbors=[-1]))


@pytest.mark.long
@pytest.mark.parametrize("loading", [HOPS, UNIFORM], ids=["hops", "uniform"])
def test_ddp_follows_too(loading):
    def fit():
        module = Counter(Scatter)
        L.Trainer(**QUIET, strategy="ddp", devices=2, max_epochs=1).fit(
            module, ScaleGNNDataModule(regular(), **loading)
        )
        return module.sums("val")

    for sums in ranks.run(2, fit):
        assert_like_training(sums, loading)
    ranks.stop(2)


@pytest.mark.long
def test_a_grid_gets_the_same_batches_as_one_rank():
    def sums(grid):
        found = [run(grid, gin, loading)[0].sums() for loading in (HOPS, UNIFORM)]
        for loading in ({"batch_size": {"paper": 30, "tag": 8}}, HOPS | {"num_neighbors": {CITES: [-1], TAGS: [0]}}):
            module = Tagged(gnn.SimpleConv)
            trainer_on(grid, max_epochs=1, limit_train_batches=1).fit(module, ScaleGNNDataModule(tagged(), **loading))
            found.append(module.sums("val"))
        return found

    assert_close(ranks.run(2, sums, (1, 2, 1)), [sums(None)] * 2)


@pytest.mark.long
@needs_triton
def test_a_device_gets_the_same_batches_as_the_host():
    def sums(is_simulated):
        from support import simulated_device  # Only the ranks may import it.

        found = []
        typed = HOPS | {"num_neighbors": {CITES: [-1], TAGS: [0]}}
        for module, data, loading in [
            (Counter(Scatter), regular(), HOPS),
            (Counter(Scatter), regular(), UNIFORM),
            (Tagged(gnn.SimpleConv), tagged(), typed),
        ]:
            accelerator = simulated_device.SimulatedAccelerator() if is_simulated else "cpu"
            trainer = trainer_on((1, 1, 1), accelerator=accelerator, max_epochs=1, limit_train_batches=1)
            with simulated_ranks.quick_permutations():
                trainer.fit(module, ScaleGNNDataModule(data, **loading))
            found.append([[tensor.cpu() for tensor in batch] for batch in module.seen["val"]])
        return found

    assert_close(simulated_ranks.run(1, sums, True), simulated_ranks.run(1, sums, False))
