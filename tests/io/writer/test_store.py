"""The store's writer against `Graph`, its format, and what it refuses."""

import copy
import errno
import json
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
import zlib
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from tqdm import tqdm

from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.store import Store, format, is_store, verify
from lightning_scalegnn.io import arrays
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.source import Source
from lightning_scalegnn.io.writer import part, sorter, write_store
from lightning_scalegnn.io.writer import store as writer
from lightning_scalegnn.io.writer.reverses import Reverses
from support import DATA, ROOT
from support.stores import assert_holds

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)
VERSION_1 = DATA / "store_version_1"


def random_graph(num_nodes=20, num_edges=50, seed=0, hub=False):
    torch.manual_seed(seed)
    edge_index = torch.randint(num_nodes, (2, num_edges))
    if hub:
        edge_index[1, ::2], edge_index[0, ::4] = 0, num_nodes - 1
    data = Data(torch.randn(num_nodes, 3), edge_index, torch.randn(num_edges, 2), torch.randint(4, (num_nodes,)))
    data.train_mask, data.embedding = torch.rand(num_nodes) < 0.5, torch.randn(num_nodes, 2, 2).bfloat16()
    data.title, data.temperature = "random", torch.tensor(0.5)
    return data


def write(data, out, **options):
    return write_store(source_of_data(data), out, progress=False, **options)


@quick
@given(st.integers(1, 30), st.integers(0, 90), st.integers(0, 99), *[st.booleans()] * 4)
def test_a_store_holds_what_graph_builds(num_nodes, num_edges, seed, hub, undirected, spills, wide):
    data = random_graph(num_nodes, num_edges, seed, hub)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        if spills:
            patch.setattr(format, "RUN_BYTES", 100)
            patch.setattr(arrays, "RUN_VALUES", 40)
            patch.setattr(sorter, "FAN_OUT", 3)
        if wide:
            patch.setattr(part, "index_dtype", lambda size: torch.int64)
        store = write(data, Path(folder) / "store", undirected=undirected)
        if undirected:
            pairs = list(map(tuple, data.edge_index.t().tolist()))
            lone = torch.tensor([pair[::-1] not in pairs for pair in pairs], dtype=torch.bool)
            data.edge_index = torch.cat([data.edge_index, data.edge_index[:, lone].flip(0)], dim=1)
            data.edge_attr = torch.cat([data.edge_attr, data.edge_attr[lone]])
        assert_holds(store, data)
        assert store.summary["added_edges"] == store.num_edges - num_edges
        assert store.indices.dtype == store.edge_ids.dtype == (torch.int64 if wide else torch.int32)
        assert os.listdir(folder) == ["store"]


def test_reverses_are_found_among_ids_beyond_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(format, "RUN_BYTES", 100)
    fields = [("id", np.int64), ("source", np.int64), ("target", np.int64), ("values", np.uint8, (0,))]
    edges, far = np.zeros(4, fields), 2**40
    edges["id"], edges["source"], edges["target"] = 2**33 + np.arange(4), [1, far, 1, far + 1], [far, 1, 2**32, 1]
    reverses = Reverses(tmp_path, 2**41)
    reverses.add(edges)
    added = np.concatenate(list(reverses.missing(2**33 + 4)))[["id", "source", "target"]]
    assert added.tolist() == [(2**33 + 4, 2**32, 1), (2**33 + 5, 1, far + 1)]


def test_a_store_beyond_32_bits_opens_without_a_scan(tmp_path):
    nodes, edges = 2**32 + 5, 2**31 + 7
    manifest = format.read_manifest(VERSION_1) | {"num_nodes": nodes, "num_edges": edges, "attributes": []}
    lengths = {"indptr": nodes + 1, "indices": edges, "edge_ids": edges, "ids": nodes}
    manifest["arrays"] = {name: {"dtype": "int64", "shape": [length], "crc32": 0} for name, length in lengths.items()}
    for (name, length), last in zip(lengths.items(), (edges, nodes - 1, edges - 1, -7), strict=True):
        with (tmp_path / f"{name}.bin").open("wb") as file:  # sparse
            file.seek(8 * (length - 1))
            file.write(np.int64(last).tobytes())
    format.write_manifest(tmp_path, manifest)
    store = Store(tmp_path)
    assert [int(array[-1]) for array in (store.indptr, store.indices, store.edge_ids)] == [edges, nodes - 1, edges - 1]
    assert store.original_ids(slots_of(torch.tensor([nodes - 1, 4]), nodes)).to_pylist() == [-7, 0]
    for path in tmp_path.iterdir():
        path.unlink()


