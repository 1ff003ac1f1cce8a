"""Parquet. A row's number stands in for its line."""

import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tuneyard.data import limits
from tuneyard.data.containers.base import Container, Reading, Record, sample_is_full
from tuneyard.data.problems import FileError, RowError, quote
from tuneyard.data.values import Number, too_deep, too_large
from tuneyard.spec.sizes import size_text

# Small, because a dictionary can make every row of a tiny file as large as the limit allows.
_BATCH_ROWS = 16
_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, KeyError)


class Parquet(Container):
    name = "parquet"

    def __init__(self, file: BinaryIO, reading: Reading) -> None:
        self._reading = reading
        try:
            self._file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            self._schema = self._file.schema_arrow
            self.columns = tuple(self._schema.names)
            metadata = self._file.metadata
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        except _DAMAGE as error:
            raise _damaged(error) from None
        if len(set(self.columns)) < len(self.columns):
            raise FileError("Two columns of the Parquet file have the same name. Rename one of them.")
        if len(self.columns) > limits.MAX_COLUMNS:
            raise FileError(f"The table has more than {limits.MAX_COLUMNS} columns. Remove those not needed.")
        self._most_bytes = limits.max_expanded_bytes(reading.path.stat().st_size)
        if sum(group.total_byte_size for group in groups) > self._most_bytes:
            raise _expands_past(self._most_bytes)
        if any(group.total_byte_size > 2 * limits.MAX_ROW_BYTES * max(1, group.num_rows) for group in groups):
            raise FileError(too_large().message)

    def records(self) -> Iterator[Record]:
        line = 0
        for batch in self._batches():
            try:
                values = [_column_values(column) for column in batch.columns]
            except _DAMAGE as error:
                raise _damaged(error, line + 1) from None
            size = batch.get_total_buffer_size()
            for index, row in enumerate(zip(*values, strict=True)):
                line += 1
                try:
                    if size > limits.MAX_ROW_BYTES and batch.slice(index, 1).nbytes > limits.MAX_ROW_BYTES:
                        raise too_large()
                    record: Any = {name: _as_json(value, 2) for name, value in zip(self.columns, row, strict=True)}
                except RowError as error:
                    record = error
                yield line, record, size // len(batch)

    def write_sample(self, target: Path) -> None:
        rows: list[pa.RecordBatch] = []
        size = 0
        for row in (batch.slice(index, 1) for batch in self._batches() for index in range(len(batch))):
            size += row.nbytes + 100
            if sample_is_full(len(rows), size):
                break
            rows.append(row)
        pq.write_table(pa.Table.from_batches(rows, self._schema), target)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        rows = size = 0
        batches = self._file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
        while True:
            try:
                batch = next(batches, None)
                if batch is None:
                    return
                batch.validate(full=True)
            except _DAMAGE as error:
                raise _damaged(error, rows + 1) from None
            rows += len(batch)
            size += batch.get_total_buffer_size()
            if size > limits.MAX_FILE_BYTES:
                raise _expands_past(limits.MAX_FILE_BYTES)
            self._reading.progress(rows / max(1, self._file.metadata.num_rows))
            yield batch


def _column_values(column: pa.Array) -> list[Any]:
    if pa.types.is_float32(column.type):
        # Widened to a double, 0.1 would read 0.10000000149011612.
        return [None if text is None else float(text) for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.string()).to_pylist()
    return column.to_pylist(maps_as_pydicts="strict")


def _as_json(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict | list) and depth > limits.MAX_NESTING:
        raise too_deep()
    if isinstance(value, dict):
        # A struct has every key that any row has, with null for those that this row never had.
        return {str(key): _as_json(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_json(item, depth + 1) for item in value]
    if isinstance(value, float):
        return Number(repr(value)) if math.isfinite(value) else None if math.isnan(value) else repr(value)
    if isinstance(value, Decimal):
        return Number(f"{value:f}")
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _damaged(error: Exception, line: int | None = None) -> FileError:
    return FileError(f"The Parquet file is cut short or damaged ({quote(error, 100)}). Export it again.", line)


def _expands_past(size: int) -> FileError:
    limit = size_text(size)
    return FileError(f"The Parquet file expands to more than {limit}, its limit. Split it, or save it as JSONL.")
