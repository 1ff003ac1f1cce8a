"""What kind of task the training replies show, and so which rewards score it and what a fair prompt says."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.render import Renderer
from tuneyard.rewards.math.answers import marked_answer, stated_answer
from tuneyard.rewards.math.numbers import plain_number
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.structured import Path, fields_of, structure_in
from tuneyard.spec.rewards import JudgeReward, Reward, read_rewards, reward_names
from tuneyard.spec.verdict import WIN_RATE, TaskKind

INSPECTED_ROWS = 5000
"""Enough to find nearly every label."""
_THINKING_TOKENS = 1024
# Real data has a few stray rows.
_NEARLY_ALL = 0.95
# The other rows of tool data teach when to make no call.
_LEAST_CALLING = 0.2
_LONGEST_LABEL = 100
_MOST_LABEL_WORDS = 5
# A field with more words than this on average is prose, which no two writers would word alike.
_MOST_FIELD_WORDS = 8
_MOST_LABELS = 500
_MOST_LABELS_A_ROW = 0.6
# More different numbers than this are results, and not the ids of classes.
_MOST_NUMBERED_LABELS = 10
_MOST_NAMED_FIELDS = 40
_MOST_CHOICE_CHARACTERS = 4000
JUDGED_TOKENS = 1024
"""Room for a reply that a judge reads. It would mark down a wordier model for being cut off."""


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    rewards: list[Reward]
    """Their weighted sum is the task's metric."""
    instruction: str = ""
    least_tokens: int = 0
    """Room for a base model's reply, however short the expected ones are."""
    labels: dict[str, str] = field(default_factory=dict)
    """Each as it is first spelled, by its `label_key`."""
    prose: frozenset[str] = frozenset()
    """The JSON fields that are not scored."""
    pairwise_judge: JudgeReward | None = None
    """Compares the models' replies with each other, and `rewards` are then only shown."""

    @property
    def metric(self) -> str:
        if self.pairwise_judge:
            return WIN_RATE
        weighted = [name for name, one in zip(reward_names(self.rewards), self.rewards, strict=True) if one.weight]
        return weighted[0] if len(weighted) == 1 else "reward"

    def compared(self) -> "Task":
        """Where a judge alone decides, and its rubric leaves it to us to show the reply."""
        judge, *others = [reward for reward in self.rewards if reward.weight]
        if others or not isinstance(judge, JudgeReward) or judge.weight < 0 or judge.labels or judge.places_the_reply:
            return self
        shown: list[Reward] = [reward for reward in self.rewards if not reward.weight and reward.type != "formula"]
        return replace(self, rewards=shown, pairwise_judge=judge)

    @property
    def asks_for_calls(self) -> bool:
        return any(reward.type == "tool_calls" for reward in self.rewards)

    def answer(self, reference: Reply) -> str:
        """What the rewards find as `row.answer`."""
        if self.asks_for_calls:
            return json.dumps([{"name": name, "arguments": json.loads(given)} for name, given in reference.calls])
        text = reference.content.strip()
        if self.kind == "json":
            return self._without_prose(text)
        return self.labels.get(label_key(text), text) if self.kind == "labels" else text

    def as_scored(self, reply: Reply) -> Reply:
        if self.kind == "labels":
            return Reply(self.label_in(reply) or "")
        return Reply(self._without_prose(reply.final)) if self.kind == "json" else reply

    def label_in(self, reply: Reply) -> str | None:
        """The reply, or its first line, must be a label. It may have a lead-in such as "Category:" or "It is"."""
        lines = (reply.final, reply.final.partition("\n")[0]) if self.kind == "labels" else ()
        texts = (text for line in lines for text in (line, line.rpartition(":")[2], line.rpartition(" is ")[2]))
        return next((self.labels[key] for key in map(label_key, texts) if key in self.labels), None)

    def _without_prose(self, text: str) -> str:
        def kept(value: Any, path: Path) -> Any:
            def has_more(item: Any, step: str | int) -> bool:
                return any(_name((*path, step, *rest)) not in self.prose for rest in fields_of(item))

            if isinstance(value, dict):
                return {key: kept(item, (*path, key)) for key, item in value.items() if has_more(item, key)}
            return [kept(item, (*path, 0)) for item in value] if isinstance(value, list) else value

        return text if (value := structure_in(text)) is None else json.dumps(kept(value, ()), ensure_ascii=False)

    def knowing(self, references: Sequence[Reply]) -> "Task":
        """With the labels that no training row has. The prompt still lists only the others."""
        return replace(self, labels=_labels(references) | self.labels) if self.kind == "labels" else self


MATH = Task(
    "math",
    read_rewards([{"type": "math", "name": "accuracy"}]),
    "Solve the problem, and end with the final answer.",
    256,
)


def reply_tokens(renderer: Renderer, prompt: Sequence[int], longest_expected: int, least: int) -> int:
    """The room for a reply. `prompt` is any one of them, and shows whether the model will reason first."""
    form = reply_format(renderer)
    may_think = form.reasoning.is_native and form.state_after(prompt) != "closed"
    return max(2 * longest_expected, least + _THINKING_TOKENS * may_think)


