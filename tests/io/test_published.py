"""The layouts in which graphs are published, their splits, and the statistics that a store records."""

import json

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.cli import convert, info
from lightning_scalegnn.datasets import read_npz
from lightning_scalegnn.graph import slots_of, statistics
from lightning_scalegnn.graph.store import Store
from support.stores import assert_holds

EDGES = np.array([[0, 0, 2, 3], [1, 3, 1, 3]])
X, Y = np.arange(10.0).reshape(5, 2), np.array([0, 1, 1, 0, 1])
MASKS = {name: np.roll(np.eye(3, 5, dtype=bool), shift, 1) for shift, name in enumerate(("train", "val", "test"))}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(line):
    convert.main([*line.split(), "store", "--quiet", "--force"])
    return Store("store")


def whole(path="store"):
    return next(iter(ScaleGNNDataModule(path).predict_dataloader()))


def csr(prefix, matrix):
    return {f"{prefix}{part}": np.array(getattr(matrix, part)) for part in ("data", "indices", "indptr", "shape")}


def adjacency(weights=(1.0, 1, 1, 1)):
    return scipy.sparse.csr_array((weights, EDGES), (5, 5))


@pytest.mark.parametrize(
    "members",
    [
        csr("adj_", adjacency()) | csr("attr_", scipy.sparse.csr_array(X)),
        csr("adj_matrix.", adjacency()) | csr("attr_matrix.", scipy.sparse.csr_array(X)),
        csr("adj_", adjacency()) | {"attr_matrix": X, "metadata": np.array({}), "idx_to_node": np.array({0: "a"})},
    ],
    ids=["csr", "dotted", "dense with pickles"],
)
def test_gnn_benchmarks_layout(members):
    np.savez_compressed("graph.npz", labels=Y, **members)
    data = read_npz("graph.npz")
    assert (data.edge_index.tolist(), data.x.tolist(), data.y.tolist()) == (EDGES.tolist(), X.tolist(), Y.tolist())
    assert set(data.keys()) == {"x", "edge_index", "y", "num_nodes"}
    assert_holds(converted("graph.npz"), data)


def test_gnn_benchmarks_weights_and_names_are_kept():
    np.savez(
        "graph.npz", labels=Y, class_names=["no", "yes"], node_names=[*"abcde"], **csr("adj_", adjacency([1, 2, 3, 4]))
    )
    store = converted("graph.npz")
    assert whole().edge_weight.tolist() == [1, 2, 3, 4] and store.class_names == ["no", "yes"]
    assert store.original_ids(slots_of(torch.arange(5), 5)).to_pylist() == [*"abcde"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adj_shape": [5, 6]}, "not square"),
        ({"adj_indices": [1, 3, 1, 5]}, "leaves the range"),
        ({"adj_data": [1]}, "has shape"),
    ],
)
def test_a_faulty_adjacency_is_refused(change, message):
    np.savez("graph.npz", **csr("adj_", adjacency()) | change)
    with pytest.raises(ValueError, match=message):
        converted("graph.npz")


def save_heterophilous():
    np.savez("graph.npz", edges=EDGES.T, node_features=X, node_labels=Y, **{f"{k}_masks": m for k, m in MASKS.items()})


def test_the_layout_of_heterophilous_graphs_with_one_of_its_splits():
    save_heterophilous()
    converted("graph.npz --split 2")
    batch = whole()
    assert (batch.edge_index.tolist(), batch.x.tolist(), batch.y.tolist()) == (EDGES.tolist(), X.tolist(), Y.tolist())
    assert all(batch[f"{name}_mask"].tolist() == masks[2].tolist() for name, masks in MASKS.items())


def test_several_splits_are_kept_and_counted_apart(capsys):
    save_heterophilous()
    converted("graph.npz")
    assert "3, of which the first has train 1, val 1, test 1. `convert --split K`" in capsys.readouterr().out
    info.main(["store", "--json"])
    assert json.loads(capsys.readouterr().out)["splits"]["train"] == [1, 1, 1]
    assert whole().train_mask.tolist() == MASKS["train"].T.tolist()


@pytest.mark.parametrize(
    ("flags", "message"), [("--split 3", "has the splits 0 to 2"), ("--random-split 1,0,0", "has a split already")]
)
def test_a_split_that_does_not_fit_is_refused(flags, message):
    save_heterophilous()
    with pytest.raises(ValueError, match=message):
        converted(f"graph.npz {flags}")


def test_a_split_needs_masks_with_several():
    np.savez("graph.npz", edge_index=EDGES, x=X, train_mask=Y > 0)
    with pytest.raises(ValueError, match="no mask has a column for each"):
        converted("graph.npz --split 0")


