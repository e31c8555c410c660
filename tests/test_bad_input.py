"""Bad input is named when the DataModule is made, before any rank starts. Odd but valid input just works."""

import copy
import zipfile

import lightning as L
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.testing import assert_close
from torch_geometric.data import HeteroData

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.datasets import read_npz
from support import graphs, ranks
from support.training import QUIET, Classifier, assert_same, on_grid, on_plain_lightning, outcome

NODES = graphs.directed().num_nodes


def with_first(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("edge_index", with_first(NODES), "node id 67.* range 0 to 66"),
        ("edge_index", with_first(-1), "node id -1"),
        ("edge_index", torch.Tensor.float, "must be integers"),
        ("edge_index", torch.t, r"must be \[2, num_edges\]. Use `edge_index.t\(\)"),
        ("edge_index", torch.flatten, r"must be \[2, num_edges\]"),
        ("edge_index", torch.Tensor.numpy, "`edge_index` is a ndarray"),
    ],
)
def test_a_bad_graph_is_refused(name, change, message):
    data = graphs.directed()
    data[name] = change(data[name])
    with pytest.raises((ValueError, TypeError), match=message):
        ScaleGNNDataModule(data)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("y", lambda y: y[1:], "`y` has length 66, but the graph has 67 nodes"),
        ("val_mask", lambda mask: mask[1:], "`val_mask` has length 66"),
        ("edge_weight", lambda weight: weight[1:], r"`edge_weight` has length \d+, but the graph has \d+ edges"),
        ("x", with_first(torch.nan), "`x` holds nan at node 0"),
        ("x", with_first(-torch.inf), "`x` holds -inf at node 0"),
        ("x", lambda x: with_first(torch.nan)(x).to_sparse(), "`x` holds nan at entry 0"),
        ("edge_attr", with_first(torch.inf), "`edge_attr` holds inf at edge 0"),
        ("train_mask", torch.zeros_like, "no training nodes"),
    ],
)
def test_a_likely_mistake_that_pyg_accepts_gets_one_warning(name, change, message):
    data = graphs.directed()
    data[name] = change(data[name])
    with pytest.warns(UserWarning, match=message) as caught:
        list(ScaleGNNDataModule((data, data, data), 30).train_dataloader())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 1}, "at least 2 nodes"),
        ({"batch_size": -5}, "at least 2 nodes"),
        ({"batch_size": 0.25}, "whole number"),
        ({"input_train_nodes": []}, "no training nodes"),
        ({"input_val_nodes": [NODES]}, "`input_val_nodes` holds the node id 67"),
        ({"input_val_nodes": [0.5]}, "integer node ids"),
        ({"input_test_nodes": torch.arange(NODES) % 2}, "If it is a mask"),
        ({"data": HeteroData()}, "has no nodes"),
        ({"data": {"x": 1}}, "must be a PyG `Data`"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ScaleGNNDataModule(**{"data": graphs.directed()} | options)


def test_a_grid_that_does_not_match_the_devices_lists_some_that_do():
    with pytest.raises(ValueError, match=r"does not match the job's 6 devices.*\(1, 2, 3\)"):
        L.Trainer(strategy=ScaleGNNStrategy((2, 2, 2)), devices=6, **QUIET)


@pytest.mark.parametrize("oddity", ["int32", "no edges", "huge batch"])
def test_odd_input_trains_like_the_usual_form(oddity):
    usual = graphs.directed()
    if oddity == "no edges":
        usual = usual.edge_subgraph(torch.empty(0, dtype=torch.long))
    odd, loading = copy.copy(usual), {"batch_size": 10**30 if oddity == "huge batch" else 40}
    if oddity == "int32":
        odd.edge_index = usual.edge_index.int()
    expected = on_plain_lightning(Classifier, usual, None if oddity == "huge batch" else loading)
    assert_same(on_grid((2, 1, 1), Classifier, odd, loading), expected)


class Vandal(Classifier):
    def training_step(self, batch, index):
        batch.x.mul_(2), batch.y.zero_(), batch.edge_weight.zero_()
        batch.extra = batch.x
        return super().training_step(batch, index)


@pytest.mark.parametrize("strategy", [None, {}])
@pytest.mark.parametrize("batch_size", [None, 40])
def test_the_users_data_is_never_changed(strategy, batch_size):
    def run():
        data = graphs.directed()
        outcome(Vandal, data, {"batch_size": batch_size, "input_train_nodes": range(30)}, strategy)
        return data.to_dict()

    assert_close(ranks.run(1, run)[0], graphs.directed().to_dict(), rtol=0, atol=0)


def csr(x):
    matrix = scipy.sparse.csr_matrix(x)
    return {"x_data": matrix.data, "x_indices": matrix.indices, "x_indptr": matrix.indptr, "x_shape": matrix.shape}


@st.composite
def saved_graphs(draw):
    """Arrays with the values of a graph, in any dtype, byte order and memory order that holds them."""
    nodes, edges = draw(st.integers(1, 9)), draw(st.integers(0, 9))

    def array(dtypes, shape, highest):
        values = draw(arrays.arrays(np.int64, shape, elements=st.integers(0, highest)))
        return values.astype(draw(dtypes), order=draw(st.sampled_from("CF")))

    integers = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
    numbers = integers | arrays.floating_dtypes() | arrays.boolean_dtypes()
    return {
        "x": array(numbers, (nodes, draw(st.integers(1, 4))), 3),
        "edge_index": array(integers, (2, edges), nodes - 1),
        "edge_weight": array(numbers, edges, 5),
        "y": array(integers, nodes, 100),
        "test_mask": array(numbers, nodes, 1),
    }


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(saved=saved_graphs(), sparse=st.booleans(), save=st.sampled_from([np.savez, np.savez_compressed]))
def test_a_saved_graph_reads_back_in_pygs_dtypes(tmp_path_factory, saved, sparse, save):
    path = tmp_path_factory.getbasetemp() / "round trip é.npz"
    features = csr(saved["x"].astype(np.float64)) if sparse else {"x": saved["x"]}
    save(path, **{name: array for name, array in saved.items() if name != "x"} | features)

    dtypes = {"x": np.float32, "edge_weight": np.float32, "test_mask": bool}
    expected = {name: torch.from_numpy(array.astype(dtypes.get(name, np.int64))) for name, array in saved.items()}
    assert_close(read_npz(path).to_dict(), expected, rtol=0, atol=0)


X = np.arange(8.0).reshape(4, 2)
SPARSE = {"x": None} | csr(X)


def saved(folder, **changes):
    values = {"x": X, "edge_index": [[0, 1], [1, 3]], "y": [0, 1, 0, 1], "train_mask": [1, 1, 0, 0]} | changes
    np.savez(folder / "graph.npz", **{name: value for name, value in values.items() if value is not None})
    return folder / "graph.npz"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_index": None}, "needs one named `edge_index`"),
        ({"edge_index": [[0.0], [1.0]]}, "`edge_index` in .* must hold integers"),
        ({"num_nodes": 4.5}, "`num_nodes` in .* must hold integers"),
        ({"x": X + 1j}, "`x` in .* must hold real numbers"),
        ({"y": list("abab")}, "`y` in .* must hold real numbers"),
        ({"train_mask": [0, 1, 2, 3]}, "`train_mask` in .* 0 or 1"),
        ({"x": np.array([{}], object)}, "plain arrays"),
        (csr(X), "features twice"),
        (SPARSE | {"x_indptr": None}, r"lacks \['x_indptr'\]"),
        (SPARSE | {"x_indices": SPARSE["x_indices"] + 0.5}, "`x_indices` in .* must hold integers"),
        (SPARSE | {"x_indices": SPARSE["x_indices"] + 1}, "do not fit together"),
        (SPARSE | {"x_shape": 4}, "`x_shape` is 4"),
        (SPARSE | {"x_shape": (5, 2)}, "for 5 rows"),
    ],
)
def test_a_file_with_wrong_arrays_is_refused(tmp_path, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ScaleGNNDataModule(saved(tmp_path, **changes))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.npz"):
        ScaleGNNDataModule(tmp_path / "missing.npz")


def test_a_damaged_file_is_refused_or_read_right(tmp_path):
    path = saved(tmp_path)
    whole, expected = path.read_bytes(), read_npz(path).to_dict()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                got = read_npz(path).to_dict()
            except ValueError as error:
                assert "graph.npz" in str(error)
            else:
                assert_close(got, expected, rtol=0, atol=0)


def test_an_empty_edge_list_time_stamps_and_an_archivers_files_are_read(tmp_path):
    times = 1.7e9 + np.arange(4)
    path = saved(tmp_path, edge_index=[], time=times)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5")
    data = read_npz(path)
    assert data.edge_index.shape == (2, 0) and data.time.tolist() == times.tolist() and len(data) == 5