def label_key(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").split()).strip(" .*`\"'“”")


def if_telling(reply: Reply, tokens: float, longest: float) -> Reply:
    """Empty where the row's longest reply has far more tokens, as where a conversation ends with "You're welcome"."""
    return Reply("") if not reply.calls and longest > 4 * tokens + 32 else reply


def task_of(references: Sequence[Reply], metrics: list[Reward] | None = None) -> Task | None:
    """None for free text, unless the user has given `metrics` for it."""
    found = _tools(references) or _json(references) or _labelling(references) or _math(references)
    if metrics:
        return replace(found, kind="rewards", rewards=metrics) if found else Task("rewards", metrics)
    return found


def _is_usual(flags: Sequence[Any]) -> bool:
    return bool(flags) and sum(map(bool, flags)) >= _NEARLY_ALL * len(flags)


def _tools(references: Sequence[Reply]) -> Task | None:
    if sum(bool(reply.calls) for reply in references) < max(1, _LEAST_CALLING * len(references)):
        return None
    rewards = read_rewards(
        [
            {"type": "tool_calls", "name": "accuracy"},
            {"type": "tool_calls", "name": "name_accuracy", "arguments": False, "weight": 0},
        ]
    )
    return Task("tools", rewards, "Where one of the tools can serve a request, reply by calling it.", 128)


def _json(references: Sequence[Reply]) -> Task | None:
    values = [structure_in(reply.content) for reply in references]
    if not _is_usual([value is not None for value in values]):
        return None
    fields: dict[str, Counter[str]] = defaultdict(Counter)
    for path, text in (item for value in values if value is not None for item in fields_of(value).items()):
        fields[_name(path)][json.dumps(json.loads(text), ensure_ascii=False)] += 1
    prose = frozenset(name for name, seen in fields.items() if _is_prose(seen))
    if prose == fields.keys():
        return None
    rewards = read_rewards(
        [
            {"type": "json_fields", "name": "field_accuracy"},
            {"type": "exact_match", "name": "whole_accuracy", "input": "{{ reply.json }}", "weight": 0},
            {"type": "json_schema", "name": "valid_json", "schema": {"type": ["object", "array"]}}
            | {"code_fence": True, "weight": 0},
        ]
    )
    return Task("json", rewards, _describe_fields(fields), 32, prose=prose)


def _name(path: Path) -> str:
    return "".join("[]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _is_prose(seen: Counter[str]) -> bool:
    values = (json.loads(text) for text in seen)
    texts = [item for value in values for item in (value if isinstance(value, list) else [value]) if type(item) is str]
    return bool(texts) and fmean(map(_words, texts)) > _MOST_FIELD_WORDS


def _words(text: str) -> float:
    """By length, where a script has no spaces."""
    return max(len(text.split()), sum(letter >= "\u0e00" for letter in text) / 2)


def _describe_fields(values: dict[str, Counter[str]]) -> str:
    lines = ["Reply with JSON and nothing else. Its fields are:"]
    for name, seen in sorted(values.items(), key=lambda item: -item[1].total())[:_MOST_NAMED_FIELDS]:
        most = _MOST_LABELS if all(text.startswith('"') for text in seen) else _MOST_NUMBERED_LABELS
        repeats = len(seen) <= min(most, _MOST_LABELS_A_ROW * seen.total())
        is_choice = repeats and sum(map(len, seen)) <= _MOST_CHOICE_CHARACTERS
        lines.append(f"- {name or 'a list'}" + (f": one of {', '.join(sorted(seen))}" if is_choice else ""))
    return "\n".join(lines)


def _is_short(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_LABEL and "\n" not in text


def _labels(references: Sequence[Reply]) -> dict[str, str]:
    texts = (reply.content.strip() for reply in reversed(references))
    return {label_key(text): text for text in texts if _is_short(text)}


def is_numeric(labels: dict[str, str]) -> bool:
    return _is_usual([plain_number(label) is not None or marked_answer(label) for label in labels.values()])


def _labelling(references: Sequence[Reply]) -> Task | None:
    labels = _labels(references)
    most = min(_MOST_NUMBERED_LABELS if is_numeric(labels) else _MOST_LABELS, _MOST_LABELS_A_ROW * len(references))
    if not 2 <= len(labels) <= most or not _is_usual([_is_short(reply.content.strip()) for reply in references]):
        return None
    # Sentences that repeat are stock phrases, and another wording of one is not wrong.
    if median(map(_words, labels.values())) > _MOST_LABEL_WORDS:
        return None
    rewards = read_rewards([{"type": "exact_match", "name": "accuracy", "input": "{{ reply.text }}"}])
    listed = ("\n" if any("," in label for label in labels.values()) else ", ").join(sorted(labels.values()))
    return Task("labels", rewards, f"Reply with one of these labels and nothing else:\n{listed}", 16, labels)


def _math(references: Sequence[Reply]) -> Task | None:
    def has_a_result(text: str) -> bool:
        stated = stated_answer(text)
        return bool(marked_answer(text) or plain_number(text) is not None or (stated and re.search(r"\d", stated)))

    return MATH if _is_usual([has_a_result(reply.final) for reply in references]) else None
