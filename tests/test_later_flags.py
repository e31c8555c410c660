"""A later export that was converted with other flags than training's is refused, where those change its meaning."""

import lightning as L
import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule, schema
from lightning_scalegnn.cli import convert
from lightning_scalegnn.graph.times import DATES
from lightning_scalegnn.io.opening import open_graph
from support import DATA, graphs
from support.commands import save, scalegnn
from support.trainers import trainer_on

TABLES = "--nodes @nodes --edges @edges"
TYPED = "--nodes user=@nodes --edges user,calls,shop=@edges"
RANDOM = f"{TABLES} --random-split .5,.2,.3"


class Counts(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * 1

    def test_step(self, batch):
        self.log("edges", float(batch.num_edges), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def export(tmp_path):
    edges = [(node, (3 * node + 1) % 41) for node in range(41)]
    (tmp_path / "nodes").write_text("id,age\n" + "".join(f"{node},{node % 7}\n" for node in range(41)))
    for name, rows in ("edges", edges), ("both", edges + [pair[::-1] for pair in edges]):
        (tmp_path / name).write_text("from,to,t\n" + "".join(f"{one},{other},5\n" for one, other in rows))
    for name, time in ("seconds", 1_700_000_000), ("millis", 1_700_000_000_000):
        (tmp_path / name).write_text(f"from,to,t\n0,1,{time}\n")
    save(tmp_path / "graph.npz", graphs.directed())

    def export(name, flags):
        convert.main(f"{flags.replace('@', f'{tmp_path}/')} --quiet {tmp_path / name}".split())
        return tmp_path / name

    return export


def trained_on(store):
    trainer_on(None, max_epochs=1).fit(module := Counts(), datamodule=ScaleGNNDataModule(store))
    return module


def edges_seen(module, store, **options):
    return trainer_on(None).test(module, datamodule=ScaleGNNDataModule(store, **options), verbose=False)[0]["edges"]


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (f"{TABLES} --undirected", TABLES, "with `--undirected`"),
        ("--nodes @nodes --edges @both", TABLES, "with `--undirected`"),
        (TABLES, f"{TABLES} --undirected", "without `--undirected`"),
        ("@graph.npz --undirected", "@graph.npz", "with `--undirected`"),
        (f"{TYPED} --undirected", TYPED, "rev_calls.*with `--undirected`"),
        (TABLES, f"{TABLES} --weight-column t", "without `--weight-column`"),
        (TABLES, f"{TABLES} --source-column to --target-column from", "--source-column from --target-column to"),
        (f"{TABLES} --time-column t --time-format seconds", f"{TABLES} --time-column t", "`--time-format` of training"),
        ("--edges @seconds --time-column t", "--edges @millis --time-column t", "Unix seconds, but .* milliseconds"),
        (RANDOM, f"{RANDOM} --random-seed 1", "`--random-split` gave this graph another split"),
    ],
)
def test_other_flags_are_refused(export, first, later, message):
    with pytest.raises(ValueError, match=message):
        edges_seen(trained_on(export("first", first)), export("later", later))


@pytest.mark.parametrize(
    ("first", "later", "options", "edges"),
    [
        (f"{TABLES} --undirected", "--nodes @nodes --edges @both", {}, 82),
        (RANDOM, f"{RANDOM} --dtype fp16", {}, 41),
        (RANDOM, f"{RANDOM} --random-seed 1", {"input_test_nodes": [3]}, 41),
    ],
)
def test_other_flags_that_mean_the_same_pass(export, first, later, options, edges):
    assert edges_seen(trained_on(export("first", first)), export("later", later), **options) == edges


def test_a_stored_checkpoint_of_format_2_knows_its_conversion():
    """It is of `Counts` on the store of version 4."""
    saved = schema.in_checkpoint(torch.load(DATA / "columns_version_2.ckpt", weights_only=True))
    assert saved == schema.of_graph(open_graph(DATA / "store_version_4"))
    assert (saved[None].reciprocity, saved[None].has_added_reverses, saved[None].time_unit) == (1, True, DATES)


def test_an_untrained_ready_made_model_predicts_nothing(tmp_path):
    save(tmp_path / "graph.npz", graphs.directed())
    assert "needs a trained model" in scalegnn(tmp_path, "predict --data.data graph.npz", code=2).err
