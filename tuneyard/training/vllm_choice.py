"""Whether a GRPO job samples with vLLM, and with how much of the device's memory."""

import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from trl.import_utils import is_vllm_available

from tuneyard.data.render import Renderer, TokenSequence
from tuneyard.spec.errors import UserError
from tuneyard.spec.job import JobSpec
from tuneyard.spec.ram import usable_ram
from tuneyard.spec.vllm import obstacle_to_vllm
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.training.engines.base import Engine
from tuneyard.training.eventlog import EventLog
from tuneyard.training.failures import summary_of
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.selfcheck import PROBE_TEXT
from tuneyard.training.sizing import cached_numbers_per_token, release_memory, spare_bytes
from tuneyard.training.vllm_sampler import LARGEST_GAP, VllmSampler

GIB = 2**30
MOST_REPLIES = 256
"""At a time. vLLM keeps a few copies of the logits of each."""
# Its activations, logits and captured graphs.
_WORKING_BYTES = 2 * GIB
# With less, vLLM would be no quicker than the built-in sampler, or would leave training no room.
_FEWEST_REPLIES = 8
_LEAST_FOR_TRAINING = 3 * GIB
_LEAST_CACHE = GIB // 4
_PROBE_REPLIES, _PROBE_TOKENS = 4, 12


@dataclass(frozen=True)
class Needs:
    """In bytes, on one device."""

    weights: int
    reply: int
    """The key-value cache of one longest prompt and reply."""
    replies: int

    def reservation(self, free: int) -> int | None:
        """Its cache gets up to half of what its weights leave, and training the rest. None if that is too little."""
        half = (free - self.weights - _WORKING_BYTES) // 2
        if half < max(_LEAST_FOR_TRAINING, min(self.replies, _FEWEST_REPLIES) * self.reply):
            return None
        return self.weights + _WORKING_BYTES + min(half, self.replies * self.reply + _LEAST_CACHE)


class _UnusableError(Exception):
    """Its text is a clause that says why."""


def start_vllm(
    task: TrainerTask,
    model: Any,
    renderer: Renderer,
    log_probs: LogProbs,
    engine: Engine,
    longest: int,
    longest_prompt: int,
    events: EventLog,
) -> VllmSampler | None:
    """None where the built-in sampler is to be used. All ranks must call this together, and get the same answer."""
    grpo, hardware = task.spec.grpo, log_probs.hardware
    if grpo is None or grpo.engine == "builtin" or (grpo.engine is None and hardware.cpu):
        return None
    replies = min(MOST_REPLIES, max(1, task.spec.training.batch_size * grpo.group_size // hardware.ranks))
    # Settings that rule it out are worth a note. A failure is worth a warning.
    say = events.info
    try:
        _require_suitable(task.spec, hardware, room_to_reply=longest > longest_prompt)
        reserved = _reservation(_needs(model, longest, replies), min(hardware.gather(spare_bytes(model, engine))))
        say = events.warning
        sampler = _started(task, model, renderer, log_probs, longest, replies, reserved)
    except _UnusableError as reason:
        if grpo.engine == "vllm":
            message = f"grpo.engine asks for vLLM, but {reason}. Change that, or leave grpo.engine out."
            raise UserError(message, code="vllm_unusable") from None
        say(f"vLLM is not used, since {reason}. The built-in sampler takes its place, and is slower on long replies.")
        return None
    events.info(f"vLLM samples the replies, {replies} at a time, in {reserved / GIB:.1f} GiB of each device's memory.")
    return sampler


def _require_suitable(spec: JobSpec, hardware: Hardware, room_to_reply: bool) -> None:
    if obstacle := obstacle_to_vllm(spec, (hardware.ranks > 1 and spec.resources.strategy) or "ddp"):
        raise _UnusableError(obstacle)
    if not room_to_reply:
        raise _UnusableError("a prompt fills the model's whole context")
    if not is_vllm_available():
        raise _UnusableError("this worker lacks it (install tuneyard[vllm])")


def _reservation(needs: Needs, free: int) -> int:
    if (reserved := needs.reservation(free)) is None:
        raise _UnusableError(
            f"the {max(free, 0) / GIB:.1f} GiB that are free cannot hold a second copy of the model and its cache"
        )
    return reserved


def _started(
    task: TrainerTask, model: Any, renderer: Renderer, log_probs: LogProbs, longest: int, replies: int, reserved: int
) -> VllmSampler:
    hardware = log_probs.hardware
    total = usable_ram().total if hardware.cpu else torch.accelerator.get_memory_info()[1]
    sampler = None
    try:
        sampler = VllmSampler(
            model,
            task.model_path,
            hardware,
            renderer.stop_token_ids,
            longest=longest,
            replies=replies,
            memory_share=reserved / total,
        )
        fault = _disagreement(sampler, model, renderer, log_probs, longest)
    except Exception as error:
        # vLLM has no error of its own for a model or a device that it does not support.
        traceback.print_exc()
        fault = f"it failed to start ({summary_of(error)})"
    fault = next(filter(None, hardware.gather(fault)), None)
    if sampler and not fault:
        return sampler
    if sampler:
        sampler.close()
    release_memory(hardware)
    raise _UnusableError(fault)


def _needs(model: Any, longest: int, replies: int) -> Needs:
    weights = sum(weight.numel() for weight in model.parameters())
    return Needs(weights=2 * weights, reply=2 * cached_numbers_per_token(model) * longest, replies=replies)


@torch.no_grad()
def _disagreement(
    sampler: VllmSampler, model: Any, renderer: Renderer, log_probs: LogProbs, longest: int
) -> str | None:
    """vLLM has its own code for each architecture, and takes our weights by name. Either could go wrong silently."""
    prompt = renderer.tokenizer.encode(PROBE_TEXT)[: min(_PROBE_TOKENS, longest - 1)]
    seeds = [(seed,) for seed in range(_PROBE_REPLIES)]
    gaps = []
    for reply, theirs in zip(*sampler.sample([prompt] * len(seeds), seeds, _PROBE_TOKENS, 1.0), strict=True):
        tokens = np.array(prompt + reply)
        ours = log_probs(model, [TokenSequence(tokens, np.arange(len(tokens)) >= len(prompt))])
        gaps += (ours - ours.new_tensor(theirs)).abs().tolist()
    if (gap := np.mean(gaps)) <= LARGEST_GAP:
        return None
    return f"its log-probabilities differ from the trained model's by {gap:.2f} nats a token"
