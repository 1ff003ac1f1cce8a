"""Generates replies for GRPO, for verdicts and for generation."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tuneyard.common.errors import UserError
from tuneyard.data.memory import SAMPLING_BATCH
from tuneyard.spec.interactive import Outcome, Refused, Sample
from tuneyard.training.checkpoints.weights import evaluating
from tuneyard.training.engines.base import Engine
from tuneyard.training.loop.sizing import release_memory
from tuneyard.training.runtime.failures import is_out_of_memory
from tuneyard.training.sampling import next_token
from tuneyard.training.sampling.constraints import JsonReplies, Matcher
from tuneyard.training.sampling.decoding import AnyReply, Choose, Decoding, Reply, draw
from tuneyard.training.sampling.drawing import Drawing, SampleReply
from tuneyard.training.sampling.model_tokens import ModelTokens
from tuneyard.training.sampling.repacking import FEWEST_TOKENS, repacked
from tuneyard.training.sampling.requests import Drawn, Request

Written = TypeVar("Written")


@dataclass
class Sampler:
    model: Any
    engine: Engine
    stop_token_ids: Collection[int]
    context_tokens: int
    warn: Callable[[str], None] = lambda message: None
    batch_size: int = SAMPLING_BATCH
    """Halved for good whenever memory runs out."""
    on_token: Callable[[], None] = lambda: None
    held_to: JsonReplies | None = None
    """For `greedy` and `sample`."""

    def greedy(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        between_tokens: Callable[[], None] = lambda: None,
        model: Any = None,
    ) -> list[list[int]]:
        """The likeliest reply to each prompt, with its stop token. `between_tokens` may raise to give up."""

        def likeliest(logits: torch.Tensor, replies: list[Reply]) -> torch.Tensor:
            between_tokens()
            return logits.float().argmax(dim=-1)

        return self._fitting(len(prompts), lambda: self._generate(model or self.model, prompts, max_tokens, likeliest))

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], max_tokens: int, temperature: float
    ) -> list[list[int]]:
        """A random reply to each prompt. It follows from its own seed, whatever its batch or its rank."""

        def at_random(logits: torch.Tensor, replies: list[Reply]) -> torch.Tensor:
            return draw(logits.double() / temperature, replies)

        return self._fitting(len(prompts), lambda: self._generate(self.model, prompts, max_tokens, at_random, seeds))

    def answer(self, requests: Sequence[Request], between_tokens: Callable[[], None], model: Any) -> list[Drawn]:
        """Turns of episodes, all at one temperature. Call it inside `kept_ready`."""

        def choose(logits: torch.Tensor, replies: list[Reply]) -> torch.Tensor:
            between_tokens()
            temperature = requests[0].temperature
            return draw(logits.double() / temperature, replies) if temperature else logits.float().argmax(dim=-1)

        def generate() -> list[Drawn]:
            stops = self.stop_token_ids
            replies = [Reply(one.prompt, one.max_tokens, self.context_tokens, stops, one.seed) for one in requests]
            for reply, request in zip(replies, requests, strict=True):
                # The memory is counted for one batch.
                reply.past = request.past if len(requests) <= self.batch_size else None
                if request.past is not None and reply.past is None:
                    request.past.forget()
            self._in_batches(model, replies, choose, share_prefix=True)
            return [Drawn(reply.tokens, []) for reply in replies]

        return self._fitting(len(requests), generate)

    @contextmanager
    def kept_ready(self, model: Any, tokens: int = FEWEST_TOKENS) -> Iterator[None]:
        """All ranks enter together."""
        autocast, out_of_step = self.engine.hardware.autocast(), self.engine.out_of_step(model, sampling=True)
        with torch.no_grad(), evaluating(model), out_of_step, autocast, repacked(model, tokens):
            yield

    def outcomes(
        self, samples: Sequence[Sample], tokens: ModelTokens, between_tokens: Callable[[], None], model: Any
    ) -> list[Outcome]:
        """Each by its own settings, as a host would draw it."""

        def as_asked(logits: torch.Tensor, replies: list[SampleReply]) -> torch.Tensor:
            between_tokens()
            return next_token.choose(logits, replies)

        def generate() -> list[Outcome]:
            ended: dict[str, Outcome] = {}
            drawings = []
            for place, sample in enumerate(samples):
                try:
                    drawings.append(
                        Drawing(str(place), sample, tokens, lambda sent: ended.update({sent.id: sent.outcome}))
                    )
                except UserError as error:
                    ended[str(place)] = Refused(message=error.message)
            replies = [reply for drawing in drawings for reply in drawing.replies]
            longest = max(sample.max_tokens or self.context_tokens for sample in samples)
            self._decode(model, sorted(replies, key=len), longest, as_asked, share_prefix=True)
            for drawing in drawings:
                drawing.finish()
            return [ended[str(place)] for place in range(len(samples))]

        return self._fitting(sum(sample.count for sample in samples), generate)

    def _fitting(self, count: int, generate: Callable[[], list[Written]]) -> list[Written]:
        while True:
            try:
                return generate()
            except Exception as error:
                fewer = min(self.batch_size, count) // 2
                # With sharded weights, the other ranks are still waiting in the pass that this one has left.
                if not is_out_of_memory(error) or self.engine.shards_weights or not fewer:
                    raise
            release_memory(self.engine.hardware)
            self.batch_size = fewer
            self.warn(f"Sampling ran out of memory, and now takes {fewer} replies at a time.")

    def _generate(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        choose: Choose[Reply],
        seeds: Sequence[Sequence[int]] | None = None,
    ) -> list[list[int]]:
        replies = [
            Reply(prompt, max_tokens, self.context_tokens, self.stop_token_ids, seeds[index] if seeds else None)
            for index, prompt in enumerate(prompts)
        ]
        # Held-out prompts pad less in order of length, and share a prefix. GRPO's come in groups, which share all.
        ordered = replies if seeds else sorted(replies, key=len)
        chosen = _held_to(self.held_to, choose) if self.held_to else choose
        self._decode(model, ordered, max_tokens, chosen, share_prefix=not seeds)
        return [reply.tokens for reply in replies]

    def _decode(
        self, model: Any, replies: list[AnyReply], max_tokens: int, choose: Choose[AnyReply], *, share_prefix: bool
    ) -> None:
        with self.kept_ready(model, max_tokens):
            self._in_batches(model, replies, choose, share_prefix=share_prefix)

    def _in_batches(self, model: Any, replies: list[AnyReply], choose: Choose[AnyReply], *, share_prefix: bool) -> None:
        device = self.engine.hardware.device
        for start in range(0, len(replies), self.batch_size):
            decoding = Decoding(model, replies[start : start + self.batch_size], device, share_prefix)
            while decoding.replies:
                decoding.step(choose)
                self.on_token()
            # Free this cache before the next batch builds its own.
            del decoding


def _held_to(schema: JsonReplies, choose: Choose[Reply]) -> Choose[Reply]:
    matchers: dict[Reply, Matcher] = {}

    def among_allowed(logits: torch.Tensor, replies: list[Reply]) -> torch.Tensor:
        nonlocal matchers
        matchers = {reply: matchers.get(reply) or schema.matcher(reply.prompt) for reply in replies}
        forbidden = torch.stack([matcher.forbidden_after(reply.tokens) for reply, matcher in matchers.items()])
        return choose(logits.masked_fill(forbidden.to(logits.device), -math.inf), replies)

    return among_allowed
