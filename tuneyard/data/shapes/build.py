"""Reads a record's parts as messages. Each method's builder in `methods` makes its canonical row of them."""

from collections.abc import Callable
from typing import Any

from tuneyard.data.files.json_values import carried, check_nesting, kind_of
from tuneyard.data.reading.problems import Kind, LeftOutError, QuestionError, RowError, quote
from tuneyard.data.shapes import column_names
from tuneyard.data.shapes.column_names import plain
from tuneyard.data.shapes.content import Notes, as_text, is_blank
from tuneyard.data.shapes.detect import Layout, Shape
from tuneyard.data.shapes.loss_masks import read_label
from tuneyard.data.shapes.messages import TAGS_KEPT, Turn, is_messages, join_replies, read_history, read_messages
from tuneyard.data.shapes.options import read_template_options
from tuneyard.data.shapes.pairs import split_shared_text, split_shared_turns, split_transcript
from tuneyard.data.shapes.parts import is_parts, read_parts
from tuneyard.data.shapes.tags import untag
from tuneyard.data.shapes.tools import ToolLists, read_tools
from tuneyard.data.step_plan import Rows
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.methods import METHODS

Fields = dict[str, Any]

_UNANSWERED = "The question has no answer. Write the reply that it should get, or skip such rows."
_UNTAGGED_NOTE = (
    None,
    "Tools and calls in <tools> and <tool_call> tags were read, and are written in the model's own form.",
)


