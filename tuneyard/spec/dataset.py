"""How to read a data file, and what reading it found."""

from typing import Literal

from tuneyard.spec.base import Message, Settings

Method = Literal["sft", "grpo", "dpo"]


class ReadOptions(Settings):
    """Only needed where a file does not explain itself."""

    method: Method | None = None
    """The method to read the rows for. Default: the first that suits their shape."""


class Problem(Message):
    line: int | None = None
    """Where the row starts in the file, from 1. Empty for a problem of the whole file."""
    level: Literal["error", "warning", "notice"]
    """An error makes a row unusable; a warning is probably a mistake; a notice says what was changed."""
    message: str
    """The cause and the fix."""


class DataReport(Message):
    format: str | None = None
    """The shape of the rows, such as `chat` or `alpaca`."""
    container: str | None = None
    """The kind of file, such as `jsonl` or `csv`."""
    method: Method | None = None
    """The method that the rows were read for."""
    methods: list[Method] = []
    """Every method that rows of this shape can serve."""
    columns: list[str] = []
    rows: int = 0
    valid: int = 0
    complete: bool = True
    """False when reading stopped before the end of the file, so that the counts cover only its start."""
    problems: list[Problem] = []
    """The first problems, and one summary for each kind that has more."""

    @property
    def usable(self) -> bool:
        return self.complete and self.rows > 0 and self.valid == self.rows
