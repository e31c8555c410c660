"""One Parquet file."""

import functools
import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_scalegnn.io.tabular.batch import Batch, is_text
from lightning_scalegnn.io.tabular.files import opened

BATCH_BYTES = 2**25
BATCH_ROWS = 2**18


class ParquetFile:
    separator, skipped = None, list[str]()

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = self.plain = self.top = path
        with opened(path) as packed:
            if isinstance(packed, gzip.GzipFile):  # Parquet is read from its end, which gzip cannot seek.
                with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as plain:
                    shutil.copyfileobj(packed, plain)
                self.plain = Path(plain.name)
        with self._opened() as file:
            self.num_rows: int = file.metadata.num_rows
            self.names: list[str] = file.schema_arrow.names
            self.types = [_plain(dtype) for dtype in file.schema_arrow.types]
        self.header = self.names

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # Without a buffer size a row group's whole column is read at once, and with pre-buffering the whole file.
            with pq.ParquetFile(self.plain, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True) as f:
                yield f
        except (pa.ArrowException, OSError, UnicodeError) as error:
            problem = f"is a truncated or damaged Parquet file ({str(error).strip()}). Copy or export it again."
            raise ValueError(f"{self.path} {problem}") from None

    def batches(self, columns: dict[int, int]) -> Iterator[Batch]:
        """`columns` maps positions in the table to positions in this file."""
        names, start = [self.names[own] for own in columns.values()], 0
        with self._opened() as file:
            for rows in file.iter_batches(_batch_rows(file.metadata), columns=names, use_threads=False):
                arrays = {own: rows.column(self.names[own]).cast(self.types[own]) for own in columns.values()}
                for array in arrays.values():
                    array.validate(full=True)  # text that is not UTF-8
                yield Batch(len(rows), arrays, functools.partial(self._place, start)).select(columns)
                start += len(rows)

    def _place(self, start: int, row: int, column: int) -> str:
        return f"{self.path}, row {start + row + 1}, column {column + 1} ({self.names[column]!r})"


def _plain(dtype: pa.DataType) -> pa.DataType:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if is_text(dtype):
        return pa.string()
    return pa.float32() if dtype == pa.float16() else dtype


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Encoding can shrink a value to a bit, so count the values of a few row groups as well as their bytes."""
    row_bytes = 1
    for index in range(0, metadata.num_row_groups, 1 + metadata.num_row_groups // 8):
        group = metadata.row_group(index)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        row_bytes = max(row_bytes, max(8 * values, group.total_byte_size) // max(1, group.num_rows))
    return max(1, min(BATCH_ROWS, BATCH_BYTES // row_bytes))
