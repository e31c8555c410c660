"""OGB's folders and data sets."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from lightning_scalegnn.io import archives, arrays, ogb
from lightning_scalegnn.io.writer import write_store
from support.ogb_folders import write_ogb, write_table
from support.stores import assert_holds


@pytest.fixture
def data():
    torch.manual_seed(0)
    data = Data(torch.randn(12, 3), torch.randint(12, (2, 30)), torch.rand(30, 2), torch.randint(3, (12, 1)))
    data.node_year = torch.randint(1990, 2020, (12, 1))
    for position, split in enumerate(("train", "val", "test")):
        data[f"{split}_mask"] = torch.arange(12) % 4 == position
    return data


def convert(folder):
    return write_store(ogb.read_ogb(folder), folder.parent / "store", progress=False)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("name", ["arxiv", "products", "proteins", "papers100M", "mine"])
def test_a_folder_gives_ogbs_graph(name, binary, data, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "BLOCK", 100)
    monkeypatch.setattr(arrays, "RUN_VALUES", 30)
    if name == "proteins":
        data.x, data.num_nodes, data.y = None, 12, torch.randint(2, (12, 5))
        data.node_species = data.pop("node_year")
    if name == "papers100M":
        data.y = data.y.float().index_fill(0, torch.tensor([3, 11]), torch.nan)
    store = convert(write_ogb(tmp_path, name, data, binary))
    data.y = data.y.nan_to_num(-1).long()
    if name in ("products", "proteins"):
        data.edge_index = torch.tensor([edge for s, t in data.edge_index.t().tolist() for edge in ((s, t), (t, s))]).t()
        data.edge_attr = data.edge_attr.repeat_interleave(2, dim=0)
    assert_holds(store, data, ordered=False)
    assert store.notes[-1].startswith("Added 30 reverse" if name in ("products", "proteins") else "Added no reverse")
    assert ("read as directed" in " ".join(store.notes)) == (name == "mine")


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_split_dict_takes_precedence(kind, data, tmp_path):
    folder = write_ogb(tmp_path, "arxiv", data)
    torch.save({"train": kind([0]), "valid": kind([1, 2]), "test": kind([3])}, folder / "split/time/split_dict.pt")
    assert convert(folder).summary["splits"] == {"train": 1, "val": 2, "test": 1}


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("raw/node-label", [np.nan] + [1.0] * 11, "Node 0 is in the train split"),
        ("raw/node-feat", np.ones((11, 3)), "`node_feat` has length 11"),
        ("raw/edge", np.ones((29, 2), int), "should be 30 pairs"),
        ("raw/edge", np.full((30, 2), 12), "node id 12"),
        ("raw/edge", np.full((30, 2), 0.5), r"edge.csv.gz is not"),
        ("raw/num-node-list", [6, 6], "2 graphs"),
        ("raw/triplet-type-list", [0], "should list edge types"),
        ("split/time/valid", [-1], "node id -1"),
    ],
)
def test_a_bad_folder_is_refused(file, values, message, data, tmp_path):
    folder = write_ogb(tmp_path, "arxiv", data)
    write_table(folder / f"{file}.csv.gz", values)
    with pytest.raises(ValueError, match=message):
        convert(folder)


def test_a_cut_download_is_refused(data, tmp_path):
    path = write_ogb(tmp_path, "arxiv", data) / "raw" / "node-feat.csv.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"node-feat.csv.gz.*Download"):
        convert(path.parents[1])


def test_a_folder_is_converted_once_and_again_when_it_changes(data, tmp_path, monkeypatch):
    folder, reads, read = write_ogb(tmp_path, "arxiv", data), [], ogb.read_ogb
    monkeypatch.setattr(ogb, "read_ogb", lambda *args: reads.append(args) or read(*args))
    with ThreadPoolExecutor(4) as pool:
        assert len({store.path for store in pool.map(ogb.store_of_ogb, [folder] * 4)}) == len(reads) == 1
    data.x = torch.ones(12, 3)
    write_table(folder / "raw" / "node-feat.csv.gz", data.x)
    assert_holds(ogb.store_of_ogb(folder), data, ordered=False)
    assert len(os.listdir(folder / "scalegnn")) == 1


def test_a_read_only_folder_is_cached_in_the_users_cache(data, tmp_path, monkeypatch):
    folder = write_ogb(tmp_path, "arxiv", data)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder)  # root may write anywhere
    assert ogb.store_of_ogb(folder).path.is_relative_to(tmp_path / "cache")


def test_a_dataset_gives_masks_and_classes_and_is_unchanged(data):
    class Dataset(list):
        def get_idx_split(self):
            return {"train": torch.tensor([0, 1]), "valid": torch.tensor([2]), "test": torch.tensor([3])}

    y = torch.tensor([[0.0], [1], [2], [1], [torch.nan]])
    dataset = Dataset([Data(x=data.x[:5], edge_index=data.edge_index % 5, y=y)])
    graph = ogb.data_of_ogb_dataset(dataset)
    assert graph.y.dtype == torch.long and graph.y.tolist() == [[0], [1], [2], [1], [-1]]
    assert graph.val_mask.tolist() == [False, False, True, False, False]
    assert dataset[0].y is y and y[4].isnan() and "train_mask" not in dataset[0]
