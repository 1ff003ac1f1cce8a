"""SFT's rows: a conversation as `messages`, or plain `text`."""

from typing import Any

from tuneyard.data.reading.problems import Kind, QuestionError, RowError, quote
from tuneyard.data.shapes.build import Fields, RowBuilder, require_user
from tuneyard.data.shapes.cells import is_empty
from tuneyard.data.shapes.content import as_text
from tuneyard.data.shapes.detect import Layout, Shape, ShapeError
from tuneyard.data.shapes.messages import Turn, read_messages
from tuneyard.data.shapes.sources import Source
from tuneyard.spec.dataset import DataReport

_TRIMMED = "trimmed, since no reply to learn follows."
_NO_REPLY = (
    "The conversation has no assistant reply, so SFT has nothing to learn, and no answer for a GRPO reward to check. "
    "Add the reply, or an `answer` column."
)


class SftRows(RowBuilder):
    @classmethod
    def main_layout(cls, shape: Shape) -> Layout:
        found = shape.found
        if shape.name == "preference" and not (found["completion"] or shape.has_replies()):
            parts = {"chosen": found["chosen"], "rejected": found["rejected"]}
            return Layout("sft", shape.one_each(shape.opening() | parts))
        opening = shape.required_opening("completion")
        return Layout("sft", shape.one_each(opening | {"completion": _completion(shape, "prompt" in opening)}))

    def row(self, record: Fields) -> Fields:
        if get := self._whole_conversation:
            turns = read_messages(get(record), self._label["messages"], self._notes, self._ignore)
        elif "chosen" in self._get:
            prompt, chosen, _ = self._pair(record)
            self._notes.append((None, "SFT learns the chosen replies. The rejected ones are not used."))
            turns = prompt + chosen
        else:
            turns = self._opening(record)
            if "completion" in self._get:
                if len(turns) > 1 and "prompt" in self._get and "history" not in self._get:
                    self._leave_untrained(turns)
                turns += self._reply("completion", self._get["completion"](record))
        last = turns[-1]
        if last["role"] != "assistant" or "weight" in last:
            self._end_with_a_reply(turns)
        if len(turns) < 2 or (turns[0]["role"] != "user" and turns[1]["role"] != "user"):
            require_user(turns)
        if "reasoning" in self._get:
            self._add_reasoning(turns[-1], self._get["reasoning"](record))
        may_be_tagged = self._notes or (turns[0]["role"] == "system" and "<tools>" in turns[0]["content"])
        if may_be_tagged and (read := self._untagged([turns], record)):
            return {"messages": read[0][0]} | read[1]
        return {"messages": turns}

    def _add_reasoning(self, reply: Turn, value: Any) -> None:
        if type(value) is list and all(type(step) is str for step in value):
            value = "\n\n".join(value)
        label, text = self._label["reasoning"], as_text(value, "The reasoning", self._notes)
        if text.lstrip().startswith("<think>"):
            text = text.strip().removeprefix("<think>").removesuffix("</think>").strip()
        if is_empty(text) or (len(text) > 20 and text.strip() in reply["content"]):
            return
        if reply.setdefault("reasoning_content", text) != text or reply["content"].lstrip().startswith("<think>"):
            raise QuestionError(
                f"The reply has reasoning of its own, and {quote(label)} holds another. Keep one.", label
            )
        self._notes.append((None, f"The reply's reasoning is read from {quote(label)}."))

    def _leave_untrained(self, prompt: list[Turn]) -> None:
        for turn in prompt:
            if turn["role"] == "assistant":
                turn["weight"] = 0
                self._notes.append((None, "Replies inside a prompt get weight 0, so only the completion is learnt."))

    def _end_with_a_reply(self, turns: list[Turn]) -> None:
        replies = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        if not replies:
            raise RowError(Kind.NO_REPLY, _NO_REPLY)
        if all("weight" in turns[index] for index in replies):
            raise RowError(Kind.NO_REPLY, "Every reply has weight 0, so there is nothing to learn. Give one weight 1.")
        if trailing := turns[replies[-1] + 1 :]:
            what = f"{len(trailing)} turns were" if trailing[1:] else f"{trailing[0]['role']} turn was"
            self._notes.append((Kind.TRIMMED, f"The final {what} {_TRIMMED}"))
            del turns[replies[-1] + 1 :]


def has_trimmed_prompts(report: DataReport) -> bool:
    """Whether some conversations end with a turn that nothing has replied to."""
    return any(problem.message.endswith(_TRIMMED) for problem in report.problems)


def _completion(shape: Shape, by_prompt: bool) -> list[Source]:
    """The candidates for the reply's column. There are none where the conversations hold the replies."""
    if "completion" not in shape.mapped and not by_prompt and shape.has_replies():
        return []
    if completion := shape.found["completion"] or shape.solution or shape.answer:
        return completion
    if shape.has_replies():
        return []
    if gold := shape.found["answer"]:
        raise ShapeError(
            f"The rows have an answer to check in {quote(gold[0].label)}, but no assistant reply, so SFT has "
            "nothing to learn. Use GRPO, or map that column as the completion to learn the bare answers."
        )
    if by_prompt:
        raise ShapeError(f"There is no reply, so SFT has nothing to learn. {shape.ask('completion')}")
    return []
