"""A store's copy on a host's own disk. Whichever process comes first makes it, and the others wait."""

import fcntl
import os
import shutil
import zlib
from pathlib import Path

from lightning_scalegnn.graph.store.format import MANIFEST
from lightning_scalegnn.utils import atomic


def local_copy(store: Path, folder: str | os.PathLike[str]) -> Path:
    """It is named after the store's checksums, so later jobs use it again, and a changed store gets another."""
    manifests = b"".join(path.read_bytes() for path in sorted(store.rglob(MANIFEST)))
    folder = Path(folder).expanduser()
    target = folder / f"{store.name}-{os.getuid()}-{zlib.crc32(manifests):08x}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(target.with_name(f".{target.name}.lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if _sizes(target) != _sizes(store):  # A cleaner of temporary folders may have taken some files.
                _copy(store, target)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The store {store} could not be copied to {folder} ({error.strerror or error}). Set `stage_dir` to a "
            "writable folder with room for it, or leave it out.",
        ) from None
    return target


def _sizes(store: Path) -> dict[Path, int]:
    return {path.relative_to(store): path.stat().st_size for path in store.rglob("*") if path.is_file()}


def _copy(store: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    with atomic.writing(target, atomic.start_folder(target, mode=0o700)) as copy:
        for name in _sizes(store):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            atomic.sync(shutil.copyfile(store / name, copy / name))
