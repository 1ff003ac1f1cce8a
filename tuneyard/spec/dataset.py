"""How to read a data file, and what reading it found."""

import codecs
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.methods import Method
from tuneyard.spec.replies import Growing

SampleBy = Literal["line", "paragraph", "document"]
Level = Literal["error", "warning", "notice"]

# `{{` and `}}` are literal braces. So is any brace that does not enclose a plain name, as in `\boxed{}` or JSON.
TEMPLATE_PIECE = re.compile(r"""\{\{|\}\}|\{([^{}"'\n]*[^{}"'\s][^{}"'\n]*)\}""")

ORIGINAL = "_original"
"""With `keep_original`, the key under which a canonical row holds the file's."""

ColumnPath = Annotated[str, Field(min_length=1, max_length=500)]
TemplateText = Annotated[str, Field(min_length=1, max_length=20_000)]


class Columns(Settings):
    """Where each part of a row is: a column's name, or a dotted path such as `reward_model.ground_truth`."""

    system: ColumnPath | None = None
    """Instructions that come before the prompt."""
    prompt: ColumnPath | None = None
    """What the user says."""
    input: ColumnPath | None = None
    """More of the prompt, added after it in the rows that have any."""
    completion: ColumnPath | None = None
    """The reply, for SFT and KTO."""
    reasoning: ColumnPath | None = None
    """The thinking that comes before the reply."""
    answer: ColumnPath | None = None
    """The right answer that replies are scored against, for GRPO."""
    chosen: ColumnPath | None = None
    """The better reply, for DPO."""
    rejected: ColumnPath | None = None
    """The worse reply, for DPO."""
    label: ColumnPath | None = None
    """Whether the reply is good, for KTO. Other methods leave out the rows where it is false."""
    images: ColumnPath | None = None
    """The image that the user shows, or a list of them."""
    messages: ColumnPath | None = None
    """A whole conversation, in place of a prompt and a completion."""
    tools: ColumnPath | None = None
    """The tools that the assistant may call."""
    text: ColumnPath | None = None
    """Plain text to learn as it is, with no conversation."""


class Templates(Settings):
    """Parts built from text and columns, such as `Problem: {question}`. Write `{{` and `}}` for literal braces."""

    system: TemplateText | None = None
    """Instructions that come before the prompt."""
    prompt: TemplateText | None = None
    """What the user says."""
    completion: TemplateText | None = None
    """The reply, for SFT and KTO."""
    reasoning: TemplateText | None = None
    """The thinking that comes before the reply."""
    answer: TemplateText | None = None
    """The right answer that replies are scored against, for GRPO."""
    chosen: TemplateText | None = None
    """The better reply, for DPO."""
    rejected: TemplateText | None = None
    """The worse reply, for DPO."""
    text: TemplateText | None = None
    """Plain text to learn as it is, with no conversation."""


class ReadOptions(Settings):
    """Only needed where a file does not explain itself."""

    method: Method | None = None
    """The method to read the rows for. Default: the first that suits their shape."""
    answers: Literal["required", "optional"] | None = None
    """For GRPO. `optional` keeps rows with no answer, for rewards that need none. Default: required."""
    keep_original: bool | None = Field(None, title="Keep the original rows")
    """For GRPO. Also keep each row as it is in the file. Default: only for a job whose rewards read the `item`."""
    columns: Columns = Columns()
    """Default: found by their usual names."""
    templates: Templates = Templates()
    """A part has a column or a template, not both."""
    ignore: list[ColumnPath] = Field([], max_length=2000, title="Leave out")
    """Columns, or keys of messages, that are left out on purpose."""
    sample_by: SampleBy | None = Field(None, title="One row of text for each")
    """Read the file as plain text, with a row for each of these. Default: by what the file holds."""
    encoding: str | None = Field(None, min_length=1, max_length=40)
    """The text encoding, such as `cp1252` or `gb18030`. A byte-order mark overrules it. Default: UTF-8."""
    delimiter: str | None = None
    """The character between a table's cells; `tab` for a tab. Default: detected."""
    header: bool | None = None
    """Whether a table's first row names its columns. If not, they are `column1`, `column2`… Default: detected."""
    skip_lines: int | None = Field(None, ge=0, le=10_000, title="Lines above the table")
    """How many lines, such as a title, come before a table. Default: detected."""
    sheet: str | None = Field(None, min_length=1, max_length=200)
    """The name of the workbook's sheet to read. Default: the only one that holds rows."""
    files: str | None = Field(None, min_length=1, max_length=500, title="Files of the zip")
    """A name or a pattern, such as `train/*`. Default: the archive's one data file, or all its documents."""
    fetch_images: bool | None = Field(None, title="Download images from addresses")
    """Download the images that rows name by an http or https address. Default: no address is fetched."""
    max_rows: int | None = Field(None, ge=1, le=10**12, title="Rows to read")
    """Take only this many, from the file's start. Default: all."""

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)
            known = codecs.lookup(name).name
        except (LookupError, ValueError):
            known = None
        if known in (None, "idna", "punycode", "unicode-escape", "raw-unicode-escape", "utf-7"):
            raise ValueError("Unknown encoding. Give one such as utf-8, utf-16, cp1252, gb18030 or shift_jis")
        return known

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, delimiter: str | None) -> str | None:
        if delimiter is None:
            return None
        if delimiter.lower() in ("tab", "\\t"):
            return "\t"
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError("Give one character other than a quote or a line break, or 'tab'")
        return delimiter

    @model_validator(mode="after")
    def _one_source_for_each_part(self) -> Self:
        for part, template in self.templates:
            if template is not None and getattr(self.columns, part) is not None:
                raise ValueError(f"The {part} has both a column and a template. Remove one of them")
        return self


class Problem(Message):
    line: int | None = None
    """Where the row starts in the file, from 1. Empty for a problem of the whole file."""
    level: Growing[Level]
    """An error makes a row unusable; a warning is probably a mistake; a notice says what was changed."""
    message: str
    """The cause and the fix."""


def by_level(problem: Problem) -> int:
    """A sort key that puts errors first, then warnings, then notices."""
    return get_args(Level).index(problem.level)


class DataReport(Message):
    format: str | None = None
    """The shape of the rows, such as `chat` or `alpaca`."""
    container: str | None = None
    """The kind of file, such as `jsonl` or `csv`."""
    method: Growing[Method] | None = None
    """The method that the rows were read for."""
    methods: list[Growing[Method]] = []
    """Every method that rows of this shape can serve."""
    columns: list[str] = []
    rows: int = 0
    valid: int = 0
    images: int = 0
    """How many different ones the rows have."""
    complete: bool = True
    """False when reading stopped before the end of the file, so that the counts cover only its start."""
    problems: list[Problem] = []
    """The first problems, and one summary for each kind that has more."""

    @property
    def usable(self) -> bool:
        return self.complete and self.rows > 0 and self.valid == self.rows


class EncodedText(Message):
    encoding: str
    script: str
    """What it is used for, such as `Cyrillic`."""
    text: str


class DataPreview(Message):
    """The start of a file, before and after reading."""

    report: DataReport
    records: list[dict[str, Any]] = []
    """The first records as the file has them."""
    rows: list[dict[str, Any]] = []
    """The canonical rows of those that are valid."""
    thumbnails: dict[str, str] = {}
    """The images of those rows by their hashes, scaled down, as `data:` URLs."""
    encodings: list[EncodedText] = []
    """For a file that is not UTF-8: the first such text, as each usual encoding and the chosen one read it."""
