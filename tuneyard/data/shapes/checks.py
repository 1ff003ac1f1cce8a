"""What each row must pass, on account of the columns that are in none of its parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tuneyard.data.reading.problems import Kind, QuestionError, RowError, quote
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.cells import flag, is_empty, is_prose, number
from tuneyard.data.shapes.detect import Layout, agree, ambiguity
from tuneyard.data.shapes.loss_masks import is_verdict_or_weight, row_check
from tuneyard.data.shapes.sources import Column, Getter
from tuneyard.data.shapes.unused_columns import UnusedColumns

Fields = dict[str, Any]
Build = Callable[[Fields], Fields]

# A column that the first rows leave mostly empty, or fill all alike, is judged again at this many other cells.
_LATER_LOOKS = 50


class RowChecks:
    """For records with the same keys as `records`. Raises QuestionError if those already leave a doubt."""

    def __init__(self, layout: Layout, records: list[Fields], unseen: list[str]) -> None:
        self._unused_columns = partial(UnusedColumns, layout, unused=unseen)
        self._first, self._looks = records[0], dict.fromkeys(unseen, _LATER_LOOKS)
        self._checks: list[Callable[[Fields], None]] = [
            partial(_refuse_media, key) for key in unseen if column_names.is_media(key)
        ]
        reply = _judged_reply(layout, records[0])
        marks = {key: check for key in unseen if (check := row_check(key, records, reply, "chosen" in layout.parts))}
        self._checks += [partial(_check_cell, check, key) for key, check in marks.items()]
        self.marks = list(filter(is_verdict_or_weight, marks))
        """The columns that say whether a row is learnt."""
        others = [key for key in unseen if not column_names.is_media(key) and key not in self.marks]
        self._unused_columns(records).ask_about(others)
        for key in others:
            cells = [record[key] for record in records]
            is_sparse = 10 * sum(map(is_empty, cells)) >= 9 * len(cells)
            if is_sparse or (cells.count(cells[0]) == len(cells) and not column_names.is_metadata(key)):
                self._checks.append(partial(self._look_again, key))
        for part, one, other in layout.twins:
            if isinstance(other, Column) and other.locate(records[0]):
                doubt = ambiguity(part, [one, other])
                self._checks.append(partial(_compare, one.getter(records[0]), other.getter(records[0]), doubt))

    def around(self, build: Build) -> Build:
        checks = self._checks

        def check_and_build(record: Fields) -> Fields:
            for check in checks:
                check(record)
            return build(record)

        return check_and_build if checks else build

    def _look_again(self, key: str, record: Fields) -> None:
        if record[key] != self._first[key] and self._looks[key] and not is_empty(record[key]):
            self._looks[key] -= 1
            self._unused_columns([self._first, record]).ask_about([key])


def _judged_reply(layout: Layout, record: Fields) -> Getter | None:
    """The reply that a verdict would be about. GRPO learns none, but may take its answer from one."""
    if "text" in layout.parts or (layout.method == "grpo" and not layout.worked_answer):
        return None
    source = next(
        (layout.parts[part] for part in ("completion", "answer", "chosen", "messages") if part in layout.parts), None
    )
    return source.getter(record) if isinstance(source, Column) else None if source is None else lambda record: None


def _check_cell(check: Callable[[Any], None], key: str, record: Fields) -> None:
    check(record[key])


def _compare(one: Getter, other: Getter, doubt: str, record: Fields) -> None:
    if not is_empty(second := other(record)) and not agree(one(record), second):
        raise QuestionError(doubt)


def _refuse_media(key: str, record: Fields) -> None:
    cell = record[key]
    if (
        cell
        and not is_empty(cell)
        and flag(cell) is None
        and number(cell) is None
        and not (type(cell) is str and is_prose(cell))
    ):
        message = f"The row has {quote(key)}, and only text and images are read. Remove the row, or add {quote(key)}"
        raise RowError(Kind.NOT_TEXT, f"{message} to the read option `ignore` if the text is whole without it.")
