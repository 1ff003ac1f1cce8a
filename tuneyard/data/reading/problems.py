"""What reading found wrong: a long list for the full report, and a short list for the page."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import zip_longest
from typing import BinaryIO

import orjson

from tuneyard.spec.dataset import Level, Problem, by_level

REPORTED_OF_A_KIND = 20_000
LISTED_PROBLEMS = 80
LISTED_REMARKS_OF_A_KIND = 10
LISTED_FILE_PROBLEMS_OF_A_LEVEL = 8
LONGEST_MESSAGE = 700

_UNSTORABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Kind(Enum):
    """A problem that many rows can have, with its level and the words that follow "12 rows"."""

    SYNTAX = "error", "cannot be parsed"
    TOO_LARGE = "error", "are too large or too deeply nested"
    CHARACTERS = "error", "hold broken characters"
    CELLS = "error", "have the wrong number of cells"
    MISSING = "error", "lack a value that is needed"
    WRONG_TYPE = "error", "hold a value of the wrong kind"
    ROLE = "error", "have a missing or unknown role"
    NOT_TEXT = "error", "hold content other than text"
    IMAGE = "error", "have an image that is missing or cannot be used"
    TOOLS = "error", "have a broken tool or tool call"
    NO_REPLY = "error", "have no assistant reply, so there is nothing to learn from them"
    NO_ANSWER = "error", "have no answer for a reward to check"
    DUPLICATE = "warning", "are duplicates of an earlier row"
    REPLY_PLACEHOLDER = "warning", "have a reply with an unfilled {{…}} placeholder"
    PROMPT_PLACEHOLDER = "warning", "have a prompt with an unfilled {{…}} placeholder"
    EQUAL_REPLIES = "warning", "have equal chosen and rejected replies"
    OTHER_SHAPE = "warning", "have other columns than the rest of the file"
    REPEATED_KEY = "warning", "have the same key twice"
    MARKED_BAD = "warning", "are marked as not to be learnt, and were left out"
    SPREADSHEET_ERROR = "warning", "hold a spreadsheet error"
    DECIMAL_COMMA = "warning", "have an answer that may be written with a decimal comma"
    TRIMMED = "notice", "lost the turns after their last reply"
    SERIALISED = "notice", "hold an object or a list that was written out as JSON"
    REPEATED_HEADER = "notice", "repeat the header and were skipped"

    def __init__(self, level: Level, summary: str) -> None:
        self.level = level
        self.summary = summary


class RowError(Exception):
    """One row is unusable. The rows after it can still be read."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message


class LeftOutError(RowError):
    """The file itself says that this row is not to be learnt, so the file is none the worse without it."""

    def __init__(self, message: str) -> None:
        super().__init__(Kind.MARKED_BAD, message)


class QuestionError(RowError):
    """Only the user can say what is meant. Skipping the row would be a guess too, so reading stops."""

    def __init__(self, doubt: str, *names: str) -> None:
        fix = f" To leave it out, add {quote_all(names)} to the read option `ignore`." if names else ""
        super().__init__(Kind.WRONG_TYPE, doubt + fix)


class FileError(Exception):
    """Reading cannot go on."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.line = line


def quote(text: object, length: int = 60) -> str:
    """A user's text, short enough for a message."""
    shown = str(text)
    return f"'{shown}'" if len(shown) <= length else f"'{shown[:length]}…'"


def quote_all(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(quote(name, 30) for name in listed[:most]) + more


def storable(text: str) -> str:
    """Escapes what PostgreSQL would refuse and what a terminal would obey."""
    return text if text.isprintable() else _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class ProblemLog:
    def __init__(self, full_report: BinaryIO | None = None) -> None:
        self._full_report = full_report
        self._of_file: dict[str, Problem] = {}
        self._of_rows: dict[Kind, list[Problem]] = {}
        self._counts: Counter[Kind] = Counter()

    def about_file(self, level: Level, message: str, line: int | None = None) -> None:
        """Records a problem of the whole file, once however often it comes up."""
        if message in self._of_file:
            return
        if sum(problem.level == level for problem in self._of_file.values()) >= LISTED_FILE_PROBLEMS_OF_A_LEVEL:
            return
        self._of_file[message] = Problem(line=line, level=level, message=storable(message)[:LONGEST_MESSAGE])
        self._write(line, level, self._of_file[message].message)

    def about_row(self, line: int, kind: Kind, message: str) -> None:
        count = self._counts[kind] = self._counts[kind] + 1
        listed = count <= (LISTED_PROBLEMS if kind.level == "error" else LISTED_REMARKS_OF_A_KIND)
        if listed or (self._full_report and count <= REPORTED_OF_A_KIND):
            message = storable(message)[:LONGEST_MESSAGE]
            self._write(line, kind.level, message)
        elif count == REPORTED_OF_A_KIND + 1:
            self._write_cut(kind)
        if listed:
            self._of_rows.setdefault(kind, []).append(Problem(line=line, level=kind.level, message=message))

    def about_duplicates(self, lines: Sequence[int], originals: Sequence[int]) -> None:
        """Records duplicates in bulk, since nearly every row of a large file can be one."""
        kind, message = Kind.DUPLICATE, "The row is a duplicate of line %d. Remove it, unless it should count twice."
        listed = self._of_rows.setdefault(kind, [])
        for line, original in zip(lines[:LISTED_REMARKS_OF_A_KIND], originals, strict=False):
            listed.append(Problem(line=line, level=kind.level, message=message % original))
        listed.sort(key=_by_line)
        del listed[LISTED_REMARKS_OF_A_KIND:]
        room = REPORTED_OF_A_KIND - self._counts[kind]
        self._counts[kind] += len(lines)
        if self._full_report and room >= 0:
            entry = f'{{"line":%d,"level":"{kind.level}","message":"{message}"}}\n'.encode()
            self._full_report.write(b"".join(map(entry.__mod__, zip(lines[:room], originals, strict=False))))
            if len(lines) > room:
                self._write_cut(kind)

    def short_list(self) -> list[Problem]:
        """Errors first. Kinds take turns for the room, so that a common one cannot hide a rare one."""
        turns = zip_longest(*([(kind, problem) for problem in some] for kind, some in self._of_rows.items()))
        listed = [entry for turn in turns for entry in turn if entry][:LISTED_PROBLEMS]
        shown = Counter(kind for kind, _ in listed)
        summaries = []
        for kind, count in self._counts.items():
            if count > shown[kind]:
                message = f"{count} rows {kind.summary}. The first {shown[kind]} are listed."
                summaries.append(Problem(level=kind.level, message=message))
            elif count > 1 and kind.level == "warning":
                summaries.append(Problem(level=kind.level, message=f"{count} rows {kind.summary}."))
        problems = [*self._of_file.values(), *sorted((problem for _, problem in listed), key=_by_line), *summaries]
        return sorted(problems, key=by_level)

    def _write_cut(self, kind: Kind) -> None:
        self._write(None, kind.level, f"More rows {kind.summary}. The first {REPORTED_OF_A_KIND:,} are listed.")

    def _write(self, line: int | None, level: Level, message: str) -> None:
        if self._full_report:
            self._full_report.write(orjson.dumps({"line": line, "level": level, "message": message}) + b"\n")


def _by_line(problem: Problem) -> int:
    return problem.line or 0
