"""Types, pairs and lists in a store, against the same graph in memory."""

import json
import os
import pickle
import resource
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from lightning_scalegnn.cli import convert, info
from lightning_scalegnn.graph.store import Store, format, verify
from lightning_scalegnn.io import arrays
from lightning_scalegnn.io.memory import source_of_data, source_of_hetero_data
from lightning_scalegnn.io.npz import read_npz
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.io.writer import sorter, write_store
from support import DATA
from support.stores import assert_opens_as

VERSION_2 = DATA / "store_version_2"
BUYS, FOLLOWS = ("user", "buys", "item"), ("user", "follows", "user")


def shop() -> HeteroData:
    """What `VERSION_2` holds."""
    data = HeteroData(title="shop")
    data["user"].update({"x": torch.arange(6.0).view(3, 2), "train_mask": torch.tensor([True, False, True])})
    data["item"].update({"num_nodes": 4, "tags": torch.tensor([7, -1, 7]), "tags_offsets": torch.tensor([0, 2, 2, 3])})
    data[BUYS].update({"edge_index": torch.tensor([[0, 2, 2], [3, 0, 3]]), "edge_weight": torch.tensor([1.0, 2, 3])})
    data[BUYS].update(
        {"val_edge_label_index": torch.tensor([[1, 0], [2, 1]]), "val_edge_label": torch.tensor([1.0, 0])}
    )
    return data


def write(data, out, **options):
    source = source_of_hetero_data if isinstance(data, HeteroData) else source_of_data
    return write_store(lambda scratch: source(data), out, progress=False, **options).path


def add_nodes(store, count, rng):
    store.num_nodes, store.y = count, torch.from_numpy(rng.integers(3, size=count))
    store.val_mask = torch.from_numpy(rng.random(count) < 0.5)
    for name in ("tags", "words"):
        lengths = torch.from_numpy(rng.choice([0, 0, 1, 3, 30], count))
        store[name] = torch.from_numpy(rng.integers(-(2**63), 2**63, int(lengths.sum())))
        store[f"{name}_offsets"] = lengths.cumsum(0) - lengths


def add_edges(store, sizes, count, rng):
    def ends(count):
        return torch.from_numpy(np.stack([rng.integers(max(size, 1), size=count * all(sizes)) for size in sizes]))

    store.edge_index, store.edge_label_index, store.test_edge_label_index = ends(count), ends(count // 2), ends(3)
    store.edge_attr = torch.from_numpy(rng.random((store.edge_index.size(1), 2)))
    store.edge_label = torch.from_numpy(rng.integers(2, size=store.edge_label_index.size(1)))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(0, 12), st.integers(0, 30), st.booleans(), st.booleans())
def test_a_store_opens_as_the_graph_in_memory(users, items, edges, is_typed, spills):
    rng, data = np.random.default_rng([users, items, edges]), HeteroData() if is_typed else Data()
    add_nodes(data["user"] if is_typed else data, users, rng)
    add_edges(data[FOLLOWS] if is_typed else data, (users, users), edges, rng)
    if is_typed:
        add_nodes(data["item"], items, rng)
        add_edges(data[BUYS], (users, items), edges, rng)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if spills:
            patch.setattr(format, "RUN_BYTES", 200)
            patch.setattr(arrays, "RUN_VALUES", 8)
            patch.setattr(sorter, "FAN_OUT", 3)
        assert_opens_as(write(data, Path(folder) / "store"), data)


def test_a_type_may_have_no_nodes_and_no_edges(tmp_path, capsys):
    data, rng = shop(), np.random.default_rng(0)
    add_nodes(data["ad"], 0, rng)
    add_edges(data["ad", "on", "item"], (0, 4), 0, rng)
    add_edges(data["user", "sees", "ad"], (3, 0), 0, rng)
    assert_opens_as(write(data, tmp_path / "store"), data)
    info.main([str(tmp_path / "store")])
    assert "Node type   ad\nNodes       0\n" in capsys.readouterr().out


def test_a_store_of_version_2_opens_whole_and_pickles_as_paths():
    assert_opens_as(VERSION_2, shop())
    assert_opens_as(VERSION_2, shop(), {"val": ("item", [1, 3])})
    graph = open_graph(VERSION_2, {"val": ("item", [1, 3])})
    pickled = pickle.dumps(graph)
    assert b"torch" not in pickled and graph.others == {"title": "shop"}
    item = pickle.loads(pickled).nodes["item"]
    assert sorted(item.original_ids(item.slots_where(item.tensor("val_mask")))) == [1, 3]


def test_undirected_adds_an_edge_type_between_types_and_edges_within_one(tmp_path):
    data = shop()
    data[FOLLOWS].edge_index = torch.tensor([[0, 1, 1], [1, 0, 2]])
    path = write(data, tmp_path / "store", undirected=True)
    data[FOLLOWS].edge_index = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    reverse = data["item", "rev_buys", "user"]
    reverse.edge_index, reverse.edge_weight = data[BUYS].edge_index.flip(0), data[BUYS].edge_weight
    assert_opens_as(path, data)
    assert Store(path).notes == ["Added 4 reverse edges."]
    assert_opens_as(write(data, path, undirected=True, force=True), data)


