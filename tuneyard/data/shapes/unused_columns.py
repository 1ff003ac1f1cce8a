"""Asks about a column that no part uses, where the model would learn something else for lack of it."""

from functools import cached_property
from itertools import islice
from typing import Any

from tuneyard.data.reading.problems import QuestionError, quote, quote_all
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.cells import decoded, flag, is_empty, is_media, is_prose, is_reference, number, text_of, texts
from tuneyard.data.shapes.choices import Choices, choice_keys
from tuneyard.data.shapes.detect import Layout, is_document
from tuneyard.data.shapes.messages import is_messages
from tuneyard.data.shapes.sources import Column
from tuneyard.data.shapes.suggested_mapping import as_template

Fields = dict[str, Any]

_TASK = frozenset((*column_names.INPUT, *column_names.CONTEXT, *column_names.BODY, *column_names.HISTORY, "tool_calls"))
# Beside a whole conversation, the others only describe it.
_TASK_OF_A_CONVERSATION = frozenset(
    (*column_names.CONTEXT, *column_names.HISTORY, "contexts", "passages", "document", "documents", "article", "body")
)
# By a word in the name: what leads to the reply, other replies, and what a reward checks with.
_THINKING = frozenset(("reasoning", "thinking", "thought", "thoughts", "cot"))
_EXPLAINING = frozenset(("rationale", "explanation", "exp", "steps", "analysis", "justification", "reason", "working"))
_REPLIES = frozenset(
    (
        *("answer", "answers", "solution", "solutions", "response", "responses", "reply", "output", "completion"),
        *("completions", "generation", "generations", "reference", "gold", "truth", "expected", "target", "label"),
        *("chosen", "rejected", "attempt", "prediction"),
    )
)
_CHECKS = frozenset(("test", "tests", "rubric", "rubrics", "criteria", "reward", "verification", "checker", "grader"))
# Short, and still a part of the task wherever they vary: they say how to reply.
_DIRECTIONS = ("target_language", "target_lang", "tgt_lang", "tone", "target_style", "persona", "audience")
_LABELS = column_names.LABEL + column_names.CLASS + column_names.CATEGORY
# Where in a collection a text is from.
_PLACES = ("title", "heading", "doc", "book", "file", "chapter", "section", "page")
# Beside a short text, these may be what to learn.
_MAY_LABEL = ("tags", "categories", "subcategory", "topics", "keywords", "level", "difficulty")
# Shorter than this, a cell is a code or a filler and not a piece of the task.
_SHORTEST_BYTES = 5