def test_a_store_of_version_1_opens_whole():
    store = Store(VERSION_1)
    data = Data(
        x=torch.arange(10.0).view(5, 2),
        edge_index=torch.tensor([[0, 1, 2, 3, 3, 0], [1, 2, 0, 1, 3, 1]]),
        edge_weight=torch.arange(6.0) / 2,
    )
    data.y, data.train_mask = torch.tensor([0, 1, 1, -1, 0]), torch.arange(5) < 2
    assert_holds(store, data)
    assert store.original_ids(slots_of(torch.arange(5), 5)).to_pylist() == ["ada", "Zoë", "007", "", "e"]
    assert store.class_names == ["cat", "dog"]
    assert store.summary["classes"] == {"count": 2, "sizes": [2, 2], "unlabelled": 1}
    assert store.summary["degrees"] == {"min": 0, "mean": 1.2, "max": 3, "zero": 1}


def test_the_documented_bijection_is_the_one_in_use():
    page = (ROOT / "docs" / "store.md").read_text()
    scope = {}
    exec(next(block for block in page.split("```python")[1:] if "def slot" in block).split("```")[0], scope)
    for size in (5, 3000, 2**32 + 5):
        ids = [0, 1, size // 2, size - 1]
        assert [scope["slot"](node, size) for node in ids] == slots_of(torch.tensor(ids), size).tolist()


@pytest.mark.parametrize(
    "ids",
    [
        pa.array(["a", "", "ü", "b" * 99]),
        pa.array([-(2**63), 0, 5, 2**63 - 1]),
        pa.array([0, 1, 2, 2**64 - 1], "uint64"),
    ],
)
def test_original_ids_are_kept_exactly(ids, tmp_path):
    store = write_store(Source(4, [], [], [ids[:1], ids[1:1], ids[1:]]), tmp_path / "store", progress=False)
    verify(store)
    assert store.original_ids(slots_of(torch.tensor([3, 0, 2, 1]), 4)).to_pylist() == ids.take([3, 0, 2, 1]).to_pylist()
    assert store.attributes["num_nodes"].value == 4


def test_copies_hold_only_the_path(tmp_path):
    store = write(data := random_graph(500), tmp_path / "store")
    assert len(pickle.dumps(store)) < 500
    assert_holds(pickle.loads(pickle.dumps(store)), data)
    assert_holds(copy.deepcopy(store), data)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_features_are_narrowed_unless_they_overflow(dtype, tmp_path):
    data = random_graph()
    store = write(data, tmp_path / "store", dtype=dtype)
    assert_holds(store, data.clone().update({"x": data.x.to(writer.FEATURE_DTYPES[dtype])}))
    data.x[7, 1] = 3.4e38
    with pytest.raises(ValueError, match=r"3.4e\+38 at node 7.*--dtype"):
        write(data, tmp_path / "other", dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.full((2, 50), 20)}, "node id 20"),
        ({"edge_index": torch.zeros(50, 2, dtype=torch.long)}, r"edge_index.t\(\)"),
        ({"y": torch.zeros(19)}, "`y` has length 19"),
        ({"edge_weight": torch.zeros(3)}, "`edge_weight` has length 3"),
        ({"names": ["a"] * 20}, "`names` has text"),
        ({"thing": object()}, "`thing` is a object"),
        ({"pair_index": torch.zeros(2, 50)}, "`pair_index` has a column"),
    ],
)
def test_a_bad_graph_is_refused_by_name_and_leaves_nothing(change, message, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "RUN_VALUES", 40)
    with pytest.raises((ValueError, TypeError), match=message):
        write(random_graph().update(change), tmp_path / "store")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_missing_features_are_stored_with_one_warning(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "RUN_VALUES", 4)
    x = torch.zeros(20, 1).index_fill(0, torch.tensor([7, 17]), torch.nan)
    with pytest.warns(UserWarning, match="nan at node 7") as caught:
        store = write(random_graph().update({"x": x}), tmp_path / "store", dtype=dtype)
    assert len(caught) == 1 and store.attributes["x"].value.isnan().sum() == 2


