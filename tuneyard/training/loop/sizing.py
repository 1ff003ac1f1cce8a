"""Fitting passes and sampling into the memory that is free, by the model of memory and by trial."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from tuneyard.common.ram import usable_ram
from tuneyard.data.memory import GIB, SAMPLING_BATCH, token_budget
from tuneyard.data.memory.job import JobMemory
from tuneyard.data.memory.layouts import Ladder
from tuneyard.data.memory.passes import offloaded_bytes
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.events import PassLayout
from tuneyard.spec.job import JobSpec
from tuneyard.training.checkpoints.weights import gradients_dropped
from tuneyard.training.engines.base import Engine
from tuneyard.training.logprobs.primitive import LogProbs
from tuneyard.training.runtime.failures import RestartSmallerError, is_out_of_memory
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.runtime.process import machine_count, rank_count

Result = TypeVar("Result")

CPU_SHARE = 0.7
"""Of the free memory, what passes may take on the CPU. There is no error to catch there: the kernel kills."""
_SHARE_FOR_LAYERS = 0.8


class NoRoomError(Exception):
    """The message is a clause that says why, for the caller to put into a sentence."""

    @classmethod
    def for_vllm(cls, needed: float, spare: float) -> "NoRoomError":
        need = f"it needs {needed / GIB:.1f} GiB for a second copy of the model and its cache"
        return cls(f"{need}, and {max(spare, 0) / GIB:.1f} GiB are free")


def size_of(model: Any) -> ModelSize:
    """The size of a loaded model, without its adapter."""
    shapes, adapted = {}, set()
    packed = {layer.weight: state for layer in model.modules() if (state := getattr(layer, "quant_state", None))}
    for name, weight in model.named_parameters():
        path, is_adapter, _ = name.removeprefix("base_model.model.").replace(".base_layer.", ".").partition(".lora_")
        if is_adapter:
            adapted.add(path)
        else:
            shapes[path] = list(packed.get(weight, weight).shape)
    return replace(ModelSize.of(ModelConfig.of(model.config.to_dict(), {}), shapes), adapted=frozenset(adapted))


def job_memory(spec: JobSpec, model: Any, hardware: Hardware) -> JobMemory:
    return JobMemory(spec, size_of(model), hardware.precision, hardware.cpu, hardware.ranks)


def fitting_layout(
    spec: JobSpec, log_probs: LogProbs, model: Any, engine: Engine, longest: int, together: int
) -> PassLayout:
    """The quickest that fits, and the same on every rank. The user's token budget is lowered only if it does not.

    `longest` is the most tokens that `together` sequences, which no pass can split, may have.
    """
    hardware = log_probs.hardware
    memory = replace(job_memory(spec, model, hardware), has_whole_head=not log_probs.chunked_head)
    room = _room(hardware, memory.loaded_bytes + memory.state_bytes, memory.state_bytes)
    largest = PassLayout(token_budget=spec.training.token_budget or token_budget(longest, hardware.cpu))
    layout = _ladder(model, longest).first(largest, lambda layout: memory.step_bytes(layout, longest) <= room)
    if not hardware.cpu:
        layout = fit_worst_case(layout, log_probs, model, engine, longest, together, int(memory.state_bytes))
    return min(hardware.gather(layout), key=_size)


def sampling_batch(spec: JobSpec, model: Any, engine: Engine, longest: int) -> int:
    """How many replies to sample at a time, where running out of memory would end the job. For all ranks together.

    It tells the engine how much room that leaves.
    """
    if not (engine.hardware.cpu or engine.shards_weights):
        return SAMPLING_BATCH
    memory, replies = job_memory(spec, model, engine.hardware), SAMPLING_BATCH
    room = _room(engine.hardware, memory.loaded_bytes + memory.idle_state_bytes, memory.idle_state_bytes)
    while replies > 1 and memory.sampling_bytes(replies, longest) > room:
        replies //= 2
    held = memory.loaded_bytes + memory.idle_state_bytes
    scoring = held + memory.gathered_bytes + memory.passes.scoring_bytes(token_budget(longest, engine.hardware.cpu))
    engine.sampling_room = _SHARE_FOR_LAYERS * (room - max(memory.sampling_bytes(replies, longest), scoring))
    return replies


def vllm_reservation(spec: JobSpec, model: Any, engine: Engine, longest: int, replies: int) -> int:
    """What vLLM may take of the device while it is awake. All ranks must call this together, before it starts."""
    memory = job_memory(spec, model, engine.hardware)
    held = memory.loaded_bytes + memory.idle_state_bytes
    spare = _room(engine.hardware, held, memory.idle_state_bytes) - held - memory.beside_vllm_bytes
    if spare < memory.vllm_bytes(longest):
        raise NoRoomError.for_vllm(memory.vllm_bytes(longest), spare)
    return int(min(spare, memory.vllm_bytes(longest, replies)))


def _room(hardware: Hardware, held: float, to_come: float) -> float:
    """The most that any rank's tensors may take. They are sure to take `held`, of which `to_come` is not yet made."""
    spare = min(hardware.gather(free_bytes(hardware))) - to_come
    return held + spare * (CPU_SHARE if hardware.cpu else 1)


