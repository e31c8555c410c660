"""Files of any format as one table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from lightning_scalegnn.io.tabular.batch import Batch, listed
from lightning_scalegnn.io.tabular.files import find_files, is_parquet, text_chunks
from lightning_scalegnn.io.tabular.layout import Head, Layout, folded
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.parquet import ParquetFile
from lightning_scalegnn.io.tabular.text import TextFile

File = TextFile | ParquetFile
FindLayout = Callable[[Head, list[str] | None], Layout]  # from a file's start and the first file's names


class Table:
    """Columns are known by their position in the first file. Other files are matched to it by name."""

    def __init__(self, entries: list[str], options: TableOptions, scratch: Path, find_layout: FindLayout) -> None:
        self.files: list[File] = []
        self.notes: list[str] = []
        for path in find_files(entries):
            if is_parquet(path):
                self.files.append(ParquetFile(path, scratch))
            elif file := self._text_file(path, options, find_layout):
                self.files.append(file)
        self.names = self.files[0].names if self.files else []
        self._orders = [self._order(file) for file in self.files]

    def _text_file(self, path: Path, options: TableOptions, find_layout: FindLayout) -> TextFile | None:
        text = ""
        with closing(text_chunks(path, options.encoding)) as chunks:
            while len(text) < 2**22 and (chunk := next(chunks, None)):
                text += chunk
            has_more = next(chunks, None) is not None
        head = Head.of(path, text, options.delimiter)
        names = self.files[0].names if self.files else None
        file = TextFile(head, find_layout(head, names), options.encoding)
        if not file.width:
            if has_more:
                raise ValueError(f"{path} has no row in its first {len(text):,} characters. Remove what is above it.")
            return None
        if file.has_title and not self.notes:
            self.notes.append(f"Skipped the title or comments above {file.top}.")
        return file

    def _order(self, file: File) -> list[int]:
        """Where each of the table's columns is in `file`."""
        if repeated := [name for name, count in Counter(file.names).items() if name and count > 1]:
            raise ValueError(f"{file.top}: more than one column is named {listed(repeated)}. Rename or remove one.")
        own, names = folded(file.names), folded(self.names)
        if file.header is None and len(own) == len(names):
            if self._is_reordered(file):
                raise ValueError(f"{file.top}: this part has no header, and those before it differ in order. Add one.")
            file.names = self.names
            return list(range(len(names)))
        if own == names:
            return list(range(len(names)))
        if sorted(own) == sorted(names) and len(set(own)) == len(own):
            return [own.index(name) for name in names]
        raise ValueError(
            f"{file.top}: the columns are {listed(file.names)}, but in {self.files[0].path} they are "
            f"{listed(self.names)}. Give all parts the same columns."
        )

    def _is_reordered(self, file: File) -> bool:
        before = self.files[: self.files.index(file)]
        return any(other.header and folded(other.header) != folded(self.names) for other in before)

    def types(self, column: int) -> list[pa.DataType]:
        """The column's type in each file."""
        return [file.types[order[column]] for file, order in zip(self.files, self._orders, strict=True)]

    def is_index(self, column: int) -> bool:
        """Whether pandas, R or Dask wrote it to number the rows."""
        return bool(re.fullmatch(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__", self.names[column]))

    def find(self, name: str) -> int | None:
        """The column of that name, in any letter case, or at that position from 1."""
        if name in self.names:
            return self.names.index(name)
        matches = [column for column, own in enumerate(folded(self.names)) if [own] == folded([name])]
        if len(matches) > 1:
            raise ValueError(f"{self.files[0].path}: {name!r} may be any of {self.listed(matches)}. Rename one.")
        if not matches and name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        return matches[0] if matches else None

    def find_first(self, names: list[str]) -> int | None:
        return next((column for column in map(self.find, names) if column is not None), None)

    def column(self, name: str, flag: str) -> int:
        if (column := self.find(name)) is None:
            raise ValueError(
                f"{self.files[0].top}: there is no column {name!r} among {listed(self.names)}. "
                f"Pass `--{flag}` with a column's name, or its position from 1."
            )
        return column

    def columns(self, names: list[str] | None, flag: str) -> list[int]:
        return [self.column(name, flag) for name in names or []]

    def listed(self, columns: Iterable[int]) -> str:
        return listed([self.names[column] for column in columns])

    def batches(self, columns: Iterable[int]) -> Iterator[Batch]:
        wanted = list(columns)
        for file, order in zip(self.files, self._orders, strict=True):
            yield from file.batches({column: order[column] for column in wanted})

    def place(self, row: int, column: int) -> str:
        """Where a row of the whole table is. It reads the table again."""
        for batch in self.batches([column]):
            if row < batch.size:
                return batch.place(row, column)
            row -= batch.size
        raise IndexError(row)
