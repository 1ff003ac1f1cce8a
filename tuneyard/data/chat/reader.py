"""Reads a reply token by token into its reasoning, its answer and its tool calls.

Text is held back for as long as it could be half a character, or the start of a tag or of a stop text. So the pieces
add up to the same message however the tokens were grouped on their way here.
"""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tuneyard.data.chat.reply_format import ReplyFormat
from tuneyard.data.chat.tool_calls import ToolCall
from tuneyard.data.chat_template import Tools
from tuneyard.data.replies import END_THINK, THINK

Finish = Literal["stop", "length", "tool_calls"]


@dataclass
class Piece:
    reasoning: str = ""
    answer: str = ""
    positions: list[int] = field(default_factory=list)
    """Of the tokens that spell the answer, counted from the reply's first."""
    calls: list[ToolCall] = field(default_factory=list)
    finish: Finish | None = None


class _Span(NamedTuple):
    position: int
    start: int
    end: int
    """In characters of the whole reply. A token that completes no character ends where it starts."""


class _Cut:
    """Lets text through up to the first of some markers."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self.held = ""
        self.found = False

    def feed(self, text: str) -> str:
        self.held += text
        if self.found:
            return ""
        hits = [index for marker in self._markers if (index := self.held.find(marker)) >= 0]
        self.found = bool(hits)
        begun = (index for index in range(len(self.held)) if self._may_begin(self.held[index:]))
        end = min(hits) if hits else next(begun, len(self.held))
        passed, self.held = self.held[:end], self.held[end:]
        return passed

    def _may_begin(self, text: str) -> bool:
        return any(marker.startswith(text) for marker in self._markers)


def _with_newlines(tag: str) -> list[str]:
    return [tag, f"\n{tag}", f"\n\n{tag}"]


class ReplyReader:
    def __init__(
        self, form: ReplyFormat, prompt: list[int], stop_texts: Sequence[str] = (), tools: Tools = None
    ) -> None:
        """Stop texts end the answer, and are not looked for in reasoning. Calls are read only if there are `tools`."""
        self._form, self._tools = form, tools
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._part = "reasoning" if form.opens_reasoning(prompt) else "opening"
        self._opening = ""
        self._thought = _Cut(_with_newlines(END_THINK))
        self._has_thought = False
        self._stop = _Cut(stop_texts)
        self._call = _Cut(_with_newlines(form.calls.opening) if tools and form.calls else [])
        self._closing = ""
        self._spans: deque[_Span] = deque()
        self._characters = self._answer_start = self._answer_length = 0
        self._piece = Piece()
        self.token_count = 0
        """Up to and including the one that ended the reply."""
        self.finish: Finish | None = None

    def read(self, tokens: Iterable[int], ended: Literal["stop", "length"] | None = None) -> Piece:
        """What these further tokens add. After the piece that has a `finish`, every one is empty."""
        for token in tokens:
            if self.finish:
                break
            self._read_token(token)
        if ended and not self.finish:
            self._end(ended)
        piece, self._piece = self._piece, Piece()
        while self._spans and self._answer_length and self._spans[0].start < self._answer_start + self._answer_length:
            position, start, end = self._spans.popleft()
            if start >= self._answer_start or end > self._answer_start:
                piece.positions.append(position)
        return piece

    def _read_token(self, token: int) -> None:
        self.token_count += 1
        if token in self._form.stop_token_ids:
            self._end("stop")
        elif spelled := self._form.shown(token):
            text = self._decoder.decode(spelled)
            self._spans.append(_Span(self.token_count - 1, self._characters, self._characters + len(text)))
            self._read_text(text)
            if self._stop.found:
                self._end("stop")

    def _read_text(self, text: str, *, is_last: bool = False) -> None:
        self._characters += len(text)
        if self._part == "opening":
            text = self._read_opening(text, is_last)
        if self._part == "reasoning":
            text = self._read_reasoning(text)
        if self._part == "gap" and (text := text.lstrip()):
            self._start_answer(text)
        if self._part == "answer":
            self._add_answer(self._call.feed(self._stop.feed(text)))

    def _read_opening(self, text: str, is_last: bool) -> str:
        self._opening += text
        bare, opening = self._opening.lstrip(), self._form.opening
        if self._form.has_reasoning and bare.startswith(THINK):
            self._part = "reasoning"
            return bare.removeprefix(THINK)
        is_undecided = opening.startswith(self._opening) or (self._form.has_reasoning and THINK.startswith(bare))
        if is_undecided and not is_last:
            return ""
        text = self._opening.removeprefix(opening)
        self._start_answer(text)
        return text

    def _read_reasoning(self, text: str) -> str:
        thought = self._thought.feed(text)
        thought = thought if self._has_thought else thought.lstrip()
        self._has_thought = self._has_thought or bool(thought)
        self._piece.reasoning += thought
        if not self._thought.found:
            return ""
        self._part = "gap"
        return self._thought.held.partition(END_THINK)[2]

    def _start_answer(self, text: str) -> None:
        self._part, self._answer_start = "answer", self._characters - len(text)

    def _add_answer(self, text: str) -> None:
        """Holds back what may be the template's own, such as a space in front of the stop token."""
        text = self._closing + text
        end = next(index for index in range(len(text) + 1) if self._form.closing.startswith(text[index:]))
        self._closing = text[end:]
        self._piece.answer += text[:end]
        self._answer_length += end

    def _end(self, reason: Finish) -> None:
        if not self._stop.found:
            self._read_text(self._decoder.decode(b"", final=True), is_last=True)
        if self._part == "reasoning" and self._has_thought:
            self._piece.reasoning += self._thought.held
        if self._stop.found:
            reason = "stop"
        else:
            self._add_answer(self._call.feed(self._stop.held))
        if self._form.calls and self._call.found:
            self._piece.calls = self._form.calls.read(self._call.held, self._tools)
        if self._piece.calls:
            reason = "tool_calls" if reason == "stop" else reason
        else:
            self._add_answer(self._call.held)
        if reason == "length" or self._stop.found or self._closing != self._form.closing:
            self._piece.answer += self._closing
            self._answer_length += len(self._closing)
        self.finish = self._piece.finish = reason
