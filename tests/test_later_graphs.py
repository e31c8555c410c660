"""A trained module finds its columns in a later export by name, or the run stops and says why."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, schema
from lightning_scalegnn.models import NodeClassifier
from support import DATA, ranks, simulated_ranks
from support.commands import in_fork
from support.marks import needs_triton
from support.tables import people, store_of
from support.trainers import trainer_on
from support.training import QUIET

FLAGS = "--categorical-columns plan,town --ignore-columns spend --random-split .6,.2,.2"
LATER = "--categorical-columns town,plan"
PEOPLE = people()


def classifier(**options):
    torch.manual_seed(0)
    return NodeClassifier(2, 2, hidden_channels=8, dropout=0, **{"standardize": True, "categories": [3, 2]} | options)


class Own(L.LightningModule):
    """It predicts what it is given."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def training_step(self, batch):
        return self.linear(batch.x.nan_to_num()).mean()

    def predict_step(self, batch):
        return torch.cat([batch.x.nan_to_num(), batch.categories], 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def predicted(module, store, grid=None, **options):
    return trainer_on(grid).predict(module, datamodule=ScaleGNNDataModule(store), **options)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With both modules trained on `first`. `later` has its columns in reverse, one more, and other letter case."""
    folder = tmp_path_factory.mktemp("exports")
    first = store_of(folder / "first", PEOPLE, FLAGS)
    store_of(folder / "later", {name.upper(): PEOPLE[name] for name in reversed(PEOPLE) if name != "label"}, LATER)
    for name, module in ("ready", classifier()), ("own", Own()):
        (trainer := trainer_on(None)).fit(module, datamodule=ScaleGNNDataModule(first))
        trainer.save_checkpoint(folder / f"{name}.ckpt")
        trainer.save_checkpoint(folder / f"{name} weights.ckpt", weights_only=True)
    return folder


def test_any_module_gets_its_columns_from_its_checkpoint(folder):
    expected = predicted(Own(), folder / "first/store")
    assert_close(predicted(Own(), folder / "later/store", ckpt_path=folder / "own.ckpt"), expected)
    assert_close(predicted(Own.load_from_checkpoint(folder / "own.ckpt"), folder / "later/store"), expected)
    assert predicted(Own(), folder / "later/store").shape == (60, 5)


def test_a_module_that_was_just_trained_gets_its_columns(folder):
    with pytest.warns(UserWarning, match="`x` has NaN for missing cells"):
        trainer_on(None).fit(module := Own(), datamodule=ScaleGNNDataModule(folder / "first/store"))
    assert_close(predicted(module, folder / "later/store"), predicted(Own(), folder / "first/store"))


def test_forked_ranks_hand_the_columns_to_the_parent_and_to_a_checkpoint_of_weights(folder, tmp_path):
    def run():
        saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "own", save_weights_only=True)
        options = QUIET | {"max_epochs": 1, "devices": 2, "enable_checkpointing": True, "callbacks": saving}
        trainer = L.Trainer(strategy=ScaleGNNStrategy(start_method="fork"), **options)
        trainer.fit(module := Own(), datamodule=ScaleGNNDataModule(folder / "first/store"))
        expected, later = predicted(Own(), folder / "first/store"), folder / "later/store"
        assert_close(predicted(module, later), expected)
        assert_close(predicted(Own.load_from_checkpoint(tmp_path / "own.ckpt"), later), expected)
        assert_close(predicted(Own(), later, (1, 1, 1), ckpt_path=tmp_path / "own.ckpt"), expected)

    done = in_fork(tmp_path, run)
    assert done.code == 0, done.err


def test_one_datamodule_serves_each_module_its_own_columns(folder):
    datamodule, trainer = ScaleGNNDataModule(folder / "later/store"), trainer_on(None)
    assert trainer.predict(Own(), datamodule=datamodule, ckpt_path=folder / "own.ckpt")[0].shape == (60, 4)
    assert trainer_on(None).predict(Own(), datamodule=datamodule)[0].shape == (60, 5)


@pytest.mark.parametrize("name", ["ready.ckpt", "ready weights.ckpt"])
def test_the_ready_made_model_brings_its_columns_and_its_scales(folder, name):
    def run(store, grid=None):
        return predicted(NodeClassifier.load_from_checkpoint(folder / name), folder / store / "store", grid)

    assert_close(ranks.run(2, run, "later", (2, 1, 1)), [run("first")] * 2)


@needs_triton
def test_the_simulated_device_holds_the_matched_columns(folder):
    def run():
        from support.simulated_device import SimulatedAccelerator

        module, data = NodeClassifier.load_from_checkpoint(folder / "ready.ckpt"), folder / "later/store"
        trainer = trainer_on((1, 1, 1), accelerator=SimulatedAccelerator())
        return trainer.predict(module, datamodule=ScaleGNNDataModule(data))[0].cpu()

    expected = predicted(NodeClassifier.load_from_checkpoint(folder / "ready.ckpt"), folder / "first/store")
    assert_close(simulated_ranks.run(1, run, triton=False)[0], expected)


def test_an_unseen_category_counts_as_an_empty_cell(folder, tmp_path):
    def run(name, plan):
        nodes = PEOPLE | {"plan": [plan if own == "007" else own for own in PEOPLE["plan"]]}
        return predicted(classifier(), store_of(tmp_path / name, nodes, FLAGS), ckpt_path=folder / "ready.ckpt")

    assert_close(unseen := run("unseen", "aaa"), run("empty", ""))
    assert not torch.allclose(unseen, run("same", "007"))


@pytest.mark.parametrize(
    ("without", "flags", "message"),
    [
        ("1e3", LATER, "the feature column '1e3', which this graph lacks. It has 'null', 'spend'"),
        ("", "--categorical-columns plan", "the categorical column 'town', .* Pass `--categorical-columns`"),
    ],
)
def test_a_missing_column_is_named_on_every_rank(folder, tmp_path, without, flags, message):
    store = store_of(tmp_path / "less", {name: cells for name, cells in PEOPLE.items() if name != without}, flags)

    def run():
        with pytest.raises(ValueError, match=message):
            predicted(Own(), store, (2, 1, 1), ckpt_path=folder / "own.ckpt")
        return True

    assert all(ranks.run(2, run))


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ("--edge-feature-columns source,target", "--edge-feature-columns target,source", "`--edge-feature-columns`"),
        ("--weight-column source", "", "has none. Convert it with `--weight-column`"),
        ("--label-columns p,q", "--label-columns q,p", "`--label-columns`"),
        ("--label-columns label", "--label-columns p", "classes have names, but this graph's are numbers"),
    ],
)
def test_other_attributes_must_come_from_the_same_columns(tmp_path, first, later, message):
    nodes = PEOPLE | {"p": [0, 1] * 30, "q": [1, 0] * 30}
    flags = "--feature-columns null,1e3 --source-column source --target-column target --random-split .5,0,.5"
    first, later = (store_of(tmp_path / name, nodes, f"{flags} {own}") for name, own in (("a", first), ("b", later)))
    module = classifier(categories=None, multilabel=message == "`--label-columns`")
    trainer_on(None, max_epochs=1).fit(module, datamodule=ScaleGNNDataModule(first))
    with pytest.raises(ValueError, match=message):
        trainer_on(None).test(module, datamodule=ScaleGNNDataModule(later))


def test_a_graph_without_names_gets_a_warning(tmp_path):
    store = store_of(tmp_path / "first", PEOPLE, "--feature-columns null,1e3 --random-split 1,0,0")
    trainer_on(None).fit(module := classifier(categories=None), datamodule=ScaleGNNDataModule(store))
    with pytest.warns(UserWarning, match="have no names, so they are taken in the order"):
        predicted(module, Data(x=torch.ones(3, 2), edge_index=torch.zeros(2, 1, dtype=torch.long)))


def test_a_new_run_may_start_from_the_weights_of_other_columns(tmp_path):
    module = classifier(categories=None)
    first, other = (
        store_of(tmp_path / name, PEOPLE, f"--feature-columns null,{name} --random-split 1,0,0")
        for name in ("1e3", "spend")
    )
    trainer_on(None).fit(module, datamodule=ScaleGNNDataModule(first))
    with pytest.warns(UserWarning, match="goes on with the graph's own columns"):
        trainer_on(None).fit(module, datamodule=ScaleGNNDataModule(other))
    assert schema.of_module(module)[None].columns.features == ["null", "spend"]


def test_embeddings_of_nodes_are_refused_for_other_nodes(tmp_path):
    nodes = {name: PEOPLE[name] for name in ("id", "label")}
    first = store_of(tmp_path / "first", nodes, "--random-split 1,0,0")
    trainer_on(None).fit(module := NodeClassifier(out_channels=2, num_nodes=60), datamodule=ScaleGNNDataModule(first))
    assert predicted(module, store_of(tmp_path / "same", nodes)).shape == (60, 2)
    with pytest.raises(ValueError, match="an embedding for each of the 60 node ids"):
        predicted(module, store_of(tmp_path / "reversed", {name: cells[::-1] for name, cells in nodes.items()}))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"categories": None}, r"needs `categories=\[3, 2\]`"), ({"standardize": None}, "Pass `standardize=True`")],
)
def test_a_model_that_does_not_fit_the_columns_is_told_what_to_pass(folder, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_on(None).fit(classifier(**options), datamodule=ScaleGNNDataModule(folder / "first/store"))


def test_a_stored_checkpoint_with_columns_and_a_store_of_version_3_give_what_they_gave(folder):
    """The store is the fixture's `later`, and the checkpoint its `ready.ckpt`."""
    module = NodeClassifier.load_from_checkpoint(DATA / "columns_version_1.ckpt", weights_only=True)
    expected = torch.load(DATA / "columns_version_1.pt")
    assert_close(predicted(module, DATA / "store_version_3"), expected)
    assert_close(predicted(module, folder / "first/store"), expected)


def test_newer_columns_are_refused():
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        schema.loaded({schema.KEY: {"version": 3}})