def test_for_tables_split_is_still_short_for_split_column(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,fold,a,b\n1,train,0,1\n2,test,1,0\n")
    (tmp_path / "edges.csv").write_text("1,2\n")
    converted("--nodes nodes.csv --edges edges.csv --split fold --label-columns -2,-1")
    assert (whole().train_mask.tolist(), whole().y.tolist()) == ([True, False], [[0, 1], [1, 0]])


def test_a_random_split_shares_out_the_labelled_nodes_by_its_seed():
    y = np.where(np.arange(300) % 3, 1, -1)
    np.savez("graph.npz", edge_index=EDGES, y=y)

    def masks(seed):
        converted(f"graph.npz --random-split 0.6,0.1,0.3 --random-seed {seed}")
        return torch.stack([whole()[f"{name}_mask"] for name in MASKS])

    assert masks(0).sum(1).tolist() == [120, 20, 60] and masks(0).sum(0).tolist() == (y > 0).tolist()
    assert torch.equal(masks(0), masks(0)) and not torch.equal(masks(0), masks(1))


def test_a_random_split_is_for_the_types_that_have_labels():
    data = HeteroData(user={"y": torch.arange(10), "num_nodes": 10}, item={"num_nodes": 4})
    torch.save(data, "graph.pt")
    nodes = converted("graph.pt --random-split .5,.2,.1").nodes
    assert [own.summary["splits"] for own in nodes.values()] == [{"train": 5, "val": 2, "test": 1}, {}]


def test_a_saved_data_opens_without_converting():
    torch.save(Data(x=torch.tensor(X), edge_index=torch.tensor(EDGES)), "graph.pt")
    assert whole("graph.pt").edge_index.tolist() == EDGES.tolist()


@pytest.mark.parametrize(
    ("text", "message"), [('{"nodes": []}', "graph is JSON"), ("source,target\n", "scalegnn convert --edges graph")]
)
def test_the_datamodule_calls_another_file_what_it_is(text, message, tmp_path):
    (tmp_path / "graph").write_text(text)
    with pytest.raises(ValueError, match=message):
        ScaleGNNDataModule("graph")


@pytest.mark.parametrize("name", ["x", "edge_weight", "edge_attr"])
def test_a_npz_warns_of_integers_that_float32_rounds(name):
    np.savez("graph.npz", edge_index=EDGES, **{name: np.full(4, 964982703.0)})
    for read in (read_npz, converted):
        with pytest.warns(UserWarning, match=f"`{name}` has integers .* 964982703 becomes 964982720"):
            read("graph.npz")


def test_a_store_records_the_training_nodes_statistics():
    x = np.array([[1, 5], [3, np.nan], [100, np.nan], [5, 7], [np.nan, 0]])
    np.savez("graph.npz", edge_index=EDGES, x=x, train_mask=[1, 1, 0, 1, 0])
    with pytest.warns(UserWarning, match="`x` holds nan"):
        recorded = converted("graph.npz").manifest["statistics"]
    assert (recorded["mean"], recorded["missing"]) == ([3, 6], [0, 1])
    assert recorded["std"] == pytest.approx([(8 / 3) ** 0.5, 1])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(arrays(np.float64, (23, 2), elements=st.just(np.nan) | st.floats(-99, 99)), st.sampled_from([0, 1e9]))
def test_statistics_are_numpys_in_any_number_of_runs(x, offset):
    x[0], mask = 1, torch.arange(23) % 4 != 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_RUN_VALUES", 6)
        found = statistics.statistics_of(torch.from_numpy(x + offset), mask)
    rows = x[mask.numpy()]
    np.testing.assert_allclose(found["mean"], np.nanmean(rows, 0) + offset, 1e-12, 1e-6)
    np.testing.assert_allclose(found["std"], np.nanstd(rows, 0), atol=1e-5)
    assert found["missing"] == np.isnan(rows).sum(0).tolist()


def test_only_heavy_tails_get_a_deviation():
    rng, size = np.random.default_rng(0), 5000
    light = [rng.normal(size=size), rng.exponential(size=size), rng.random(size) < 0.01, np.ones(size)]
    heavy = [rng.lognormal(10, 1.5, size), rng.lognormal(0, 2, size) * (rng.random(size) < 0.1)]
    found = statistics.statistics_of(torch.from_numpy(np.stack([*light, *heavy], 1)), None)
    assert [deviation > 0 for deviation in found["deviation"]] == [False] * 4 + [True] * 2
