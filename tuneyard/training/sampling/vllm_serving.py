"""vLLM for a host: always awake, with several adapters in one batch, and with replies that join and leave it."""

import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuneyard.spec.interactive import Sample
from tuneyard.training.sampling.requests import Request
from tuneyard.training.sampling.vllm_engine import VllmEngine


class Gained(NamedTuple):
    """What one reply has gained in a step."""

    id: str
    tokens: list[int]
    log_probs: list[dict[int, float]]
    """For each token, by id: its own, and those of the likeliest."""
    is_last: bool


class ServingEngine(VllmEngine):
    LOG_PROBS = "raw_logprobs"
    ADAPTERS_AT_A_TIME = 8

    def begin(self, id: str, sample: Sample, seed: Sequence[int], adapter: Any) -> None:
        """One reply. The caller ends it by `abort` at a stop token or a stop text."""
        from vllm.sampling_params import RequestOutputKind

        self._add(
            id,
            Request(sample.prompt, sample.max_tokens or self._longest, sample.temperature, seed, sample.top_p),
            adapter,
            top_k=sample.top_k or 0,
            presence_penalty=sample.presence_penalty,
            frequency_penalty=sample.frequency_penalty,
            logit_bias=sample.logit_bias or None,
            logprobs=sample.top_logprobs,
            stop_token_ids=[],
            output_kind=RequestOutputKind.DELTA,
        )

    def step(self) -> Iterator[Gained]:
        for output in self._llm.llm_engine.step():
            [new] = output.outputs
            log_probs = [{token: one.logprob for token, one in choices.items()} for choices in new.logprobs or []]
            yield Gained(output.request_id, list(new.token_ids), log_probs, output.finished)

    def abort(self, ids: list[str]) -> None:
        self._llm.llm_engine.abort_request(ids)

    def remove_adapter(self, adapter: Any) -> None:
        self._llm.llm_engine.remove_lora(adapter.lora_int_id)
        shutil.rmtree(adapter.lora_path)
