"""The files of a reading, and looking into them without downloading them whole."""

import json
import struct
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tuneyard.common.errors import ConflictError, UserError
from tuneyard.data.files.encodings import find_excerpt, in_each_encoding
from tuneyard.data.reading.validate import preview
from tuneyard.jobs.datasets.create import require_rows
from tuneyard.jobs.models import Dataset, Reading
from tuneyard.jobs.storage.stores import open_store
from tuneyard.spec.dataset import DataPreview, DataReport, ReadOptions
from tuneyard.spec.manifest import file_sha256

ROWS = "rows.jsonl"
LINES = "lines.u64"  # For each row, its line in the original file.
OFFSETS = "offsets.u64"  # Where each row starts in ROWS, then the file's size.
PROBLEMS = "problems.jsonl"
SAMPLE_ROWS = "sample-rows.jsonl"
SAMPLE_LINES = "sample-lines.u64"
FILE_START = "file-start"
EXCERPT = "excerpt"  # The first text that is not UTF-8, which may lie far past FILE_START.

_SAMPLE_ROW_COUNT = 200
_SAMPLE_BYTES = 2 * 2**20


def write_index_and_sample(folder: Path) -> None:
    with (folder / ROWS).open("rb") as rows, (folder / OFFSETS).open("wb") as offsets:
        offsets.write(bytes(8))
        while chunk := rows.read(2**22):
            ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1
            offsets.write((ends + rows.tell() - len(chunk)).astype("<u8").tobytes())

    count = (folder / LINES).stat().st_size // 8
    mean_bytes = max(1, (folder / ROWS).stat().st_size // max(1, count))
    wanted = min(count, _SAMPLE_ROW_COUNT, max(1, _SAMPLE_BYTES // mean_bytes))
    with (
        (folder / ROWS).open("rb") as rows,
        (folder / SAMPLE_ROWS).open("wb") as sample_rows,
        (folder / SAMPLE_LINES).open("wb") as sample_lines,
    ):
        # Spread over the whole file, which is often sorted by source or by length.
        for index in (position * count // wanted for position in range(wanted)):
            rows.seek(int(np.fromfile(folder / OFFSETS, "<u8", count=1, offset=8 * index)[0]))
            sample_rows.write(rows.readline())
            sample_lines.write(np.fromfile(folder / LINES, "<u8", count=1, offset=8 * index).tobytes())


def download(reading: Reading, name: str, folder: Path) -> Path:
    target = folder / f"{reading.id}-{name}"
    open_store(reading.dataset.storage.bucket).get_file(reading.key(name), target)
    return target


def verify(reading: Reading, rows: Path) -> None:
    if file_sha256(rows) != reading.sha256:
        raise UserError(f"The rows of {reading.dataset.name} have changed in their storage. Upload the file again.")


@dataclass(frozen=True)
class Row:
    number: int
    """Among the usable rows, from 1."""
    line: int
    row: dict[str, Any]


def row_at(reading: Reading, *, number: int = 1, line: int | None = None) -> Row:
    """By its number, or else the last usable row that starts on or before `line`."""
    store, count = open_store(reading.dataset.storage.bucket), reading.report.valid

    def integers(name: str, index: int, how_many: int = 1) -> tuple[int, ...]:
        return struct.unpack(f"<{how_many}Q", store.read(reading.key(name), 8 * index, 8 * how_many))

    if line is not None:
        number = max(1, bisect_right(range(count), line, key=lambda index: integers(LINES, index)[0]))
    if not 1 <= number <= count:
        raise UserError(f"There is no row {number}: the dataset has {count:,} usable rows.")
    start, end = integers(OFFSETS, number - 1, 2)
    return Row(number, integers(LINES, number - 1)[0], json.loads(store.read(reading.key(ROWS), start, end - start)))


def current_reading(dataset: Dataset) -> Reading:
    require_rows(dataset)
    if dataset.reading is None:
        raise ConflictError(dataset.failure or f"{dataset.name} has not been read yet. Try again in a moment.")
    return dataset.reading


def may_need_an_encoding(options: dict[str, Any], report: DataReport) -> bool:
    return "encoding" in options or any("`encoding`" in problem.message for problem in report.problems)


def preview_with(dataset: Dataset, options: ReadOptions, count: int = 5) -> DataPreview:
    """How the first rows would read under other options."""
    reading = current_reading(dataset)
    with TemporaryDirectory() as scratch:
        start = download(reading, FILE_START, Path(scratch))
        found = preview(start, options, count)
        if may_need_an_encoding(reading.options, reading.report) and not reading.is_outdated:
            found.encodings = in_each_encoding(download(reading, EXCERPT, Path(scratch)).read_bytes(), options.encoding)
        elif may_need_an_encoding(options.model_dump(exclude_none=True), found.report):
            found.encodings = in_each_encoding(find_excerpt(start, options), options.encoding)
    return found


def problems_url(dataset: Dataset) -> str:
    key = current_reading(dataset).key(PROBLEMS)
    return open_store(dataset.storage.bucket).sign_download(key, "browser", PROBLEMS)
