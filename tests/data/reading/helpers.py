"""Runs the validator on bytes, and writes the same records as each kind of file."""

import csv
import io
import json
import struct
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from tuneyard.data.images.store import ImageStore
from tuneyard.data.reading.validate import validate
from tuneyard.spec.dataset import DataReport, Problem, ReadOptions


@dataclass
class Result:
    report: DataReport
    output: bytes
    lines: list[int]
    full_report: list[Problem]
    images: ImageStore

    @property
    def rows(self):
        return [json.loads(line) for line in self.output.splitlines()]

    @property
    def replies(self):
        return [row["messages"][-1]["content"] for row in self.rows]

    def at(self, level):
        return [problem for problem in self.full_report if problem.level == level]

    def only(self, level):
        (problem,) = self.at(level)
        return problem


def read(data, *, limit=None, policy=None, **options):
    """`data` is a file's bytes, its text, or a list of records to write as JSONL."""
    data = jsonl(data) if isinstance(data, list) else data
    rows, lines, problems = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "upload")
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        outputs = {"rows": rows, "lines": lines, "problems": problems, "images": Path(folder, "images")}
        report = validate(path, ReadOptions(**options), **outputs, limit=limit, policy=policy)
        images = ImageStore(*Path(folder).glob("images"))
    numbers = [number for (number,) in struct.iter_unpack("<Q", lines.getvalue())]
    full_report = [Problem.model_validate_json(line) for line in problems.getvalue().splitlines()]
    return Result(report, rows.getvalue(), numbers, full_report, images)


def canonical(data, **options):
    """The rows of a file that needs no answer. Read again, they must give themselves."""
    result = read(data, **options)
    assert result.report.usable, result.at("error")
    assert read(result.output, method=result.report.method, answers=options.get("answers")).rows == result.rows
    return result.rows


def question(data, **options):
    """The one error of a file that stops, so that no row of it can be trained on."""
    result = read(data, **options)
    assert not (result.report.valid and result.report.complete)
    return result.only("error").message


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def chat(*turns):
    return {"messages": list(turns)}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(records, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(cells(records))
    return text.getvalue()


def cells(records):
    return [list(records[0]), *(list(record.values()) for record in records)]


def parquet(records):
    data = io.BytesIO()
    pq.write_table(records if isinstance(records, pa.Table) else pa.Table.from_pylist(records), data)
    return data.getvalue()


def arrow(records, new=pa.ipc.new_stream, **options):
    data, rows = io.BytesIO(), records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)
    with new(data, rows.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows)
    return data.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return data.getvalue()


def workbook(formats=None, **sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(data)
    return data.getvalue()
