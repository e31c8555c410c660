"""`scalegnn fit` on tables, with no code: regression, types, no features, neighbourhoods."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch_geometric.data import Data

from support import DATA, graphs
from support.commands import save, scalegnn
from support.tables import people, store_of

SMALL = "--trainer.accelerator cpu --trainer.strategy.strict true --model.hidden_channels 16 --model.lr 0.02"
TWO = "--trainer.devices 2 --trainer.strategy.start_method fork"
SPLIT = "--random-split .6,.2,.2"
PEOPLE = people(200)


def fitted(folder, store, options="", epochs=1):
    scalegnn(folder, f"fit --data.data {store} {SMALL} --trainer.max_epochs {epochs} {options}")
    return max(folder.rglob("*.ckpt"))


def predictions(folder, store, checkpoint, part="", options=""):
    scalegnn(folder, f"predict --data.data {store} --ckpt_path {checkpoint} --trainer.accelerator cpu {options}")
    return pq.read_table(folder / "predictions" / part).sort_by("id").to_pydict()


def test_numbers_are_regressed_in_their_own_unit(tmp_path):
    store = store_of(tmp_path / "graph", PEOPLE, f"--label-columns spend {SPLIT}")
    checkpoint = fitted(tmp_path, store, f"--model.architecture mlp --model.dropout 0 {TWO}", 60)
    table = predictions(tmp_path, store, checkpoint)
    errors = np.abs(np.subtract(table["prediction"], PEOPLE["spend"]))
    assert table["label"] == pytest.approx(PEOPLE["spend"]) and errors.mean() < 0.4 * np.std(PEOPLE["spend"])
    out = scalegnn(tmp_path, f"test --data.data {store} --ckpt_path {checkpoint} --trainer.accelerator cpu").out
    mae, rmse = (float(re.findall(rf"test_{name}[ │]+([\d.]+)", out)[-1]) for name in ("mae", "rmse"))
    assert errors.mean() / 2 < mae < rmse < 3 * errors.mean()


def test_a_typed_graph_needs_no_model_and_takes_neighbourhoods(tmp_path):
    flags = "--categorical-columns user=plan --ignore-columns user=spend"
    store = store_of(tmp_path / "graph", PEOPLE, f"{flags} {SPLIT}", is_typed=True)
    checkpoint = fitted(tmp_path, store, f"--data.num_neighbors [3,3] --data.batch_size 30 {TWO}", 6)
    table = predictions(tmp_path, store, checkpoint, "user")
    assert np.mean(np.equal(table["prediction_label"], PEOPLE["label"])) > 0.8
    later = {name: PEOPLE[name] for name in ("1e3", "plan", "id", "null", "spend")}
    later = store_of(tmp_path / "later", later, flags, is_typed=True)
    again = predictions(tmp_path, later, checkpoint, "user", "--data.num_neighbors [3,3] --data.batch_size 30")
    assert again["prediction_label"] == table["prediction_label"]
    np.testing.assert_allclose(again["prediction"], table["prediction"], atol=1e-5)
    tables = "--nodes user=later/nodes.csv --edges user,knows,user=later/ring.csv user,at,shop=later/shops.csv"
    scalegnn(tmp_path, f"convert one_way {tables} {flags}")
    refusal = scalegnn(tmp_path, f"predict --data.data one_way --ckpt_path {checkpoint}", code=2).err
    assert "trained on undirected edges" in refusal and "with `--undirected`" in refusal
    scalegnn(tmp_path, f"convert no_shops {tables.rpartition(' ')[0]} {flags} --undirected")
    refusal = scalegnn(tmp_path, f"predict --data.data no_shops --ckpt_path {checkpoint}", code=2).err
    assert "needs the types ['shop'" in refusal


def test_nodes_without_features_get_embeddings(tmp_path):
    nodes = {"id": PEOPLE["id"], "label": ["near"] * 100 + ["far"] * 100}
    store = store_of(tmp_path / "graph", nodes, SPLIT)
    table = predictions(tmp_path, store, fitted(tmp_path, store, TWO, 30))
    assert np.mean(np.equal(table["prediction_label"], nodes["label"])) > 0.9


def test_only_features_from_tables_are_standardised_by_default(tmp_path):
    store, data = store_of(tmp_path / "graph", PEOPLE, SPLIT), graphs.directed()
    torch.save(data, tmp_path / "graph.pt")
    runs = [
        (store, ""),
        (store, "--model.standardize false"),
        ("graph.pt", ""),
        ("graph.pt", "--model.standardize true"),
    ]
    saved = [torch.load(fitted(tmp_path, *run), weights_only=True) for run in runs]
    assert [own["hyper_parameters"].get("standardize") for own in saved] == [True, False, None, True]
    assert all(weight.isfinite().all() for own in saved for weight in own["state_dict"].values())
    torch.testing.assert_close(saved[3]["state_dict"]["_encoder.scaler.centre"], data.x[data.train_mask].mean(0))


def test_a_checkpoint_of_the_first_release_takes_a_table_as_it_is(tmp_path):
    data, checkpoint = graphs.directed(), DATA / "release_0.1.0" / "step=4.ckpt"
    rows = [",".join(map(str, [node, *row])) for node, row in enumerate(data.x.tolist())]
    (tmp_path / "nodes.csv").write_text("\n".join([",".join(["id", *"abcdefghijk"]), *rows]))
    np.savetxt(tmp_path / "edges.csv", data.edge_index.t(), "%d", ",")
    save(tmp_path / "graph.npz", Data(x=data.x, edge_index=data.edge_index))
    scalegnn(tmp_path, "convert --nodes nodes.csv --edges edges.csv store")
    got, expected = (predictions(tmp_path, source, checkpoint)["prediction"] for source in ("store", "graph.npz"))
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_mask": np.ones((67, 3), bool)}, "`scalegnn convert SOURCE OUT --split 0`"),
        ({"train_mask": None}, "`scalegnn convert --random-split 0.6,0.2,0.2`"),
        ({"y": np.full(67, -3)}, "`--model.regression true`"),
        ({"y": np.where(np.arange(67) % 2, np.nan, 0.5)}, "has no finite `y`"),
    ],
)
def test_a_refusal_names_the_flag_that_helps(tmp_path, changes, message):
    save(tmp_path / "graph.npz", graphs.directed(), **changes)
    assert message in scalegnn(tmp_path, "fit --data.data graph.npz", code=2).err


def test_a_link_model_fills_in_and_embeds_too(tmp_path):
    store = store_of(tmp_path / "graph", PEOPLE, "--categorical-columns plan")
    options = "--model lightning_scalegnn.models.LinkSAGE --data.neg_sampling binary --data.edge_batch_size 200"
    scalegnn(tmp_path, f"fit --data.data {store} {options} --trainer.max_epochs 1 --trainer.accelerator cpu")
    checkpoint = max(tmp_path.rglob("*.ckpt"))
    assert torch.load(checkpoint)["hyper_parameters"]["categories"] == [3]
    assert np.abs(predictions(tmp_path, store, checkpoint)["prediction"]).max() < 100


def test_rounding_that_blurs_a_column_is_told(tmp_path, capsys):
    store_of(tmp_path / "graph", PEOPLE | {"year": [2000 + row % 20 for row in range(200)]}, "--dtype bf16")
    assert "rounds away much of what tells 'year' apart" in capsys.readouterr().out
