"""Finds the parts of a row by their usual names and the user's mapping. Asks where two columns could be meant."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from tuneyard.data.files.json_values import InexactNumberError, embedded
from tuneyard.data.reading.problems import RowError, quote_all
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.cells import flag, is_empty, is_prose, number, texts
from tuneyard.data.shapes.choices import Choices, choice_keys, find_choices
from tuneyard.data.shapes.code_problems import parts_of_a_problem
from tuneyard.data.shapes.content import is_blank
from tuneyard.data.shapes.image_columns import ImageColumns
from tuneyard.data.shapes.messages import is_messages, read_messages
from tuneyard.data.shapes.pairs import split_shared_text, split_transcript
from tuneyard.data.shapes.sources import Column, Source, Template
from tuneyard.data.shapes.suggested_mapping import suggest_mapping
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.methods import Method

MAIN_PARTS = ("messages", "prompt", "completion", "answer", "chosen", "rejected", "text")

_SPEAKERS = ("role", "from", "speaker")
# Next to one of these, `text` is one side of an example and not a document.
_NOT_PLAIN_TEXT = ("label", "labels", "summary", "translation", *_SPEAKERS)
# Where SQuAD keeps its first answer, as the Hub has it and as its authors do.
_FIRST_ANSWER = (Column("answers.text.0"), Column("answers.0.text"))
_DOCUMENT_CHARACTERS = 1000
_SETTING = re.compile(r"[\w.-]{1,20}", re.ASCII)


class ShapeError(Exception):
    """The columns do not say how to read the rows."""


@dataclass(frozen=True)
class Layout:
    """The sources of one method's parts."""

    method: Method
    parts: dict[str, Source]
    worked_answer: bool = False
    """The answer comes from a whole reply, and has to be picked out of it."""
    needs_answer: bool = True
    keeps_original: bool = False
    mapped: frozenset[str] = frozenset()
    """The parts for which the user gave a column or a template."""
    ignored: frozenset[str] = frozenset()
    has_images: bool = False
    choices: Choices | None = None
    twins: tuple[tuple[str, Source, Source], ...] = ()
    """Each is a part, and two columns that could both hold it and have agreed so far."""


