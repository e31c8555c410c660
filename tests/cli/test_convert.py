"""`scalegnn convert` and `scalegnn info`."""

import json
import os

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from lightning_scalegnn.cli import convert, info
from lightning_scalegnn.cli.mistakes import told_once
from lightning_scalegnn.graph.store import Store
from lightning_scalegnn.io import arrays
from lightning_scalegnn.io.npz import read_npz
from support.stores import assert_holds

EDGES = np.array([[0, 1, 2, 3, 4], [1, 0, 3, 3, 2]])
CSR = {"x_data": [1.0, 2, 3], "x_indices": [1, 1, 0], "x_indptr": [0, 2, 2, 2, 2, 2, 3], "x_shape": [6, 2]}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(arrays, "RUN_VALUES", 4)


@pytest.fixture
def data():
    return Data(x=torch.rand(6, 2), edge_index=torch.tensor(EDGES), y=torch.tensor([0, 1, 2, 0, 0, -1]))


def run(command, line):
    with told_once():
        command.main(line.split())


def refusal(command, line, capsys):
    with pytest.raises(SystemExit):
        run(command, line)
    return capsys.readouterr().err


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("features", [{"x": np.arange(18.0).reshape(6, 3)}, {"x": np.ones((3, 6), ">f4").T}, CSR, {}])
def test_a_npz_gives_the_graph_that_is_read_into_memory(save, features):
    others = {"time": [0.0, 1, 2, 3, 4, 2**30 + 1], "train_mask": [0, 1, 0, 0, 1, 1], "soft_mask": [0, 1, 0, 0, 1, 2]}
    edges = {"edge_index": np.asfortranarray(EDGES, np.uint16) if features else EDGES, "edge_weight": np.arange(5)}
    save("graph.npz", y=np.arange(6, dtype=np.int8), title="six", scale=[1.0, 2], **edges, **others, **features)
    run(convert, "graph.npz store")
    assert_holds(Store("store"), read_npz("graph.npz"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": EDGES.T}, "must be [2, num_edges]"),
        ({"edge_index": EDGES / 2}, "must hold integers"),
        ({"y": np.array([None] * 6)}, "pickled objects"),
        ({"x_indices": [1, 1, 2]}, "`x_indices` leaves"),
        ({"x_indptr": [0, 2, 1, 2, 2, 2, 3]}, "`x_indptr` does not rise"),
    ],
)
def test_a_bad_npz_is_refused(change, message, capsys):
    np.savez("graph.npz", **{"edge_index": EDGES, **CSR} | change)
    assert message in refusal(convert, "graph.npz store", capsys)
    assert os.listdir() == ["graph.npz"]


def test_a_flipped_bit_in_a_npz_is_found(tmp_path, capsys):
    np.savez("graph.npz", x=np.zeros((6, 2000)), edge_index=EDGES)
    damaged = bytearray((tmp_path / "graph.npz").read_bytes())
    damaged[50_000] ^= 1
    (tmp_path / "graph.npz").write_bytes(damaged)
    assert "cannot be read" in refusal(convert, "graph.npz store", capsys)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda data, path: torch.save(data, path, _use_new_zipfile_serialization=False),
        lambda data, path: torch.save(data.to_dict(), path),
        lambda data, path: torch.save(InMemoryDataset.collate([data]), path),
        lambda data, path: InMemoryDataset.save([data], path),
    ],
)
def test_a_saved_data_converts(save, data):
    save(data, "graph.pt")
    run(convert, "graph.pt store")
    assert_holds(Store("store"), data)


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


def test_other_saved_things_are_refused_and_never_run(data, capsys):
    things = {"print": Payload(), "2 graphs": InMemoryDataset.collate([data, data]), "no nodes": HeteroData()}
    for message, thing in things.items():
        torch.save(thing, "graph.pt")
        assert message in refusal(convert, "graph.pt store", capsys)


@pytest.mark.parametrize(
    "line",
    [
        "--edges e1.csv e2.csv --nodes n.csv store --label-columns kind",
        "--label-columns kind --nodes n.csv --edges e1.csv e2.csv store",
        "store --edges e?.csv --nodes n.csv --label-columns kind --edges-header",
    ],
)
def test_tables_convert_wherever_out_stands(line, tmp_path):
    (tmp_path / "n.csv").write_text("id,kind,size\na,cat,1\nb,dog,2\nc,cat,3\n")
    (tmp_path / "e1.csv").write_text("source,target\na,b\n")
    (tmp_path / "e2.csv").write_text("source,target\nb,c\n")
    run(convert, line)
    assert (Store("store").num_edges, Store("store").class_names) == (2, ["cat", "dog"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("graph.pt", "needs a source and a store"),
        ("missing.npz store", "nothing at missing.npz"),
        (". store", "not the folder of an OGB"),
        ("edges.csv store", "--edges edges.csv"),
        ("graph.pt store", "damaged, or of another format"),
        ("graph.pt store --separator ;", "needs `--edges`"),
        ("graph.pt edges.csv/store", "Check the paths"),
        ("--edges edges.csv --nodes edges.csv", "needs OUT"),
        ("--nodes edges.csv store", "`--nodes` needs `--edges`"),
        ("--edges edges.csv store --label-columns -1", "Pass their table as `--nodes`"),
        ("--edges edges.csv store --time-column when", "no table has such a column"),
        ("--edges edges.csv store --random-split 60,20,20", "three shares whose sum is at most 1"),
        ("--edges edges.csv store --random-split most", "must be written as in"),
        ("graph.json store", "graph.json is JSON"),
    ],
)
def test_a_wrong_command_gets_one_message(line, message, tmp_path, capsys):
    for name in ("edges.csv", "graph.pt"):
        (tmp_path / name).write_text("0,1\n")
    (tmp_path / "graph.json").write_text('{"nodes": []}')
    assert message in refusal(convert, line, capsys)


def test_convert_tells_of_reverse_edges_and_info_of_the_rest(data, capsys):
    torch.save(data.update({"train_mask": data.y == 0}), "graph.pt")
    run(convert, "graph.pt store")
    assert "Added no reverse edges" in capsys.readouterr().out
    assert "--force" in refusal(convert, "graph.pt store", capsys)
    run(convert, "graph.pt --undirected store --force --dtype bf16")
    assert "Added 2 reverse edges" in capsys.readouterr().out
    run(info, "store --verify")
    assert "3 (0: 3, 1: 1, 2: 1); 1 nodes have no label" in capsys.readouterr().out
    run(info, "store --json")
    facts = json.loads(capsys.readouterr().out)
    assert (facts["num_edges"], facts["splits"], facts["degrees"]["max"]) == (7, {"train": 3}, 2)
    assert facts["attributes"]["x"] == {"kind": "node", "dtype": "bfloat16", "shape": [6, 2]}
    assert "no store at" in refusal(info, "missing", capsys)
