"""Generates replies for GRPO, for verdicts and for evaluations."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuneyard.data.memory import SAMPLING_BATCH
from tuneyard.training.checkpoints.weights import evaluating
from tuneyard.training.engines.base import Engine
from tuneyard.training.loop.sizing import release_memory
from tuneyard.training.runtime.failures import is_out_of_memory
from tuneyard.training.sampling.decoding import Choose, Decoding, Reply, draw
from tuneyard.training.sampling.repacking import repacked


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
            return logits.argmax(dim=-1)

        return self._fitting(len(prompts), lambda: self._generate(model or self.model, prompts, max_tokens, likeliest))

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], max_tokens: int, temperature: float
    ) -> list[list[int]]:
        """A random reply to each prompt. It follows from its own seed, whatever its batch or its rank."""

        def at_random(logits: torch.Tensor, replies: list[Reply]) -> torch.Tensor:
            return draw(logits.double() / temperature, replies)

        return self._fitting(len(prompts), lambda: self._generate(self.model, prompts, max_tokens, at_random, seeds))

    def _fitting(self, count: int, generate: Callable[[], list[list[int]]]) -> list[list[int]]:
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

    @torch.no_grad()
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
        hardware = self.engine.hardware
        with evaluating(model), self.engine.out_of_step(model), hardware.autocast(), repacked(model, max_tokens):
            for start in range(0, len(prompts), self.batch_size):
                decoding = Decoding(model, ordered[start : start + self.batch_size], hardware.device, not seeds)
                while decoding.replies:
                    decoding.step(choose)
                    self.on_token()
                # Free this cache before the next batch builds its own.
                del decoding
        return [reply.tokens for reply in replies]
