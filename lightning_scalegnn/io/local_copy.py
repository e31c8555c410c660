"""A store's copy on a host's own disk. Whichever process comes first makes it, and the others wait."""

import os
import shutil
import zlib
from pathlib import Path

from lightning_scalegnn.graph.store import Store
from lightning_scalegnn.graph.store.format import MANIFEST
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.locks import lock


def local_copy(store: Path, folder: str | os.PathLike[str]) -> Path:
    """It is named after the store's checksums, so later jobs use it again, and a changed store gets another."""
    files = _files(Store(store))
    manifests = b"".join((store / file).read_bytes() for file in files if file.name == MANIFEST)
    folder = Path(folder).expanduser()
    target = folder / f"{store.name}-{os.getuid()}-{zlib.crc32(manifests):08x}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.with_name(f".{target.name}.lock").open("a") as turn:
            lock(turn)
            target.mkdir(0o700, exist_ok=True)
            for file in files:
                _copy_if_missing(store / file, target / file)
    except OSError as error:
        raise OSError(
            error.errno,
            f"The store {store} could not be copied to {folder} ({error.strerror or error}). Set `stage_dir` to a "
            "writable folder with room for it, or leave it out.",
        ) from None
    return target


def _files(store: Store, inside: Path = Path()) -> list[Path]:
    """Relative to the store's folder."""
    files = [inside / MANIFEST, *(inside / f"{name}.bin" for name in store.arrays)]
    for name, part in store.parts.items():
        files += _files(part, inside / name)
    return sorted(files)


def _copy_if_missing(file: Path, copy: Path) -> None:
    """File by file, since a kill or a cleaner of temporary folders may have left only some."""
    if not copy.is_file() or copy.stat().st_size != file.stat().st_size:
        with atomic.writing(copy) as new:
            shutil.copyfile(file, new)
