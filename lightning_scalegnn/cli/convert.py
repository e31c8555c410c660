"""`scalegnn convert`: a graph's files become a store."""

import argparse
import dataclasses
import re
import typing
from functools import partial
from pathlib import Path

from lightning_scalegnn.cli import info
from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.graph.store import is_store
from lightning_scalegnn.io.archives import is_npz
from lightning_scalegnn.io.formats import refuse_other_files
from lightning_scalegnn.io.memory import read_saved
from lightning_scalegnn.io.npz import stream_npz
from lightning_scalegnn.io.ogb import read_ogb
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.flags import read_flags
from lightning_scalegnn.io.tabular.options import TableOptions, flag_of
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.io.writer.splits import RandomSplit
from lightning_scalegnn.io.writer.store import FEATURE_DTYPES

_USAGE = "scalegnn convert SOURCE OUT [options]\n       scalegnn convert --edges FILE [--nodes FILE] OUT [options]"
_SOURCES = "an OGB data set's folder, a .npz file, or a saved PyG Data or HeteroData"
_SPLITS = ("train", "val", "test")


def main(args: list[str]) -> None:
    # argparse would take `-2,-1` for a flag, unless it has a blank.
    options = _parser().parse_intermixed_args([f"{arg}, " if re.fullmatch(r"-\d+,.+", arg) else arg for arg in args])
    if options.split is not None and options.edges:  # For tables it is short for `--split-column`.
        options.split_column, options.split = [*(options.split_column or []), *options.split], None
    tables = {field.name: getattr(options, field.name) for field in dataclasses.fields(TableOptions)}
    tables = {name: value for name, value in tables.items() if value is not None}
    pairs = {split: files for split in _SPLITS if (files := getattr(options, f"{split}_pairs"))}
    if options.edges or options.nodes:
        out = _out_of_tables(options, list(pairs.values()), args)
        source = partial(read_flags, options.edges, options.nodes or [], pairs, tables)
    elif len(options.paths) != 2:
        raise Mistake(f"`convert` got the paths {options.paths}, but needs a source and a store.\nusage: {_USAGE}")
    elif stray := [*tables, *(f"{split}_pairs" for split in pairs)]:
        raise Mistake(f"`{flag_of(stray[0])}` describes tables, so it needs `--edges`.")
    else:
        out = options.paths[1]
        source = partial(_open, Path(options.paths[0]).expanduser())
    store = write_store(
        source,
        out,
        undirected=options.undirected,
        dtype=options.dtype,
        force=options.force,
        progress=not options.quiet,
        split=_split(options.split[-1]) if options.split else None,
        random_split=None if options.random_split is None else _random_split(options.random_split, options.random_seed),
    )
    print(info.describe(store))


def _split(text: str) -> int:
    if not text.isdecimal():
        raise Mistake(f"`--split` is {text!r}, but must be a split's number, from 0.")
    return int(text)


def _random_split(text: str, seed: int) -> RandomSplit:
    try:
        shares = tuple(map(float, text.split(",")))
    except ValueError:
        raise Mistake(f"`--random-split` is {text!r}, but must be written as in 0.6,0.2,0.2.") from None
    return RandomSplit(shares, seed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scalegnn convert", _USAGE, "Write a store, which ranks map rather than load.")
    parser.add_argument("paths", nargs="*", metavar="[SOURCE] OUT", help=f"{_SOURCES}; then the store's folder")
    parser.add_argument(
        "--undirected", action="store_true", help="add the reverse of each edge that has none at its time"
    )
    parser.add_argument("--dtype", choices=list(FEATURE_DTYPES), help="how `x` is stored (default: as it is read)")
    parser.add_argument("--split", action="append", metavar="K", help="keep split K, from 0, of masks with several")
    parser.add_argument("--random-split", metavar="0.6,0.2,0.2", help="shares for training, validation and test")
    parser.add_argument("--random-seed", type=int, default=0, metavar="N", help="of the random split (default: 0)")
    parser.add_argument("--force", action="store_true", help="replace the store at OUT")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    tables = parser.add_argument_group(
        "tables",
        "CSV, TSV, Parquet or Matrix Market: files, quoted patterns or folders of parts. For a typed graph write "
        "`--nodes user=FILE item=FILE --edges user,buys,item=FILE`. A value after `user=` or `buys=` holds for that "
        "type only. A column is a name, or a position from 1 or from -1.",
    )
    files = {"edges": "edges", "nodes": "nodes"} | {f"{split}-pairs": f"{split} pairs to predict" for split in _SPLITS}
    for name, rows in files.items():
        tables.add_argument(f"--{name}", nargs="+", action="extend", metavar="FILE", help=f"the table of {rows}")
    hints = typing.get_type_hints(TableOptions)
    for field in dataclasses.fields(TableOptions):
        flag, text = flag_of(field.name), field.metadata["help"].replace("%", "%%")
        types = typing.get_args(hints[field.name])
        if bool in types:
            tables.add_argument(flag, help=text, action=argparse.BooleanOptionalAction)
        else:
            tables.add_argument(flag, help=text, action="append", metavar="A,B" if list[str] in types else "VALUE")
    return parser


def _out_of_tables(options: argparse.Namespace, pairs: list[list[str]], args: list[str]) -> str:
    if not options.edges:
        raise Mistake("`--nodes` needs `--edges`, the table of edges.")
    if len(options.paths) > 1:
        raise Mistake(f"`convert` got the paths {options.paths}, but with `--edges` it needs only the store's.")
    if options.paths:
        return options.paths[0]
    # These flags take all the paths that a shell's pattern gives, so the last one took OUT too.
    lists = [paths for paths in (options.edges, options.nodes or [], *pairs) if len(paths) > 1 and paths[-1] in args]
    if not lists:
        raise Mistake(f"`convert` needs OUT, the store's folder.\nusage: {_USAGE}")
    return max(lists, key=lambda paths: -args[::-1].index(paths[-1])).pop()


def _open(path: Path, scratch: Path) -> Source | TypedSource:
    if not path.exists():
        raise FileNotFoundError(f"There is nothing at {path}. Name {_SOURCES}.")
    if is_store(path):
        raise ValueError(f"{path} is a store already. Pass it to `ScaleGNNDataModule` or `--data.data` as it is.")
    if path.is_dir():
        return read_ogb(path, scratch)
    refuse_other_files(path)
    return stream_npz(path, scratch) if is_npz(path) else read_saved(path)
