"""An absurd id or shape is refused by name, before memory or the disk is filled."""

import io
import os
import resource
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.cli import convert
from lightning_scalegnn.io import limits, ogb
from lightning_scalegnn.io.opening import open_graph
from support import graphs
from support.ogb_folders import write_ogb, write_table

HUGE = 10**12
EDGES = torch.tensor([[0, 1], [1, 2]])


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """It has 2 GB of memory and of disk. If a refusal fails, a limit on files' sizes spares the real disk."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * 10**9))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**10, free=2 * 10**9))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 27, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def converted(path):
    convert.main([str(path), str(path.with_name("store")), "--quiet"])


def csr(rows, columns):
    indptr = np.minimum(np.arange(rows + 1), 1)
    return {"x_data": [1.0], "x_indices": [0], "x_indptr": indptr, "x_shape": [rows, columns]}


@pytest.mark.parametrize("read", [ScaleGNNDataModule, converted])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edge_index": [[0, 1], [1, HUGE]]}, f"node id {HUGE}, but .* up to 2,147,483,647. Number the nodes from 0"),
        ({"edge_index": [[0, 1], [1, 2**63 - 1]]}, f"node id {2**63 - 1}"),
        ({"edge_index": [[0, 1], [1, 10**9]]}, r"100000000\d.* would take .* GB of (memory|disk), but .*2 GB"),
        ({"edge_label_index": [[0], [HUGE]]}, f"node id {HUGE}"),
        ({"num_nodes": HUGE}, f"`num_nodes` in .* is {HUGE}, but must be a count from 0 to"),
        ({"num_nodes": 10**10}, f"{10**10} nodes.* would take"),
        ({"num_nodes": [3, 3]}, "must be one number"),
        ({"num_users": 3, "num_items": HUGE}, f"`num_items` in .* is {HUGE}"),
        ({"num_users": 10**10, "num_items": 3}, f"'user'.* {10**10} nodes"),
        ({"x": np.empty((HUGE, 0))}, rf"has shape \[{HUGE}, 0\]"),
        (csr(3, HUGE), f"`x_shape` .* is {HUGE}"),
        (csr(3, 10**10), rf"\[3, {10**10}\].* would take"),
        (csr(1000, 10**6), "would take .*4 GB"),
    ],
)
def test_an_absurd_npz_file_is_refused(read, arrays, message, tmp_path):
    np.savez(tmp_path / "graph.npz", **{"edge_index": EDGES.numpy()} | arrays)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "graph.npz")
    assert os.listdir(tmp_path) == ["graph.npz"]


@pytest.mark.parametrize("read", [ScaleGNNDataModule, converted])
def test_a_header_that_promises_more_than_its_file_holds_is_refused(read, tmp_path):
    np.savez(path := tmp_path / "graph.npz", edge_index=EDGES.numpy())
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (HUGE, 4)}
    )
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match=rf"`x.npy` is too short for its shape \[{HUGE}, 4\]"):
        read(path)


def typed(count):
    data = HeteroData()
    data["user"].num_nodes, data["item"].num_nodes, data["user", "to", "item"].edge_index = 3, count, EDGES
    return data


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Data(edge_index=torch.tensor([[0, 1], [1, HUGE]])),
        lambda: Data(edge_index=EDGES, num_nodes=HUGE),
        lambda: Data(torch.ones(1, 1).expand(HUGE, 1), EDGES),
        lambda: Data(torch.ones(3, 1).expand(3, HUGE), EDGES),
        lambda: Data(edge_index=EDGES[:, :1].expand(2, HUGE)),
        lambda: typed(HUGE),
    ],
)
def test_an_absurd_data_is_refused(build, is_saved, tmp_path):
    torch.save(build(), tmp_path / "graph.pt")
    with pytest.raises(ValueError, match=f"{HUGE}.*, but"):
        converted(tmp_path / "graph.pt") if is_saved else ScaleGNNDataModule(build())


@pytest.mark.parametrize("file", ["num-node-list", "num-edge-list"])
def test_an_absurd_count_in_an_ogb_folder_is_refused(file, tmp_path):
    folder = write_ogb(tmp_path, "arxiv", graphs.directed())
    write_table(folder / "raw" / f"{file}.csv.gz", [HUGE])
    with pytest.raises(ValueError, match=f"is {HUGE}, but must be a count"):
        converted(folder)


def test_a_sparse_adjacency_of_more_nodes_than_memory_holds_is_refused():
    adj_t = torch.sparse_coo_tensor(EDGES, torch.ones(2), (10**9, 10**9), check_invariants=True)
    with pytest.raises(ValueError, match=f"the {10**9} nodes of `adj_t` would take 32 GB"):
        ScaleGNNDataModule(Data(adj_t=adj_t))


def test_large_targets_of_regression_are_kept(tmp_path):
    data = graphs.directed()
    data.y = torch.full((67,), HUGE)
    assert open_graph(data).tensor("y")[0] == HUGE
    data.y = torch.full((67,), 1e30)
    assert ogb.store_of_ogb(write_ogb(tmp_path, "arxiv", data)).attributes["y"].value[0] == 1e30


def test_the_largest_public_graphs_are_within_the_limits():
    limits.check_highest_id(3_563_602_788, 128_736_914_167)
    limits.check_shape("edge_index", (2, 128_736_914_167))