def smaller(layout: PassLayout, model: Any, longest: int) -> PassLayout | None:
    """The next thing to try after running out of memory, if there is one."""
    return _ladder(model, longest).smaller(layout)


def _ladder(model: Any, longest: int) -> Ladder:
    if not model.supports_gradient_checkpointing:
        return Ladder(longest, checkpoint_every=())
    embedding = model.get_input_embeddings().weight
    offloaded = rank_count() // machine_count() * offloaded_bytes(size_of(model), embedding.element_size(), longest)
    return Ladder(longest, can_offload=not embedding.is_cpu and offloaded <= usable_ram().available)


def _size(layout: PassLayout) -> tuple[bool, bool, int, int]:
    return (
        not layout.offload_activations,
        not layout.checkpoint_activations,
        layout.checkpoint_every,
        layout.token_budget,
    )


def describe_layout(layout: PassLayout) -> str:
    checkpointing = (
        "with activation checkpointing" if layout.checkpoint_activations else "without activation checkpointing"
    )
    if layout.checkpoint_activations and layout.checkpoint_every > 1:
        checkpointing += f" of one layer in {layout.checkpoint_every}"
    if layout.offload_activations:
        checkpointing += ", and the layers' inputs in the machine's memory"
    return f"A pass takes up to {layout.token_budget:,} tokens, {checkpointing}."


def apply_layout(layout: PassLayout, log_probs: LogProbs, model: Any) -> LogProbs:
    if layout.checkpoint_activations:
        # On the language model alone, or a tower's layers would be counted with its own.
        model.parts.backbone.activation_checkpointing_enable(
            {"use_reentrant": False}, every_n_layers=layout.checkpoint_every, offload=layout.offload_activations
        )
    return replace(log_probs, token_budget=layout.token_budget)


def fit_worst_case(
    layout: PassLayout, log_probs: LogProbs, model: Any, engine: Engine, longest: int, together: int, reserved: int
) -> PassLayout:
    """Run the fullest pass until one fits, beside `reserved` bytes for the gradients and the optimizer's state."""
    model.train()
    vocabulary = model.config.get_text_config().vocab_size
    stand_in = torch.empty(reserved, dtype=torch.uint8, device=log_probs.hardware.device)
    while True:
        sized = apply_layout(layout, log_probs, model)
        try:
            with gradients_dropped(model):
                sized(model, fullest_pass(sized, longest, together, vocabulary)).sum().backward()
            break
        except Exception as error:
            if not is_out_of_memory(error) or (following := smaller(layout, model, longest)) is None:
                raise
            if engine.shards_weights:
                raise RestartSmallerError(following) from error
            layout = following
        release_memory(log_probs.hardware)
    del stand_in
    return layout


def fullest_pass(log_probs: LogProbs, longest: int, together: int, vocabulary: int) -> list[TokenSequence]:
    """The longest rows, and a shorter one in what they leave of the budget. All is trained, and nothing is shared."""
    whole, rest = divmod(max(log_probs.token_budget, longest), longest)
    lengths = [
        length // together for length in [longest] * whole + [rest] if length >= together for _ in range(together)
    ]
    rows = [
        TokenSequence((np.arange(length + 1) + first) % vocabulary, np.ones(length + 1, dtype=bool))
        for first, length in enumerate(lengths)
    ]
    passes = ([rows[index] for index in members] for members in log_probs.passes(rows, together))
    return max(passes, key=log_probs.tokens_read)


def in_fitting_passes(log_probs: LogProbs, engine: Engine, score: Callable[[LogProbs], Result]) -> Result:
    """For passes without gradients. `score` is run again with smaller ones whenever memory runs out."""
    while True:
        try:
            return score(log_probs)
        except Exception as error:
            # With sharded weights, the other ranks are still waiting in the pass that this one has left.
            if not is_out_of_memory(error) or engine.shards_weights or log_probs.token_budget == 1:
                raise
        release_memory(log_probs.hardware)
        log_probs = replace(log_probs, token_budget=log_probs.token_budget // 2)


def release_memory(hardware: Hardware) -> None:
    """Call it outside the `except` block, whose traceback keeps the failed pass's tensors alive."""
    gc.collect()
    if not hardware.cpu:
        torch.accelerator.empty_cache()


def free_bytes(hardware: Hardware) -> int:
    if hardware.cpu:
        return usable_ram().available // hardware.ranks_here
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]
