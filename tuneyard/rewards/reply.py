"""A reply, and the parts of it that rewards look at."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuneyard.rewards.math.answers import answer_in, final_part
from tuneyard.spec.environment import Turn
from tuneyard.spec.rewards import is_deeper

# Far enough from Python's own limit that a value can be written out again, from any depth of calls.
_JSON_LEVELS = 200
_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.DOTALL | re.IGNORECASE)
_TAG = re.compile(r"(</?(?:think|answer)>)")


@dataclass(frozen=True)
class Episode:
    """What happened in an environment."""

    turns: tuple[Turn, ...] = ()
    replies: tuple["Reply", ...] = ()
    """The model's turns among those."""
    reward: float | None = None
    """None where the environment gives none."""
    attributes: str = "{}"
    """The instance's plain ones at the end, as JSON."""
    fault: str | None = None
    """Why it could not be played to its end. No reward then scores it."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int | None = None
    cut_off: bool = False
    token_ids: tuple[int, ...] = ()
    """As they were sampled. Empty for a reply that was typed."""
    prompt_end: str | None = None
    """The end of the rendered prompt, where it is known."""
    calls: tuple[tuple[str, str], ...] = ()
    """The tools that it calls: each one's name, and its arguments as JSON."""
    calls_opening: str = ""
    """What those start with in the text."""
    episode: Episode | None = None
    """Of which this is the last turn. The tokens are then those of all of the model's turns."""

    @property
    def whole(self) -> str:
        """The text, with the `<think>` in front that some chat templates write for the model."""
        if self.prompt_end is None:
            is_opened = "</think>" in self.text and "<think>" not in self.text
        else:
            is_opened = self.prompt_end.rstrip().endswith("<think>")
        return f"<think>{self.text}" if is_opened else self.text

    @property
    def content(self) -> str:
        """What follows the reasoning, as chat would return it."""
        if not self.whole.lstrip().startswith("<think>"):
            return self.text
        return self.whole.partition("</think>")[2].lstrip()

    @property
    def final(self) -> str:
        return final_part(self.whole)

    @property
    def answer(self) -> str:
        return answer_in(self.final)

    def reasons_then_answers(self, *, answer_tags: bool) -> bool:
        match [piece.strip() for piece in _TAG.split(self.whole)]:
            case ["", "<think>", reasoning, "</think>", "", "<answer>", answer, "</answer>", ""]:
                return bool(reasoning and answer)
            case ["", "<think>", reasoning, "</think>", answer]:
                return bool(reasoning and answer) and not answer_tags
        return False


def read_json(text: str, *, code_fence: bool) -> Any:
    """Raises `ValueError` for anything but strict JSON."""
    if code_fence and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1]
    with suppress(RecursionError):
        if not is_deeper(value := json.loads(text, parse_constant=_refuse), _JSON_LEVELS):
            return value
    raise ValueError("It is nested too deeply")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
