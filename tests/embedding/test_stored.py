"""Opening a sharded checkpoint runs nothing from its folder, and reads nothing outside it."""

import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, export_checkpoint
from lightning_scalegnn.cli import main
from support import DATA, graphs
from support.graphs import FEATURES
from support.trainers import trainer_on
from support.training import NODES, Embedded


class Marker:
    """Unpickling it creates an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class TouchingMarker(Marker):
    """The same, by a name from a module that real indices use."""

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "tables_version_1.ckpt", tmp_path / "copy.ckpt")


def change_index(folder, change):
    [path] = folder.glob("tables-*/.metadata")
    index = pickle.loads(path.read_bytes())
    change(index)
    path.write_bytes(pickle.dumps(index))


def change_main(folder, change):
    checkpoint = torch.load(folder / "checkpoint.pt")
    change(checkpoint)
    torch.save(checkpoint, folder / "checkpoint.pt")


def replace_first_piece(folder, value):
    saved = io.BytesIO()
    torch.save(value, saved)
    [tables] = folder.glob("tables-*")
    (tables / "__9_0.distcp").write_bytes(saved.getvalue())

    def point(index):
        place = next(iter(index.storage_data.values()))
        vars(place).update(relative_path="__9_0.distcp", offset=0, length=saved.tell())

    change_index(folder, point)


def resume(folder):
    trainer = trainer_on((1, 1, 1))
    trainer.test(module := Embedded(), ScaleGNNDataModule(graphs.directed()), ckpt_path=folder, verbose=False)
    return module


WAYS = {
    "resume": resume,
    "function": lambda folder: export_checkpoint(folder, folder.parent / "plain.ckpt"),
    "command": lambda folder: main(["export", str(folder), str(folder.parent / "plain.ckpt")]),
}
PLACES = {
    "index": lambda folder, marker: change_index(folder, lambda index: setattr(index, "planner_data", marker)),
    "piece": lambda folder, marker: replace_first_piece(folder, [marker, torch.zeros(NODES, FEATURES)]),
    "main": lambda folder, marker: change_main(folder, lambda checkpoint: checkpoint.update(extra=marker)),
}


@pytest.mark.parametrize("kind", [Marker, TouchingMarker])
def test_the_markers_work_when_unpickled_freely(kind, tmp_path):
    if file := pickle.loads(pickle.dumps(kind(tmp_path / "ran"))):
        file.close()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", PLACES)
def test_nothing_in_the_folder_is_run(way, place, folder):
    PLACES[place](folder, Marker(folder.parent / "ran"))
    with pytest.raises((OSError, pickle.UnpicklingError, SystemExit)):
        WAYS[way](folder)
    assert [*folder.parent.iterdir()] == [folder]


def test_a_name_that_an_index_may_use_is_not_run_either(folder):
    PLACES["index"](folder, TouchingMarker(folder.parent / "ran"))
    assert_close(resume(folder).table.weight.data, torch.arange(NODES).float()[:, None].expand(-1, FEATURES))
    assert not (folder.parent / "ran").exists()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_no_name_in_the_index_leads_out_of_the_folder(is_absolute, folder):
    [piece] = folder.glob("tables-*/__0_0.distcp")
    outside = piece.rename(folder.parent / piece.name)

    def point(index):
        for place in index.storage_data.values():
            if place.relative_path == piece.name:
                place.relative_path = str(outside) if is_absolute else f"../../{piece.name}"

    change_index(folder, point)
    with pytest.raises(OSError, match="none of the folder's own files"):
        WAYS["function"](folder)


def test_the_main_file_names_no_folder_outside(folder):
    [tables] = folder.glob("tables-*")
    tables.rename(folder.parent / tables.name)
    change_main(folder, lambda checkpoint: checkpoint["scalegnn_tables"].update(folder=f"../{tables.name}"))
    with pytest.raises(ValueError, match="no folder of a checkpoint's own"):
        resume(folder)


def without_chunk(number):
    return lambda folder: change_index(folder, lambda index: index.state_dict_metadata["table_0"].chunks.pop(number))


def cut_short(pattern):
    def cut(folder):
        [path] = folder.glob(pattern)
        path.write_bytes(path.read_bytes()[:-100])

    return cut


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_chunk(1), "lacks rows of table_0"),
        (without_chunk(2), "lacks rows of table_0"),
        (cut_short("tables-*/.metadata"), ".metadata cannot be used"),
        (cut_short("tables-*/__1_0.distcp"), "__1_0.distcp is missing or too short"),
        (lambda folder: replace_first_piece(folder, torch.zeros(NODES, FEATURES)), "other rows than the index says"),
        (
            lambda folder: change_main(folder, lambda c: c["state_dict"]["table.weight"].update(dtype="load")),
            "not those",
        ),
    ],
)
def test_damage_is_named(damage, message, folder):
    damage(folder)
    with pytest.raises(OSError, match=message):
        WAYS["function"](folder)
