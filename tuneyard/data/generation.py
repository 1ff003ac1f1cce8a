"""The prompts and the replies of a generation. The server checks the prompts with the code that workers render by."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import FiniteFloat

from tuneyard.common.schema import Message
from tuneyard.data.rendering.chat_template import Messages, Options, texts_of
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.data.rendering.rows import fit, length_limit
from tuneyard.rewards.reply import Reply
from tuneyard.spec.interactive import Sample
from tuneyard.spec.interactive import Sequence as DrawnSequence
from tuneyard.spec.methods import Method

OWN_SYSTEM = re.compile(r"\{\{\s*row\.system\s*\}\}")
"""In a system prompt, it stands for the row's own system message."""


class Prompt(Message):
    asked: dict[str, Any] | None = None
    """A canonical row with a `prompt`, to reply to."""
    given: dict[str, Any] | None = None
    """A canonical row with `messages` or `text`, whose loss is wanted."""
    sample: Sample | None = None
    """In place of both: tokens to draw after, with a `max_tokens`."""
    keeps_logprobs: bool = False
    task_seed: int = 0
    """For an environment."""


class Generated(Message):
    model: int
    """The answerer's place."""
    prompt: int
    """An index into the prompts."""
    reply: Reply | None = None
    loss: FiniteFloat | None = None
    """In nats, summed over the `loss_tokens`."""
    loss_tokens: int = 0
    sequences: list[DrawnSequence] = []
    """Of a `Prompt.sample`, unless it was refused."""
    refusal: str | None = None


class RenderedPrompt(NamedTuple):
    tokens: list[int]
    given: list[TokenSequence]
    problem: str | None
    """Why this model cannot take it."""


def render_prompts(
    renderer: Renderer, prompts: Sequence[Prompt], system_prompt: str | None, options: Options
) -> list[RenderedPrompt]:
    def render(row: dict[str, Any] | None, key: str, method: Method) -> tuple[list[TokenSequence], str | None]:
        if row is None:
            return [], None
        if system_prompt and key in row:
            row = row | {key: with_system(row[key], system_prompt)}
        limit = length_limit(None, renderer.context_tokens, method)
        [rendered] = renderer.tokenize([renderer.draft(row, method, limit, options)])
        pieces = fit(rendered, method, None, limit)
        if sequences := [sequence for piece in pieces for sequence in piece.sequences]:
            return sequences, None
        reason = pieces[0].findings[-1]
        if reason.kind == "too_long":
            return [], f"it is too long for the model's context ({reason.detail}). Shorten it."
        return [], reason.message().removeprefix("Left out: ")

    found = []
    for prompt in prompts:
        asked, problem = render(prompt.asked, "prompt", "grpo")
        given, other_problem = render(prompt.given, "messages", "sft")
        tokens = asked[0].tokens.tolist() if asked else prompt.sample.prompt if prompt.sample else []
        found.append(RenderedPrompt(tokens, given, problem or other_problem))
    return found


def with_system(messages: Messages, system_prompt: str | None) -> Messages:
    """In place of their own opening system message. None takes that away."""
    rest = messages[1:] if messages[0]["role"] == "system" else messages
    if system_prompt and OWN_SYSTEM.search(system_prompt):
        own = "" if rest is messages else "\n".join(texts_of(messages[0]))
        system_prompt = OWN_SYSTEM.sub(lambda _: own, system_prompt, count=1).strip()
    return [{"role": "system", "content": system_prompt}, *rest] if system_prompt else rest
