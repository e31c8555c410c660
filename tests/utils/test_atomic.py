"""A file or folder appears whole or not at all."""

import errno
import fcntl
import os
import signal
import stat
import time
from multiprocessing import get_context

import pytest

from lightning_scalegnn.utils import atomic


def fail_to_sync(monkeypatch, is_affected, number):
    def fsync(descriptor):
        if is_affected(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.fixture
def target(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


def test_a_file_is_replaced_when_the_block_ends(target):
    with atomic.writing(target) as path:
        path.write_text("new")
        assert target.read_text() == "old"
    assert target.read_text() == "new" and os.listdir(target.parent) == ["file"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_keeps_the_earlier_file_and_leaves_nothing(target, error):
    with pytest.raises(error), atomic.writing(target) as path:
        path.write_text("half")
        raise error
    assert target.read_text() == "old" and os.listdir(target.parent) == ["file"]


def test_two_writers_of_a_file_do_not_mix(target):
    with atomic.writing(target) as outer:
        outer.write_text("outer")
        with atomic.writing(target) as inner:
            inner.write_text("inner")
        assert target.read_text() == "inner"
    assert target.read_text() == "outer"


def test_a_file_may_have_the_longest_name_in_a_new_folder(tmp_path):
    target = tmp_path / "new" / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    with atomic.writing(target) as path:
        path.write_text("new")
    assert target.read_text() == "new"


def killed(target, moves_target=False):
    """The folder that a writer leaves if it is killed, which ends its lock and nothing else."""
    workspace = atomic.Workspace(target)
    workspace.new.mkdir()
    (workspace.new / "stale").touch()
    if moves_target:
        workspace.take_target()
    workspace._lock.close()
    return workspace.folder


def write(target):
    with atomic.writing(target) as path:
        path.write_text("new")


def test_a_folder_holds_nothing_that_a_killed_writer_left(tmp_path):
    target = tmp_path / "new" / "folder"
    killed(target)
    with atomic.writing(target) as folder:
        folder.mkdir(0o700)
        (folder / "fresh").touch()
        assert not target.exists()
    assert os.listdir(target) == ["fresh"] and os.listdir(target.parent) == ["folder"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o700


def test_a_folder_with_files_is_never_replaced(tmp_path):
    (target := tmp_path / "folder").mkdir()
    (target / "mine").touch()
    with pytest.raises(OSError), atomic.writing(target) as folder:
        folder.mkdir()
        (folder / "fresh").touch()
    assert os.listdir(target) == ["mine"] and os.listdir(tmp_path) == ["folder"]


def test_any_write_to_the_folder_sweeps_up_after_a_kill_but_spares_a_users_files(target):
    mine = [".file.partial", "file.partial", ".scalegnn-notes.partial"]
    for name in mine:
        (target.parent / name).mkdir()
    killed(target.with_name("another"))
    write(target)
    assert sorted(os.listdir(target.parent)) == sorted([*mine, "file"])


@pytest.mark.parametrize("doubt", ["another host", "no locks"])
def test_where_a_free_lock_proves_nothing_a_leftover_stays_for_a_day(target, doubt, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    folder = killed(target)
    if doubt == "no locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    else:
        monkeypatch.setattr(atomic, "_host", lambda: "0" * 8)
    long_ago = (time.time() - 25 * 3600,) * 2
    for path in (folder, folder / "new", folder / "lock"):
        os.utime(path, long_ago)
    write(target)
    assert (folder / "new" / "stale").exists()
    os.utime(folder / "new" / "stale", long_ago)
    write(target)
    assert os.listdir(target.parent) == ["file"]


def test_what_a_killed_writer_had_moved_aside_comes_back(target):
    killed(target, moves_target=True)
    assert not target.exists()
    write(target.with_name("another"))
    assert target.read_text() == "old" and sorted(os.listdir(target.parent)) == ["another", "file"]


def _write_forever(target):
    while True:
        write(target)


@pytest.mark.long
def test_writers_that_are_killed_at_any_moment_harm_no_other_and_leave_nothing(target):
    for attempt in range(40):
        writers = [get_context("fork").Process(target=_write_forever, args=(target,)) for _ in range(3)]
        for writer in writers:
            writer.start()
        time.sleep(0.02 + 0.002 * attempt)
        for writer in writers:
            writer.kill()
            writer.join()
        assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 3
        assert target.read_text() in ("old", "new")
    write(target)
    assert os.listdir(target.parent) == ["file"]


def test_the_file_is_synced_before_the_rename_and_its_folder_after(target, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.read_text()))
    )
    with atomic.writing(target) as path:
        path.write_text("new")
    assert synced == [(target.stat().st_ino, "old"), (target.parent.stat().st_ino, "new")]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EINVAL])
def test_a_file_that_cannot_be_synced_replaces_nothing(target, number, monkeypatch):
    fail_to_sync(monkeypatch, stat.S_ISREG, number)
    with pytest.raises(OSError, match=os.strerror(number)), atomic.writing(target) as path:
        path.write_text("new")
    assert target.read_text() == "old" and os.listdir(target.parent) == ["file"]


def test_a_file_system_need_not_sync_folders_but_must_not_fail_at_it(target, monkeypatch):
    fail_to_sync(monkeypatch, stat.S_ISDIR, errno.EINVAL)
    with atomic.writing(target) as path:
        path.write_text("new")
    assert target.read_text() == "new"
    fail_to_sync(monkeypatch, stat.S_ISDIR, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        atomic.sync(target.parent)
