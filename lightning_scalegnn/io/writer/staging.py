"""A store appears whole or not at all: it is built beside its place, and renamed."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from lightning_scalegnn.graph.store.contents import foreign
from lightning_scalegnn.graph.store.format import is_store
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.locks import lock


@contextlib.contextmanager
def staged(out: Path, force: bool) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and one for scratch files. Writers of `out` take turns."""
    try:
        _check_place(out, force)
        out.parent.mkdir(parents=True, exist_ok=True)
        with _locked(out.parent / f".{out.name}.lock"), atomic.Workspace(out) as workspace:
            _check_place(out, force)
            workspace.new.mkdir()
            (workspace.folder / "scratch").mkdir()
            yield workspace.new, workspace.folder / "scratch"
            _check_place(out, force)
            workspace.replace_target()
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
    if other := next(foreign(out), None):
        raise FileExistsError(
            f"{out} holds {other.relative_to(out)}, which is no part of the store and would be deleted with it. "
            "Move it away first."
        )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Wait for a lock that ends with its process. On a file system that has no locks, go on at once."""
    while True:
        with path.open("a") as file:
            is_held = lock(file)
            try:
                if is_held and not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                continue  # The last holder removed the file that this one waited for.
            try:
                yield
            finally:
                if os.fstat(file.fileno()).st_size == 0:  # Otherwise it is a user's file of that name.
                    path.unlink(missing_ok=True)
            return