class RowBuilder:
    """For records that have the same keys as `record`. Adds to `notes` as it goes."""

    def __init__(self, layout: Layout, record: Fields, notes: Notes, tool_lists: ToolLists) -> None:
        self._tool_lists = tool_lists
        self._ignore = ignore = layout.ignored
        self._layout, self._notes = layout, notes
        self._get = {part: source.getter(record) for part, source in layout.parts.items()}
        self._label = {part: source.label for part, source in layout.parts.items()}
        self._additions = [part for part in ("input", "context") if part in layout.parts]
        self._has_preamble = "system" in layout.parts or "history" in layout.parts
        self._whole_conversation = self._get["messages"] if layout.parts.keys() - {"tools"} == {"messages"} else None
        self._choices = layout.choices
        places = [column.locate(record) for source in layout.parts.values() for column in source.columns]
        whole = {place[0] for place in places if place and (not place[1] or plain(place[0]) == "input")}
        options = column_names.TEMPLATE_OPTIONS + column_names.TEMPLATE_OPTION if "text" not in layout.parts else ()
        self._option_keys = [key for key in record if plain(key) in options and plain(key) not in ignore]
        self._others = [key for key in record if key not in whole and key not in self._option_keys]
        used = {place[0] for place in places if place} | {*(layout.choices.keys if layout.choices else ())}
        used |= {other.label for _, _, other in layout.twins}
        self.unseen = self.unused = [key for key in self._others if key not in used and plain(key) not in ignore]
        """The columns that the model does not see, and those of them that the rewards do not see either."""
        self._carried: list[tuple[str, str]] = []
        self._carry_columns()
        self._main = self._plain_text if "text" in layout.parts else self.row
        if "label" in layout.parts and not METHODS[layout.method].has_labels:
            self._main = self._row_if_good
        bare = not (
            self._others or self._carried or self._option_keys or "tools" in layout.parts or layout.keeps_original
        )
        self.build: Callable[[Fields], Fields] = self._main if bare else self._with_other_columns

    @classmethod
    def main_layout(cls, shape: Shape) -> Layout:
        """The columns that hold this method's parts. Raises ShapeError where one is missing."""
        raise NotImplementedError

    @classmethod
    def comes_first(cls, shape: Shape) -> bool:
        """Whether the records were plainly made for this method, though their shape is another method's."""
        return False

    @classmethod
    def objection(cls, rows: Rows) -> str | None:
        """Why rows that are each usable would together teach nothing. The preflight refuses the job with it."""
        return None

    @classmethod
    def why_no_verdict(cls, rows: Rows) -> str | None:
        """Why held-out rows with enough different prompts would still give none."""
        return None

    def row(self, record: Fields) -> Fields:
        raise NotImplementedError

    def _carry_columns(self) -> None:
        """A method whose rows keep the file's other columns moves them from `_others` to `_carried`."""

    def _with_other_columns(self, record: Fields) -> Fields:
        original = {ORIGINAL: carried(record)} if self._layout.keeps_original else None
        row = self._main(record)
        if "tools" in self._get and "tools" not in row and (tools := self._tool_lists.read(self._get["tools"](record))):
            row["tools"] = tools
        if self._option_keys and (options := read_template_options(record, self._option_keys)):
            row["chat_template_kwargs"] = options
        for name, key in self._carried:
            value = record[key]
            row[name] = value if type(value) is str else carried(value, sort=True)
        for key in self._others:
            if type(record[key]) is not str:
                check_nesting(record[key], 2)
        return row | original if original else row

    def _row_if_good(self, record: Fields) -> Fields:
        if not read_label(self._label["label"], self._get["label"](record)):
            raise LeftOutError("The row is labelled bad, so it is left out. KTO learns from such rows too.")
        return self.row(record)

    def _plain_text(self, record: Fields) -> Fields:
        value = self._get["text"](record)
        if isinstance(value, dict | list):
            raise RowError(Kind.WRONG_TYPE, f"{quote(self._label['text'])} is {kind_of(value)}. Give plain text.")
        return {"text": self._text("text", value)}

    def _untagged(self, conversations: list[list[Turn]], record: Fields) -> tuple[list[list[Turn]], Fields] | None:
        """Returns the conversations with real calls in place of tagged ones, and their tools. None if none has tags."""
        if TAGS_KEPT not in self._notes and "<tools>" not in conversations[0][0]["content"]:
            return None
        tools = read_tools(self._get["tools"](record)) if "tools" in self._get else []
        read = [one for turns in conversations if (one := untag(turns, tools))]
        if len(read) < len(conversations) or [turns for turns, _ in read] == conversations:
            return None
        self._notes[:] = [*(note for note in self._notes if note != TAGS_KEPT), _UNTAGGED_NOTE]
        return [join_replies(turns) for turns, _ in read], {"tools": read[0][1]} if read[0][1] else {}

    def _pair(self, record: Fields) -> tuple[list[Turn], list[Turn], list[Turn]]:
        values = [self._get["chosen"](record), self._get["rejected"](record)]
        has_prompt = "prompt" in self._get or "messages" in self._get
        if not has_prompt and all(type(value) is str and not is_blank(value) for value in values):
            if all(transcripts := [split_transcript(value) for value in values]):
                values = transcripts
            else:
                start, *values = split_shared_text(*values)
                values = [[{"role": "user", "content": start}, {"role": "assistant", "content": end}] for end in values]
                self._notes.append(
                    (None, "There is no prompt column, so the words both replies start with are the prompt.")
                )
        chosen, rejected = self._reply("chosen", values[0]), self._reply("rejected", values[1])
        if not has_prompt and chosen[0]["role"] != "assistant" == rejected[0]["role"]:
            # As ms-swift has it: the rejected reply stands in for the conversation's last one.
            rejected = [*map(dict, chosen[:-1]), *rejected]
        if has_prompt and chosen[0]["role"] == "assistant":
            prompt = self._opening(record)
        else:
            prompt, chosen, rejected = split_shared_turns(chosen, rejected)
            if has_prompt and prompt[-1] not in (given := self._opening(record)) and given[0] not in prompt:
                self._notes.append((None, "The replies hold whole conversations, so the prompt column is not used."))
            prompt = self._after_preamble(prompt, record)
        for part, turns in (("chosen", chosen), ("rejected", rejected)):
            if turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
                message = f"After the prompt that both share, the {part} side must start and end with the assistant."
                raise RowError(Kind.ROLE, f"{message} Give both sides the same prompt, and a reply each.")
        return prompt, chosen, rejected

    def _opening(self, record: Fields) -> list[Turn]:
        """The conversation, or the prompt as one, with the system text and history before it."""
        if "messages" in self._get:
            turns = read_messages(self._get["messages"](record), self._label["messages"], self._notes, self._ignore)
        else:
            value = self._get["prompt"](record)
            if type(value) is not str or self._additions or not value or value.isspace():
                turns = self._prompt(value, record)
            else:
                turns = [{"role": "user", "content": value}]
            if self._choices:
                turns[-1]["content"] = self._choices.added_to(turns[-1]["content"], record)
        return self._after_preamble(turns, record) if self._has_preamble else turns

    def _prompt(self, value: Any, record: Fields) -> list[Turn]:
        if type(value) is not str:
            if is_parts(value) and not is_messages(value):
                value = read_parts(value, "prompt", quote(self._label["prompt"]), self._notes).text
            elif isinstance(value, dict | list):
                for part in self._additions:
                    if not is_blank(self._get[part](record)):
                        message = f"{quote(self._label[part])} cannot be added to a prompt that is a conversation."
                        raise RowError(Kind.WRONG_TYPE, f"{message} Map the prompt to leave it out.")
                return self._messages("prompt", value)
            value = as_text(value, "", self._notes)
        for part in self._additions:
            addition = self._get[part](record)
            if type(addition) is not str:
                addition = as_text(addition, quote(self._label[part]), self._notes)
            if addition and not addition.isspace():
                value = f"{value}\n\n{addition}" if value and not value.isspace() else addition
        return [{"role": "user", "content": value if value and not value.isspace() else self._text("prompt", value)}]

    def _after_preamble(self, turns: list[Turn], record: Fields) -> list[Turn]:
        if "history" in self._get:
            turns = (
                read_history(self._get["history"](record), self._label["history"], self._notes, self._ignore) + turns
            )
        if "system" in self._get and not is_blank(value := self._get["system"](record)) and value != []:
            system = self._system(value)
            if turns[0]["role"] != "system":
                return [{"role": "system", "content": system}, *turns]
            if system.strip() not in turns[0]["content"]:
                label = self._label["system"]
                if "system" in self._layout.mapped:
                    self._notes.append((None, "Where a conversation has its own system message, that one is used."))
                else:
                    raise QuestionError(
                        f"The conversation has a system message, and {quote(label)} holds another.", label
                    )
        return turns

    def _system(self, value: Any) -> str:
        if type(value) is dict:
            value = value.get("parts") or (value["content"] if is_messages(value) and "content" in value else value)
        if type(value) is not str and is_parts(value):
            value = read_parts(value, "system", quote(self._label["system"]), self._notes).text
        return self._text("system", value)

    def _reply(self, part: str, value: Any) -> list[Turn]:
        if type(value) is not str:
            if is_messages(value):
                return self._messages(part, value)
            # Outside a message, a list of {"text": …} is more likely the JSON to learn, such as spans to extract.
            if is_parts(value, bare_text=False):
                return self._messages(part, {"role": "assistant", "content": value})
        elif value.rstrip()[-1:] not in ">":
            return [{"role": "assistant", "content": value}]
        elif "</tool_call>" in value:
            self._notes.append(TAGS_KEPT)
        return [{"role": "assistant", "content": self._text(part, value)}]

    def _messages(self, part: str, value: Any) -> list[Turn]:
        return read_messages(value, self._label[part], self._notes, self._ignore)

    def _text(self, part: str, value: Any) -> str:
        if type(value) is not str:
            value = as_text(value, quote(self._label[part]), self._notes)
        if not value or value.isspace():
            if self._label[part].startswith("answers."):
                raise RowError(Kind.MISSING, _UNANSWERED)
            raise RowError(Kind.MISSING, f"{quote(self._label[part])} is empty. Fill it in, or remove the row.")
        return value


def require_user(turns: list[Turn]) -> None:
    for turn in turns:
        if turn["role"] == "user":
            return
    raise RowError(Kind.MISSING, "The conversation has no user message to reply to. Add one.")