class Shape:
    """What a group of records with the same keys looks like."""

    def __init__(self, records: list[dict[str, Any]], options: ReadOptions, images: ImageColumns) -> None:
        self.keys, self.images = list(records[0]), images
        self.records = records = images.all_marked(records) if images else records
        self.options, self.mapped = options, mapped_parts(options)
        self._ignored = frozenset(map(column_names.plain, options.ignore))
        self.free_keys = [key for key in self.keys if not _is_taken(key, records[0], self.mapped)]
        self.free_keys = [key for key in self.free_keys if column_names.plain(key) not in self._ignored | images.names]
        self._twins: list[tuple[str, Source, Source]] = []
        self._is_labelled = False
        self._gold = self.named(column_names.GOLD) or self._nested(column_names.GOLD)
        self.answer = self.named(column_names.ANSWER[:1]) or self.named(column_names.ANSWER)
        self.solution = self.named(column_names.SOLUTION)
        self.found = self._find_parts()
        self.name, self.methods = self._classify()
        if (problem := self._as_a_problem()) is not None:
            self.mapped, self.found["text"] = self.mapped | problem, []
            self.found |= {part: [source] for part, source in problem.items() if part == "prompt"}
            self.name, self.methods = "code", ["grpo"]

    def layout(self, method: Method, main_layout: Callable[["Shape"], Layout]) -> Layout:
        """`main_layout` is that of the method's row builder."""
        self._twins = []
        if self.name != "text":
            layout = main_layout(self)
        elif method == "sft":
            layout = Layout(method, self.one_each({"text": self.found["text"]}))
        else:
            raise ShapeError(f"Plain text has no prompts, so it suits only SFT. For {method.upper()}, map a prompt.")
        if layout.parts.keys() == {"chosen", "rejected"}:
            self._check_shared_prompts(layout)
        ignored = self._ignored | layout.ignored
        return replace(layout, mapped=frozenset(self.mapped), ignored=ignored, twins=tuple(self._twins))

    def opening(self) -> dict[str, list[Source]]:
        """The candidates for what comes before the reply: a conversation, or else a prompt."""
        part = "messages" if self.found["messages"] else "prompt"
        return {part: self.found[part]}

    def required_opening(self, reply_part: str) -> dict[str, list[Source]]:
        if not any(self.opening().values()):
            has_reply = self.found["completion"] or self.found["answer"] or self.solution
            missing = "prompt" if has_reply else f"prompt, {reply_part}"
            raise ShapeError(f"No column was recognised as the prompt. {self.ask(missing)}")
        return self.opening()

    def with_side_parts(self, layout: Layout) -> Layout:
        """Adds the optional parts that these records have, such as a system prompt, tools or a history."""
        if "text" in layout.parts:
            return layout
        self._twins = list(layout.twins)
        wanted = {"system": self.named(column_names.SYSTEM), "tools": self.named(column_names.TOOLS)}
        # OpenAI's pairs keep their tools next to their messages, in the rows that have any. Bedrock has a place too.
        if "messages" in layout.parts and layout.parts["messages"].label.lower() == "input.messages":
            wanted["tools"] = wanted["tools"] or [Column("input.tools")]
        for config in self.named(("toolconfig", "tool_config")):
            wanted["tools"] = wanted["tools"] or [Column(f"{config.label}.tools")]
        if prompt := layout.parts.get("prompt"):
            wanted["history"] = self.named(column_names.HISTORY)
            # A mapped prompt is exactly what the user asked for, unless it is just Alpaca's usual column.
            if "prompt" not in self.mapped or column_names.plain(prompt.label) == "instruction":
                wanted["input"], wanted["context"] = self.named(column_names.INPUT), self.named(column_names.CONTEXT)
            # As a request to OpenAI's Responses API has them.
            if prompt.label == "input" and is_messages(self._first_value(prompt)):
                wanted["system"] = wanted["system"] or self.named(("instructions",))
        if "completion" in layout.parts:
            # One word, such as `on`, is a setting.
            wanted["reasoning"] = [one for one in self.named(column_names.REASONING) if not self._holds_settings(one)]
        taken = {column_names.plain(source.label) for source in layout.parts.values()}
        wanted = {
            part: [one for one in some if column_names.plain(one.label) not in taken] for part, some in wanted.items()
        }
        wanted |= {part: [self.mapped[part]] for part in ("system", "tools", "input", "label") if part in self.mapped}
        if "reasoning" in self.mapped and layout.method != "grpo":
            if layout.method == "dpo":
                raise ShapeError("A pair has two replies and one `reasoning`. Give templates for chosen and rejected.")
            wanted["reasoning"] = [self.mapped["reasoning"]]
        parts = layout.parts | self.one_each(wanted)
        has_room = isinstance(prompt, Column) and not is_messages(self._first_value(prompt))
        choices = self._choices(layout) if has_room else None
        return replace(layout, parts=parts, choices=choices, twins=tuple(self._twins))

    def has_replies(self) -> bool:
        """Whether the conversations end with the assistant's turn, in any of the records."""
        for source in self.found["messages"] or self.found["prompt"]:
            for value in map(source.getter(self.records[0]), self.records if isinstance(source, Column) else []):
                with suppress(RowError, InexactNumberError):
                    if read_messages(value, source.label, [], self._ignored)[-1]["role"] == "assistant":
                        return True
        return False

    def lacks_replies(self) -> bool:
        """Whether these are conversations with nothing to learn or to check."""
        return self.name in ("chat", "sharegpt") and not self.found["completion"] and not self.has_replies()

    def _as_a_problem(self) -> dict[str, Source] | None:
        """The parts to map, where the rows have tests in place of a reply."""
        if self.name not in ("prompts", "text") or self.options.method not in (None, "grpo") or "text" in self.mapped:
            return None
        if parts := parts_of_a_problem(self.keys):
            return {} if "prompt" in self.mapped else parts
        return {} if self.name == "prompts" and self.named(("tests",)) else None

    def _find_parts(self) -> dict[str, list[Source]]:
        prompts = self.named(column_names.PROMPT)
        # `user` is often an id, and verl keeps the bare question next to the prompt that it built from it.
        prompts = [one for one in prompts if column_names.plain(one.label) != "user"] or prompts
        prompts = [one for one in prompts if is_messages(self._first_value(one))] or prompts
        instructions = self.named(("instruction",))
        if instructions and self.named(column_names.INPUT) and self.named(("output",)) and len(prompts) == 2:
            prompts = instructions if self.named(("prompt",)) else prompts
        contents = [one for one in self.named(column_names.CONTENTS) if is_messages(self._first_value(one))]
        # A `dialogue` may be a text to summarise, and `turns` a count.
        conversations = [one for one in self.named(column_names.MESSAGES) if not self._is_no_conversation(one)]
        # A canonical row has its `answer`, and carries the columns that agreed with it.
        if self.answer and prompts and is_messages(self._first_value(prompts[0])):
            answers = self.cells(self.answer[0])
            self._gold = [] if all(all(map(agree, answers, self.cells(one))) for one in self._gold) else self._gold
        found = {
            "messages": conversations or self._nested(column_names.MESSAGES[:1], under=column_names.INPUT) or contents,
            "prompt": prompts or self.named(column_names.INPUT),
            "completion": self.named(column_names.COMPLETION),
            "answer": self._gold or self.answer,
            "chosen": self.named(column_names.CHOSEN),
            "rejected": self.named(column_names.REJECTED),
            "text": self.named(column_names.TEXT),
        }
        if not found["answer"] and not found["completion"]:
            found["answer"] = self._nested(column_names.ANSWER[:1])
            if not (found["answer"] or self.solution or found["chosen"]) and found["prompt"] and not found["messages"]:
                found["answer"] = self.answer = self.named(column_names.LAST_RESORT_ANSWER)
                found["answer"] = self.answer = self.answer or self._first_answer()
        if "prompt" in self.mapped:
            found["messages"] = []
        if "text" in self.mapped:
            found = {part: [] for part in found}
        found |= {part: [source] for part, source in self.mapped.items()}
        if not any(found[part] for part in ("messages", "chosen", "rejected")) and "text" not in self.mapped:
            found |= self._text_and_label(found)
        if self.images.have_any and not found["messages"] and "text" not in self.mapped:
            found |= self._about_the_image(found)
        if not found["chosen"]:
            # ms-swift's pairs: the row's own reply is the chosen one.
            rejected = [*found["rejected"], *self.named(column_names.REJECTED_MESSAGES)]
            if rejected := [one for one in rejected if one in self.mapped.values() or not self._holds_flags(one)]:
                found["rejected"], found["chosen"] = rejected, found["completion"] or found["messages"]
        return found

    def _first_answer(self) -> list[Source]:
        """SQuAD's first answer, or the right one of the choices."""
        if self.named(("answers",)):
            paths: list[Source] = [
                *_FIRST_ANSWER,
                *([Column("answers.0")] if self.named(column_names.CONTEXT) else []),
            ]
            return [path for path in paths if any(type(cell) is str for cell in self.cells(path))][:1]
        return self.named(column_names.PICK) if choice_keys(self.free_keys) else []

    def _text_and_label(self, found: dict[str, list[Source]]) -> dict[str, list[Source]]:
        """A text to classify, where the row has no prompt or no reply under a usual name."""
        replies = found["completion"] or found["answer"] or self.solution
        if (found["prompt"] and ("prompt" not in self.mapped or replies)) or self.named((*_SPEAKERS, "input_ids")):
            return {}
        prompts = found["prompt"] or self.named(column_names.TEXT) or self.named(column_names.LABELLED)
        if replies:
            is_label = "completion" in self.mapped or "answer" in self.mapped or replies == self.named(("target",))
            labels = replies if is_label and not found["prompt"] else []
        elif self.options.answers == "optional" and found["prompt"]:
            labels = []
        else:
            labels = self.named(column_names.LABEL[:2]) or self.named(column_names.LABEL) or self._categories(prompts)
        if len(prompts) != 1 or not any(
            one in self.mapped.values() or not all(map(is_empty, self.cells(one))) for one in labels
        ):
            return {}
        # Any other text may be the reply, or more of the prompt.
        taken = [source.label for source in (*prompts, *labels)]
        others = [key for key in self.free_keys if key not in taken and not column_names.is_metadata(key)]
        if found["prompt"] and any(is_prose(record[key]) for key in others for record in self.records[:20]):
            return {}
        self._is_labelled = not replies or labels == self.answer
        if not replies:
            self.answer = labels
        return {"prompt": prompts} | ({} if replies else {"answer": labels})

    def _about_the_image(self, found: dict[str, list[Source]]) -> dict[str, list[Source]]:
        """With no prompt the image is one, and its label or its caption is the reply."""
        if (found["prompt"] and "prompt" not in self.mapped) or any(
            is_messages(value := self._first_value(one)) and type(value) is list and value[1:]
            for one in found["chosen"]
        ):
            return {}
        # As The Cauldron and FineVision have their exchanges.
        if exchanges := [one for one in self.named(("texts",)) if "assistant" in str(self._first_value(one))]:
            return {"messages": exchanges}
        parts = {"prompt": found["prompt"] or [self.images.as_prompt()], "text": []}
        if found["completion"] or found["answer"] or found["chosen"] or self.solution:
            return parts
        labels = self.named(column_names.LABEL[:2]) or self.named(column_names.LABEL) or self._categories([])
        captions = self.named(column_names.CAPTION)
        if labels and not captions:
            self._is_labelled, self.answer = True, labels
            return parts | {"answer": labels}
        return parts | {"completion": [] if labels else captions}

    def _categories(self, prompts: list[Source]) -> list[Source]:
        if any(is_document(self.cells(prompt)) for prompt in prompts) or self.named(("url", "title")):
            return self.named(column_names.CLASS)
        return self.named(column_names.CLASS + column_names.CATEGORY)

    def _choices(self, layout: Layout) -> Choices | None:
        if not (keys := choice_keys(self.free_keys)):
            return None
        reply = next((layout.parts[part] for part in ("completion", "answer", "chosen") if part in layout.parts), None)
        # A few rows may not show how the answers count, and the file's other rows then do.
        if layout.choices and layout.choices.first is not None:
            return Choices(keys, layout.choices.first)
        return find_choices(keys, self.records, reply.getter(self.records[0]) if isinstance(reply, Column) else None)

    def _check_shared_prompts(self, layout: Layout) -> None:
        """Where many pairs share no opening, those that do share it by chance, so none has a real prompt."""
        lacking = 0
        for pair in zip(self.cells(layout.parts["chosen"]), self.cells(layout.parts["rejected"]), strict=True):
            if all(type(side) is str and not is_blank(side) and not split_transcript(side) for side in pair):
                try:
                    split_shared_text(*pair)
                except RowError:
                    lacking += 1
        if 3 * lacking > len(self.records):
            doubt = "The pairs have no prompt: no column is one, and a shared opening word or two is not one."
            raise ShapeError(f"{doubt} {self.ask('prompt')}")

    def _classify(self) -> tuple[str | None, list[Method]]:
        found = self.found
        opening = found["messages"] or found["prompt"]
        if found["chosen"] and found["rejected"]:
            has_reply = (opening and found["completion"]) or found["chosen"] is found["messages"]
            return "preference", ["dpo", "sft"] if has_reply else ["dpo"]
        if self._is_labelled:
            return "classification", ["sft", "grpo"]
        if not opening:
            others = any(found[part] for part in MAIN_PARTS[:-1]) or self.named(_NOT_PLAIN_TEXT)
            return ("text", ["sft"]) if found["text"] and ("text" in self.mapped or not others) else (None, [])
        has_reply = bool(found["completion"] or self.solution or self.has_replies())
        if "completion" in self.mapped and "answer" not in self.mapped:
            return "prompt_completion", ["sft", "grpo"] if found["answer"] else ["sft"]
        if found["answer"] and found["answer"] is not self.answer:
            return "prompt_answer", ["grpo", "sft"] if has_reply else ["grpo"]
        prompt = column_names.plain(opening[0].label)
        if found["answer"] and not found["completion"] and not self.has_replies():
            if self.solution or prompt in ("problem", "prompt") or found["messages"]:
                return "prompt_answer", ["grpo", "sft"]
            return "question_answer", ["sft", "grpo"]
        methods: list[Method] = ["sft", "grpo"] if found["answer"] or self.solution else ["sft"]
        if found["messages"]:
            first = self._first_value(opening[0])
            first = first[0] if isinstance(first, list) and first else first
            return "sharegpt" if isinstance(first, dict) and column_names.find("from", first) else "chat", methods
        if not has_reply:
            return "prompts", []
        if prompt == "instruction":
            return "dolly" if self.named(("response",)) and self.named(column_names.CONTEXT) else "alpaca", methods
        return "prompt_completion" if found["completion"] else "question_answer", methods

    def ask(self, parts: str) -> str:
        keys = self.keys
        if not keys:
            return 'The rows are empty. Give each its text, such as {"prompt": "…", "completion": "…"}.'
        used = [source.label for part in MAIN_PARTS[:-1] for source in self.found[part]]
        free = [key for key in self.free_keys if key not in used]
        advice = suggest_mapping(parts.split(", "), self.records, [] if self.named(_SPEAKERS) else free)
        found = "The table has no header, so its columns are" if keys[:1] == ["column1"] else "The columns are"
        if keys[0] == "column1" or len(keys) == 1:
            advice += " If the file is plain text, set `sample_by` to line."
        return f"{found} {quote_all(keys)}. {advice}"

    def one_each(self, candidates: dict[str, list[Source]]) -> dict[str, Source]:
        for part, sources in candidates.items():
            for other in sources[1:]:
                if not all(map(agree, self.cells(sources[0]), self.cells(other))):
                    raise ShapeError(ambiguity(part, sources))
                self._twins.append((part, sources[0], other))
        return {part: sources[0] for part, sources in candidates.items() if sources}

    def named(self, aliases: tuple[str, ...]) -> list[Source]:
        keys = [key for key in self.free_keys if column_names.plain(key) in aliases]
        # Files that were merged from several have columns that hold nothing.
        keys = [key for key in keys if any(record[key] not in (None, "") for record in self.records)] or keys
        return [Column(key) for key in sorted(keys, key=lambda key: aliases.index(column_names.plain(key)))]

    def _nested(self, aliases: tuple[str, ...], under: tuple[str, ...] | None = None) -> list[Source]:
        """Looks inside objects, but not inside those that are a prompt or a reply."""
        paths: dict[str, None] = {}
        for key in self.free_keys:
            if column_names.plain(key) in under if under else column_names.plain(key) not in column_names.KNOWN:
                for record in self.records[:20]:
                    paths |= dict.fromkeys(_paths(key, record[key]))
        return [
            Column(path) for path in paths if "." in path and column_names.plain(path.rpartition(".")[2]) in aliases
        ]

    def cells(self, source: Source) -> list[Any]:
        get = source.getter(self.records[0]) if isinstance(source, Column) else lambda record: None
        return list(map(get, self.records))

    def _is_no_conversation(self, source: Source) -> bool:
        cells = [cell for cell in self.cells(source) if not is_blank(cell)]
        is_usual = column_names.plain(source.label) in column_names.MESSAGES[:2] or not cells
        return not is_usual and not any(
            isinstance(cell, dict | list) or str(cell).lstrip()[0] in "[{" for cell in cells
        )

    def _holds_flags(self, source: Source) -> bool:
        """A bare `rejected` may say that the row was, and is then no reply."""
        is_bare = column_names.plain(source.label) == "rejected"
        return all(is_empty(cell) or (is_bare and flag(cell) is not None) for cell in self.cells(source))

    def _holds_settings(self, source: Source) -> bool:
        cells = [cell for cell in self.cells(source) if not is_empty(cell)]
        return any(type(cell) is not str for cell in cells) or bool(cells and all(map(_SETTING.fullmatch, cells)))

    def _first_value(self, source: Source) -> Any:
        return source.getter(self.records[0])(self.records[0]) if isinstance(source, Column) else None


