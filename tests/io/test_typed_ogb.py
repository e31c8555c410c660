"""OGB's heterogeneous and link layouts."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.io import arrays
from lightning_scalegnn.io.ogb import store_of_ogb
from support.ogb_folders import write_table, write_text, write_typed_raw
from support.stores import assert_opens_as

EDGES = np.array([[0, 1], [1, 2], [3, 2]])


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(arrays, "RUN_VALUES", 4)


@pytest.fixture
def papers():
    data = HeteroData()
    data["author"].num_nodes, data["paper"].x = 2, torch.rand(4, 2)
    data["author", "reads", "paper"].edge_index = torch.tensor([[1], [1]])
    data["author", "writes", "paper"].edge_index = torch.tensor([[0, 1], [3, 0]])
    data["paper", "cites", "paper"].edge_index = torch.tensor(EDGES.T)
    return data


def save_splits(folder, **splits):
    folder.mkdir(parents=True)
    for name, split in splits.items():
        torch.save(split, folder / f"{name}.pt")


def write_links(folder, split, **splits):
    for stem, values in {"edge": EDGES, "num-node-list": [4], "num-edge-list": [3]}.items():
        write_table(folder / "raw" / f"{stem}.csv.gz", values)
    save_splits(folder / "split" / split, **splits)
    return folder


def pairs(split, *rows):
    table = torch.tensor(rows).t()
    return {f"{split}_edge_label_index": table[:2], f"{split}_edge_label": table[2].float()}


@pytest.mark.parametrize("as_dict", [False, True])
def test_mag_has_labels_and_a_split_for_papers(as_dict, papers, tmp_path):
    write_typed_raw(folder := tmp_path / "ogbn_mag", papers)
    papers["paper"].update({"y": torch.tensor([[2], [0], [1], [0]]), "node_year": torch.arange(2001, 2005)[:, None]})
    write_text(folder / "raw/nodetype-has-label.csv.gz", "author,paper\nFalse,True\n")
    write_table(folder / "raw/node-label/paper/node-label.csv.gz", papers["paper"].y)
    write_table(folder / "raw/node-feat/paper/node_year.csv.gz", papers["paper"].node_year)
    write_text(folder / "split/time/nodetype-has-split.csv.gz", "author,paper\nFalse,True\n")
    splits = {"train": [0, 3], "valid": [1], "test": [2]}
    for name, ids in splits.items():
        papers["paper"][f"{name.removesuffix('id')}_mask"] = torch.isin(torch.arange(4), torch.tensor(ids))
        write_table(folder / f"split/time/paper/{name}.csv.gz", [] if as_dict else ids)
    if as_dict:
        torch.save(
            {name: {"paper": np.array(ids)} for name, ids in splits.items()}, folder / "split/time/split_dict.pt"
        )
    assert_opens_as(store_of_ogb(folder).path, papers)


@pytest.mark.parametrize(("name", "split", "kept"), [("ogbl_ddi", "target", 2), ("collab", "time", 3)])
def test_undirected_links_lose_held_out_edges_unless_they_are_older(name, split, kept, tmp_path):
    valid = {"edge": np.array([[2, 3]]), "edge_neg": np.array([[0, 1], [0, 3]])}
    folder = write_links(
        tmp_path / name, split, train={"edge": EDGES[:1]}, valid=valid, test={"edge": torch.eye(2).long()[:1] * 2}
    )
    data = Data(edge_index=torch.tensor([[0, 1, 1, 2, 3, 2], [1, 0, 2, 1, 2, 3]])[:, : 2 * kept], num_nodes=4)
    data.update(pairs("train", (0, 1, 1)) | pairs("val", (2, 3, 1), (0, 1, 0), (0, 3, 0)) | pairs("test", (2, 0, 1)))
    store = store_of_ogb(folder)
    assert_opens_as(store.path, data)
    assert store.summary["added_edges"] == kept


def test_a_querys_negatives_keep_its_source(tmp_path):
    train = {"source_node": np.array([0]), "target_node": np.array([1])}
    held = {
        "source_node": np.array([2, 3]),
        "target_node": np.array([0, 0]),
        "target_node_neg": np.array([[1, 3], [1, 2]]),
    }
    folder = write_links(tmp_path / "ogbl_citation2", "time", train=train, valid=held, test=train)
    data = Data(
        edge_index=torch.tensor(EDGES[1:].T), num_nodes=4, **pairs("train", (0, 1, 1)), **pairs("test", (0, 1, 1))
    )
    data.update(pairs("val", (2, 0, 1), (3, 0, 1), (2, 1, 0), (2, 3, 0), (3, 1, 0), (3, 2, 0)))
    assert_opens_as(store_of_ogb(folder).path, data)


def triples(*rows, **negatives):
    keys = ("head_type", "head", "relation", "tail_type", "tail")
    return {key: np.array(column) for key, column in zip(keys, zip(*rows, strict=True), strict=True)} | negatives


def test_typed_pairs_go_to_their_edge_types(papers, tmp_path):
    write_typed_raw(folder := tmp_path / "ogbl_biokg", papers)
    train = triples(("author", 0, 1, "paper", 3), ("paper", 0, 2, "paper", 1)) | {"tail_type": ["paper", "paper"]}
    valid = triples(("author", 0, 0, "paper", 2), head_neg=np.array([[1]]), tail_neg=np.array([[0, 1]]))
    save_splits(folder / "split/random", train=train, valid=valid, test=triples(("paper", 3, 2, "paper", 0)))
    papers["reads"].update(pairs("val", (0, 2, 1), (0, 0, 0), (0, 1, 0), (1, 2, 0)))
    papers["writes"].update(pairs("train", (0, 3, 1)))
    papers["cites"].update(pairs("train", (0, 1, 1)) | pairs("test", (3, 0, 1)))
    assert_opens_as(store_of_ogb(folder).path, papers)

    torch.save(triples(("paper", 3, 7, "paper", 0)), folder / "split/random/test.pt")
    with pytest.raises(ValueError, match=r"'test'.*\('paper', 7, 'paper'\).*fits 0"):
        store_of_ogb(folder)


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        ({"edge": EDGES + 1}, "`val_edge_label_index` holds the node id 4"),
        ({"edge": EDGES.T}, r"`edge` as int64 of shape \[2, 3\]"),
        ({"pairs": EDGES}, r"has the keys \['pairs'\]"),
        ({"edge": EDGES, "hook": print}, "could run code"),
        (EDGES, "must give a dict"),
    ],
)
def test_a_bad_link_split_is_refused(valid, message, tmp_path):
    folder = write_links(tmp_path / "ogbl_ppa", "throughput", train={"edge": EDGES}, valid=valid, test={"edge": EDGES})
    with pytest.raises(ValueError, match=message):
        store_of_ogb(folder)
