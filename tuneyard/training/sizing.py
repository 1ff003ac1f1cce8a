"""Choosing the token budget and activation checkpointing from the memory that is free."""

import gc
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from tuneyard.data.memory import token_budget
from tuneyard.data.render import TokenSequence
from tuneyard.spec.events import PassLayout
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import LogProbs

_PROBE_TOKENS = 16
# The rest is for the backward pass's own tensors, the head's logits and fragmentation.
_SHARE_FOR_ACTIVATIONS = 0.65
# Checkpointing runs every layer twice, so smaller passes are the better trade until they get this small.
_SMALLEST_WORTHWHILE = 2048


def choose_layout(log_probs: LogProbs, model: Any, longest: int, wanted: int | None) -> PassLayout:
    """The same on every rank. `wanted` is the user's budget, which is lowered only if it does not fit."""
    hardware = log_probs.hardware
    budget = wanted or token_budget(longest, hardware.cpu)
    room = _SHARE_FOR_ACTIVATIONS * (_free_bytes(hardware) - _optimizer_bytes(model))
    fitting = min(hardware.gather(room / _saved_bytes_per_token(log_probs, model)))
    layout = PassLayout(token_budget=budget, checkpoint_activations=False)
    while not layout.checkpoint_activations and max(layout.token_budget, longest) > fitting:
        if (following := smaller(layout, model, longest)) is None:
            break
        layout = following
    # The CPU has no error to catch: the kernel kills the process.
    if not hardware.cpu:
        layout = fit_worst_case(layout, log_probs, model, longest)
    return min(hardware.gather(layout), key=lambda item: (not item.checkpoint_activations, item.token_budget))


def smaller(layout: PassLayout, model: Any, longest: int) -> PassLayout | None:
    """The next thing to try after running out of memory, if there is one."""
    can_checkpoint = not layout.checkpoint_activations and model.supports_gradient_checkpointing
    floor = max(longest, _SMALLEST_WORTHWHILE) if can_checkpoint else longest
    if layout.token_budget > floor:
        return layout.model_copy(update={"token_budget": max(floor, layout.token_budget // 2)})
    return layout.model_copy(update={"checkpoint_activations": True}) if can_checkpoint else None


def describe_layout(layout: PassLayout) -> str:
    checkpointing = "with" if layout.checkpoint_activations else "without"
    return f"A pass takes up to {layout.token_budget:,} tokens, {checkpointing} activation checkpointing."


def apply_layout(layout: PassLayout, log_probs: LogProbs, model: Any) -> LogProbs:
    if layout.checkpoint_activations:
        model.activation_checkpointing_enable({"use_reentrant": False})
    return replace(log_probs, token_budget=layout.token_budget)


def fit_worst_case(layout: PassLayout, log_probs: LogProbs, model: Any, longest: int) -> PassLayout:
    """Run a full pass of the longest rows, all trained and with nothing shared, until one fits."""
    model.train()
    optimizer_room = torch.empty(_optimizer_bytes(model), dtype=torch.uint8, device=log_probs.hardware.device)
    while True:
        sized = apply_layout(layout, log_probs, model)
        rows = [_filled(first, longest + 1) for first in range(max(1, layout.token_budget // longest))]
        try:
            sized(model, [rows[index] for index in sized.passes(rows)[0]]).sum().backward()
            break
        except torch.OutOfMemoryError:
            if (following := smaller(layout, model, longest)) is None:
                raise
            layout = following
        finally:
            model.zero_grad()
        release_memory(log_probs.hardware)
    del optimizer_room
    return layout


def release_memory(hardware: Hardware) -> None:
    """Call it outside the `except` block, whose traceback keeps the failed pass's tensors alive."""
    gc.collect()
    if not hardware.cpu:
        torch.accelerator.empty_cache()


def _filled(first_token: int, length: int) -> TokenSequence:
    return TokenSequence((np.arange(length) + first_token) % 200, np.ones(length, dtype=bool))


def _optimizer_bytes(model: Any) -> int:
    """A gradient and AdamW's two moments."""
    return 3 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def _free_bytes(hardware: Hardware) -> int:
    if hardware.cpu:
        return psutil.virtual_memory().available // hardware.ranks
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]


def _saved_bytes_per_token(log_probs: LogProbs, model: Any) -> float:
    """What autograd keeps for the backward pass. Two lengths tell it from what does not grow, such as weights."""

    def saved(tokens: int) -> int:
        storages: dict[int, torch.Tensor] = {}

        def note(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            plain(model, [_filled(0, tokens + 1)])
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    plain = LogProbs(log_probs.hardware, log_probs.token_budget, chunked_head=log_probs.chunked_head)
    return max(1, saved(2 + _PROBE_TOKENS) - saved(2)) / _PROBE_TOKENS
