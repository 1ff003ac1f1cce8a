"""From a user's file to canonical rows, as a stream. Bad content is reported, never raised."""

import json
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from io import BytesIO
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from tuneyard.common.addresses import AddressPolicy
from tuneyard.data.files.archive import Archive
from tuneyard.data.files.base import SAMPLE_BYTES, Container, InputFile, Record
from tuneyard.data.files.data_frame import UNPACKED, table_rows
from tuneyard.data.files.detect import open_container
from tuneyard.data.files.json_values import InexactNumberError, for_display, kind_of
from tuneyard.data.files.limits import MAX_ROW_BYTES
from tuneyard.data.files.mojibake import find_garbled
from tuneyard.data.images.store import thumbnails
from tuneyard.data.reading.duplicates import DuplicateFinder
from tuneyard.data.reading.problems import FileError, Kind, LeftOutError, ProblemLog, QuestionError, RowError
from tuneyard.data.shapes.image_marks import sources_in
from tuneyard.data.shapes.messages import is_messages
from tuneyard.data.shapes.placeholders import find_placeholders
from tuneyard.data.shapes.reader import RowReader, UnreadRowError
from tuneyard.data.shapes.records import find_unpacker, unpack_all
from tuneyard.spec.dataset import DataPreview, DataReport, ReadOptions

if TYPE_CHECKING:
    from tuneyard.data.reading.images import RowImages

# The shape is settled from the file's head. Its records are parsed exactly, so none of them needs a reread.
HEAD_RECORDS = 200
HEAD_BYTES = 2**19
BATCH_BYTES = 2**18
PROGRESS_SECONDS = 0.25
_ILLUSTRATED_ROWS = 5

_BROKEN_CHARACTERS = (
    "The row holds a broken character: bytes that are invalid in the file's encoding, or half of a surrogate pair "
    "such as \\ud83d. Correct the text."
)


def validate(
    source: Path,
    options: ReadOptions,
    *,
    rows: BinaryIO | None = None,
    lines: BinaryIO | None = None,
    problems: BinaryIO | None = None,
    images: Path | None = None,
    policy: AddressPolicy | None = None,
    progress: Callable[[float], None] | None = None,
    limit: int | None = None,
) -> DataReport:
    """Read the file, or its first `limit` rows.

    Each valid row goes to `rows` as a line of JSON, and its line in the source to `lines` as a little-endian uint64.
    `problems` gets the full list as JSONL. `progress` is told the share done, and may raise to cancel.
    `images` is written if the rows have any. Addresses are fetched only if the options ask, and only under a `policy`.
    """
    input_file = InputFile(source, options, ProblemLog(problems), _now_and_then(progress))
    report = _Validation(input_file, rows, lines, limit, images, policy).run()
    if progress:
        progress(1.0)
    return report


def preview(source: Path, options: ReadOptions, count: int = 5) -> DataPreview:
    """The first `count` rows before and after reading. The records are there even when no shape is found."""
    rows = BytesIO()
    with TemporaryDirectory() as scratch:
        input_file, images = InputFile(source, options, ProblemLog(), _now_and_then(None)), Path(scratch, "images")
        validation = _Validation(input_file, rows, None, count, images, None)
        found = DataPreview(report=validation.run())
        found.rows = [json.loads(row) for row in rows.getvalue().splitlines()]
        if found.report.images:
            found.thumbnails = thumbnails(images, found.rows[:_ILLUSTRATED_ROWS])
    found.records = [for_display(value) for _, value, _ in validation.head[:count] if isinstance(value, dict)]
    return found


def write_sample(source: Path, target: Path, options: ReadOptions) -> None:
    """Write about the first megabyte, in whole rows, as a file that `preview` reads like the original.

    No option is baked in: the sample keeps the file's encoding, title, header and sheets, and can be previewed with
    any options. `options` only helps to find where rows end. The sample of a gzip file is not compressed, and that
    of a workbook holds every cell as text.
    """
    if source.stat().st_size <= SAMPLE_BYTES:
        shutil.copyfile(source, target)
        return
    with source.open("rb") as file:
        try:
            open_container(file, InputFile(source, options, ProblemLog(), _now_and_then(None))).write_sample(target)
        except FileError:
            # The start of a file that cannot be read shows the same fault.
            file.seek(0)
            target.write_bytes(file.read(SAMPLE_BYTES))


