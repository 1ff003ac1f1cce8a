"""What a model is trained to write around a reply, found by rendering marked ones as training would."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from tuneyard.data.chat.spelling import Speller
from tuneyard.data.chat.tool_calls import FORMATS, CallFormat, CallLayout, ToolCall
from tuneyard.data.rendering.chat_template import Tools
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.reasoning import END_THINK, THINK
from tuneyard.data.rendering.render import Renderer

_MARK = "Zq7mark"
_CALL = ToolCall(CallLayout.NAME, {"key": _MARK})
_ARGUMENTS = re.compile(rf'\{{\s*"key":\s*"{_MARK}"\s*\}}')
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Looks", "parameters": _PARAMETERS}}]
# Some tokenizers count these among their control tokens, but data and rewards use them as text.
_TAGS = f"{THINK}{END_THINK}<answer></answer>"
_FIRST_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]]")
# Enough to show whether the template has opened or closed the reasoning itself.
_PROMPT_END_TOKENS = 32


class ReplyFormat:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._speller = Speller(renderer.tokenizer)
        self.stop_token_ids = frozenset(renderer.stop_token_ids)
        self.reasoning = renderer.reasoning

        plain = self._trained({"content": _MARK})
        before, _, self.closing = plain.partition(_MARK)
        self.opening = self._after_reasoning(before)
        called = self._called(1)
        calls = self._calls_in(called)
        self.calls = next((each for each in self._call_formats(calls) if self._reads_back(each, calls)), None)

        written = "".join([_TAGS, self.reasoning.opening, self.reasoning.closing, plain, called])
        marks = {token for token in renderer.special_token_ids if self._text([token]) in written}
        self._hidden = renderer.special_token_ids - marks | self.stop_token_ids

    @cached_property
    def call_layout(self) -> CallLayout | None:
        """None where the template does not write a call's arguments as JSON."""
        parts = _ARGUMENTS.split(self._calls_in(self._called(1)))
        if self.calls is None or len(parts) != 2 or _CALL.name not in parts[0] or _CALL.name in parts[1]:
            return None
        try:
            two = _ARGUMENTS.split(self._calls_in(self._called(2)))
        except UnusableRowError:
            two = []
        return CallLayout(parts[0], parts[1], between=two[1] if len(two) == 3 else None)

    def spell(self, token: int) -> bytes:
        return self._speller.spell(token)

    def shown(self, token: int) -> bytes:
        """Control tokens are no part of a reply's text, but for those that mark its parts."""
        return b"" if token in self._hidden else self.spell(token)

    def decode(self, tokens: Sequence[int]) -> str:
        """The same as joining `shown` for each token, but in one call."""
        return self._text([token for token in tokens if token not in self._hidden])

    def state_after(self, prompt: Sequence[int]) -> str | None:
        return self.reasoning.state_after(self._text(self._renderer.in_vocabulary(prompt[-_PROMPT_END_TOKENS:])))

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self._renderer.tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False))

    def _trained(self, reply: dict[str, Any], tools: Tools = None) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", **reply}]
        (rendered,) = self._renderer.tokenize([self._renderer.draft({"messages": messages, "tools": tools}, "sft")])
        tokens = [token for sequence in rendered.sequences for token in sequence.tokens[sequence.trained].tolist()]
        return b"".join(map(self.spell, tokens[:-1])).decode(errors="replace")

    def _called(self, times: int) -> str:
        return self._trained({"tool_calls": [{"type": "function", "function": _CALL._asdict()}] * times}, _TOOLS)

    def _calls_in(self, reply: str) -> str:
        return self._after_reasoning(reply).strip().removeprefix(self.opening.strip()).removesuffix(self.closing)

    def _after_reasoning(self, text: str) -> str:
        """Some templates write an empty block in front of every reply."""
        return text if self.reasoning.closing_ends_any_turn else text.rpartition(self.reasoning.closing.strip())[2]

    def _call_formats(self, calls: str) -> Iterator[CallFormat]:
        """The publisher's own comes first, where the tokenizer has one."""
        published: Any = getattr(self._renderer.tokenizer, "response_template", None)
        for key in ("fields", "tool_calls"):
            published = published.get(key) if isinstance(published, dict) else None
        if isinstance(published, dict) and not self.opening.strip() and (tag := _FIRST_TAG.match(calls)):
            yield CallFormat(tag[0], published)
        yield from FORMATS

    def _reads_back(self, candidate: CallFormat, calls: str) -> bool:
        # Where an answer has a mark in front of it, a call is known by the lack of that mark.
        is_found = calls.startswith(candidate.opening) or bool(self.opening.strip())
        return is_found and candidate.read(calls, _TOOLS) == ([_CALL], "")


@lru_cache(maxsize=4)
def reply_format(renderer: Renderer) -> ReplyFormat:
    return ReplyFormat(renderer)
