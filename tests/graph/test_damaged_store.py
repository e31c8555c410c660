"""A store with a wrong value is refused when it is opened, before a kernel can read it."""

import shutil
import zlib

import numpy as np
import pytest

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.graph.store import admission, format
from lightning_scalegnn.io.opening import open_graph
from support import DATA, ranks

FILES = sorted(str(path.relative_to(DATA)) for path in DATA.glob("store_version_*/**/*.bin") if path.stat().st_size)


def copied(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / name)


def change(folder, name, position, value, mends_checksum=False):
    manifest = format.read_manifest(folder)
    array = np.fromfile(folder / f"{name}.bin", manifest["arrays"][name]["dtype"])
    array[position] = value
    array.tofile(folder / f"{name}.bin")
    if mends_checksum:
        manifest["arrays"][name]["crc32"] = zlib.crc32(array)
        format.write_manifest(folder, manifest)


@pytest.mark.parametrize("file", FILES)
def test_one_wrong_bit_in_any_file_is_named(file, tmp_path):
    store, path = copied(file.partition("/")[0], tmp_path), tmp_path / file
    whole = path.read_bytes()
    path.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
    with pytest.raises(ValueError, match=f"damaged: .*{path.name}.*Copy the store again"):
        open_graph(store)


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("indices", 2, 2**31 - 1, "holds 2147483647 at position 2, outside the range 0 to 4"),
        ("indices", 0, -1, "holds -1 at position 0"),
        ("edge_ids", 1, 10**9, "holds 1000000000"),
        ("indptr", 2, 10**12, "does not rise"),
        ("indptr", slice(1, 4), [2**63 - 1, -(2**63), -1], "does not rise"),
        ("id_offsets", 1, -5, "does not rise"),
    ],
)
def test_a_wild_value_is_refused_even_under_a_right_checksum(name, position, value, message, tmp_path):
    change(store := copied("store_version_1", tmp_path), name, position, value, mends_checksum=True)
    with pytest.raises(ValueError, match=f"{name}.bin {message}"):
        open_graph(store)


def test_edges_between_other_numbers_of_nodes_than_their_types_have_are_refused(tmp_path):
    store = copied("store_version_2", tmp_path)
    manifest = format.read_manifest(store)
    manifest["edge_types"][0][0] = ["item", "buys", "user"]
    format.write_manifest(store, manifest)
    with pytest.raises(ValueError, match=r"part_2 joins \d+ sources"):
        open_graph(store)


def test_a_large_store_is_read_once_for_each_state_of_its_files(tmp_path, monkeypatch):
    store, reads, check = copied("store_version_1", tmp_path), [], admission.check_arrays
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(admission, "SMALL_BYTES", 0)
    monkeypatch.setattr(admission, "check_arrays", lambda *args, floats: reads.append(floats) or check(*args, floats))
    open_graph(store), open_graph(store)
    assert reads == [False]
    change(store, "indices", 0, 99)
    for _ in range(2):
        with pytest.raises(ValueError, match="holds 99"):
            open_graph(store)


def test_a_large_store_is_checked_without_a_cache_too(tmp_path, monkeypatch):
    store = copied("store_version_1", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(store / "indices.bin"))
    monkeypatch.setattr(admission, "SMALL_BYTES", 0)
    open_graph(store)
    change(store, "indices", 0, 99)
    with pytest.raises(ValueError, match="holds 99"):
        open_graph(store)


def test_every_rank_refuses_a_large_store(tmp_path):
    def attempt():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match=r"indices\.bin holds 99"):
            patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
            patch.setattr(admission, "SMALL_BYTES", 0)
            ScaleGNNDataModule(store)

    change(store := copied("store_version_1", tmp_path), "indices", 0, 99)
    ranks.run(2, attempt)


def test_a_damaged_local_copy_is_refused(tmp_path):
    ScaleGNNDataModule(DATA / "store_version_1", stage_dir=tmp_path).predict_dataloader()
    [copy] = tmp_path.glob("store*")
    change(copy, "indices", 0, 99)
    with pytest.raises(ValueError, match=f"{copy.name} is damaged"):
        ScaleGNNDataModule(DATA / "store_version_1", stage_dir=tmp_path).predict_dataloader()