class _Validation:
    def __init__(
        self,
        input_file: InputFile,
        rows: BinaryIO | None,
        lines: BinaryIO | None,
        limit: int | None,
        images: Path | None,
        policy: AddressPolicy | None,
    ) -> None:
        self.head: list[Record] = []
        self._input, self._log = input_file, input_file.log
        self._rows_file, self._lines_file, self._limit = rows, lines, limit
        self._reader = RowReader(input_file.options, input_file.log)
        self._duplicates = DuplicateFinder(input_file.log.about_duplicates)
        self._report = DataReport()
        self._left_out = 0
        self._images_path, self._policy = images, policy
        self._images: RowImages | None = None
        self._open = ExitStack()

    def run(self) -> DataReport:
        report, reader = self._report, self._reader
        with self._input.path.open("rb") as file, closing(self._duplicates), self._open:
            container = None
            try:
                container = open_container(file, self._input)
                report.container = container.name
                if isinstance(container, Archive):
                    reader.is_in_zip = lambda name: bool(container.find_image(name))
                self._read(container)
            except FileError as error:
                self._log.about_file("error", error.message, error.line)
                report.complete = False
            self._duplicates.finish()
        if container:
            reader.add_columns(container.columns)
        if container and container.lost_rows:
            message = "Rows next to the damaged ones may have gone uncounted. Correct those, and check the file again."
            self._log.about_file("warning", message)
            report.complete = False
        if report.complete and not report.rows and self._left_out:
            self._log.about_file("error", "Every row is marked as not to be learnt. Add rows that are to be learnt.")
        elif report.complete and not report.rows:
            what = "The file has a header and no rows" if reader.columns else "The file is empty: it holds no rows"
            self._log.about_file("error", f"{what}. Add one row for each example.")
        report.format, report.method, report.methods = reader.format, reader.method, reader.methods
        report.images = len(self._images.writer) if self._images else 0
        report.columns, report.problems = list(reader.columns), self._log.short_list()
        return report

    def _note_stop(self, count: int) -> None:
        if count == self._input.options.max_rows:
            self._log.about_file("notice", f"Only the first {count:,} rows are used, as `max_rows` asks.")
        else:
            self._report.complete = False

    def _read(self, container: Container) -> None:
        records = self._after_settling_the_shape(container)
        reader, limit = self._reader, min(filter(None, [self._limit, self._input.options.max_rows]), default=None)
        builders, notes, dumps, newline = reader.builders, reader.notes, orjson.dumps, orjson.OPT_APPEND_NEWLINE
        rows: list[bytes] = []
        lines: list[int] = []
        count = batch_bytes = 0
        try:
            for line, record, _ in records:
                if count == limit:
                    self._note_stop(count)
                    break
                count += 1
                try:
                    if type(record) is not dict:
                        record = _as_fields(record)
                    build = builders.get(tuple(record)) or reader.builder_for(record, line)
                    try:
                        row = build(record)
                    except InexactNumberError:
                        notes.clear()
                        row = build(_as_fields(container.reread()))
                    if notes and (sources := sources_in(notes)):
                        self._images_of(container).put_into(row, sources, line)
                    try:
                        encoded = dumps(row, option=newline)
                    except orjson.JSONEncodeError:
                        raise RowError(Kind.CHARACTERS, _BROKEN_CHARACTERS) from None
                except QuestionError as error:
                    raise FileError(error.message, line) from None
                except RowError as error:
                    notes.clear()
                    self._left_out += isinstance(error, LeftOutError)
                    if not isinstance(error, UnreadRowError):
                        self._log.about_row(line, error.kind, error.message)
                    continue
                if notes:
                    self._log_notes(line)
                rows.append(encoded)
                lines.append(line)
                batch_bytes += len(encoded)
                if batch_bytes > BATCH_BYTES:
                    self._write(rows, lines)
                    rows, lines, batch_bytes = [], [], 0
            else:
                container.finish(self._report.valid + len(rows))
        except FileError:
            self._write(rows, lines)
            raise
        finally:
            self._report.rows = count - self._left_out
        self._write(rows, lines)

    def _images_of(self, container: Container) -> "RowImages":
        if self._images is None:
            # Its HTTP client takes longer to import than most text files take to read.
            from tuneyard.data.reading.images import RowImages

            self._images = RowImages(self._images_path, self._input, container, self._policy)
            self._open.enter_context(self._images.writer)
        return self._images

    def _after_settling_the_shape(self, container: Container) -> Iterator[Record]:
        head, rest = self.head, self._read_head(container.records())
        if len(head) == 1 and (table := table_rows(head[0][1])):
            self._log.about_file("notice", UNPACKED)
            rest = self._read_head(chain(((number, row, 0) for number, row in enumerate(table, 1)), rest))
        elif unpack := find_unpacker([one for _, one, _ in head if type(one) is dict], self._reader.mapped_columns):
            rest = self._read_head(unpack_all(chain(list(head), rest), unpack, container.reread))
        if readable := [(line, value) for line, value, _ in head if type(value) is dict]:
            self._reader.settle([value for _, value in readable], readable[0][0])
        return chain(head, rest)

    def _read_head(self, records: Iterator[Record]) -> Iterator[Record]:
        """Reads the first records, from which the shape is settled, and returns the rest."""
        head, size = self.head, 0
        head.clear()
        try:
            for line, value, length in records:
                head.append(
                    (line, {"messages": value} if type(value) is list and is_messages(value) else value, length)
                )
                size += length
                if len(head) >= HEAD_RECORDS or size > (HEAD_BYTES if len(head) > 5 else MAX_ROW_BYTES):
                    break
        except FileError as error:
            return _raising(error)
        return records

    def _log_notes(self, line: int) -> None:
        for kind, message in self._reader.notes:
            if kind is None:
                self._log.about_file("notice", message)
            elif kind is not Kind.IMAGE:
                self._log.about_row(line, kind, message)
        self._reader.notes.clear()

    def _write(self, rows: list[bytes], lines: list[int]) -> None:
        block = b"".join(rows)
        for index, kind, message in find_placeholders(rows, block):
            self._log.about_row(lines[index], kind, message)
        # Such damage runs through a whole file, so the first batch shows it.
        if not self._report.valid and (garbled := find_garbled(rows)):
            self._log.about_file("warning", garbled[1], lines[garbled[0]])
        self._duplicates.add(rows, lines)
        self._report.valid += len(rows)
        if self._rows_file:
            self._rows_file.write(block)
        if self._lines_file:
            self._lines_file.write(struct.pack(f"<{len(lines)}Q", *lines))


def _as_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, RowError):
        raise value
    if isinstance(value, list) and is_messages(value):
        return {"messages": value}
    if isinstance(value, str) and value.startswith('{"'):
        message = "The row is JSON inside a JSON string, so it was encoded twice. Call json.dumps on it only once."
        raise RowError(Kind.WRONG_TYPE, message)
    example = '{"prompt": "…", "completion": "…"}'
    raise RowError(Kind.WRONG_TYPE, f"The row is {kind_of(value)}. Write each row as an object, such as {example}.")


def _raising(error: FileError) -> Iterator[Record]:
    yield from ()
    raise error


def _now_and_then(progress: Callable[[float], None] | None) -> Callable[[float], None]:
    """The share never falls, so a slow step may report 0 to show that it is alive."""
    due = done = 0.0

    def report(share: float) -> None:
        nonlocal due, done
        done = max(done, share)
        if progress and time.monotonic() >= due:
            progress(min(1.0, done))
            due = time.monotonic() + PROGRESS_SECONDS

    return report
