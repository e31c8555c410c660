"""Finding a table's files, and opening them whatever they are called."""

import codecs
import glob
import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_LINE = 2**24
CHUNK = 2**22

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"BZh[1-9]1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"\x1f\x8b": "gzipped twice",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"ARROW1\0": "an Arrow file",
    rb"\x93NUMPY": "a NumPy file",
}
_ENCODINGS = {  # by a byte-order mark, or else by the zeros in ASCII characters
    re.escape(codecs.BOM_UTF32_LE): "utf-32-le",
    re.escape(codecs.BOM_UTF32_BE): "utf-32-be",
    re.escape(codecs.BOM_UTF8): "utf-8",
    rb"\xff\xfe|([^\0]\0){2}": "utf-16-le",
    rb"\xfe\xff|(\0[^\0]){2}": "utf-16-be",
}


def find_files(entries: list[str]) -> list[Path]:
    """The files that each file, folder or glob stands for."""
    files: dict[Path, Path] = {}
    for path in (path for entry in entries for path in _expand(Path(entry).expanduser())):
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file. Pass files, or the folder that directly holds the parts.")
        if path.resolve() in files:
            raise ValueError(f"{path} is given twice. Pass each part once.")
        files[path.resolve()] = path
    return list(files.values())


def _expand(entry: Path) -> list[Path]:
    if entry.exists() and not entry.is_dir():
        return [entry]
    found = entry.iterdir() if entry.is_dir() else map(Path, glob.glob(str(entry), recursive=True))
    files = [path for path in found if not path.name.startswith(("_", ".")) and path.suffix != ".crc"]
    if not files:
        raise ValueError(f"There is no file at {entry}. Pass a file, a folder of parts or a glob.")
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(32), str(path)), path))


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def opened(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file ({error}). Copy or export it again.") from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror or error}.") from None


def is_parquet(path: Path) -> bool:
    with opened(path) as file:
        head = file.read(512)
    for magic, name in _OTHER_FORMATS.items():
        if re.match(magic, head):
            raise ValueError(f"{path} is {name}. Save the table as CSV, TSV or Parquet, plain or gzipped.")
    return re.match(rb"PAR1([\0-\x08\x0e-\x1f]|\Z)", head) is not None  # PAR1 is also a gene, and may be an id


def text_chunks(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Runs of whole lines, each ended by one line feed."""
    with opened(path) as file:
        head = file.read(4)
        file.seek(0)
        encoding = next((name for mark, name in _ENCODINGS.items() if re.match(mark, head)), encoding or "utf-8")
        # Bytes that do not decode travel on as surrogates, so that the error can name their line.
        stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        line, is_first = 1, True
        try:
            while text := stream.read(CHUNK):
                if not text.endswith("\n"):
                    text += stream.readline(MAX_LINE + 1)
                if is_first:
                    text, is_first = text.lstrip("\ufeff"), False
                if not text.endswith("\n"):
                    text = text.removesuffix("\x1a") + "\n"  # DOS ends a file with Ctrl-Z
                _check(text, path, line, encoding)
                line += text.count("\n")
                yield text
        except UnicodeError:
            raise ValueError(f"{path} is truncated, or is not {encoding} text. Pass `--encoding`.") from None


def _check(text: str, path: Path, line: int, encoding: str) -> None:
    last = text.rfind("\n", 0, -1) + 1
    if len(text) - last > MAX_LINE + 1:
        line += text.count("\n", 0, last)
        raise ValueError(f"{path}, line {line}: a line may have {MAX_LINE:,} characters. Is this file a table?")
    if ("\0" in text or not text.isascii()) and (bad := re.search("[\0\udc80-\udcff]", text)):
        line += text.count("\n", 0, bad.start())
        character = bad.start() - text.rfind("\n", 0, bad.start())
        raise ValueError(
            f"{path}, line {line}, character {character}: the byte {ord(bad[0]) & 255:#04x} is not {encoding} text. "
            "Save the file as UTF-8, or name its encoding, as in `--encoding cp1252`."
        )
