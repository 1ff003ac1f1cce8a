"""GRPO's rows: a `prompt`, its `answer`, and the file's other columns for the rewards to read."""

import re
from typing import Any

from tuneyard.data.reading.problems import Kind, RowError, quote
from tuneyard.data.shapes.build import Fields, RowBuilder, require_user
from tuneyard.data.shapes.column_names import plain
from tuneyard.data.shapes.content import as_text
from tuneyard.data.shapes.detect import Layout, Shape, ShapeError
from tuneyard.data.shapes.messages import is_messages
from tuneyard.rewards.math.answers import boxed_answer

_CANONICAL_KEYS = {"prompt", "answer", "tools", "messages", "text", "chosen", "rejected"}
_WITHOUT_ANSWERS = "For rewards that need no answer, set the read option `answers` to optional."
_NO_ANSWER = f"The row has no answer for a reward to check. Add an `answer`, or remove the row. {_WITHOUT_ANSWERS}"
_MARKER_NOTE = None, "Where an answer is a worked solution that ends in `#### …`, only what follows the #### is kept."
_BOXED_NOTE = None, "Where an answer is a worked solution, only what is in its last \\boxed{…} is kept."
# Not 1,200, where the comma parts thousands.
_DECIMAL_COMMA = re.compile(r"\s*-?\d+(?:[.\s]\d{3})*,(?:\d{1,2}|\d{4,})\s*")


class GrpoRows(RowBuilder):
    @classmethod
    def main_layout(cls, shape: Shape) -> Layout:
        opening = shape.required_opening("answer")
        answer = shape.found["answer"] or shape.solution or shape.found["completion"]
        needs_answer = shape.options.answers != "optional" and shape.name != "code"
        if needs_answer and not answer and "prompt" in opening and not shape.has_replies():
            raise ShapeError(f"There is no answer for a reward to check. {shape.ask('answer')} {_WITHOUT_ANSWERS}")
        keeps_original = bool(shape.options.keep_original)
        # The rewards name the fields that they read, so there is no need to ask which of two is the answer.
        if keeps_original and not needs_answer and len(answer) > 1:
            answer = []
        parts = shape.one_each(opening | {"answer": answer})
        return Layout("grpo", parts, not shape.found["answer"], needs_answer, keeps_original)

    def _carry_columns(self) -> None:
        left_out = _CANONICAL_KEYS | self._ignore
        # Sorted and in lower case, so that the row is the same however the file was saved.
        by_name = {key.strip().lower(): key for key in self._others if plain(key) not in left_out}
        self._carried = sorted(by_name.items())
        self._others = [key for key in self._others if key not in by_name.values()]
        self.unused = [key for key in self.unseen if key in self._others and not self._layout.keeps_original]

    def row(self, record: Fields) -> Fields:
        turns = self._opening(record)
        if turns[0]["role"] != "user":
            require_user(turns)
        reply = None
        while turns[-1]["role"] == "assistant":
            reply = reply or turns[-1]["content"]
            turns.pop()
            self._notes.append(
                (None, "GRPO writes its own replies, so a conversation's final one is not in the prompt.")
            )
        value = self._get["answer"](record) if "answer" in self._get else reply
        if answer := self._answer(value):
            return {"prompt": turns, "answer": answer}
        if self._layout.needs_answer:
            raise RowError(Kind.NO_ANSWER, _NO_ANSWER)
        return {"prompt": turns}

    def _answer(self, value: Any) -> str | None:
        if type(value) is not str:
            if is_messages(value):
                value = self._messages("answer", value)[-1]["content"]
            elif type(value) is list and len(value) <= 1:
                value = value[0] if value else None
            value = as_text(value, "The answer", self._notes)
        if (final := _after_marker(value)) is not None:
            self._notes.append(_MARKER_NOTE)
        elif self._layout.worked_answer and (final := boxed_answer(value)) is not None:
            self._notes.append(_BOXED_NOTE)
        else:
            final = value
        if "," in final and _DECIMAL_COMMA.fullmatch(final):
            message = f"The math reward reads the answer {quote(final)} as two numbers. Write a decimal with a point."
            self._notes.append((Kind.DECIMAL_COMMA, message))
        return None if final.isspace() else final


def _after_marker(text: str) -> str | None:
    """GSM8K's way: the last line ends with `#### 42`."""
    _, marker, answer = text.rpartition("####")
    answer = answer.strip()
    return answer if marker and "\n" not in answer else None
