"""One `Sample` while it is being drawn: its replies, and what has been sent of them."""

import math
import secrets
import time
from collections.abc import Callable
from functools import cached_property

from tuneyard.spec import interactive
from tuneyard.spec.interactive import Drawn, Outcome, Sample, Sampled, Sequence
from tuneyard.training.sampling.constraints import Matcher
from tuneyard.training.sampling.decoding import Reply
from tuneyard.training.sampling.model_tokens import ModelTokens

SECONDS_BETWEEN_DRAWN = 0.05
_TOKENS_WITHOUT_A_CONTEXT = 4096


class Drawing:
    def __init__(self, id: str, settings: Sample, base: ModelTokens, send: Callable[[interactive.Reply], None]) -> None:
        self._pictures = base.pictures_of(settings)
        base.input_ids([0 if token in self._pictures else token for token in settings.prompt], "The prompt")
        base.token_ids(settings.stop_tokens or [], "The list of stop tokens")
        base.token_ids(list(settings.logit_bias), "logit_bias")
        self.id, self.settings, self._send = id, settings, send
        self.prompt_logprobs: list[float | None] | None = None
        self.top_prompt_logprobs: list[list[tuple[int, float]]] = []
        self.is_over = False
        self._tokenizer = base.renderer.tokenizer.backend_tokenizer
        self._stop_texts = [text for text in settings.stop_texts if text]
        self._sent, self._sent_at = [0] * settings.count, -math.inf
        seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self.replies = [SampleReply(self, base, (seed, index)) for index in range(settings.count)]

    def ends_a_stop_text(self, tokens: list[int]) -> bool:
        if not self._stop_texts:
            return False
        # Decoded after the token before them, since some tokenizers drop a space at the very start.
        count = min(len(tokens), self._longest_stop_text)
        before = tokens[-count - 1 : -count] or self.settings.prompt[-1:]
        text = self._decode(before + tokens[-count:]).removeprefix(self._decode(before))
        return any(stop_text in text for stop_text in self._stop_texts)

    def report(self) -> None:
        if self.is_over:
            return
        if not any(reply.is_growing for reply in self.replies):
            self.finish()
        elif time.monotonic() - self._sent_at >= SECONDS_BETWEEN_DRAWN:
            self._stream()

    def finish(self) -> None:
        self._stream()
        sampled = Sampled(
            sequences=[reply.since(0) for reply in self.replies],
            prompt_logprobs=self.prompt_logprobs,
            top_prompt_logprobs=self.top_prompt_logprobs,
        )
        self.end(sampled)

    def end(self, outcome: Outcome) -> None:
        if not self.is_over:
            self.is_over = True
            self._send(interactive.Reply(id=self.id, outcome=outcome))

    def _stream(self) -> None:
        if not self.settings.streamed or (lengths := [len(reply.tokens) for reply in self.replies]) == self._sent:
            return
        sequences = [reply.since(sent) for reply, sent in zip(self.replies, self._sent, strict=True)]
        self._sent, self._sent_at = lengths, time.monotonic()
        self._send(interactive.Reply(id=self.id, outcome=Drawn(sequences=sequences)))

    @cached_property
    def _longest_stop_text(self) -> int:
        """An upper bound in tokens, since each token has at least one byte."""
        return max(len(text.encode()) for text in self._stop_texts)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


class SampleReply(Reply):
    def __init__(self, drawing: Drawing, base: ModelTokens, seed: tuple[int, int]) -> None:
        settings = drawing.settings
        max_tokens = settings.max_tokens or base.renderer.context_tokens or _TOKENS_WITHOUT_A_CONTEXT
        stop_tokens = base.renderer.stop_token_ids if settings.stop_tokens is None else settings.stop_tokens
        super().__init__(settings.prompt, max_tokens, base.context_tokens, stop_tokens, seed)
        self.drawing, self.seed = drawing, seed
        self.matcher = Matcher(base.grammar_vocabulary, settings.grammar) if settings.grammar else None
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []

    @property
    def is_growing(self) -> bool:
        return super().is_growing and not self.drawing.is_over

    def since(self, start: int) -> Sequence:
        return Sequence(
            tokens=self.tokens[start:],
            logprobs=self.logprobs[start:],
            top_logprobs=self.top_logprobs[start:],
            stop_reason=self.stop_reason,
        )

    def _has_stopped(self) -> bool:
        return super()._has_stopped() or self.drawing.ends_a_stop_text(self.tokens)
