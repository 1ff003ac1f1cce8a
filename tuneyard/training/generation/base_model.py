"""A base model that is loaded once, and answers with one adapter after another."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from tuneyard.common.errors import UserError
from tuneyard.data.memory import token_budget
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.spec.generation import Answerer, GenerationTask
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.weights import adapted_paths, load_weights, read_model
from tuneyard.training.engines.base import Engine
from tuneyard.training.generation.sizing import builtin_batch, vllm_bytes
from tuneyard.training.logprobs.primitive import LogProbs, add_scoring
from tuneyard.training.logprobs.selfcheck import checked_for_scoring
from tuneyard.training.loop.sizing import in_fitting_passes
from tuneyard.training.model.loading import with_adapter
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.sampler import Sampler
from tuneyard.training.sampling.vllm_choice import is_wanted, start_vllm_for_generation
from tuneyard.training.sampling.vllm_sampler import greedy_replies


class BaseModel:
    def __init__(
        self,
        task: GenerationTask,
        folder: WorkFolder,
        events: EventLog,
        hardware: Hardware,
        longest_prompt: int,
        longest_given: int,
    ) -> None:
        self._root, self._engine, self._longest_given = folder.root, Engine(hardware, 0), longest_given
        self._renderer = renderer = Renderer.load(task.model_path)
        weights = folder.root / task.base_weights if task.base_weights else task.model_path
        self._base = read_model(weights, dtype=hardware.dtype, device_map={"": hardware.device})
        add_scoring(self._base.eval().requires_grad_(False))
        # Models without position embeddings name no limit.
        context = renderer.context_tokens or sys.maxsize
        longest = min(context, longest_prompt + max(one.max_tokens for one in task.answerers))
        batch = builtin_batch(self._base, hardware, longest_prompt, longest)
        self._sampler = Sampler(self._base, self._engine, renderer.stop_token_ids, context, events.warning, batch)
        self.vllm = None
        if longest_prompt and is_wanted(task.engine, hardware):
            self.vllm = start_vllm_for_generation(
                self._base,
                renderer,
                self._log_probs,
                [(one.tuning, self._adapted_paths(one)) for one in task.answerers if one.tuning],
                longest,
                lambda: vllm_bytes(self._base, hardware, longest),
                events,
                is_required=task.engine == "vllm",
            )

    @contextmanager
    def answering_as(self, answerer: Answerer) -> Iterator[Any]:
        if not (answerer.adapter and answerer.tuning):
            yield self._base
            return
        model = with_adapter(self._base, answerer.tuning, self._adapted_paths(answerer))
        try:
            load_weights(model, self._root / answerer.adapter)
            yield model.eval()
        finally:
            model.unload()

    def replies(
        self, model: Any, prompts: Sequence[list[int]], max_tokens: int, pause: Callable[[], None]
    ) -> list[list[int]]:
        return greedy_replies(self._sampler, self.vllm, model, prompts, max_tokens, pause)

    def losses(self, model: Any, rows: list[list[TokenSequence]], pause: Callable[[], None]) -> list[tuple[float, int]]:
        """For each row, the sum over its trained tokens, and their number."""
        if not (sequences := [sequence for row in rows for sequence in row]):
            return []
        parts = in_fitting_passes(self._log_probs, self._engine, lambda way: way.each(model, sequences, 1, pause))
        sums = torch.stack([-part.sum() for part in parts]).tolist()
        if not all(map(math.isfinite, sums)):
            raise UserError("A model's loss is not a finite number, so its weights are broken. Leave it out.")
        found = zip(sums, map(len, parts), strict=True)
        by_row = (list(islice(found, len(row))) for row in rows)
        return [(sum(total for total, _ in row), sum(size for _, size in row)) for row in by_row]

    @cached_property
    def _log_probs(self) -> LogProbs:
        hardware = self._engine.hardware
        plain = LogProbs(hardware, token_budget(self._longest_given, hardware.cpu))
        return checked_for_scoring(plain, self._base, self._renderer.tokenizer, self._longest_given)

    def _adapted_paths(self, answerer: Answerer) -> list[str]:
        return adapted_paths(self._base, self._root / (answerer.adapter or ""))
