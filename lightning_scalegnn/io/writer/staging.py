"""A store appears whole or not at all: it is built beside its place, and renamed."""

import contextlib
import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lightning_scalegnn.graph.store.format import ARRAY_NAMES, MANIFEST, PART_NAMES, is_store
from lightning_scalegnn.utils import atomic

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def staged(out: Path, force: bool) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and one for scratch files. Writers of `out` take turns."""
    try:
        _check_place(out, force)
        out.parent.mkdir(parents=True, exist_ok=True)
        prefix = f"{atomic.unfinished(out).name}-"
        with _locked(out.parent / f".{out.name}.lock") as is_alone:
            if is_alone:
                for leftover in out.parent.glob(f"{glob.escape(prefix)}*"):
                    _clear(leftover, out)
            _check_place(out, force)
            work = Path(tempfile.mkdtemp(prefix=prefix, dir=out.parent))
            try:
                (work / "new").mkdir()
                (work / "scratch").mkdir()
                yield work / "new", work / "scratch"
                atomic.sync(work / "new")  # now, so that `out` is missing only for a moment
                _check_place(out, force)
                if is_store(out):
                    out.rename(work / "old")
                atomic.publish(work / "new", out)
            finally:
                _clear(work, out)
    except OSError as error:
        if error.errno is None:  # one of this package's own refusals
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space, or write to another disk." if is_full else "Check the paths and their permissions."
        raise OSError(f"The conversion to {out} failed ({error}). {fix}") from error


def _check_place(out: Path, force: bool) -> None:
    if os.path.ismount(out):
        raise ValueError(f"{out} is a mount point, which a store cannot replace. Name a folder inside it.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not is_store(out):
        raise FileExistsError(f"{out} exists and is not a store, so not even `--force` replaces it. Name a new folder.")
    if not force:
        raise FileExistsError(f"There is a store at {out} already. Pass `--force` to replace it.")
    if foreign := next(_foreign(out), None):
        raise FileExistsError(
            f"{out} holds {foreign.relative_to(out)}, which is no part of the store and would be deleted with it. "
            "Move it away first."
        )


def _foreign(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if PART_NAMES.fullmatch(path.name) and path.is_dir():
            yield from _foreign(path)
        elif path.name != MANIFEST and not ARRAY_NAMES.fullmatch(path.name):
            yield path


def _clear(work: Path, out: Path) -> None:
    if (work / "old").exists() and (work / "new").exists() and not out.exists():  # stopped between the two renames
        (work / "old").rename(out)
    shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Wait for a lock that ends with its process. Gives False on a file system that has no locks."""
    import fcntl  # Windows lacks it, and can still open a store.

    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                is_held = True
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                is_held = False
            try:
                if is_held and not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                continue  # The last holder removed the file that this one waited for.
            try:
                yield is_held
            finally:
                path.unlink(missing_ok=True)
            return
