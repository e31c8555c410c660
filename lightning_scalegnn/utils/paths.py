"""Questions about paths, for code that is about to replace or delete."""

import os
from pathlib import Path


def is_real_folder(path: Path) -> bool:
    """A folder, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def is_within(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or lies inside it, through any link, mount or spelling."""
    real, other = path.resolve(), other.resolve()  # `new/../path` would name it once `new` was made.
    return other.exists() and any(place.exists() and place.samefile(other) for place in (real, *real.parents))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scalegnn"
