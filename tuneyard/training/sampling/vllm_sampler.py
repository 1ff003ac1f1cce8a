"""Samples with vLLM for as long as it agrees with the trained model."""

import secrets
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.interactive import Sample
from tuneyard.spec.vllm import COLDEST, HOTTEST
from tuneyard.training.checkpoints.weights import evaluating, trained_weights
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.loop.sizing import NoRoomError, release_memory
from tuneyard.training.runtime.failures import summary_of
from tuneyard.training.runtime.process import StopRequestedError
from tuneyard.training.sampling.requests import Drawn, Request, Write
from tuneyard.training.sampling.sampler import Sampler
from tuneyard.training.sampling.vllm_engine import VllmEngine, VllmError

Result = TypeVar("Result")

LARGEST_GAP = 0.5
"""From the trainer's log-probabilities, in nats a token. Two ways of computing in bf16 differ by about 0.03."""
PROBE_TOKENS = 12
PROBE_REPLIES = 4
_SETTINGS_OF_A_REQUEST = ("prompt", "count", "max_tokens", "temperature", "top_p", "seed")
_NOISE_SCALES = [0.002 * 2**power for power in range(10)]


@dataclass
class VllmSampler:
    engine: VllmEngine | None
    """None once vLLM has been given up for the built-in sampler."""
    log_probs: LogProbs
    probe_prompt: list[int]
    on_fault: Callable[[str], None]
    """Takes a clause that says why vLLM is given up, and may raise."""

    def generate(
        self, model: Any, requests: Sequence[Request], between_tokens: Callable[[], None]
    ) -> list[Drawn] | None:
        """Replies from the weights that `model` has now, or None if the built-in sampler has to draw them."""
        return self.tried(lambda _: self._probed(model, requests, between_tokens)[0])

    def tried(self, action: Callable[[VllmEngine], Result]) -> Result | None:
        """None if vLLM has been given up, which any fault in the action does."""
        if self.engine is None:
            return None
        try:
            return action(self.engine)
        except StopRequestedError:
            raise
        except Exception as error:
            reason = reason_for(error)
        self.close()
        self.on_fault(reason)
        return None

    @torch.no_grad()
    def require_following(self, model: Any) -> None:
        """A new adapter does nothing, so that agreeing on it proves little. This tries weights that do something."""
        _, sequences, theirs = self._probed(model)
        before = self._scored(model, sequences)
        rounding = _gap(before, theirs)

        # Those that are small enough to keep a copy of.
        weights = [weight for name, weight in trained_weights(model).items() if ".lora_B." in name or weight.ndim == 1]
        kept = [weight.clone() for weight in weights]
        random = torch.Generator(self.log_probs.hardware.device).manual_seed(0)
        try:
            for scale in _NOISE_SCALES:
                for weight, original in zip(weights, kept, strict=True):
                    weight.normal_(std=scale, generator=random).add_(original)
                if _gap(self._scored(model, sequences), before) > LARGEST_GAP:
                    break
            _, sequences, theirs = self._draw(model)
            changed = self._scored(model, sequences)
        finally:
            for weight, original in zip(weights, kept, strict=True):
                weight.copy_(original)
        change, gap = _gap(changed, self._scored(model, sequences)), _gap(changed, theirs)
        if not gap <= max(change / 4, min(3 * rounding, change / 2)):
            raise VllmError(f"it missed a trial change of the weights, of {change:.2f} nats a token, by {gap:.2f}")

    def close(self) -> None:
        engine, self.engine = self.engine, None
        if engine:
            engine.close()
        release_memory(self.log_probs.hardware)

    def _probed(
        self, model: Any, requests: Sequence[Request] = (), between_tokens: Callable[[], None] = lambda: None
    ) -> tuple[list[Drawn], list[TokenSequence], np.ndarray]:
        """vLLM has its own code for each architecture, and takes weights by name. Either could go wrong silently."""
        drawn, sequences, theirs = self._draw(model, requests, between_tokens)
        require_agreeing(self._scored(model, sequences), theirs)
        return drawn, sequences, theirs

    def _draw(
        self, model: Any, requests: Sequence[Request] = (), between_tokens: Callable[[], None] = lambda: None
    ) -> tuple[list[Drawn], list[TokenSequence], np.ndarray]:
        """The replies to `requests`. Then a few to the probe from the same waking, and their log-probabilities."""
        assert self.engine is not None
        probes = [Request(self.probe_prompt, PROBE_TOKENS, 1.0, (seed,)) for seed in range(PROBE_REPLIES)]
        drawn = self.engine.generate(model, [*probes, *requests], between_tokens)
        probed = drawn[: len(probes)]
        rows = [np.array(self.probe_prompt + reply.tokens) for reply in probed]
        sequences = [TokenSequence(row, np.arange(len(row)) >= len(self.probe_prompt)) for row in rows]
        return drawn[len(probes) :], sequences, np.concatenate([reply.log_probs for reply in probed])

    def _scored(self, model: Any, sequences: list[TokenSequence]) -> np.ndarray:
        with evaluating(model):
            return torch.cat(self.log_probs.each(model, sequences)).cpu().numpy()


