"""Finds the parts of a row by their usual names and the user's mapping. Asks where two columns could be meant."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuneyard.data import names
from tuneyard.data.problems import RowError, quote, quote_all
from tuneyard.data.shapes.messages import is_messages, read_messages
from tuneyard.data.shapes.sources import Column, Source, Template
from tuneyard.data.values import InexactNumberError, embedded
from tuneyard.spec.dataset import Method, ReadOptions

MAIN_PARTS = ("messages", "prompt", "completion", "answer", "chosen", "rejected", "text")
WITHOUT_ANSWERS = "For rewards that need no answer, set the read option `answers` to optional."

# Next to one of these, `text` is one side of an example and not a document.
_NOT_PLAIN_TEXT = ("label", "labels", "summary", "translation", "role", "from", "speaker")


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


class Shape:
    """What a group of records with the same keys looks like."""

    def __init__(self, records: list[dict[str, Any]], options: ReadOptions) -> None:
        self._records, self._options = records, options
        self.mapped = mapped_parts(options)
        self.keys = list(records[0])
        self._free_keys = [key for key in records[0] if not _is_taken(key, records[0], self.mapped)]
        self._gold = self._named(names.GOLD) or self._nested(names.GOLD)
        self._answer = self._named(names.ANSWER[:1]) or self._named(names.ANSWER)
        self._solution = self._named(names.SOLUTION)
        self._found = self._find_parts()
        self.name, self.methods = self._classify()

    def layout(self, method: Method) -> Layout:
        found = self._found
        if self.name == "text":
            if method != "sft":
                raise ShapeError(
                    f"Plain text has no prompts, so it suits only SFT. For {method.upper()}, map a prompt."
                )
            return Layout(method, self._one_each({"text": found["text"]}))
        # Where pairs come with both, `messages` is the chosen conversation, reply included.
        by_prompt = not found["messages"] or (method == "dpo" and found["prompt"] and self.has_replies())
        wanted = {"prompt": found["prompt"]} if by_prompt else {"messages": found["messages"]}
        if method == "dpo":
            if not (found["chosen"] and found["rejected"]):
                raise ShapeError(
                    f"DPO needs a chosen and a rejected reply in each row. {self._ask('chosen, rejected')}"
                )
            return Layout(method, self._one_each(wanted | {"chosen": found["chosen"], "rejected": found["rejected"]}))
        pairs_only = self.name == "preference" and not (found["completion"] or self.has_replies())
        if method == "sft" and pairs_only:
            return Layout(method, self._one_each(wanted | {"chosen": found["chosen"], "rejected": found["rejected"]}))
        if not any(wanted.values()):
            raise ShapeError(f"No column was recognised as the prompt. {self._ask('prompt, completion')}")
        if method == "sft":
            return Layout(method, self._one_each(wanted | {"completion": self._completion(by_prompt=bool(by_prompt))}))
        answer = found["answer"] or self._solution or found["completion"]
        needs_answer = self._options.answers != "optional"
        if needs_answer and not answer and by_prompt and not self.has_replies():
            raise ShapeError(f"There is no answer for a reward to check. {self._ask('answer')} {WITHOUT_ANSWERS}")
        keeps_original = bool(self._options.keep_original)
        # The rewards name the fields that they read, so there is no need to ask which of two is the answer.
        if keeps_original and not needs_answer and len(answer) > 1:
            answer = []
        parts = self._one_each(wanted | {"answer": answer})
        return Layout(method, parts, not found["answer"], needs_answer, keeps_original)

    def side_parts(self, layout: Layout) -> dict[str, Source]:
        """What adds to the main parts, where a row has it."""
        if "text" in layout.parts:
            return {}
        wanted = {"system": self._named(names.SYSTEM), "tools": self._named(names.TOOLS)}
        # OpenAI's pairs keep their tools next to their messages, in the rows that have any.
        if "messages" in layout.parts and layout.parts["messages"].label.lower() == "input.messages":
            wanted["tools"] = wanted["tools"] or [Column("input.tools")]
        if "prompt" in layout.parts:
            wanted["history"] = self._named(names.HISTORY)
            # A mapped prompt is exactly what the user asked for, unless it is just Alpaca's usual column.
            if "prompt" not in self.mapped or names.plain(self.mapped["prompt"].label) == "instruction":
                wanted["input"], wanted["context"] = self._named(names.INPUT), self._named(names.CONTEXT)
        taken = {names.plain(source.label) for source in layout.parts.values()}
        wanted = {part: [one for one in some if names.plain(one.label) not in taken] for part, some in wanted.items()}
        return self._one_each(
            wanted | {part: [self.mapped[part]] for part in ("system", "tools", "input") if part in self.mapped}
        )

    def has_replies(self) -> bool:
        """Whether the conversations end with the assistant's turn, in any of the records."""
        for source in self._found["messages"] or self._found["prompt"]:
            for value in map(source.getter(self._records[0]), self._records if isinstance(source, Column) else []):
                with suppress(RowError, InexactNumberError):
                    if read_messages(value, source.label, [])[-1]["role"] == "assistant":
                        return True
        return False

    def lacks_replies(self) -> bool:
        """Whether these are conversations with nothing to learn or to check."""
        return self.name in ("chat", "sharegpt") and not self._found["completion"] and not self.has_replies()

    def _find_parts(self) -> dict[str, list[Source]]:
        prompts = self._named(names.PROMPT)
        # `user` is often an id, and verl keeps the bare question next to the prompt that it built from it.
        prompts = [one for one in prompts if names.plain(one.label) != "user"] or prompts
        prompts = [one for one in prompts if is_messages(self._first_value(one))] or prompts
        instructions = self._named(("instruction",))
        if instructions and self._named(names.INPUT) and self._named(("output",)) and len(prompts) == 2:
            prompts = instructions if self._named(("prompt",)) else prompts
        contents = [one for one in self._named(names.CONTENTS) if is_messages(self._first_value(one))]
        found = {
            "messages": self._named(names.MESSAGES) or self._nested(names.MESSAGES[:1], under=names.INPUT) or contents,
            "prompt": prompts or self._named(names.INPUT),
            "completion": self._named(names.COMPLETION),
            "answer": self._gold or self._answer,
            "chosen": self._named(names.CHOSEN),
            "rejected": self._named(names.REJECTED),
            "text": self._named(names.TEXT),
        }
        if not found["answer"] and not found["completion"]:
            found["answer"] = self._nested(names.ANSWER[:1])
            if not (found["answer"] or self._solution or found["chosen"]) and found["prompt"] and not found["messages"]:
                found["answer"] = self._answer = self._named(names.LAST_RESORT_ANSWER)
        if "prompt" in self.mapped:
            found["messages"] = []
        if "text" in self.mapped:
            found = {part: [] for part in found}
        return found | {part: [source] for part, source in self.mapped.items()}

    def _classify(self) -> tuple[str | None, list[Method]]:
        found = self._found
        opening = found["messages"] or found["prompt"]
        if found["chosen"] and found["rejected"]:
            return "preference", ["dpo", "sft"] if opening and found["completion"] else ["dpo"]
        if not opening:
            others = any(found[part] for part in MAIN_PARTS[:-1]) or self._named(_NOT_PLAIN_TEXT)
            return ("text", ["sft"]) if found["text"] and ("text" in self.mapped or not others) else (None, [])
        has_reply = bool(found["completion"] or self._solution or self.has_replies())
        if "completion" in self.mapped and "answer" not in self.mapped:
            return "prompt_completion", ["sft", "grpo"] if found["answer"] else ["sft"]
        if found["answer"] and found["answer"] is not self._answer:
            return "prompt_answer", ["grpo", "sft"] if has_reply else ["grpo"]
        prompt = names.plain(opening[0].label)
        if found["answer"] and not found["completion"] and not self.has_replies():
            if self._solution or prompt in ("problem", "prompt") or found["messages"]:
                return "prompt_answer", ["grpo", "sft"]
            return "question_answer", ["sft", "grpo"]
        methods: list[Method] = ["sft", "grpo"] if found["answer"] or self._solution else ["sft"]
        if found["messages"]:
            first = self._first_value(opening[0])
            first = first[0] if isinstance(first, list) and first else first
            return "sharegpt" if isinstance(first, dict) and names.find("from", first) else "chat", methods
        if not has_reply:
            return "prompts", []
        if prompt == "instruction":
            return "dolly" if self._named(("response",)) and self._named(names.CONTEXT) else "alpaca", methods
        return "prompt_completion" if found["completion"] else "question_answer", methods

    def _completion(self, *, by_prompt: bool) -> list[Source]:
        if "completion" not in self.mapped and not by_prompt and self.has_replies():
            return []
        if completion := self._found["completion"] or self._solution or self._answer:
            return completion
        if gold := self._found["answer"]:
            if self.has_replies():
                return []
            raise ShapeError(
                f"The rows have an answer to check in {quote(gold[0].label)}, but no assistant reply, so SFT has "
                "nothing to learn. Use GRPO, or map that column as the completion to learn the bare answers."
            )
        if by_prompt and not self.has_replies():
            raise ShapeError(f"There is no reply, so SFT has nothing to learn. {self._ask('completion')}")
        return []

    def _ask(self, parts: str) -> str:
        keys = self.keys
        if not keys:
            return 'The rows are empty. Give each its text, such as {"prompt": "…", "completion": "…"}.'
        wanted = ["text"] if keys == ["column1"] else parts.split(", ")
        free = [key for key in keys if names.plain(key) not in names.KNOWN]
        example = ", ".join(f"{part}={key[:30]}" for part, key in zip(wanted, free, strict=False))
        found = "The table has no header, so its columns are" if keys[:1] == ["column1"] else "The columns are"
        such_as = f", such as {example}" if example else ""
        return f"{found} {quote_all(keys)}. Give a column mapping{such_as}, or a template."

    def _one_each(self, candidates: dict[str, list[Source]]) -> dict[str, Source]:
        for part, sources in candidates.items():
            getters = [source.getter(self._records[0]) for source in sources]
            if len(sources) > 1 and any(get(one) != getters[0](one) for one in self._records for get in getters[1:]):
                choices = quote_all(source.label for source in sources)
                raise ShapeError(
                    f"The reading is ambiguous: each of {choices} could be the {part}. "
                    f"Choose one with a column mapping, such as {part}={sources[0].label[:30]}, or remove the other."
                )
        return {part: sources[0] for part, sources in candidates.items() if sources}

    def _named(self, aliases: tuple[str, ...]) -> list[Source]:
        keys = [key for key in self._free_keys if names.plain(key) in aliases]
        # Files that were merged from several have columns that hold nothing.
        keys = [key for key in keys if any(record[key] not in (None, "") for record in self._records)] or keys
        return [Column(key) for key in sorted(keys, key=lambda key: aliases.index(names.plain(key)))]

    def _nested(self, aliases: tuple[str, ...], under: tuple[str, ...] | None = None) -> list[Source]:
        """Looks inside objects, but not inside those that are a prompt or a reply."""
        paths: dict[str, None] = {}
        for key in self._free_keys:
            if names.plain(key) in under if under else names.plain(key) not in names.KNOWN:
                for record in self._records[:20]:
                    paths |= dict.fromkeys(_paths(key, record[key]))
        return [Column(path) for path in paths if "." in path and names.plain(path.rpartition(".")[2]) in aliases]

    def _first_value(self, source: Source) -> Any:
        return source.getter(self._records[0])(self._records[0]) if isinstance(source, Column) else None


def mapped_parts(options: ReadOptions) -> dict[str, Source]:
    columns: dict[str, Source] = {part: Column(path) for part, path in options.columns if path}
    return columns | {part: Template(f"{part} template", text) for part, text in options.templates if text}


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
