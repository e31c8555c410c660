"""Which files in a store's folder are the store's, and so may be deleted with it."""

from collections.abc import Iterator
from pathlib import Path

from lightning_scalegnn.graph.store.format import ARRAY_NAMES, MANIFEST, PART_NAMES, read_manifest


def foreign(folder: Path) -> Iterator[Path]:
    """What the manifest does not list. In a store that is damaged or unfinished, the names alone must tell."""
    try:
        manifest = read_manifest(folder)
        listed = {*(f"{name}.bin" for name in manifest["arrays"]), *manifest.get("parts", ())}
    except (ValueError, OSError):
        listed = {path.name for path in folder.iterdir()}
    for path in sorted(folder.iterdir()):
        is_part = path.name in listed and PART_NAMES.fullmatch(path.name)
        is_array = path.name in listed and ARRAY_NAMES.fullmatch(path.name)
        if is_part and path.is_dir():
            yield from foreign(path)
        elif path.is_dir() or not (is_array or path.name == MANIFEST):
            yield path