def greedy_replies(
    builtin: Sampler,
    vllm: VllmSampler | None,
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    between_tokens: Callable[[], None],
) -> list[list[int]]:
    """From vLLM while it can be used, and otherwise from the built-in sampler."""
    if not prompts:
        return []
    if vllm and (drawn := vllm.generate(model, [Request(prompt, max_tokens) for prompt in prompts], between_tokens)):
        return [reply.tokens for reply in drawn]
    return builtin.greedy(prompts, max_tokens, between_tokens, model)


@contextmanager
def writing_turns(
    builtin: Sampler, vllm: VllmSampler | None, model: Any, between_tokens: Callable[[], None]
) -> Iterator[Write]:
    """For many calls on the same weights. vLLM is checked once and stays awake, so it keeps the earlier turns."""
    with ExitStack() as held:
        adapter, ready_builtin = None, cache(lambda: held.enter_context(builtin.kept_ready(model)))
        if vllm and vllm.generate(model, [], between_tokens) is not None:
            adapter = vllm.tried(lambda engine: engine.take_weights(model))
            held.callback(vllm.tried, VllmEngine.sleep)
        else:
            ready_builtin()  # At once, since ranks that share weights must enter it together.

        def write(requests: list[Request]) -> list[Drawn]:
            if drawn := vllm and vllm.tried(lambda engine: engine.draw(requests, adapter, between_tokens)):
                return drawn
            ready_builtin()
            return builtin.answer(requests, between_tokens, model)

        yield write


def suits_vllm(sample: Sample) -> bool:
    """It asks for nothing but the settings of a `Request`."""
    plain = Sample(prompt=[]).model_copy(update={name: getattr(sample, name) for name in _SETTINGS_OF_A_REQUEST})
    return plain == sample and (sample.temperature == 0 or COLDEST <= sample.temperature <= HOTTEST)


def requests_for(sample: Sample) -> list[Request]:
    assert sample.max_tokens is not None
    seed = secrets.randbits(64) if sample.seed is None else sample.seed
    settings = sample.prompt, sample.max_tokens, sample.temperature
    return [Request(*settings, (seed, index), sample.top_p) for index in range(sample.count)]


def require_agreeing(ours: np.ndarray, theirs: np.ndarray) -> None:
    if not (gap := _gap(ours, theirs)) <= LARGEST_GAP:
        raise VllmError(f"its log-probabilities differ from the trained model's by {gap:.2f} nats a token")


def reason_for(error: Exception) -> str:
    if isinstance(error, VllmError | NoRoomError):
        return str(error)
    # vLLM has no error of its own for a model or a device that it does not support.
    traceback.print_exception(error)
    return f"it failed ({summary_of(error)})"


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).mean())
