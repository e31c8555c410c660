"""Finding a table's files, and opening them whatever they are called."""

import glob
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_scalegnn.io.formats import HEAD_BYTES, unread_format

MAX_LINE = 2**24
CHUNK = 2**22

_FIX = "Save the file as UTF-8, or name its encoding, as in `--encoding cp1252`."
_ENCODINGS = {  # by a byte-order mark, or else by the zeros in ASCII characters
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xef\xbb\xbf": "utf-8",
    rb"\xff\xfe|([^\0]\0){2}": "utf-16-le",
    rb"\xfe\xff|(\0[^\0]){2}": "utf-16-be",
}


def find_files(entries: list[str]) -> list[Path]:
    """The files that each file, folder or glob stands for."""
    files: dict[Path, Path] = {}
    for path in (path for entry in entries for path in _expand(Path(entry).expanduser())):
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file. Pass files, or the folder that directly holds the parts.")
        if files.setdefault(path.resolve(), path) is not path:
            raise ValueError(f"{path} is given twice. Pass each part once.")
    return list(files.values())


def _expand(entry: Path) -> list[Path]:
    if entry.exists() and not entry.is_dir():
        return [entry]
    found = entry.iterdir() if entry.is_dir() else map(Path, glob.glob(str(entry), recursive=True))
    if not (files := [path for path in found if not path.name.startswith(("_", ".")) and path.suffix != ".crc"]):
        raise ValueError(f"There is no file at {entry}. Pass a file, a folder of parts or a glob.")
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(32), str(path)), path))


@contextmanager
def opened(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file ({error}). Copy or export it again.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror or error}.") from None


def first_bytes(path: Path) -> bytes:
    """Refuses what is no table."""
    with opened(path) as file:
        if name := unread_format(head := file.read(HEAD_BYTES)):
            raise ValueError(f"{path} is {name}. Save the table as CSV, TSV or Parquet, plain or gzipped.")
    return head


def is_parquet(path: Path) -> bool:
    return re.match(rb"PAR1([\0-\x08\x0e-\x1f]|\Z)", first_bytes(path)) is not None  # PAR1 is also a gene


def text_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Runs of whole lines, each ended by one line feed."""
    head, line = first_bytes(path), 1
    encoding = next((name for mark, name in _ENCODINGS.items() if re.match(mark, head)), encoding or "utf-8")
    with opened(path) as file:
        # Bytes that do not decode travel on as surrogates, so that the error can name their line.
        stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        try:
            while text := stream.read(CHUNK):
                text += "" if text.endswith("\n") else stream.readline(MAX_LINE + 1)
                text = text.lstrip("\ufeff") if line == 1 else text
                text = text if text.endswith("\n") else text.removesuffix("\x1a") + "\n"  # DOS ends with Ctrl-Z
                if ("\0" in text or not text.isascii()) and (bad := re.search("[\0\udc80-\udcff]", text)):
                    above = text[: bad.end()].split("\n")
                    where = f"{path}, line {line + len(above) - 1}, character {len(above[-1])}"
                    raise ValueError(f"{where}: the byte {ord(bad[0]) & 255:#04x} is not {encoding} text. {_FIX}")
                line += text.count("\n")
                if len(text) - text.rfind("\n", 0, -1) > MAX_LINE + 2:
                    raise ValueError(f"{path}, line {line - 1}: a line may have {MAX_LINE:,} characters.")
                yield text
        except UnicodeError:
            raise ValueError(f"{path} is truncated, or is not {encoding} text. {_FIX}") from None