@pytest.mark.filterwarnings("ignore:Sparse")
def test_adj_t_becomes_edges_and_weights(tmp_path):
    x, adj_t = torch.ones(3, 1), torch.tensor([[0, 2.0, 0], [0, 0, 0], [3, 0, 0]]).to_sparse_csr()
    store = write(Data(x=x, adj_t=adj_t), tmp_path / "store")
    assert_holds(store, Data(x=x, edge_index=torch.tensor([[1, 0], [0, 2]]), edge_weight=torch.tensor([2.0, 3])))
    assert "`adj_t` is stored as `edge_index` and `edge_weight`" in store.notes[0]


@pytest.mark.parametrize("name", sorted(path.name for path in VERSION_1.glob("*")))
def test_damage_to_any_file_is_found(name, tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "store") / name
    whole = path.read_bytes()
    path.write_bytes(whole[:-3])
    with pytest.raises(ValueError, match=f"truncated.*{name}"):
        Store(path.parent)
    path.write_bytes(whole.replace(b"dog", b"fox") if name == format.MANIFEST else bytes([whole[0] ^ 1]) + whole[1:])
    with pytest.raises(ValueError, match=f"damaged: {name}"):
        verify(Store(path.parent))
    path.unlink()
    with pytest.raises(ValueError, match=f"incomplete.*{name}"):
        Store(path.parent)


@pytest.mark.parametrize(("name", "value"), [("indptr", 99), ("indices", 5), ("edge_ids", 6)])
def test_verify_finds_a_wrong_structure_under_right_checksums(name, value, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "store")
    manifest = format.read_manifest(folder)
    array = np.fromfile(folder / f"{name}.bin", manifest["arrays"][name]["dtype"])
    array[-1] = value
    array.tofile(folder / f"{name}.bin")
    manifest["arrays"][name]["crc32"] = zlib.crc32(array)
    format.write_manifest(folder, manifest)
    with pytest.raises(ValueError, match=f"damaged: {name}.bin"):
        verify(Store(folder))


def test_a_newer_store_is_refused(tmp_path):
    (tmp_path / format.MANIFEST).write_text(json.dumps({"version": 5}))
    with pytest.raises(ValueError, match=r"version 5.*Upgrade"):
        Store(tmp_path)


def test_only_force_replaces_a_store_and_a_failure_keeps_it(tmp_path):
    def full_disk(scratch):
        raise OSError(errno.ENOSPC, "No space left on device")

    old, new, out = random_graph(), random_graph(seed=1), tmp_path / "store"
    opened = write(old, out)
    with pytest.raises(FileExistsError, match="--force"):
        write(new, out)
    with pytest.raises(OSError, match="Free some space"):
        write_store(full_disk, out, force=True)
    assert_holds(Store(out), old)
    assert_holds(write(new, out, force=True), new)
    assert_holds(opened, old)
    assert os.listdir(tmp_path) == ["store"]


def test_force_deletes_nothing_but_a_store(tmp_path):
    write(random_graph(), tmp_path / "store")
    (notes := tmp_path / "store" / "notes.txt").write_text("mine")
    for out in (tmp_path, notes, notes.parent):
        with pytest.raises(FileExistsError, match=r"not a store|notes.txt"):
            write(random_graph(), out, force=True)
    assert notes.read_text() == "mine"


def test_the_plainest_store_has_the_latest_version(tmp_path):
    write(random_graph(), tmp_path / "store")
    assert Store(tmp_path / "store").manifest["version"] == format.VERSION


def _convert_forever(data, out):
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own lock is shared with the parent, and a kill may leave it held.
    while True:
        write(data, out, force=True)


@pytest.mark.long
def test_a_killed_conversion_leaves_a_whole_store_or_none(tmp_path):
    data, out = random_graph(2000, 20000), tmp_path / "store"
    write(data, out)
    for attempt in range(30):
        process = get_context("fork").Process(target=_convert_forever, args=(data, out))
        process.start()
        time.sleep(0.02 + 0.003 * attempt)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        if is_store(out):
            assert_holds(Store(out), data)
    write(data, out, force=True)
    assert os.listdir(tmp_path) == ["store"]
