"""Turns an evaluation row into a prompt to answer, the reply that is expected, and text for a person to read."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count
from os.path import commonprefix
from typing import Self

from tuneyard.data.evaluation.references import Exchange, last_exchange
from tuneyard.data.rendering.chat_template import texts_of
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.image_ids import image_ids_in
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.reply import Reply
from tuneyard.spec.events import Sample
from tuneyard.training.loop.session import JobData

DOCUMENT_PROMPT_TOKENS = 64
MARK, REPLY_MARK = "Zq7MARK", "Zq8MARK"


@dataclass(frozen=True)
class EvalPrompt:
    tokens: list[int]
    text: str
    expected: str | None
    reference: Reply | None = None
    """The row's own reply, if it has a good one."""
    images: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, row: TokenRow, session: JobData, *, prefer_calls: bool = False) -> Self:
        prompt = cls._of(row, session, prefer_calls)
        if not (row.images and (format := session.renderer.images)):
            return prompt
        images = [row.images[id] for id in dict.fromkeys(image_ids_in(prompt.tokens))]
        return replace(prompt, text=format.removed_from(prompt.text).strip(), images=images)

    @classmethod
    def _of(cls, row: TokenRow, session: JobData, prefer_calls: bool) -> Self:
        if row.row and "prompt" in row.row:
            tokens = row.sequences[-1].tokens.tolist()
            said = ["\n".join(texts_of(message)) for message in row.row["prompt"] if message["role"] == "user"]
            return cls(tokens, said[-1] if said else session.decode(tokens), row.row.get("answer"))
        if exchange := _exchange(row, session, prefer_calls):
            tokens, reply = exchange
            text = Turns.of(session).last_user_text(tokens)
            text = session.decode(tokens).strip() if text is None else text
            is_good = session.held_out_metric.has_a_good_reply(row)
            return cls(tokens, text, reply.whole, reply) if is_good else cls(tokens, text, None)
        # Plain text has no prompt, so the models continue its beginning.
        tokens = row.sequences[-1].tokens.tolist()
        start = min(len(tokens) // 2, DOCUMENT_PROMPT_TOKENS)
        rest = tokens[start : start + session.spec.evaluation.sample_tokens]
        expected = Reply(session.decode(rest), token_ids=tuple(rest))
        return cls(tokens[:start], session.decode(tokens[:start]), expected.text, expected)

    def answered(self, base: str, tuned: str) -> Sample:
        return Sample(prompt=self.text, images=self.images, expected=self.expected, base=base, tuned=tuned)


def reference_of(row: TokenRow, session: JobData, *, prefer_calls: bool) -> Reply | None:
    """Quicker than `EvalPrompt.of`, and None for plain text."""
    exchange = _exchange(row, session, prefer_calls)
    return exchange[1] if exchange and session.held_out_metric.has_a_good_reply(row) else None


def _exchange(row: TokenRow, session: JobData, prefer_calls: bool) -> Exchange | None:
    """Of a pair, the chosen one."""
    sequences = row.sequences[:1] if session.spec.method_info.replies else row.sequences
    return last_exchange(sequences, session.renderer, prefer_calls=prefer_calls)


@dataclass(frozen=True)
class Turns:
    """What the template writes around the words of a conversation, which is stored as ids alone."""

    opening: str
    """In front of any user's words."""
    closing: str
    """After the last of them."""
    before_reply: str
    after_reply: str | None
    """Up to the next user's words."""
    renderer: Renderer
    image_opening: tuple[str, str] = "", ""
    """How a turn that starts with an image opens, and how it would with `opening`. SmolVLM leaves out a space."""

    @staticmethod
    def of(session: JobData) -> "Turns":
        return _turns(session.renderer, json.dumps(session.spec.training.template_options))

    def text_of(self, tokens: Sequence[int]) -> str:
        """In it, every user's turn has the `opening`."""
        return self.renderer.decode(tokens).replace(*self.image_opening)

    def tokens_of(self, text: str, image_ids: Sequence[int]) -> list[int]:
        tokens = self.renderer.encode(text.replace(self.image_opening[1], self.image_opening[0]))
        return self.renderer.with_image_ids(tokens, image_ids).tolist()

    def last_user_text(self, tokens: Sequence[int]) -> str | None:
        prompt = self.text_of(tokens)
        if not self.opening or self.opening not in prompt:
            return None
        turn = prompt.rpartition(self.opening)[2]
        if turn.endswith(self.closing):
            return turn.removesuffix(self.closing).strip()
        # A row may switch thinking on or off, which changes how its prompt ends.
        ending = commonprefix([self.closing, self.before_reply])  # noqa: RUF071
        return turn.rpartition(ending)[0].strip() if ending and ending in turn else None

    def exchange(self, user: str, reply: str) -> str | None:
        return None if self.after_reply is None else user + self.before_reply + reply + self.after_reply


@lru_cache(maxsize=4)
def _turns(renderer: Renderer, options: str) -> Turns:
    def write(*texts: str, roles: tuple[str, ...] = ("user", "assistant", "user")) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return str(renderer.tokenizer.decode(renderer.prompt(messages, None, json.loads(options))))

    def shared_end(first: str, second: str) -> str:
        return next(first[cut:] for cut in count() if second.endswith(first[cut:]))

    before_first, _, closing = write(MARK).partition(MARK)
    before_later, _, _ = write(MARK, REPLY_MARK, MARK).rpartition(MARK)
    opening = shared_end(before_first, before_later)
    # DeepSeek's marks for the start and the end of a text end alike, and neither follows a system message.
    with suppress(UnusableRowError):
        if opening not in (after_system := write(REPLY_MARK, MARK, roles=("system", "user")).partition(MARK)[0]):
            opening = shared_end(opening, after_system)
    before_reply, found, after_reply = before_later.partition(MARK)[2].partition(REPLY_MARK)
    turns = Turns(opening, closing, before_reply, after_reply if found else None, renderer)
    if (images := renderer.images) and images.size:
        part = {"type": "image", "image": "", "width": 1, "height": 1}
        bare = opening.rstrip(" ") + images.opening
        if bare in renderer.template.write([{"role": "user", "content": [part]}]):
            return replace(turns, image_opening=(bare, opening + images.opening))
    return turns
