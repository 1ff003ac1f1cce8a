"""The columns that hold a row's images, and reading them into its messages."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from tuneyard.data.files.archive_files import IMAGE_NAME
from tuneyard.data.images.embedded import is_embedded
from tuneyard.data.reading.problems import Kind, QuestionError, RowError, quote, quote_all
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.cells import decoded, flag, is_empty, is_prose, number
from tuneyard.data.shapes.choices import choice_keys
from tuneyard.data.shapes.content import Notes
from tuneyard.data.shapes.image_marks import mark, place, source_of, sources_of, turns_of
from tuneyard.data.shapes.sources import Column, Source, Template

Fields = dict[str, Any]
Build = Callable[[Fields], Fields]

# A file's name in one of these is text to read or to write.
_OF_TEXT = frozenset(
    (
        *(column_names.KNOWN - {*column_names.INPUT}),
        *(*column_names.LAST_RESORT_ANSWER, *column_names.LABEL, *column_names.CLASS, *column_names.CATEGORY),
    )
)
_DECORATION = frozenset(("source", "avatar", "thumbnail"))
# A sample of a zip archive has the images of at least this many rows.
_ROWS_LOOKED_UP = 6


class ImageColumns:
    """For records with the same keys. `is_in_zip` says whether a name is that of an image of the zip archive."""

    def __init__(
        self, records: list[Fields], mapped: dict[str, Source], ignore: list[str], is_in_zip: Callable[[str], bool]
    ) -> None:
        self._records, self._is_in_zip = records, is_in_zip
        first, ignored = (
            records[0],
            {*map(column_names.plain, ignore), *map(column_names.plain, choice_keys(records[0]))},
        )
        uses = {part: [at[0] for one in source.columns if (at := one.locate(first))] for part, source in mapped.items()}
        taken = {key for keys in uses.values() for key in keys}
        in_prompt = [key for part in ("system", "prompt", "input") for key in uses.get(part, []) if self._rank(key) > 1]
        ranks = {key: self._rank(key) for key in first if key not in taken and column_names.plain(key) not in ignored}
        found = [key for key, rank in ranks.items() if rank]
        if uses.get("images"):
            self.shown = [column_names.find(mapped["images"].label, first) or mapped["images"].label]
        elif in_prompt:
            self.shown = in_prompt
        else:
            # Beside the files themselves, a column of their names or addresses is a note on them.
            best = [key for key in found if ranks[key] == max(ranks.values())]
            run = [key for key in found if column_names.words(key) in map(column_names.words, best)]
            run = [key for key in run if key == run[0] or not self._is_same(key, run[0])]
            self.shown = run if run and max(ranks.values()) > 2 else self._ids(list(ranks)) or run
        self._others = [key for key in found if key not in self.shown and ranks[key] > 1]
        self.names = frozenset(map(column_names.plain, self.shown + found))
        self._is_a_guess = not (uses.get("images") or in_prompt)
        self._getters = [(key, Column(key).getter(first)) for key in self.shown]
        self._rows_with_images = sum(any(sources_of(get(one)) for _, get in self._getters) for one in records)
        self.have_any = self._rows_with_images > 0

    def __bool__(self) -> bool:
        return bool(self.shown)

    def described(self, prompt: Source | None) -> str:
        text = f"The images are read from {quote_all(self.shown)}"
        text += f", and not from {quote_all(self._others)}." if self._others else "."
        if prompt == self.as_prompt():
            text += " They are the whole prompt. To add a question, give a template such as prompt=What is this?"
        return text

    def ask(self) -> None:
        """Only `image_1`, `image_2` and so on are plainly several images for one prompt."""
        if self._is_a_guess and self.have_any and len({column_names.words(key) for key in self.shown}) > 1:
            first, second = self.shown[:2]
            raise QuestionError(
                f"Each of {quote_all(self.shown)} holds images. Choose one with a column mapping, such as "
                f"images={first[:30]}, or place them in a template, such as prompt={{{first[:30]}}} {{{second[:30]}}}."
            )

    def _marked(self, record: Fields, notes: Notes) -> Fields:
        """The record with marks in place of these columns' cells."""
        return record | {
            key: "".join(mark(source, notes) for source in sources_of(get(record))) for key, get in self._getters
        }

    def all_marked(self, records: list[Fields]) -> list[Fields]:
        """For finding the shape, in which it does not matter which image a mark stands for."""
        return [record | dict.fromkeys(self.shown, mark("", [])) for record in records]

    def as_prompt(self) -> Source:
        first, *others = self.shown
        return Template(first, "".join(f"{{{key}}}" for key in self.shown)) if others else Column(first)

    def around(self, build: Build, notes: Notes, *, may_lack: bool, reads_tags: bool) -> Build:
        """Conversations may be mixed with ones that are only text. In a table, an empty cell is more likely a slip.

        With `reads_tags`, an `<image>` in a row that has none is a missing image, and not text.
        """
        is_needed = not may_lack and 2 * self._rows_with_images > len(self._records)

        def build_with_images(record: Fields) -> Fields:
            marked = self._marked(record, notes)
            marks = "".join(marked[key] for key in self.shown)
            if is_needed and not marks and decoded(self._getters[0][1](record)) != []:
                message = f"{quote(self.shown[0])} is empty. Name the image, or write [] for a row that has none."
                raise RowError(Kind.IMAGE, message)
            row = build(marked)
            if marks or (reads_tags and "text" not in row):
                place(marks, turns_of(row), notes)
            return row

        return build_with_images

    def _rank(self, key: str) -> int:
        """4 for images that are at hand, 3 for other names, 2 for addresses, 1 for an empty column, else 0."""
        name, is_named = column_names.plain(key), column_names.is_image(key)
        if not is_named and (name in _OF_TEXT or _DECORATION.intersection(column_names.words(key))):
            return 0
        filled = (record[key] for record in self._records if not is_empty(record[key]))
        if not (cells := list(filled) if is_named else _all_or_none(filled)):
            return int(is_named)
        sources = [source for cell in cells for source in sources_of(cell) if is_named or _is_image(source)]
        names = [one for one in sources if _is_image(one) or (flag(one) is number(one) is None and not is_prose(one))]
        if any(is_embedded(name) or self._is_in_zip(name) for name in names[:_ROWS_LOOKED_UP]):
            return 4
        return 0 if not names else 2 if names[0].startswith(("http://", "https://")) else 3

    def _is_same(self, key: str, other: str) -> bool:
        """As a `file_name` and a `path` are."""
        pairs = (
            sorted((f"/{source_of(record[key])}", f"/{source_of(record[other])}"), key=len) for record in self._records
        )
        is_run = column_names.words(key) == column_names.words(other)
        return not is_run and all(shorter != "/" and longer.endswith(shorter) for shorter, longer in pairs)

    def _ids(self, keys: list[str]) -> list[str]:
        """A column that names the zip's images without their extension, as an `id` often does, or as the prompt."""
        for key in sorted(keys, key=lambda key: not column_names.is_image(key.lower().removesuffix("id"))):
            names = [source_of(record[key]) for record in self._records[:_ROWS_LOOKED_UP]]
            is_prompt = column_names.plain(key) in column_names.PROMPT and all(map(_is_image, names))
            if (is_prompt or column_names.plain(key) not in _OF_TEXT) and 2 * sum(map(self._is_in_zip, names)) > len(
                names
            ):
                return [key]
        return []


def _all_or_none(cells: Iterable[Any]) -> list[Any]:
    """The cells, if they are images. Other columns are given up on at their second cell."""
    kept, others = [], 0
    for cell in cells:
        if any(map(_is_image, sources_of(cell))):
            kept.append(cell)
        elif (others := others + 1) > 1 + len(kept):
            return []
    return kept if len(kept) > others else []


def _is_image(source: str) -> bool:
    if is_embedded(source):
        return True
    is_a_name = len(source) < 2000 and "\n" not in source and not is_prose(re.split(r"[/\\]", source)[-1])
    return is_a_name and bool(IMAGE_NAME.search(source.partition("?")[0]))
