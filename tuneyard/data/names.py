"""The names that people give to columns, and finding a column whatever its case and spacing."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns")
# Gemini's name for the conversation, which other files give to plain text.
CONTENTS = ("contents",)
PROMPT = ("instruction", "prompt", "question", "problem", "query", "user", "human", "user_message", "user_prompt")
# These go after the prompt. With no other prompt, `input` is the prompt.
INPUT = ("input", "inputs", "input_text")
CONTEXT = ("context", "passage")
COMPLETION = ("output", "outputs", "output_text", "completion", "response", "reply", "assistant", "targets")
SOLUTION = ("solution",)
# These can be a reply to learn or an answer to check.
ANSWER = ("answer", "target")
# These are the answer only where a row has no other reply or answer.
LAST_RESORT_ANSWER = ("label", "reference", "expected", "expected_output")
GOLD = (
    "gt_answer",
    "ground_truth",
    "groundtruth",
    "ground_truth_answer",
    "gold",
    "gold_answer",
    "golden_answer",
    "final_answer",
    "expected_answer",
    "reference_answer",
    "correct_answer",
)
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output", "preferred")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output", "non_preferred")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
HISTORY = ("history",)
TOOLS = ("tools", "functions")
TEXT = ("text",)

KNOWN = frozenset(
    MESSAGES + PROMPT + INPUT + CONTEXT + COMPLETION + SOLUTION + ANSWER + GOLD + CHOSEN + REJECTED + SYSTEM + TEXT
)

_REPEAT_NUMBER = re.compile(r" \(\d+\)$")
_SEPARATORS = re.compile(r"[\s_\-\ufeff\u200b]+")


def plain(name: str) -> str:
    """`Ground Truth ` and `ground_truth` are the same name. So are a table's `answer` and its `answer (2)`."""
    return _plain(name) if len(name) <= 200 else name


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    name = _REPEAT_NUMBER.sub("", unicodedata.normalize("NFKC", name))
    return _SEPARATORS.sub("_", name).strip("_").lower()


def find(name: str, keys: Iterable[str]) -> str | None:
    """The key that `name` means: itself if it is there, else the first that is spelt like it."""
    if name in keys:
        return name
    wanted = plain(name)
    return next((key for key in keys if plain(key) == wanted), None)
