"""Tells what kind of file a user has named, so that a refusal can call it what it is."""

import re
from pathlib import Path

HEAD_BYTES = 512

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq", ".gz", ".mtx", ".edges", ".edgelist"}
_TEXT = rb"(?i)(\xef\xbb\xbf)?\s*"
_UNREAD = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook",
    rb"\x1f\x8b": "gzipped twice",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"BZh[1-9]1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"ARROW1\0": "an Arrow file",
    rb"\x93NUMPY": "a NumPy file",
    rb"MATLAB \d\.\d MAT": "a MATLAB file",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it stands for",
    _TEXT + rb'((\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*\[)': "JSON",
    _TEXT + rb"<(!doctype html|html[ >])": "a web page",
    _TEXT + rb"<(\?xml|graphml|gexf)\s": "XML, such as GraphML or GEXF",
    _TEXT + rb'(creator "[^\n]*\s+)?graph\s+\[\s': "a GML file",
    _TEXT + rb"(strict\s+)?(di)?graph\b[^\n,;]*\{": "a Graphviz file",
    _TEXT + rb"\*vertices +\d+\s+1\s": "a Pajek file",
}


def unread_format(head: bytes) -> str | None:
    """What a file that starts with `head` is, if that is a known format which no reader takes."""
    return next((name for magic, name in _UNREAD.items() if re.match(magic, head)), None)


def is_matrix_market(head: bytes) -> bool:
    """In any encoding, since otherwise its sizes would pass for an edge."""
    return re.match(rb"(?i)\W*%\W*MatrixMarket\W", head.replace(b"\0", b"")) is not None


def refuse_other_files(path: Path) -> None:
    """Where a `.npz` file or a saved graph is expected."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04") and path.suffix.lower() not in (".zip", ".xlsx"):
        return
    if not head.startswith(b"\x1f\x8b") and (name := unread_format(head)):
        raise ValueError(
            f"{path} is {name}. Save the graph as tables in CSV or Parquet, a `.npz` file or a PyG `Data`."
        )
    is_text = head and not head.startswith(b"\x80")  # as a pickle does
    if path.suffix.lower() in _TABLE_SUFFIXES or (is_text and path.suffix.lower() not in (".npz", ".pt", ".pth")):
        raise ValueError(
            f"{path} looks like a table. Write a store from it with `scalegnn convert --edges {path} OUT`, and add "
            "`--nodes` if a table lists the nodes."
        )
