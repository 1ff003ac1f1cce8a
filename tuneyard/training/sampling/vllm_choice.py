"""Whether a GRPO job or a generation samples with vLLM."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from tuneyard.common.errors import UserError
from tuneyard.common.ram import usable_ram
from tuneyard.data.rendering.render import Renderer
from tuneyard.spec.job import Tuning
from tuneyard.spec.vllm import obstacle_to_adapter, obstacle_to_vllm
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.training.checkpoints.weights import trained_weights
from tuneyard.training.engines.base import Engine
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.logprobs.selfcheck import PROBE_TEXT
from tuneyard.training.loop.sizing import NoRoomError, vllm_reservation
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.vllm_engine import AdapterShape, VllmEngine, VllmError
from tuneyard.training.sampling.vllm_sampler import PROBE_TOKENS, VllmSampler, reason_for

MOST_REPLIES = 256
"""At a time. vLLM keeps a few copies of the logits of each."""


def is_wanted(engine: str | None, hardware: Hardware) -> bool:
    return engine == "vllm" if engine else not hardware.cpu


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
    """Asleep, or None where the built-in sampler is to be used. All ranks call this together, and get one answer."""
    spec, hardware = task.spec, log_probs.hardware
    if spec.grpo is None or not is_wanted(spec.grpo.engine, hardware):
        return None
    replies = min(MOST_REPLIES, max(1, spec.training.batch_size * spec.grpo.group_size // hardware.ranks))
    setting = "grpo.engine" if spec.grpo.engine == "vllm" else None

    def reserve() -> int:
        if obstacle := obstacle_to_vllm(spec, (hardware.ranks > 1 and spec.resources.strategy) or "ddp"):
            raise VllmError(obstacle)
        if longest <= longest_prompt:
            raise VllmError("a prompt fills the model's whole context")
        require_installed()
        return vllm_reservation(spec, model, engine, longest, replies)

    return _start(model, renderer, log_probs, longest, replies, reserve, events, setting)


def start_vllm_for_generation(
    model: Any,
    renderer: Renderer,
    log_probs: LogProbs,
    adapters: list[tuple[Tuning, list[str]]],
    longest: int,
    reservation: Callable[[], int],
    events: EventLog,
    *,
    is_required: bool,
) -> VllmSampler | None:
    """The same for a base model that will take each of `adapters` in turn. They come with their layers' paths."""

    def reserve() -> int:
        if obstacle := next(filter(None, (obstacle_to_adapter(tuning) for tuning, _ in adapters)), None):
            raise VllmError(obstacle)
        require_installed()
        return reservation()

    shapes, setting = [AdapterShape(tuning.rank, paths) for tuning, paths in adapters], "engine" * is_required
    return _start(model, renderer, log_probs, longest, MOST_REPLIES, reserve, events, setting, shapes)


def _start(
    model: Any,
    renderer: Renderer,
    log_probs: LogProbs,
    longest: int,
    replies: int,
    reserve: Callable[[], int],
    events: EventLog,
    setting: str | None,
    adapters: Sequence[AdapterShape] = (),
) -> VllmSampler | None:
    """`reserve` gives its bytes, or raises. `setting` is the one by which the user insists on vLLM, if they do."""
    hardware = log_probs.hardware
    try:
        reserved = reserve()
    except (VllmError, NoRoomError) as reason:
        # Settings that rule it out are worth a note. A failure is worth a warning.
        _do_without(setting, events.info, str(reason))
        return None

    prompt = renderer.tokenizer.encode(PROBE_TEXT)[: min(PROBE_TOKENS, longest // 2)]
    sampler, fault = VllmSampler(None, log_probs, prompt, partial(_do_without, setting, events.warning)), None
    try:
        sampler.engine = VllmEngine(
            model,
            hardware,
            renderer.stop_token_ids,
            longest=longest,
            replies=replies,
            memory_share=share_of_device(reserved, hardware),
            adapters=adapters,
        )
        if trained_weights(model):
            sampler.require_following(model)
    except Exception as error:
        fault = reason_for(error)
    if fault := next(filter(None, hardware.gather(fault)), None):
        sampler.close()
        sampler.on_fault(fault)
        return None
    events.info(
        f"vLLM samples the replies, {replies} at a time, in {reserved / 2**30:.1f} GiB of each device's memory, "
        "which it gives back for each step."
    )
    return sampler


def share_of_device(size: int, hardware: Hardware) -> float:
    return size / (usable_ram().total if hardware.cpu else torch.accelerator.get_memory_info()[1])


def require_installed() -> None:
    if not find_spec("vllm"):
        raise VllmError("this worker lacks it (install tuneyard[vllm])")


def _do_without(setting: str | None, say: Callable[[str], None], reason: str) -> None:
    if setting:
        message = f"{setting} asks for vLLM, but {reason}. Change that, or leave {setting} out."
        raise UserError(message, code="vllm_unusable") from None
    say(doing_without(reason))


def doing_without(reason: str) -> str:
    return f"vLLM is not used, since {reason}. The built-in sampler takes its place, and is slower on long replies."
