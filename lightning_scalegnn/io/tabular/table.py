"""Files of any format as one table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from lightning_scalegnn.io.tabular.batch import Batch, listed
from lightning_scalegnn.io.tabular.files import find_files, is_parquet
from lightning_scalegnn.io.tabular.layout import Head, TextLayout, folded, is_position
from lightning_scalegnn.io.tabular.options import TableOptions, flag_of
from lightning_scalegnn.io.tabular.parquet import ParquetFile
from lightning_scalegnn.io.tabular.text import TextFile

File = TextFile | ParquetFile
FindLayout = Callable[[Head, list[str] | None], TextLayout]  # from a file's start and the first file's names


class InputTable:
    """Of "nodes" or "edges". Columns are known by their position in the first file, and others match it by name."""

    def __init__(self, role: str, entries: list[str], options: TableOptions, scratch: Path, find: FindLayout) -> None:
        self.files: list[File] = []
        self._options, self._advice = options, f" If this row is no header, pass `--no-{role}-header`."
        for path in find_files(entries):
            if is_parquet(path):
                self.files.append(ParquetFile(path, scratch))
                continue
            head = Head.of(path, options)
            file = TextFile(head, find(head, self.files[0].names if self.files else None), options.encoding)
            self.files += [file] if file.width else []
        if not self.files:
            raise ValueError(f"There is no table in {', '.join(entries)}. Write at least a header for the {role}.")
        self.first, self.names = self.files[0], self.files[0].names
        sizes = [file.num_rows for file in self.files if file.num_rows is not None]
        self.num_rows = sum(sizes) if len(sizes) == len(self.files) else None
        self._orders = [self._order(file) for file in self.files]
        self.notes = [f"Skipped {listed(file.skipped)} above {file.top}." for file in self.files if file.skipped][:10]

    def _order(self, file: File) -> list[int]:
        """Where each of the table's columns is in `file`."""
        if repeated := [name for name, count in Counter(file.names).items() if name and count > 1]:
            raise ValueError(f"{file.top}: more than one column is named {listed(repeated)}. Rename one.{self._advice}")
        own, names = folded(file.names), folded(self.names)
        if file.header is None and len(own) == len(names):
            if any(other.header and folded(other.header) != names for other in self.files[: self.files.index(file)]):
                raise ValueError(f"{file.top}: this part has no header, and those before it differ in order. Add one.")
            file.names, own = self.names, names
        if own == names:
            return list(range(len(names)))
        if sorted(own) == sorted(names) and len(set(own)) == len(own):
            return [own.index(name) for name in names]
        raise ValueError(
            f"{file.top}: the columns are {listed(file.names)}, but in {self.first.path} they are "
            f"{listed(self.names)}. Give all parts the same columns."
        )

    def has_type(self, column: int, test: Callable[..., bool]) -> bool:
        return any(test(file.types[order[column]]) for file, order in zip(self.files, self._orders, strict=True))

    def others(self, taken: Iterable[int | None]) -> list[int]:
        """Without a column that pandas, R or Dask wrote to number the rows."""
        index, used = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__"), set(taken)
        return [column for column, name in enumerate(self.names) if column not in used and not index.fullmatch(name)]

    def find(self, name: str | None) -> list[int]:
        """The column, if any, of that name in any letter case, or at that position: 1 is the first and -1 the last."""
        if not name or name in self.names:
            return [self.names.index(name)] if name else []
        matches = [column for column, own in enumerate(folded(self.names)) if [own] == folded([name])]
        if len(matches) > 1:
            raise ValueError(f"{self.first.path}: {name!r} may be any of {self.listed(matches)}. Rename one.")
        if not matches and is_position(name) and 1 <= abs(position := int(name)) <= len(self.names):
            return [position - 1 if position > 0 else len(self.names) + position]
        return matches

    def flagged(self, option: str, *required: str) -> list[int]:
        """The columns that an option names, or else the `required` ones."""
        given = getattr(self._options, option) or required
        names = [given] if isinstance(given, str) else given
        if missing := [name for name in names if not self.find(name)]:
            fix = f"Pass `{flag_of(option)}` with a column's name or position.{self._advice * bool(self.first.header)}"
            raise ValueError(f"{self.first.top}: there is no column {missing[0]!r} among {listed(self.names)}. {fix}")
        return [column for name in names for column in self.find(name)]

    def listed(self, columns: Iterable[int]) -> str:
        return listed([self.names[column] for column in columns])

    def describe(self, title: str, roles: Mapping[str, list[int]], flags: str) -> None:
        """A role is an attribute's name, or the start of a sentence."""
        starts = {role: role if role.startswith("the ") else f"`{role}` is" for role in roles if roles[role]}
        self.notes += [f"{title}: {start} {self.listed(roles[role])}." for role, start in starts.items()]
        if left_out := self.others(column for columns in roles.values() for column in columns):
            self.notes.append(f"{title}: left out {self.listed(left_out)}. See {flags} and `--time-column`.")

    def report(self, rounded: Mapping[int, str]) -> None:
        advice = "Pass times as `--time-column`, and ids as `--categorical-columns` or `--slot-columns`."
        self.notes += [f"Column {self.listed([column])} {notice}. {advice}" for column, notice in rounded.items()]

    def batches(self, *groups: Iterable[int]) -> Iterator[Batch]:
        wanted = [column for columns in groups for column in columns]
        for file, order in zip(self.files, self._orders, strict=True):
            yield from file.batches({column: order[column] for column in wanted})

    def place(self, row: int, column: int) -> str:
        """Where a row of the whole table is. It reads the table again."""
        for batch in self.batches([column]):
            if row < batch.size:
                return batch.place(row, column)
            row -= batch.size
        raise IndexError(row)
