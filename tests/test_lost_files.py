"""Whatever deletes or replaces removes only what this package wrote."""

import errno
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, ShardedPredictionWriter, export_checkpoint
from lightning_scalegnn.comm import Group
from lightning_scalegnn.comm.checkpoint import AtomicCheckpointIO
from lightning_scalegnn.embedding import checkpoint as sharded
from lightning_scalegnn.graph.store import Store, format
from lightning_scalegnn.io import ogb
from lightning_scalegnn.io.local_copy import local_copy
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from support import DATA, graphs, ranks
from support.ogb_folders import write_ogb, write_table
from support.trainers import trainer_on
from support.training import Classifier, Embedded

TABLES = "tables-36883e47648c44c79375b229e6b2a4a4"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def mine(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(DATA / "tables_version_1.ckpt", tmp_path / "released.ckpt")


def save_plain(path):
    AtomicCheckpointIO().save_checkpoint({"epoch": 7}, path)


def save_sharded(path):
    sharded.save({"epoch": 7}, path, Group("world"), dict)


def export(path):
    export_checkpoint(DATA / "tables_version_1.ckpt", path)


@pytest.mark.parametrize("save", [save_plain, save_sharded, export])
@pytest.mark.parametrize("others", [[], ["thesis.tex", "tables-of-results/1.csv"]])
def test_a_folder_with_another_programs_checkpoint_pt_is_refused(save, others, tmp_path):
    (folder := tmp_path / "project").mkdir()
    torch.save({"state_dict": {}}, folder / "checkpoint.pt")
    for name in others:
        mine(folder / name)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="project is a folder"):
        save(folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("save", [save_plain, export])
@pytest.mark.parametrize("name", ["notes.txt", f"{TABLES}/notes.txt"])
def test_a_file_does_not_replace_a_checkpoint_that_holds_a_users_file(save, name, released, tmp_path):
    mine(released / name)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"holds {name}"):
        save(released)
    assert contents(tmp_path) == before


def test_either_form_of_checkpoint_replaces_the_other(released, tmp_path):
    save_plain(released)
    assert torch.load(released) == {"epoch": 7}
    save_sharded(released)
    assert torch.load(released / "checkpoint.pt")["epoch"] == 7
    save_plain(released)
    assert released.is_file() and os.listdir(tmp_path) == [released.name]


def test_a_users_files_outlive_the_checkpoint_beside_them(released):
    files = [mine(released / name) for name in ("notes.txt", "tables-of-results/1.csv", f"{TABLES}/notes.txt")]
    save_sharded(released)
    assert torch.load(released / "checkpoint.pt")["epoch"] == 7 and os.listdir(released / TABLES) == ["notes.txt"]
    with pytest.warns(UserWarning, match="stays, since it holds notes.txt"):
        AtomicCheckpointIO().remove_checkpoint(released)
    assert {path for path in released.rglob("*") if path.is_file()} == set(files)


def test_a_plugin_does_not_remove_a_users_files_with_the_checkpoint(released):
    notes, strategy = mine(released / "notes.txt"), ScaleGNNStrategy(checkpoint_io=TorchCheckpointIO())
    strategy.cluster_environment = LightningEnvironment()
    with pytest.warns(UserWarning, match="notes.txt"):
        strategy.remove_checkpoint(released)
    assert list(released.iterdir()) == [notes]


def test_removing_takes_a_whole_checkpoint_and_no_other_folder(released, tmp_path):
    other = mine(tmp_path / "project" / "checkpoint.pt")
    AtomicCheckpointIO().remove_checkpoint(released)
    with pytest.warns(UserWarning, match="stays"):
        AtomicCheckpointIO().remove_checkpoint(other.parent)
    assert other.exists() and not released.exists()


@pytest.mark.parametrize("act", [save_plain, save_sharded, AtomicCheckpointIO().remove_checkpoint])
def test_the_checkpoint_behind_a_link_stays(act, released, tmp_path):
    before = contents(released)
    (link := tmp_path / "last.ckpt").symlink_to(released)
    act(link)
    assert contents(released) == before and not link.is_symlink()


@pytest.mark.parametrize(
    "out",
    [
        "released.ckpt",
        "new/../released.ckpt",
        "released.ckpt/../released.ckpt/",
        "link",
        "link/checkpoint.pt",
        f"link/{TABLES}/.metadata",
        ".",
    ],
)
def test_an_export_never_destroys_its_source(out, released, tmp_path):
    (tmp_path / "link").symlink_to(released)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="would destroy the checkpoint"):
        export_checkpoint(released, f"{tmp_path}/{out}", weights_only=True)
    assert contents(tmp_path) == before


