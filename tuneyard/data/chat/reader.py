"""The one parser of replies, for chat and for rewards: tokens into reasoning, an answer and tool calls.

Text is held back for as long as it could be half a character, or the start of a tag or of a stop text. So the pieces
add up to the same message however the tokens were grouped on their way here.
"""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tuneyard.data.chat.reply_format import ReplyFormat
from tuneyard.data.chat.tool_calls import CallFormat, ToolCall
from tuneyard.data.rendering.chat_template import Tools
from tuneyard.data.rendering.reasoning import END_THINK, THINK
from tuneyard.rewards.reply import Reply

Finish = Literal["stop", "length", "tool_calls"]

# A message of gpt-oss may name a format or a tool between its channel and its text.
_CHANNEL = "<|channel|>"
_HEADER = re.compile(r"<\|channel\|>(?P<channel>\w*).{0,100}?(?:(?P<end><\|message\|>)|\Z)")


@dataclass
class Piece:
    reasoning: str = ""
    answer: str = ""
    positions: list[int] = field(default_factory=list)
    """The positions of the tokens that spell the answer, counted from the reply's first."""
    calls: list[ToolCall] = field(default_factory=list)
    finish: Finish | None = None


class _Span(NamedTuple):
    position: int
    start: int
    end: int
    """An offset in the whole reply's characters. A token that completes no character ends where it starts."""


class Cut:
    """Lets text through up to the first of some markers."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._longest = max(map(len, self._markers), default=0)
        self.held = ""
        self.found = False

    def feed(self, text: str) -> str:
        self.held += text
        if self.found:
            return ""
        hits = [index for marker in self._markers if (index := self.held.find(marker)) >= 0]
        self.found = bool(hits)
        near_end = range(max(0, len(self.held) - self._longest), len(self.held))
        begun = (index for index in near_end if self._may_begin(self.held[index:]))
        end = min(hits) if hits else next(begun, len(self.held))
        passed, self.held = self.held[:end], self.held[end:]
        return passed

    def _may_begin(self, text: str) -> bool:
        return any(marker.startswith(text) for marker in self._markers)


def _with_newlines(tag: str) -> list[str]:
    return [tag, f"\n{tag}", f"\n\n{tag}"]


class ReplyReader:
    def __init__(
        self,
        form: ReplyFormat,
        prompt: Sequence[int],
        stop_texts: Sequence[str] = (),
        tools: Tools = None,
        calls: CallFormat | None = None,
    ) -> None:
        """Stop texts end the answer, and are not looked for in reasoning. Calls are read only if there are `tools`.

        `calls` is for a reply that is forced into another format than the model's own.
        """
        self._form, self._tools, self._calls = form, tools, calls or form.calls
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._state = form.state_after(prompt)
        self._part = "reasoning" if self._state == "open" else "opening"
        self._opening = ""
        self._thought = Cut(_with_newlines(form.reasoning.closing.strip()))
        self._has_thought = self._has_closed = False
        self._stop = Cut(stop_texts)
        self._call = Cut(_with_newlines(self._calls.opening) if tools and self._calls else [])
        self._closing = ""
        self._spans: deque[_Span] = deque()
        self._characters = self._answer_start = self._answer_length = 0
        self._piece = Piece()
        self.token_count = 0
        """The tokens read, up to and including the one that ended the reply."""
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

    def for_rewards(self, tokens: Sequence[int]) -> Reply:
        """Reads a whole reply at once. Any model's reasoning is put between think tags, where rewards look for it."""
        raw, cut_off = self._form.decode(tokens), tokens[-1] not in self._form.stop_token_ids
        self._read_text(raw)
        piece = self.read([], "length" if cut_off else "stop")
        is_opened = self._state == "open" and self._form.reasoning.is_think_tags
        if not (self._has_closed or self._part == "reasoning"):
            thought = ""
        elif self._form.reasoning.is_think_tags:
            # As it was written, since a reward may check the white space.
            thought = raw[: self._answer_start] if self._part == "answer" else raw
        else:
            thought = THINK + piece.reasoning.replace(END_THINK, "") + END_THINK * (self._part == "answer")
        calls = self._call.held if piece.calls else ""
        return Reply(
            text=thought + piece.answer + calls,
            tokens=len(tokens),
            cut_off=cut_off,
            token_ids=tuple(tokens),
            prompt_end=THINK if is_opened else "",
            calls=tuple(map(ToolCall.as_text, piece.calls)),
            calls_opening=calls,
        )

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
        while self._part != "answer":
            part = self._part
            text = self._read_opening(text, is_last) if part == "opening" else self._read_reasoning(text)
            if self._part == part:
                return
        self._add_answer(self._call.feed(self._stop.feed(text)))

    def _read_opening(self, text: str, is_last: bool) -> str:
        """What comes before and after reasoning: white space, and the marks of the next part."""
        form = self._form
        self._opening += text
        bare, think, mark = self._opening.lstrip(), form.reasoning.opening.strip(), form.opening.strip()
        if form.reasoning.is_native and bare.startswith(think):
            self._part, self._opening = "reasoning", ""
            return bare.removeprefix(think)
        is_trimmed = mark or self._has_closed or self._state == "closed"
        text, opening = (bare, mark) if is_trimmed else (self._opening, form.opening)
        if not is_last and (opening.startswith(text) or (form.reasoning.is_native and think.startswith(bare))):
            return ""
        if mark.startswith(_CHANNEL) and (header := _HEADER.match(text)):
            if not header["end"] and not is_last:
                return ""
            if header["end"] and "to=" not in header[0]:
                # Only the final channel answers. Its template gives the model's commentary as reasoning too.
                rest = text[header.end() :]
                if header["channel"] != "final":
                    self._part, self._opening = "reasoning", ""
                    return rest
                text = mark + rest
        if mark and not text.startswith(mark) and self._tools and self._calls:
            self._call.found = True
        text = text.removeprefix(opening)
        self._start_answer(text)
        return text

    def _read_reasoning(self, text: str) -> str:
        thought = self._thought.feed(text)
        thought = thought if self._has_thought else thought.lstrip()
        self._has_thought = self._has_thought or bool(thought)
        self._piece.reasoning += thought
        if not self._thought.found:
            return ""
        rest = self._thought.held.partition(self._form.reasoning.closing.strip())[2]
        self._part, self._has_closed, self._thought.held, self._thought.found = "opening", True, "", False
        return rest

    def _start_answer(self, text: str) -> None:
        self._part, self._answer_start = "answer", self._characters - len(text)

    def _add_answer(self, text: str) -> None:
        """Holds back what may be the template's own, such as a space in front of the stop token."""
        text = self._closing + text
        near_end = range(max(0, len(text) - len(self._form.closing)), len(text) + 1)
        end = next(index for index in near_end if self._form.closing.startswith(text[index:]))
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
        text = self._call.held
        # A call that was cut off could look whole, and lack arguments.
        if self._calls and self._call.found and reason == "stop":
            self._piece.calls, beside = self._calls.read(text.removesuffix(self._form.closing), self._tools)
            text, reason = (beside, "tool_calls") if self._piece.calls else (text, reason)
        self._add_answer(text)
        if reason == "length" or self._stop.found or self._closing != self._form.closing:
            self._piece.answer += self._closing
            self._answer_length += len(self._closing)
        self.finish = self._piece.finish = reason
