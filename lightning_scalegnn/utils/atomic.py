"""A file or folder appears whole or not at all: it is written beside its place, and then renamed."""

import errno
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from lightning_scalegnn.utils.locks import lock
from lightning_scalegnn.utils.paths import is_real_folder

_WORKSPACE = re.compile(r"\.scalegnn-(?P<host>[0-9a-f]{8})-[0-9a-f]{32}\.partial")
_LOCK, _NEW, _OLD = "lock", "new", "old"
_IDLE_SECONDS = 24 * 3600


class Workspace:
    """One writer's own folder beside `target`, locked while it is open. Opening it sweeps up those of dead writers.

    Attributes:
        folder: Closing deletes it, with anything that the writer has put there.
        new: The name for the file or folder that is to become `target`.
    """

    def __init__(self, target: Path) -> None:
        self.target = target
        target.parent.mkdir(parents=True, exist_ok=True)
        _sweep(target.parent)
        while not self._claim():
            pass
        self.new = self.folder / _NEW

    def _claim(self) -> bool:
        """False if another writer swept the folder up before it was locked."""
        self.folder = self.target.parent / f".scalegnn-{_host()}-{uuid.uuid4().hex}.partial"
        self.folder.mkdir()
        try:
            self._lock = (self.folder / _LOCK).open("a")
        except FileNotFoundError:
            return False
        lock(self._lock)
        if (self.folder / _LOCK).exists():
            return True
        self._lock.close()
        return False

    def replace_target(self) -> None:
        """Publish `new`, and delete what was at `target`. The caller must know that this package wrote all of that."""
        sync(self.new)  # now, so that `target` is missing only for a moment
        self.take_target()
        publish(self.new, self.target)

    def take_target(self) -> None:
        """Move `target` in here. If `new` exists and never takes its place, it is moved back."""
        if os.path.lexists(self.target):
            (self.folder / _OLD).mkdir()
            self.target.rename(self.folder / _OLD / self.target.name)

    def close(self) -> None:
        with self._lock:
            _put_back(self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)
        _remove_if_empty(self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """The name for a new file. It becomes `target` if the block succeeds, and is deleted if not."""
    with Workspace(target) as workspace:
        yield workspace.new
        publish(workspace.new, target)


def publish(path: Path, target: Path) -> None:
    """A file replaces a file, and a folder only an empty one. The files in a folder are for its writer to sync."""
    sync(path)
    path.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Some file systems cannot sync a folder, and one may be writable but not readable.
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def _sweep(parent: Path) -> None:
    for folder in parent.glob(".scalegnn-*.partial"):
        if (match := _WORKSPACE.fullmatch(folder.name)) and is_real_folder(folder):
            with suppress(OSError):  # It is locked, gone, or another user's.
                _remove_if_dead(folder, is_local=match["host"] == _host())


def _remove_if_dead(folder: Path, is_local: bool) -> None:
    with (folder / _LOCK).open("a") as file:
        has_locks = lock(file, wait=False)
        _put_back(folder)
        # A free lock proves nothing about another host, whose locks this one may not see.
        if not (is_local and has_locks) and not _is_idle(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
    _remove_if_empty(folder)


def _is_idle(folder: Path) -> bool:
    changed = max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))
    return time.time() - changed > _IDLE_SECONDS


def _put_back(folder: Path) -> None:
    """Undo a replacement that stopped between its two renames."""
    if (folder / _NEW).exists():
        for earlier in (folder / _OLD).glob("*"):
            if not os.path.lexists(folder.parent / earlier.name):
                earlier.rename(folder.parent / earlier.name)


def _remove_if_empty(folder: Path) -> None:
    """On NFS a deleted lock file stays in its folder until it is closed."""
    with suppress(OSError):
        folder.rmdir()


def _host() -> str:
    """The same for processes that surely see each other's locks, which containers on one kernel do."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        name = socket.gethostname()
    return f"{zlib.crc32(name.encode()):08x}"
