"""Generates replies for GRPO and for the samples of the evaluation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tuneyard.data.memory import SAMPLING_BATCH
from tuneyard.training.engines.base import Engine
from tuneyard.training.repacking import repacked
from tuneyard.training.sizing import release_memory
from tuneyard.training.weights import evaluating


@dataclass
class Sampler:
    model: Any
    engine: Engine
    stop_token_ids: Collection[int]
    context_tokens: int
    warn: Callable[[str], None] = lambda message: None
    batch_size: int = SAMPLING_BATCH
    """Halved for good whenever memory runs out."""

    def greedy(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        between_tokens: Callable[[], None] = lambda: None,
        model: Any = None,
    ) -> list[list[int]]:
        """The likeliest reply to each prompt, with its stop token. `between_tokens` may raise to give up."""

        def likeliest(logits: torch.Tensor, replies: list[int]) -> torch.Tensor:
            between_tokens()
            return logits.argmax(dim=-1)

        return self._fitting(len(prompts), lambda: self._generate(model or self.model, prompts, max_tokens, likeliest))

    def sample(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[Sequence[int]], max_tokens: int, temperature: float
    ) -> list[list[int]]:
        """A random reply to each prompt. It follows from its own seed, whatever its batch or its rank."""

        def from_the_seeds() -> list[list[int]]:
            streams = [np.random.default_rng(seed) for seed in seeds]
            return self._generate(self.model, prompts, max_tokens, partial(_draw, streams, temperature))

        return self._fitting(len(prompts), from_the_seeds)

    def _fitting(self, count: int, generate: Callable[[], list[list[int]]]) -> list[list[int]]:
        while True:
            try:
                return generate()
            except torch.OutOfMemoryError:
                # With sharded weights, the other ranks are still waiting in the pass that this one has left.
                if self.engine.shards_weights or (fewer := min(self.batch_size, count) // 2) == 0:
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
        choose: Callable[[torch.Tensor, list[int]], torch.Tensor],
    ) -> list[list[int]]:
        # A prompt that fills the context still predicts one token, which is never read back.
        limits = [max(1, min(max_tokens, self.context_tokens - len(prompt))) for prompt in prompts]
        replies: list[list[int]] = [[] for _ in prompts]
        hardware = self.engine.hardware
        with evaluating(model), self.engine.out_of_step(model), hardware.autocast(), repacked(model, max_tokens):
            for start in range(0, len(prompts), self.batch_size):
                running = list(range(len(prompts)))[start : start + self.batch_size]
                batch = _Batch(model, [prompts[reply] for reply in running], hardware.device)
                while running:
                    tokens = choose(batch.logits, running)
                    unfinished = []
                    for row, (reply, token) in enumerate(zip(running, tokens.tolist(), strict=True)):
                        replies[reply].append(token)
                        if token not in self.stop_token_ids and len(replies[reply]) < limits[reply]:
                            unfinished.append(row)
                    running = [running[row] for row in unfinished]
                    if running:
                        batch.extend(unfinished, tokens)
                # Free this cache before the next batch builds its own.
                del batch
        return replies


def _draw(
    streams: list[np.random.Generator], temperature: float, logits: torch.Tensor, replies: list[int]
) -> torch.Tensor:
    # In fp32, a running sum near 1 would swallow the many tokens whose probability is under 1e-7.
    cumulative = torch.softmax(logits.double() / temperature, dim=-1).cumsum(dim=-1)
    points = cumulative.new_tensor([[streams[reply].random()] for reply in replies])
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp(max=logits.shape[-1] - 1)


class _Batch:
    """Sequences that grow a token at a time. `logits` predicts the next token of each."""

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], device: torch.device) -> None:
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, distinct))
        tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct], device=device)
        lengths = torch.tensor([len(prompt) for prompt in distinct], device=device)
        self._model = model
        self._cache: Any = None
        self._mask = (torch.arange(width, device=device) >= width - lengths[:, None]).long()
        self._read(tokens)
        # A prompt is read once, and each of its replies starts from a copy of the result.
        rows = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
        self._keep(rows)
        self.logits: torch.Tensor = self.logits[rows]

    def extend(self, rows: list[int], tokens: torch.Tensor) -> None:
        """Add each row's token, and drop the sequences that are not in `rows`."""
        if len(rows) < len(tokens):
            index = torch.tensor(rows, device=tokens.device)
            self._keep(index)
            tokens = tokens[index]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._read(tokens[:, None])

    def _keep(self, rows: torch.Tensor) -> None:
        # Unlike batch_select_indices, this also covers the state of recurrent layers.
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def _read(self, tokens: torch.Tensor) -> None:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache, self.logits = output.cache, output.logits[:, -1]