class UnusedColumns:
    """Looks at records with the same keys. `unused` are their columns that are in no part of the row."""

    def __init__(self, layout: Layout, records: list[Fields], unused: list[str]) -> None:
        self._layout, self._records, self._mapped = layout, records, layout.mapped
        self._opening = next((part for part in ("messages", "prompt", "text") if part in layout.parts), "chosen")
        self._reply = next((part for part in ("completion", "answer", "chosen") if part in layout.parts), None)
        self._is_conversation = self._opening == "messages" or is_messages(self._cell(self._opening, records[0]))
        self._options = choice_keys(unused)
        self._seen: dict[int, str] = {}

    def ask_about(self, keys: list[str]) -> None:
        """One question names all that the prompt may lack, since its answer settles the prompt."""
        lacking = [key for key in keys if self._is_lacking(key)]
        if not lacking:
            return
        if not set(lacking).isdisjoint(self._options):
            lacking = list(dict.fromkeys([*lacking, *self._options]))
        if self._is_conversation or self._opening == "chosen":
            fix = f"put it into the {'messages' if self._is_conversation else 'prompt'}"
        else:
            parts = [
                self._layout.parts[part].label for part in ("prompt", "input", "context") if part in self._layout.parts
            ]
            options = self._layout.choices.keys if self._layout.choices else ()
            fix = f"give a template, such as {as_template('prompt', [*parts, *lacking, *options])}"
        doubt = f"The model would not see {quote_all(lacking)}, which may be a part of the task."
        raise QuestionError(f"{doubt} If it is, {fix}.", *lacking)

    def _is_lacking(self, key: str) -> bool:
        """Whether the prompt may need the column. Raises for any other doubt."""
        records = [record for record in self._records if not is_empty(record[key])]
        words = column_names.words(key)
        if not records:
            return False
        if all(is_media(record[key]) for record in records) and not {"source", "avatar", "thumbnail"} & {*words}:
            raise QuestionError(f"{quote(key)} holds sound, video or other files, which cannot be trained on.", key)
        if self._opening == "text":
            if "text" not in self._mapped and self._goes_with_the_text(key, records):
                text = self._layout.parts["text"].label
                doubt = f"The rows may be documents in {quote(text)}, or examples with {quote(key)} as the reply."
                raise QuestionError(f"{doubt} For examples, map prompt={text}, completion={key[:60]}.", key)
        elif not _THINKING.isdisjoint(words) or not _EXPLAINING.isdisjoint(words):
            self._ask_about_reasoning(key, records, not _THINKING.isdisjoint(words))
        else:
            return self._opening not in self._mapped and self._is_of_the_task(key, records)
        return False

    def _ask_about_reasoning(self, key: str, records: list[Fields], is_thinking: bool) -> None:
        method = self._layout.method
        if (
            method == "grpo"
            or self._mapped & {"reasoning", "completion", "chosen", "messages"}
            or column_names.is_metadata(key)
        ):
            return
        # Beside a pair or a conversation, an explanation is a judge's.
        if not is_thinking and (self._is_conversation or "chosen" in self._layout.parts):
            return
        # Steps may be all figures, and a `finish_reason` or a `cot_type` is one word.
        is_worked = any(" " in text or "=" in text for record in records for text in texts(record[key]))
        is_named = column_names.words(key)[-1] in _THINKING | _EXPLAINING - {"reason"}
        if self._adds(key, records, any_words=is_worked and is_named):
            fix = "give templates for chosen and rejected" if method == "dpo" else f"map it with reasoning={key[:30]}"
            doubt = f"The model would not learn {quote(key)}, which may be the reasoning before the reply."
            raise QuestionError(f"{doubt} If it is, {fix}.", key)

    def _is_of_the_task(self, key: str, records: list[Fields]) -> bool:
        name, words = column_names.plain(key), set(column_names.words(key))
        if key in self._options:
            # Bare `a` and `b` may be a sum's figures, and `answer_1` another reply.
            is_named = not (words & _REPLIES and len(self._options) > 1) and (len(key) > 1 or key.isupper())
            shown = [[text for _, text in Choices(self._options).glance(record)] for record in records]
            return is_named and any(self._unseen(cell, record) for cell, record in zip(shown, records, strict=True))
        if self._is_conversation:
            # Beside a prompt that was built for GRPO, the columns are there for the rewards.
            is_for_rewards = self._layout.method == "grpo" and self._opening == "prompt"
            return name in _TASK_OF_A_CONVERSATION and not is_for_rewards and self._adds(key, records)
        is_heading = name in ("title", "subject", "headline") and self._is_labelled()
        if name in _TASK or is_heading:
            return self._adds(key, records, any_words=True)
        if name in _DIRECTIONS and len({text_of(record[key]) for record in records}) > 1:
            return any(self._unseen(record[key], record) for record in records)
        # Rewards of the user's own may read any column.
        if (
            (name in column_names.KNOWN and name not in column_names.SOLUTION)
            or words & _CHECKS
            or not self._layout.needs_answer
        ):
            return False
        if words & _REPLIES:
            return self._layout.method not in ("grpo", "dpo") and self._outweighs_the_reply(key, records)
        if self._tells_equal_prompts_apart(key, records):
            return True
        cells = [text_of(record[key]) for record in records]
        is_long = max(map(len, cells)) > 150
        is_note = column_names.is_metadata(key) and not (name == "source" and is_long)
        # A title over a passage names where it is from, and a few short texts that repeat are categories.
        is_title = name == "title" and "context" in self._layout.parts
        is_category = not is_long and 1 < len(set(cells)) <= len(cells) / 3
        return not (is_note or is_title or is_category) and self._adds(key, records)

    def _goes_with_the_text(self, key: str, records: list[Fields]) -> bool:
        name, cells = column_names.plain(key), [record[key] for record in records]
        first, last = column_names.words(key)[0], column_names.words(key)[-1]
        if last in _LABELS or (first in _LABELS and last in ("id", "name")):
            return True
        if (column_names.is_metadata(key) and name not in _MAY_LABEL) or first in _PLACES or last in _PLACES:
            return False
        if self._adds(key, records):
            return True
        # Hashes and dates have more digits than a label's code.
        is_note = any("://" in text or sum(map(str.isdigit, text)) > 5 for text in map(text_of, cells))
        if is_note or is_document([self._cell("text", record) for record in records]):
            return False
        if type(decoded(cells[0])) is dict:
            return True
        # A label repeats, and has more than one value, where there are enough rows to tell.
        distinct, figures = len(set(map(text_of, cells))), [number(cell) for cell in cells]
        is_class = all(figure is None or (figure.is_integer() and abs(figure) < 100) for figure in figures)
        may_vary = distinct > 1 or (len(cells) < 3 and figures[0] is None)
        return is_class and may_vary and distinct <= max(10, len(cells) * 0.6)

    def _adds(self, key: str, records: list[Fields], *, any_words: bool = False) -> bool:
        """Whether the column holds text that is not in the parts, and is not those parts put together."""
        count = 0
        for record in records:
            cell, text = record[key], text_of(record[key])
            is_text = is_prose(cell) or (
                any_words and len(text.encode(errors="replace")) >= _SHORTEST_BYTES and number(cell) is None
            )
            if is_text and self._unseen(cell, record) and not is_reference(cell):
                count += not self._wraps_a_part(key, text, record)
        return 5 * count > len(records)

    def _wraps_a_part(self, key: str, text: str, record: Fields) -> bool:
        name = column_names.plain(key)
        if (
            self._opening == "text"
            or (name in _TASK and name != "text")
            or _THINKING.intersection(column_names.words(key))
        ):
            return False
        prompt = text_of(self._cell(self._opening, record))
        reply = text_of(self._cell(self._reply, record))
        return prompt in text or (len(reply) > 30 and reply in text)

    def _unseen(self, cell: Any, record: Fields) -> bool:
        if id(record) not in self._seen:
            columns = [column for source in self._layout.parts.values() for column in source.columns]
            self._seen[id(record)] = text_of([column.getter(record)(record) for column in columns])
        return any(text_of(text) not in self._seen[id(record)] for text in islice(texts(cell), 100))

    def _is_labelled(self) -> bool:
        return column_names.plain(self._layout.parts[self._opening].label) in column_names.LABELLED

    def _outweighs_the_reply(self, key: str, records: list[Fields]) -> bool:
        """Whether the column says more than the reply, as a worked solution does beside a bare answer."""
        replies = [self._cell(self._reply, record) for record in records]
        is_chosen = self._reply in self._mapped or any(map(is_prose, replies))
        return not is_chosen and type(records[0][key]) is str and self._adds(key, records)

    def _tells_equal_prompts_apart(self, key: str, records: list[Fields]) -> bool:
        """Whether only this column differs between rows, as the word does beside "Translate this word"."""
        cells = [record[key] for record in records]
        if self._prompt_count > max(1, len(records) / 10) or len(set(map(text_of, cells))) < max(2, len(records) / 2):
            return False
        is_figure = all(number(cell) is not None or flag(cell) is not None or is_reference(cell) for cell in cells)
        return not is_figure and (not column_names.is_metadata(key) or all(map(is_prose, cells)))

    @cached_property
    def _prompt_count(self) -> int:
        if self._layout.has_images:
            return len(self._records)
        parts = [part for part in self._layout.parts if part not in ("completion", "answer", "chosen", "rejected")]
        return len({text_of([self._cell(part, record) for part in parts]) for record in self._records})

    def _cell(self, part: str | None, record: Fields) -> Any:
        source = self._layout.parts.get(part or "")
        return source.getter(record)(record) if isinstance(source, Column) else None