def test_an_export_may_lie_beside_its_sources_files(released):
    before = contents(released)
    export_checkpoint(released, released / "plain.ckpt")
    assert before.items() < contents(released).items()


def test_every_rank_is_told_of_a_refused_folder(tmp_path):
    def save():
        trainer = trainer_on((2, 1, 1), {"sharded_checkpoints": True}, max_steps=1)
        trainer.fit(Embedded(device="meta"), datamodule=ScaleGNNDataModule(graphs.directed()))
        with pytest.raises(FileExistsError, match=r"holds no checkpoint, but checkpoint\.pt"):
            trainer.save_checkpoint(tmp_path)

    mine(tmp_path / "checkpoint.pt")
    ranks.run(2, save)
    assert contents(tmp_path) == {"checkpoint.pt": b"mine"}


def test_a_full_disk_leaves_the_earlier_sharded_checkpoint_and_nothing_else(released, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(tmp_path)
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(OSError, match="No space left"):
        save_sharded(released)
    assert contents(tmp_path) == before


def convert(out):
    return write_store(source_of_data(graphs.directed()), out, force=True, progress=False)


@pytest.mark.parametrize("name", ["attribute_99.bin", "part_7/indices.bin", "part_0/ids.bin/notes.txt"])
def test_a_file_that_is_only_named_like_a_stores_is_not_deleted(name, tmp_path):
    store = shutil.copytree(DATA / "store_version_2", tmp_path / "store")
    file = mine(store / name)
    with pytest.raises(FileExistsError, match="no part of the store"):
        convert(store)
    assert file.exists()


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("name", ["store_version_1", "store_version_2"])
def test_a_released_store_is_replaced_and_its_neighbours_stay(name, is_damaged, tmp_path):
    store = shutil.copytree(DATA / name, tmp_path / "store")
    if is_damaged:
        (store / format.MANIFEST).write_text("{")
    files = [mine(tmp_path / name) for name in (".store.lock", ".store.partial-1/a.txt", ".store.partial-2/old/a.txt")]
    assert convert(store).num_nodes == 67
    assert [file.read_text() for file in files] == ["mine"] * 3


def test_ogbs_cache_drops_only_its_own_stores(tmp_path):
    folder = write_ogb(tmp_path, "arxiv", graphs.directed())
    notes = mine(ogb.store_of_ogb(folder).path / "notes.txt")
    own = convert(folder / "scalegnn" / "store-undirected").path
    write_table(folder / "raw" / "node-feat.csv.gz", torch.ones(67, 2))
    ogb.store_of_ogb(folder)
    assert notes.exists() and Store(own).num_nodes == 67


def test_mending_a_local_copy_deletes_nothing(tmp_path):
    copy = local_copy(DATA / "store_version_2", tmp_path)
    notes = mine(copy / "notes.txt")
    (copy / "part_2" / "indices.bin").write_bytes(b"")
    assert local_copy(DATA / "store_version_2", tmp_path) == copy
    assert contents(copy) == contents(DATA / "store_version_2") | {notes.name: b"mine"}


class Predictor(Classifier):
    def predict_step(self, batch, index, dataloader_idx=0):
        if dataloader_idx:
            raise OSError(errno.ENOSPC, "No space left on device")
        return self(batch)


def predict(out, loaders=1):
    loader = ScaleGNNDataModule(graphs.directed()).predict_dataloader()
    trainer_on(None, callbacks=ShardedPredictionWriter(out)).predict(Predictor(), [loader] * loaders)


def test_a_users_table_among_the_predictions_is_not_deleted(tmp_path):
    predict(out := tmp_path / "out")
    shutil.copy(out / "part-00000.parquet", out / "part-00002.parquet")
    pq.write_table(pa.table({"id": [1]}), out / "part-00001.parquet")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"other than predictions: .*part-00001"):
        predict(out)
    assert contents(tmp_path) == before


def test_a_failed_prediction_changes_nothing(tmp_path):
    predict(tmp_path / "out")
    mine(tmp_path / ".out.partial" / "notes.txt")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="No space left"):
        predict(tmp_path / "out", loaders=2)
    assert contents(tmp_path) == before
