"""A file or folder appears whole or not at all: it is written beside its place, and then renamed."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def unfinished(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def start_folder(target: Path, mode: int = 0o777) -> Path:
    """`unfinished(target)` as an empty folder, whatever a killed writer left there."""
    folder = unfinished(target)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode, parents=True)
    return folder


@contextmanager
def writing(target: Path, folder: Path | None = None) -> Iterator[Path]:
    """The name for a new file, or else `folder`. It becomes `target` if the block succeeds, and is deleted if not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path = folder or unfinished(target.with_name(uuid.uuid4().hex))  # A file may have several writers at once.
    try:
        yield path
        publish(path, target)
    finally:
        shutil.rmtree(path, ignore_errors=True)
        path.unlink(missing_ok=True)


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