@pytest.mark.parametrize("form", [lambda data: data, HeteroData.to_dict, lambda data: InMemoryDataset.collate([data])])
def test_a_saved_typed_graph_converts_and_is_described(form, tmp_path, capsys):
    torch.save(form(shop()), tmp_path / "graph.pt")
    convert.main([str(tmp_path / "graph.pt"), str(tmp_path / "store")])
    assert_opens_as(tmp_path / "store", shop())
    told = capsys.readouterr().out
    assert "tags: lists of up to 2 ids, 3 in all" in told and "val_edge_label_index: 2 pairs, with labels" in told
    info.main([str(tmp_path / "store"), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["num_nodes"], facts["node_types"]["user"]["splits"]) == (7, {"train": 2})
    assert [(about["type"], about["num_edges"]) for about in facts["edge_types"]] == [(list(BUYS), 3)]


USERS_ITEMS = {"edge_index": np.array([[0, 2, 2], [3, 0, 3]], np.int32), "num_users": 3, "num_items": 5}


def test_a_npz_of_users_and_items_is_a_typed_graph(tmp_path):
    np.savez(tmp_path / "a.npz", **USERS_ITEMS, test_edge_index=[[1], [4]], val_edge_index=[], edge_weight=[1, 2, 3])
    data = read_npz(tmp_path / "a.npz")
    assert (data["user"].num_nodes, data["item"].num_nodes) == (3, 5)
    assert data["item", "rev_to", "user"].edge_index.tolist() == [[3, 0, 3], [0, 2, 2]]
    assert data["user", "to", "item"].test_edge_label_index.tolist() == [[1], [4]]
    convert.main([str(tmp_path / "a.npz"), str(tmp_path / "store")])
    assert_opens_as(tmp_path / "store", data)


def test_a_npz_may_have_pairs_and_lists(tmp_path):
    lists = {"tags": np.array([2**64 - 1, 5], np.uint64), "tags_offsets": [0, 0], "none": [], "none_offsets": [0, 0]}
    np.savez(
        tmp_path / "a.npz", edge_index=[[0], [1]], num_nodes=2, edge_label_index=[[1], [1]], edge_label=[1], **lists
    )
    assert read_npz(tmp_path / "a.npz").tags.tolist() == [-1, 5]
    convert.main([str(tmp_path / "a.npz"), str(tmp_path / "store")])
    assert_opens_as(tmp_path / "store", read_npz(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(3)}, "which type `x` belongs to"),
        ({"num_users": [3, 4]}, "`num_users` .* one number"),
        ({"num_items": 3}, "node id 3"),
        ({"test_edge_index": [[3], [0]]}, r"test_edge_label_index\[0\]` holds the node id 3"),
        ({"test_edge_index": [[0.5], [0]]}, "must hold integers"),
    ],
)
def test_a_bad_npz_of_users_and_items_is_refused(change, message, tmp_path):
    np.savez(path := tmp_path / "a.npz", **USERS_ITEMS | change)
    for read in (lambda: open_graph(path), lambda: convert.main([str(path), str(tmp_path / "store")])):
        with pytest.raises((ValueError, TypeError), match=message):
            read()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (BUYS, {"edge_index": torch.tensor([[0, 3, 0], [0, 0, 0]])}, r"'buys'.*`edge_index\[0\]` holds the node id 3"),
        (BUYS, {"val_edge_label": torch.ones(3)}, "`val_edge_label` has length 3.* 2 pairs"),
        (("user", "sees", "ad"), {"edge_index": torch.tensor([[0], [0]])}, "unknown node type 'ad'"),
        ("item", {"tags_offsets": torch.tensor([0, 2, 1, 3])}, "'item'.*`tags_offsets` must say"),
        ("item", {"tags_offsets": torch.tensor([0, 2, 2, 4])}, "at most 3"),
        ("item", {"tags_offsets": torch.tensor([1, 2, 2, 3])}, "from 0"),
        ("item", {"tags_offsets": torch.tensor([0, 2, 2, 3, 3])}, "`tags_offsets` has length 5"),
        ("user", {"y": torch.ones(4)}, "'user'.*`y` has length 4"),
    ],
)
def test_a_bad_typed_graph_is_refused_by_name_and_leaves_nothing(key, change, message, tmp_path):
    data = shop()
    data[key].update(change)
    with pytest.raises(ValueError, match=message):
        write(data, tmp_path / "store")
    assert not os.listdir(tmp_path)


def test_damage_inside_a_part_is_found(tmp_path):
    folder = shutil.copytree(VERSION_2, tmp_path / "store")
    (folder / "part_2/part_0/indices.bin").write_bytes(bytes([9] * 8))
    with pytest.raises(ValueError, match=r"damaged: in part_2/part_0, indices.bin"):
        verify(Store(folder))
    shutil.rmtree(folder / "part_1")
    with pytest.raises(ValueError, match=r"incomplete: it lacks part_1"):
        Store(folder)
    shutil.copytree(folder / "part_0", folder / "part_1")
    with pytest.raises(ValueError, match="part_1 is a part of another store"):
        Store(folder)


def test_verify_finds_wrong_bounds_under_right_checksums(tmp_path):
    folder = shutil.copytree(VERSION_2 / "part_1", tmp_path / "store")
    manifest, bounds = format.read_manifest(folder), np.array([0, 2, 1, 3, 3])
    bounds.tofile(folder / "attribute_0_bounds.bin")
    manifest["arrays"]["attribute_0_bounds"]["crc32"] = zlib.crc32(bounds)
    format.write_manifest(folder, manifest)
    with pytest.raises(ValueError, match=r"attribute_0_bounds.bin does not rise"):
        verify(Store(folder))


def test_force_spares_a_users_file_inside_a_part(tmp_path):
    folder = shutil.copytree(VERSION_2, tmp_path / "store")
    (folder / "part_2" / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"part_2/notes.txt"):
        write(shop(), folder, force=True)


def test_a_store_may_have_more_arrays_than_the_limit_on_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with open(os.devnull) as lowest_free:
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free.fileno() + 3, limits[1]))
    try:
        assert open_graph(VERSION_2).num_edges == 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
