"""`tuneyard data`: look at a file with no server."""

import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

from tuneyard.cli.extras import require
from tuneyard.cli.output import describe_problem, echo, echo_err, echo_json
from tuneyard.cli.read_options import with_read_flags
from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.spec.dataset import DataReport, ReadOptions
    from tuneyard.spec.preflight import Preflight

app = typer.Typer(help="Check and convert data files, with no server.", no_args_is_help=True)


File = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="JSONL, JSON, CSV, Parquet, Arrow, xlsx, text or a zip; - for standard input."),
]
FullReport = Annotated[
    Path | None, typer.Option("--report", help="Write the full list of problems to this file, as JSONL.")
]


@app.command()
@with_read_flags
def check(
    file: File,
    options: "ReadOptions",
    model: Annotated[
        str | None, typer.Option(help="Also tokenise the rows with this model: an id or a folder.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=8, help="With --model: the longest row, in tokens.")] = None,
    template_options: Annotated[
        str | None, typer.Option(metavar="JSON", help='With --model: such as {"enable_thinking": false}.')
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    report_path: FullReport = None,
) -> None:
    """Say what would go wrong in training. Exits with 0 when every row is usable, else with 1."""
    require("data")
    if max_tokens is not None and model is None:
        raise UserError("--max-tokens needs a tokenizer to count with. Add --model.")
    if template_options is not None and model is None:
        raise UserError("--template-options needs a chat template. Add --model.")
    with _seekable(file) as source, _created(report_path, source) as problems:
        if model is None:
            report, preflight = _validate(source, options, problems=problems), None
        else:
            report, preflight = _check_with_model(source, options, problems, model, max_tokens, template_options)
    if as_json:
        echo_json(report.model_dump() | ({"preflight": preflight} if model else {}))
    else:
        kept = report.valid - (preflight.left_out_rows if preflight else 0)
        echo(*map(describe_problem, report.problems), _summary(report.model_copy(update={"valid": kept})))
        if preflight:
            echo(
                f"With {model}: {preflight.tokens:,} tokens, {preflight.trained_tokens:,} of them trained. "
                f"Longest row: {preflight.longest_row:,} tokens. "
                f"Rows left out: {preflight.left_out_rows:,}."
            )
    if not report.usable or (preflight and (preflight.errors or preflight.left_out_rows)):
        raise typer.Exit(1)


def _check_with_model(
    source: Path,
    options: "ReadOptions",
    problems: BinaryIO | None,
    model: str,
    max_tokens: int | None,
    template_options: str | None,
) -> "tuple[DataReport, Preflight | None]":
    from tuneyard.data.images.store import IMAGES_FILE
    from tuneyard.data.preflight.report import check_file
    from tuneyard.spec.dataset import Problem

    with tempfile.TemporaryDirectory() as scratch:
        rows_path, lines_path = Path(scratch, "rows.jsonl"), Path(scratch, "lines")
        with rows_path.open("wb") as rows, lines_path.open("wb") as lines:
            report = _validate(
                source, options, problems=problems, rows=rows, lines=lines, images=Path(scratch, IMAGES_FILE)
            )
        if not (report.valid and report.method):
            return report, None
        needs_answers = options.answers != "optional"
        preflight = check_file(
            rows_path,
            lines_path,
            report.method,
            model,
            max_tokens,
            needs_answers=needs_answers,
            options=template_options,
        )
    found = [Problem.model_validate(one.model_dump()) for one in preflight.problems]
    report.problems += found
    if problems:
        problems.writelines(one.model_dump_json().encode() + b"\n" for one in found)
    return report, preflight


@app.command()
@with_read_flags
def convert(
    file: File,
    options: "ReadOptions",
    report_path: FullReport = None,
    zip_path: Annotated[
        Path | None, typer.Option("--zip", help="Write the rows and their images to this zip, and print no rows.")
    ] = None,
) -> None:
    """Print the rows as canonical JSONL. Problems go to standard error, and a dropped row makes the exit status 1."""
    require("data")
    with _seekable(file) as source, _created(report_path, source) as problems:
        if zip_path:
            report = _convert_to_zip(source, options, problems, zip_path)
        else:
            report = _validate(source, options, problems=problems, rows=sys.stdout.buffer)
            sys.stdout.flush()
    echo_err(*map(describe_problem, report.problems))
    if report.images and not zip_path:
        echo_err("The rows name their images by hash. To keep the images with them, add --zip FILE.")
    if not report.usable:
        echo_err(f"{_summary(report)} Dropped: {report.rows - report.valid:,}.")
        raise typer.Exit(1)


def _convert_to_zip(source: Path, options: "ReadOptions", problems: BinaryIO | None, target: Path) -> "DataReport":
    """A row finds its image by the file's name without the extension, so the zip can be read again."""
    from tuneyard.data.images.embedded import kind_of
    from tuneyard.data.images.store import IMAGES_FILE, ImageStore

    if target.exists():
        raise UserError(f"{target} already exists. Remove it, or give --zip another path.")
    if not os.access(target.parent, os.W_OK) or not target.parent.is_dir():
        raise UserError(f"Cannot write in {target.parent}. Give --zip another path.")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        rows_path, images_path, packed = (Path(scratch, name) for name in ("rows.jsonl", IMAGES_FILE, "zip"))
        with rows_path.open("wb") as rows:
            report = _validate(source, options, problems=problems, rows=rows, images=images_path)
        images = ImageStore(*[images_path] * bool(report.images))
        with zipfile.ZipFile(packed, "w") as archive:
            archive.write(rows_path, rows_path.name)
            for image in images:
                data = images.read(image)
                archive.writestr(f"images/{image}.{kind_of(data) or 'png'}", data)
        if report.valid:
            packed.rename(target)
    return report


def _validate(source: Path, options: "ReadOptions", **outputs: Any) -> "DataReport":
    from tuneyard.common.addresses import AddressPolicy
    from tuneyard.common.schema import parse
    from tuneyard.data.reading.validate import validate

    allowed = os.environ.get("TUNEYARD_ALLOWED_ADDRESSES", "").replace(",", " ").split()
    policy = parse(AddressPolicy, {"allowed": allowed}) if options.fetch_images else None
    return validate(source, options, policy=policy, **outputs)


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


def _summary(report: "DataReport") -> str:
    purpose = f" for {report.method.upper()}" if report.method else ""
    kind = ", ".join(filter(None, [report.format, report.container]))
    images = f", with {report.images:,} image{'s' * (report.images > 1)}" if report.images else ""
    rest = "" if report.complete else " The file could not be read in full."
    return f"{report.valid:,} of {report.rows:,} rows are usable{purpose}{f' ({kind})' if kind else ''}{images}.{rest}"