def mapped_parts(options: ReadOptions) -> dict[str, Source]:
    columns: dict[str, Source] = {part: Column(path) for part, path in options.columns if path}
    return columns | {part: Template(f"{part} template", text) for part, text in options.templates if text}


def is_document(cells: list[Any]) -> bool:
    """Whether texts are mostly too long to be ones that people label."""
    return 2 * sum(len(cell) > _DOCUMENT_CHARACTERS for cell in cells if type(cell) is str) > len(cells)


def agree(one: Any, other: Any) -> bool:
    """`42`, `"42"`, `42.0` and `["42"]` say the same."""
    if one == other:
        return True
    first, second = ([text.strip() for text in texts(value)] for value in (one, other))
    if first == second or None in (number(one), number(other)):
        return first == second
    return Decimal(first[0]) == Decimal(second[0])


def ambiguity(part: str, sources: Sequence[Source]) -> str:
    part = {"context": "input"}.get(part, part)
    return (
        f"The reading is ambiguous: each of {quote_all(source.label for source in sources)} could be the {part}. "
        f"Choose one with a column mapping, such as {part}={sources[0].label[:30]}, or `ignore` the other."
    )


def _is_taken(key: str, record: dict[str, Any], mapped: dict[str, Source]) -> bool:
    """A column that the user mapped to one part is not a candidate for another."""
    return any(column.locate(record) == (key, []) for source in mapped.values() for column in source.columns)


def _paths(path: str, value: Any, depth: int = 3) -> list[str]:
    if isinstance(value, str) and value.startswith("{") and len(value) < 100_000:
        with suppress(ValueError, RowError):
            value = embedded(value)
    if not isinstance(value, dict) or not depth:
        return [path]
    return [path, *(inner for key, item in value.items() for inner in _paths(f"{path}.{key}", item, depth - 1))]
