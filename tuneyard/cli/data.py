"""`tuneyard data`: look at a file with no server."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from tuneyard.spec.base import parse
from tuneyard.spec.dataset import DataReport, Problem, ReadOptions
from tuneyard.spec.errors import UserError

app = typer.Typer(help="Check and convert data files, with no server.", no_args_is_help=True)


def _read_option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Where the file does not explain itself")


File = Annotated[Path, typer.Argument(metavar="FILE", help="JSONL, JSON, CSV, Parquet or xlsx; - for standard input.")]
MethodName = Annotated[str | None, typer.Option(help="sft, grpo or dpo. Default: the first that suits the rows.")]
Answers = Annotated[
    str | None, typer.Option(help="For GRPO: required, or optional to keep the rows that have no answer.")
]
FullReport = Annotated[Path | None, typer.Option("--report", help="Write every problem to this file, as JSONL.")]
Columns = Annotated[
    list[str] | None, _read_option("--column", metavar="PART=COLUMN", help="Where a part is, such as prompt=Question.")
]
Templates = Annotated[
    list[str] | None, _read_option("--template", metavar="PART=TEXT", help="Such as 'prompt=Problem: {question}'.")
]
Encoding = Annotated[str | None, _read_option(help="Such as cp1252 or gb18030.")]
Delimiter = Annotated[str | None, _read_option(help="The character between cells, or 'tab'.")]
Header = Annotated[bool | None, _read_option("--header/--no-header", help="Whether the first row names the columns.")]
SkipLines = Annotated[int | None, _read_option(help="How many lines stand above the table.")]
Sheet = Annotated[str | None, _read_option(help="The workbook's sheet to read.")]


@app.command()
def check(
    file: File,
    method: MethodName = None,
    answers: Answers = None,
    model: Annotated[
        str | None, typer.Option(help="Also tokenise the rows with this model: an id or a folder.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=8, help="With --model: the longest row, in tokens.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    report_path: FullReport = None,
    column: Columns = None,
    template: Templates = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    sheet: Sheet = None,
) -> None:
    """Say what would go wrong in training. Exits with 0 when every row is usable, else with 1."""
    options = _options(method, answers, column, template, encoding, delimiter, header, skip_lines, sheet)
    if max_tokens is not None and model is None:
        raise UserError("--max-tokens needs a tokenizer to count with. Add --model.")
    preflight = None
    with (
        _data_extra(),
        _seekable(file) as source,
        _created(report_path, source) as problems,
        tempfile.TemporaryDirectory() as scratch,
    ):
        from tuneyard.data.validate import validate

        if model is None:
            report = validate(source, options, problems=problems)
        else:
            from tuneyard.data.preflight import check_file

            rows_path, lines_path = Path(scratch, "rows.jsonl"), Path(scratch, "lines")
            with rows_path.open("wb") as rows, lines_path.open("wb") as lines:
                report = validate(source, options, problems=problems, rows=rows, lines=lines)
            if report.valid and report.method:
                preflight = check_file(rows_path, lines_path, report.method, model, max_tokens)
                found = [Problem.model_validate(one.model_dump()) for one in preflight.problems]
                report.problems += found
                if problems:
                    problems.writelines(one.model_dump_json().encode() + b"\n" for one in found)
    if as_json:
        extra = {"preflight": preflight and preflight.model_dump(mode="json")} if model else {}
        typer.echo(json.dumps(report.model_dump(mode="json") | extra, indent=2))
    else:
        kept = report.valid - (preflight.left_out_rows if preflight else 0)
        _say([*map(_describe, report.problems), _summary(report.model_copy(update={"valid": kept}))])
        if preflight:
            _say(
                [
                    f"With {model}: {preflight.tokens:,} tokens, {preflight.trained_tokens:,} of them trained. "
                    f"Longest row: {preflight.longest_row:,} tokens. "
                    f"Rows cut: {preflight.truncated_rows:,}. Rows left out: {preflight.left_out_rows:,}."
                ]
            )
    if not report.usable or (preflight and (preflight.errors or preflight.left_out_rows)):
        raise typer.Exit(1)


@app.command()
def convert(
    file: File,
    method: MethodName = None,
    answers: Answers = None,
    report_path: FullReport = None,
    column: Columns = None,
    template: Templates = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    sheet: Sheet = None,
) -> None:
    """Print the rows as canonical JSONL. Problems go to standard error, and a dropped row makes the exit status 1."""
    options = _options(method, answers, column, template, encoding, delimiter, header, skip_lines, sheet)
    with _data_extra(), _seekable(file) as source, _created(report_path, source) as problems:
        from tuneyard.data.validate import validate

        try:
            report = validate(source, options, problems=problems, rows=sys.stdout.buffer)
            sys.stdout.flush()
        except BrokenPipeError:
            # As after `| head`. Python flushes once more on exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(1) from None
    _say(list(map(_describe, report.problems)), err=True)
    if not report.usable:
        _say([f"{_summary(report)} Dropped: {report.rows - report.valid:,}."], err=True)
        raise typer.Exit(1)


def _options(
    method: str | None,
    answers: str | None,
    columns: list[str] | None,
    templates: list[str] | None,
    encoding: str | None,
    delimiter: str | None,
    header: bool | None,
    skip_lines: int | None,
    sheet: str | None,
) -> ReadOptions:
    given = {
        "method": method and method.lower(),
        "answers": answers,
        "columns": _by_part("--column", columns or []),
        "templates": _by_part("--template", templates or []),
        "encoding": encoding,
        "delimiter": delimiter,
        "header": header,
        "skip_lines": skip_lines,
        "sheet": sheet,
    }
    return parse(ReadOptions, given)


def _by_part(flag: str, pairs: list[str]) -> dict[str, str]:
    parts: dict[str, str] = {}
    for pair in pairs:
        part, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"{flag} takes PART=VALUE, such as prompt={pair}.")
        if part.strip() in parts:
            raise UserError(f"{flag} sets {part} twice. Remove one; a template can join two columns.")
        parts[part.strip()] = value
    return parts


@contextmanager
def _data_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"This command needs {error.name}. Run: pip install 'tuneyard[data]'") from None


@contextmanager
def _seekable(file: Path) -> Iterator[Path]:
    """The file itself, or a copy of what comes through a pipe."""
    try:
        stream = sys.stdin.buffer if str(file) == "-" else file.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Give the path of a data file.") from None
    with stream, tempfile.TemporaryDirectory() as scratch:
        if str(file) != "-" and file.is_file():
            yield file
            return
        with Path(scratch, "input").open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield Path(copy.name)


@contextmanager
def _created(path: Path | None, source: Path) -> Iterator[BinaryIO | None]:
    if path is None:
        yield None
        return
    if path.exists() and path.samefile(source):
        raise UserError("--report would overwrite the data file. Give it another path.")
    try:
        file = path.open("wb")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give --report another path.") from None
    with file:
        yield file


def _describe(problem: Problem) -> str:
    return f"{f'line {problem.line}: ' if problem.line else ''}{problem.level}: {problem.message}"


def _summary(report: DataReport) -> str:
    purpose = f" for {report.method.upper()}" if report.method else ""
    kind = ", ".join(filter(None, [report.format, report.container]))
    rest = "" if report.complete else " The file could not be read in full."
    return f"{report.valid:,} of {report.rows:,} rows are usable{purpose}{f' ({kind})' if kind else ''}.{rest}"


def _say(lines: list[str], *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
