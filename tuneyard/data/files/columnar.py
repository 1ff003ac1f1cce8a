"""Parquet and Arrow. A row's number stands in for its line."""

import json
import math
import mmap
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tuneyard.common.sizes import size_text
from tuneyard.data.files import limits
from tuneyard.data.files.base import Container, InputFile, Record, sample_is_full
from tuneyard.data.files.json_values import Number, too_deep, too_large
from tuneyard.data.files.parquet_batches import BATCH_ROWS, batches, open_parquet
from tuneyard.data.images import embedded
from tuneyard.data.reading.problems import FileError, RowError, quote

_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, KeyError)
_COMPRESSED_FRAMES = (0xFD2FB528, 0x184D2204)  # Zstandard and LZ4.


class _Columnar(Container):
    def __init__(self, input_file: InputFile, schema: pa.Schema, expanded_bytes: int) -> None:
        self._input, self._schema = input_file, schema
        self.columns = tuple(schema.names)
        if len(set(self.columns)) < len(self.columns):
            raise FileError("Two columns of the table have the same name. Rename one of them.")
        if len(self.columns) > limits.MAX_COLUMNS:
            raise FileError(f"The table has more than {limits.MAX_COLUMNS} columns. Remove those not needed.")
        if expanded_bytes > input_file.most_bytes:
            raise _expands_past(input_file.most_bytes)

    @abstractmethod
    def _read_batches(self) -> Iterator[tuple[pa.RecordBatch, float]]:
        """A few rows at a time, with the share of the file that is done."""

    def _batch_bytes(self, batch: pa.RecordBatch) -> int:
        return _row_bytes(batch)

    def records(self) -> Iterator[Record]:
        line, columns = 0, self.columns
        converted = [field.name for field in self._schema if not _is_json_already(field.type)]
        labels = _class_names(self._schema)
        for batch, size in self._batches():
            if size > limits.MAX_ROW_BYTES:
                line += 1
                yield line, too_large(), size
                continue
            try:
                values = [_column_values(column) for column in batch.columns]
            except _DAMAGE as error:
                raise _damaged(error, line + 1) from None
            size //= len(batch) or 1
            for row in zip(*values, strict=True):
                line += 1
                record: Any = dict(zip(columns, row, strict=False))
                try:
                    for name in converted:
                        record[name] = _as_json(record[name], 2)
                    for name, classes in labels:
                        record[name] = classes.get(record[name])
                except RowError as error:
                    record = error
                yield line, record, size

    def write_sample(self, target: Path) -> None:
        rows: list[pa.RecordBatch] = []
        size = 0
        usable = (batch for batch, size in self._batches() if size <= limits.MAX_ROW_BYTES)
        for row in (batch.slice(index, 1) for batch in usable for index in range(len(batch))):
            size += _row_bytes(row) + 100
            if sample_is_full(len(rows), size):
                break
            rows.append(pa.RecordBatch.from_arrays([_spelt_out(column) for column in row.columns], self.columns))
        sample = pa.BufferOutputStream()
        try:
            # With no dictionary, a preview needs no process of its own.
            table = pa.Table.from_batches(rows) if rows else self._schema.empty_table()
            pq.write_table(table.replace_schema_metadata(self._schema.metadata), sample, use_dictionary=False)
        except _DAMAGE as error:
            raise _damaged(error) from None
        target.write_bytes(sample.getvalue())

    def _batches(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yields batches with their sizes in bytes. A batch that is over the limit for a row holds a single row."""
        rows = total = 0
        batches, most = self._read_batches(), self._input.most_bytes
        while True:
            try:
                if (following := next(batches, None)) is None:
                    return
                batch, done = following
                size = self._batch_bytes(batch)
            except MemoryError:
                raise FileError(f"{too_large().message} It is this one or one of the next.", rows + 1) from None
            except _DAMAGE as error:
                raise _damaged(error, rows + 1) from None
            rows, total = rows + len(batch), total + size
            if total > most:
                raise _expands_past(most)
            self._input.progress(done)
            if size <= limits.MAX_ROW_BYTES:
                yield batch, size
            else:
                yield from ((row, _row_bytes(row)) for row in (batch.slice(index, 1) for index in range(len(batch))))


class Parquet(_Columnar):
    name = "parquet"

    def __init__(self, file: BinaryIO, input_file: InputFile) -> None:
        try:
            self._source, self._file = file, open_parquet(file)
            metadata = self._file.metadata
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            super().__init__(input_file, self._file.schema_arrow, sum(group.total_byte_size for group in groups))
        except _DAMAGE as error:
            raise _damaged(error) from None
        if any(group.total_byte_size > 2 * limits.MAX_ROW_BYTES * max(1, group.num_rows) for group in groups):
            raise FileError(too_large().message)
        self._is_spelt_out = not re.search("dictionary|view|extension|null|bool", str(self._schema.types))

    def _batch_bytes(self, batch: pa.RecordBatch) -> int:
        """Each batch has buffers of its own, which are much quicker to add up than its values."""
        return batch.get_total_buffer_size() if self._is_spelt_out else _row_bytes(batch)

    def _read_batches(self) -> Iterator[tuple[pa.RecordBatch, float]]:
        rows, total = 0, max(1, self._file.metadata.num_rows)
        for batch in batches(self._file, self._source, self._input.most_bytes):
            batch.validate(full=True)
            rows += len(batch)
            yield batch, rows / total


class Arrow(_Columnar):
    """The stream that `datasets.save_to_disk` writes, or the file that Feather is."""

    name = "arrow"

    def __init__(self, file: BinaryIO, input_file: InputFile) -> None:
        try:
            # Mapped, since one batch may be the whole file.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            source = pa.BufferReader(pa.py_buffer(data))
            expanded = _declared_bytes(data)
            if data[:6] == b"ARROW1":
                reader = pa.ipc.open_file(source)
                self._stored = map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pa.ipc.open_stream(source)
                self._stored = iter(reader)
            super().__init__(input_file, reader.schema, expanded)
        except _DAMAGE as error:
            raise _damaged(error) from None
        self._expanded = max(len(data), expanded)
        if not all(_can_be_measured(field.type) for field in reader.schema):
            raise FileError("The table has a column of unions, list views or runs. Save it as Parquet or JSONL.")

    def _read_batches(self) -> Iterator[tuple[pa.RecordBatch, float]]:
        done = rows = 0
        for stored in self._stored:
            stored.validate(full=True)
            # A column of nulls takes no bytes, however long it is.
            if (rows := rows + len(stored)) > 8 * self._expanded:
                raise _expands_past(self._input.most_bytes)
            size = stored.get_total_buffer_size()
            for start in range(0, len(stored), BATCH_ROWS):
                yield stored.slice(start, BATCH_ROWS), (done + size * start / len(stored)) / self._expanded
            done += size


def _row_bytes(batch: pa.RecordBatch) -> int:
    return sum(map(_value_bytes, batch.columns))


def _value_bytes(array: pa.Array) -> int:
    """What the values take once each is written out, found without doing that. Even a null takes some."""
    if isinstance(array, pa.ExtensionArray):
        return _value_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return len(array) + sum(_value_bytes(array.field(index)) for index in range(array.type.num_fields))
    if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return len(array) + _value_bytes(array.values.slice(start, end - start))
    if isinstance(array, pa.FixedSizeListArray):
        width = array.type.list_size
        return len(array) + _value_bytes(array.values.slice(array.offset * width, len(array) * width))
    if isinstance(array, pa.DictionaryArray):
        used = zip(*(part.to_pylist() for part in array.indices.drop_null().value_counts().flatten()), strict=True)
        return len(array) + sum(count * _value_bytes(array.dictionary.slice(index, 1)) for index, count in used)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray) and len(array):
        lengths = np.frombuffer(array.buffers()[1], "<u4", 4 * len(array), 16 * array.offset)[::4]
        return len(array) + int(lengths.sum(where=array.is_valid().to_numpy(zero_copy_only=False)))
    return len(array) and max(2 * len(array), array.nbytes)


def _can_be_measured(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.UnionType | pa.ListViewType | pa.LargeListViewType | pa.RunEndEncodedType):
        return False
    if isinstance(kind, pa.DictionaryType | pa.BaseExtensionType):
        return _can_be_measured(kind.value_type if isinstance(kind, pa.DictionaryType) else kind.storage_type)
    return all(_can_be_measured(kind.field(index).type) for index in range(kind.num_fields))


def _spelt_out(column: pa.Array) -> pa.Array:
    """A slice of a dictionary or of views, which Polars writes, is as large as the whole that it points into."""
    if pa.types.is_dictionary(column.type):
        return pa.array(column.to_pylist(), column.type.value_type)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def _declared_bytes(data: mmap.mmap) -> int:
    """What the compressed buffers unpack to, which pyarrow tells only by doing it. Each starts with its length."""
    words, total = np.frombuffer(data, "<i8", len(data) // 8), 0
    for start in range(0, len(words), 2**20):
        part = words[start : start + 2**20 + 1]
        lengths = part[:-1][np.isin(part[1:] & 0xFFFFFFFF, _COMPRESSED_FRAMES)]
        total += int(lengths[(lengths > 0) & (lengths < 2**44)].sum(dtype=float))
    return total


def _class_names(schema: pa.Schema) -> list[tuple[str, dict[int, str]]]:
    """Where `datasets` saved images with numbers for their labels: those columns, and each number's name."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        if '"_type": "Image"' in json.dumps(features):
            numbered = [field.name for field in schema if pa.types.is_integer(field.type)]
            named = [name for name in numbered if features.get(name, {}).get("_type") == "ClassLabel"]
            return [(name, dict(enumerate(map(str, features[name]["names"])))) for name in named]
    return []


def _is_json_already(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind))


def _column_values(column: pa.Array) -> list[Any]:
    if isinstance(column, pa.StringArray | pa.LargeStringArray):
        return column.to_numpy(zero_copy_only=False).tolist()
    if pa.types.is_dictionary(column.type):
        column = _spelt_out(column)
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
    return embedded.as_text(value) if isinstance(value, bytes) else str(value)


def _damaged(error: Exception, line: int | None = None) -> FileError:
    return FileError(f"The file is cut short or damaged ({quote(error, 100)}). Export it again.", line)


def _expands_past(size: int) -> FileError:
    limit = size_text(size)
    return FileError(f"The file expands to more than {limit}, its limit. Split it, or save it as JSONL.")
