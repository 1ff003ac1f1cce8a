"""A canonical row of any method as a question: what a model is asked, and what its reply is scored against."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tuneyard.common.schema import Message
from tuneyard.data.chat.tool_calls import ToolCall
from tuneyard.data.evaluation.tasks import MATH, Task, if_telling, is_numeric, task_of
from tuneyard.data.generation import Prompt, with_system
from tuneyard.data.rendering.chat_template import Messages, image_parts, texts_of
from tuneyard.data.rendering.replies import is_trained
from tuneyard.data.rendering.rows import episode_hash, episode_seed, prompt_hash, prompt_hashes
from tuneyard.data.step_plan import Identity
from tuneyard.rewards.judge.questions import CONVERSATION
from tuneyard.rewards.reply import Reply
from tuneyard.spec.rewards import Reward, judges_in, plays_episodes

_SHOWN_OF_A_TEXT = 1000
_CHARACTERS_A_TOKEN = 4


class Question(Message):
    line: int
    prompt: str
    """The last user message, for a person to read."""
    images: list[str] = []
    reference: str | None
    row: dict[str, Any]
    """What the rewards read."""
    group: int
    """Equal for rows with the same prompt, which count as one in an interval."""
    characters: int = 0
    """Of the text that the loss is on."""


class AnswerKey(Message):
    task: Task | None
    """None where the loss is the score."""
    questions: list[Question]
    """One for each prompt of the generation."""


@dataclass(frozen=True)
class Example:
    line: int
    row: dict[str, Any]
    """As SFT's or GRPO's."""

    @classmethod
    def of(cls, line: int, row: dict[str, Any], replies: Sequence[str]) -> Self | None:
        """`replies` are the keys of the method's given replies, the good one first. None if that one is bad."""
        if not replies:
            return cls(line, row)
        if row.get("label") is False:
            return None
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row["prompt"]]
        return cls(line, _settings(row) | {"messages": prompt + row[replies[0]]})

    @property
    def has_a_bare_answer(self) -> bool:
        """It has an answer to check, and no reply."""
        return "prompt" in self.row

    def exchange(self, *, prefer_calls: bool) -> tuple[Messages, Reply | None]:
        """The last reply with what leads to it, or the last that calls a tool. Plain text has neither."""
        if self.has_a_bare_answer:
            return self.row["prompt"], Reply(self.row["answer"]) if "answer" in self.row else None
        if "messages" not in self.row:
            return [], None
        turns, last = self.row["messages"], self._last(prefer_calls)
        calls = (ToolCall(call["function"]["name"], call["function"]["arguments"]) for call in _calls(turns[last]))
        return turns[:last], Reply(turns[last].get("content") or "", calls=tuple(map(ToolCall.as_text, calls)))

    def whole_reply(self, *, prefer_calls: bool) -> str:
        """About as long as that reply is when a model writes it, with its reasoning and its calls."""
        if self.has_a_bare_answer:
            return str(self.row.get("answer", ""))
        turn = self.row["messages"][self._last(prefer_calls)]
        return "".join([turn.get("reasoning_content") or "", turn.get("content") or "", *map(json.dumps, _calls(turn))])

    @property
    def telling_reply(self) -> Reply:
        reply = self.exchange(prefer_calls=True)[1] or Reply("")
        longest = max(map(len, self._trained_texts()), default=0)
        return if_telling(reply, len(reply.text) / _CHARACTERS_A_TOKEN, longest / _CHARACTERS_A_TOKEN)

    def hashes(self, system_prompts: Sequence[str | None], identity: Identity = "prompt") -> set[int]:
        """Under which a model may have been trained on its prompt: as it is, and with each of these in front."""
        if identity != "prompt":
            return {self._group(identity)}
        asked = self.exchange(prefer_calls=False)[0]
        variants = [{"prompt": with_system(asked, text)} for text in {None, *system_prompts}] if asked else []
        return {prompt_hashes(row)[1] for row in (self.row, *variants)}

    def as_question(self, task: Task | None, identity: Identity = "prompt") -> tuple[Prompt, Question]:
        asked, reply = self.exchange(prefer_calls=bool(task and task.asks_for_calls))
        said = ["\n".join(texts_of(turn)) for turn in asked if turn["role"] == "user"]
        text = said[-1] if said else self.row.get("text", "")[:_SHOWN_OF_A_TEXT]
        answer = task.answer(reply) if task and reply else None
        if self.has_a_bare_answer:
            row = self.row | ({"answer": answer} if task and task.kind != "rewards" and reply else {})
            reference = row.get("answer")
        else:
            row = {"prompt": [{"role": "user", "content": text}], "answer": answer} if task else {}
            reference = reply and (answer if task and (task.labels or reply.calls) else reply.text)
        prompt = Prompt(
            asked=_settings(self.row) | {"prompt": asked} if asked else None, given=None if task else self.row
        )
        if task and plays_episodes(task.rewards):
            prompt.asked, prompt.task_seed = self.row, episode_seed(self.row, self.line)
        elif task and judges_in(task.rewards):
            row = row | {CONVERSATION: asked}
        question = Question(line=self.line, prompt=text, reference=reference, row=row, group=self._group(identity))
        question.images = list(dict.fromkeys(part["image"] for part in image_parts(asked)))
        question.characters = 0 if task else max(1, sum(map(len, self._trained_texts())))
        return prompt, question

    def _group(self, identity: Identity) -> int:
        return self.line if identity == "line" else (episode_hash if identity == "row" else prompt_hash)(self.row)

    def _last(self, prefer_calls: bool) -> int:
        turns = self.row["messages"]
        trained = [index for index in range(1, len(turns)) if is_trained(turns[index])]
        return ([index for index in trained if prefer_calls and _calls(turns[index])] or trained)[-1]

    def _trained_texts(self) -> list[str]:
        if "messages" not in self.row:
            return [] if self.has_a_bare_answer else [self.row["text"]]
        return [turn.get("content") or "" for turn in self.row["messages"] if is_trained(turn)]


def task_for(examples: Sequence[Example], metrics: list[Reward] | None, *, is_preferred: bool) -> Task | None:
    """By the rules of a job's verdict. None where the loss is the score."""
    references = [example.telling_reply for example in examples]
    if not any(example.has_a_bare_answer for example in examples):
        # A preferred reply is not the only right one.
        return None if metrics == [] or (is_preferred and not metrics) else task_of(references, metrics)
    if metrics:
        return Task("rewards", metrics)
    # GRPO's default reward is `math`, which finds the answer at the end of a worked reply.
    found = task_of(references)
    return found if found and not is_numeric(found.labels) else MATH


def _settings(row: dict[str, Any]) -> dict[str, Any]:
    return {key: row[key] for key in ("tools", "chat_template_kwargs") if key in row}


def _calls(turn: dict[str, Any]) -> list[dict[str, Any]]:
    return turn.get("tool_calls") or []
