"""What a model is trained to write around a reply, found by rendering marked ones as training would."""

from functools import lru_cache
from typing import Any

from tuneyard.data.chat.spelling import Speller
from tuneyard.data.chat.tool_calls import FORMATS, CallFormat, ToolCall
from tuneyard.data.chat_template import Tools
from tuneyard.data.render import Renderer
from tuneyard.data.replies import END_THINK, THINK

_MARK = "Zq7mark"
_CALL = ToolCall("look", {"key": _MARK})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _PARAMETERS}}]


class ReplyFormat:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._speller = Speller(renderer.tokenizer)
        self._tags = {THINK.encode(), END_THINK.encode(), b"</tool_call>"}
        self._tags |= {candidate.opening.encode() for candidate in FORMATS}
        self.stop_token_ids = frozenset(renderer.stop_token_ids)

        plain, _ = self._trained({"content": _MARK})
        before, _, self.closing = plain.partition(_MARK)
        self.opening = before.rpartition(END_THINK)[2]
        reasoned, findings = self._trained({"content": _MARK, "reasoning_content": "Why"})
        # Elsewhere the tags are part of the reply's text, as a GRPO format reward asks for them.
        self.has_reasoning = END_THINK in reasoned and "reasoning_as_text" not in findings
        called, _ = self._trained({"tool_calls": [{"type": "function", "function": _CALL._asdict()}]}, _TOOLS)
        self.calls: CallFormat | None = next((each for each in FORMATS if _reads_back(each, called)), None)

    def spell(self, token: int) -> bytes:
        return self._speller.spell(token)

    def shown(self, token: int) -> bytes:
        """Control tokens are no part of a reply's text, but for those that mark its reasoning and its calls."""
        spelled = self.spell(token)
        return b"" if token in self._renderer.special_token_ids and spelled not in self._tags else spelled

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return b"".join(map(self.spell, prompt[-16:])).rstrip().endswith(THINK.encode())

    def _trained(self, reply: dict[str, Any], tools: Tools = None) -> tuple[str, list[str]]:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", **reply}]
        (rendered,) = self._renderer.tokenize([self._renderer.draft({"messages": messages, "tools": tools}, "sft")])
        tokens = [token for sequence in rendered.sequences for token in sequence.tokens[sequence.trained].tolist()]
        return b"".join(map(self.shown, tokens)).decode(errors="replace"), [item.kind for item in rendered.findings]


def _reads_back(candidate: CallFormat, reply: str) -> bool:
    answer = reply.rpartition(END_THINK)[2].strip()
    return answer.startswith(candidate.opening) and candidate.read(answer, _TOOLS) == [_CALL]


@lru_cache(maxsize=4)
def reply_format(renderer: Renderer) -> ReplyFormat:
    return ReplyFormat(renderer)
