"""The flags that say how a data file is read."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.spec.dataset import ReadOptions


def _read_option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Where the file does not explain itself")


MethodName = Annotated[
    str | None, typer.Option(help="The training method, such as sft. Default: the first that suits the rows.")
]
Answers = Annotated[
    str | None, typer.Option(help="For GRPO: required, or optional to keep the rows that have no answer.")
]
Columns = Annotated[
    list[str] | None, _read_option("--column", metavar="PART=COLUMN", help="Where a part is, such as prompt=Question.")
]
Templates = Annotated[
    list[str] | None, _read_option("--template", metavar="PART=TEXT", help="Such as 'prompt=Problem: {question}'.")
]
Ignore = Annotated[
    list[str] | None, _read_option("--ignore", metavar="NAME", help="A column, or a key of messages, to leave out.")
]
SampleBy = Annotated[str | None, _read_option(help="Read plain text, with a row for each line, paragraph or document.")]
Encoding = Annotated[str | None, _read_option(help="Such as cp1252 or gb18030, for a file that is not UTF-8.")]
Delimiter = Annotated[str | None, _read_option(help="The character between cells, or 'tab'.")]
Header = Annotated[bool | None, _read_option("--header/--no-header", help="Whether the first row names the columns.")]
SkipLines = Annotated[int | None, _read_option(help="How many lines stand above the table.")]
Sheet = Annotated[str | None, _read_option(help="The workbook's sheet to read.")]
Files = Annotated[str | None, _read_option(help="The zip archive's files to read: a name, or a pattern with *.")]
FetchImages = Annotated[
    bool | None, _read_option("--fetch-images", help="Download the images that rows name by address.")
]


def with_read_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets these flags in place of its parameter `options`, which they then fill."""
    flags = inspect.signature(_options).parameters
    own = {name: item for name, item in inspect.signature(command).parameters.items() if name != "options"}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(options=_options(**{name: given.pop(name) for name in flags}), **given)

    run.__signature__ = inspect.Signature([*own.values(), *flags.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {name: item.annotation for name, item in (own | dict(flags)).items()}
    return run


def _options(
    method: MethodName = None,
    answers: Answers = None,
    columns: Columns = None,
    templates: Templates = None,
    ignore: Ignore = None,
    sample_by: SampleBy = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header: Header = None,
    skip_lines: SkipLines = None,
    sheet: Sheet = None,
    files: Files = None,
    fetch_images: FetchImages = None,
) -> "ReadOptions":
    """Each parameter is a flag, and has the name of its field in `ReadOptions`."""
    flags = dict(locals())
    from tuneyard.common.schema import parse
    from tuneyard.spec.dataset import ReadOptions

    converted = {
        "method": method and method.lower(),
        "columns": _by_part("--column", columns or []),
        "templates": _by_part("--template", templates or []),
        "ignore": ignore or [],
    }
    return parse(ReadOptions, flags | converted)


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
