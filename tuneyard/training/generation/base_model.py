"""A base model that is loaded once, and answers with one adapter after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from tuneyard.common.errors import UserError
from tuneyard.data.generation import Prompt
from tuneyard.data.memory import token_budget
from tuneyard.data.rendering.render import Renderer, TokenSequence
from tuneyard.spec.generation import Answerer, GenerationTask
from tuneyard.spec.interactive import Outcome, Refused, Sample, Sampled
from tuneyard.spec.interactive import Sequence as DrawnSequence
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.weights import adapted_paths, load_weights, read_model
from tuneyard.training.engines.base import Engine
from tuneyard.training.generation.sizing import builtin_batch, vllm_bytes
from tuneyard.training.logprobs.primitive import LogProbs, add_scoring
from tuneyard.training.logprobs.selfcheck import checked_for_scoring
from tuneyard.training.loop.sizing import free_bytes, in_fitting_passes
from tuneyard.training.model.loading import with_adapter
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.constraints import JsonReplies
from tuneyard.training.sampling.model_tokens import ModelTokens
from tuneyard.training.sampling.requests import Write
from tuneyard.training.sampling.sampler import Sampler
from tuneyard.training.sampling.vllm_choice import is_wanted, start_vllm_for_generation
from tuneyard.training.sampling.vllm_sampler import greedy_replies, requests_for, suits_vllm, writing_turns
from tuneyard.training.vision.attaching import show_files, show_requests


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
        if task.image_files:
            formats = {renderer.with_image_size(one.image_size).images for one in task.answerers}
            is_frozen = not any(one.tuning and one.tuning.train_vision for one in task.answerers)
            show_files(self._base, hardware, folder, task.image_files, formats, is_frozen=is_frozen)
        elif renderer.images:
            show_requests(self._base, hardware)
        self._tokens = ModelTokens(renderer, self._base)
        context = self._tokens.context_tokens
        longest = min(context, longest_prompt + max(one.max_tokens for one in task.answerers))
        batch = builtin_batch(self._base, hardware, longest_prompt, longest)
        self._sampler = Sampler(self._base, self._engine, renderer.stop_token_ids, context, events.warning, batch)
        if task.json_schema:
            self._sampler.held_to = JsonReplies(task.json_schema, renderer, self._base)
        self.vllm = None
        if longest_prompt and not (task.json_schema or task.image_files) and is_wanted(task.engine, hardware):
            self.vllm = start_vllm_for_generation(
                self._base,
                renderer,
                self._log_probs,
                [(one.tuning, self._adapted_paths(one)) for one in task.answerers if one.tuning],
                longest,
                lambda: vllm_bytes(self._base, hardware, longest, free_bytes(hardware)),
                events,
                is_required=task.engine == "vllm",
            )

    @contextmanager
    def answering_as(self, answerer: Answerer) -> Iterator[Any]:
        model = self.with_adapter_of(answerer)
        try:
            yield model
        finally:
            if model is not self._base:
                model.unload()

    def with_adapter_of(self, answerer: Answerer) -> Any:
        if not (answerer.adapter and answerer.tuning):
            return self._base
        model = with_adapter(self._base, answerer.tuning, self._adapted_paths(answerer))
        load_weights(model, self._root / answerer.adapter)
        return model.eval()

    def writing_turns(self, model: Any, pause: Callable[[], None]) -> AbstractContextManager[Write]:
        return writing_turns(self._sampler, self.vllm, model, pause)

    def replies(
        self, model: Any, prompts: Sequence[list[int]], max_tokens: int, pause: Callable[[], None]
    ) -> list[list[int]]:
        return greedy_replies(self._sampler, self.vllm, model, prompts, max_tokens, pause)

    def sampled(
        self, model: Any, prompts: list[Prompt], pause: Callable[[], None]
    ) -> list[tuple[list[DrawnSequence], str | None]]:
        """For each that is a sample, its replies, or why it has none."""
        wanted = {place: prompt.sample for place, prompt in enumerate(prompts) if prompt.sample}
        plain = {place: one for place, one in wanted.items() if suits_vllm(one) and not prompts[place].keeps_logprobs}
        outcomes = dict(zip(plain, self._from_vllm(model, list(plain.values()), pause), strict=False))
        if rest := {place: sample for place, sample in wanted.items() if place not in outcomes}:
            outcomes |= zip(rest, self._sampler.outcomes(list(rest.values()), self._tokens, pause, model), strict=True)
        return [_kept(outcomes[place], prompts[place].keeps_logprobs) for place in wanted]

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

    def _from_vllm(self, model: Any, samples: list[Sample], pause: Callable[[], None]) -> Iterator[Outcome]:
        """Nothing where vLLM is not used."""
        requests = [request for sample in samples for request in requests_for(sample)]
        if requests and self.vllm and (drawn := self.vllm.generate(model, requests, pause)):
            stops = self._renderer.stop_token_ids
            sequences = (
                DrawnSequence(tokens=tokens, logprobs=[], stop_reason="stop" if tokens[-1] in stops else "length")
                for tokens, _ in drawn
            )
            yield from (Sampled(sequences=list(islice(sequences, sample.count))) for sample in samples)

    @cached_property
    def _log_probs(self) -> LogProbs:
        hardware = self._engine.hardware
        plain = LogProbs(hardware, token_budget(self._longest_given, hardware.cpu))
        return checked_for_scoring(plain, self._base, self._renderer.tokenizer, self._longest_given)

    def _adapted_paths(self, answerer: Answerer) -> list[str]:
        return adapted_paths(self._base, self._root / (answerer.adapter or ""))


def _kept(outcome: Outcome, keeps_logprobs: bool) -> tuple[list[DrawnSequence], str | None]:
    if isinstance(outcome, Refused):
        return [], outcome.message
    assert isinstance(outcome, Sampled)
    return [one if keeps_logprobs else one.model_copy(update={"logprobs": []}) for one in outcome.sequences], None
