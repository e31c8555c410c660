"""The folder of a sharded checkpoint: which of its files this package wrote, and so may delete."""

import os
import re
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

from lightning_scalegnn.utils.paths import is_real_folder

MAIN = "checkpoint.pt"
KEY = "scalegnn_tables"  # the main file's entry that names its folder of tables
TABLES = re.compile(r"tables-[0-9a-f]{32}")  # that folder's name
INDEX = ".metadata"
PIECES = re.compile(r"__\d+_\d+\.distcp")
_PICKLED_ENTRY = re.compile(f"{KEY}.{{,200}}{TABLES.pattern}".encode(), re.DOTALL)


def new_tables_name() -> str:
    return f"tables-{uuid.uuid4().hex}"


def has_own_main(folder: Path) -> bool:
    """Many programs call a file `checkpoint.pt`. Its pickle is searched, not run."""
    if not (folder / MAIN).is_file():
        return False
    try:
        with zipfile.ZipFile(folder / MAIN) as archive:
            pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(_PICKLED_ENTRY.search(pickled) for pickled in pickles)
    except (OSError, zipfile.BadZipFile):
        return False


def foreign(folder: Path) -> list[str]:
    """The paths in `folder` that are no part of a sharded checkpoint."""
    own = _tables(folder)
    files = [file for tables in own for file in tables.iterdir() if not _is_table_file(file)]
    if has_own_main(folder):
        own.append(folder / MAIN)
    files += [path for path in folder.iterdir() if path not in own]
    return sorted(os.path.relpath(file, folder) for file in files)


def remove(folder: Path) -> None:
    """Other files stay, and the folder with them."""
    if has_own_main(folder):
        (folder / MAIN).unlink()
    remove_tables(folder)
    with suppress(OSError):
        folder.rmdir()


def remove_tables(folder: Path, keep: str | None = None) -> None:
    for tables in _tables(folder):
        if tables.name != keep:
            with suppress(OSError):
                for file in filter(_is_table_file, list(tables.iterdir())):
                    file.unlink()
                tables.rmdir()


def _tables(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if TABLES.fullmatch(path.name) and is_real_folder(path)]


def _is_table_file(path: Path) -> bool:
    return (path.name == INDEX or bool(PIECES.fullmatch(path.name))) and path.is_file()
