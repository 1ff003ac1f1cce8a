"""Choosing the token budget and activation checkpointing from the memory that is free."""

import gc
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tuneyard.data.memory import token_budget
from tuneyard.data.render import TokenSequence
from tuneyard.spec.events import PassLayout
from tuneyard.spec.ram import usable_ram
from tuneyard.training.engines.base import Engine
from tuneyard.training.failures import RestartSmallerError
from tuneyard.training.hardware import Hardware
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.weights import gradients_dropped, trained_weights

_PROBE_TOKENS = 16
# The rest is for the backward pass's own tensors, the head's logits and fragmentation.
SHARE_FOR_ACTIVATIONS = 0.65
# Checkpointing runs every layer twice, so smaller passes are the better trade until they get this small.
_SMALLEST_WORTHWHILE = 2048


def choose_layout(
    log_probs: LogProbs, model: Any, engine: Engine, longest: int, together: int, wanted: int | None
) -> PassLayout:
    """The same on every rank. `wanted` is the user's budget, which is lowered only if it does not fit.

    `longest` is the most tokens that `together` sequences, which no pass can split, may have.
    """
    hardware = log_probs.hardware
    layout = PassLayout(token_budget=wanted or token_budget(longest, hardware.cpu))
    room = min(hardware.gather(SHARE_FOR_ACTIVATIONS * (spare_bytes(model, engine))))
    # Measuring takes two passes, which a job with room to spare need not wait for.
    if room < max(layout.token_budget, longest) * _most_bytes_per_token(model):
        fitting = min(hardware.gather(room / saved_bytes_per_token(log_probs, model)))
        layout = shrunk(layout, model, longest, fitting)
    # The CPU has no error to catch: the kernel kills the process.
    if not hardware.cpu:
        layout = fit_worst_case(layout, log_probs, model, engine, longest, together)
    return min(hardware.gather(layout), key=lambda item: (not item.checkpoint_activations, item.token_budget))


def shrunk(layout: PassLayout, model: Any, longest: int, fitting: float) -> PassLayout:
    """`fitting` is how many tokens a pass can hold without checkpointing."""
    while not layout.checkpoint_activations and max(layout.token_budget, longest) > fitting:
        if (following := smaller(layout, model, longest)) is None:
            break
        layout = following
    return layout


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


def fit_worst_case(
    layout: PassLayout, log_probs: LogProbs, model: Any, engine: Engine, longest: int, together: int = 1
) -> PassLayout:
    """Run a full pass of the longest rows, all trained and with nothing shared, until one fits."""
    model.train()
    optimizer_room = torch.empty(_state_bytes(model, engine), dtype=torch.uint8, device=log_probs.hardware.device)
    while True:
        sized = apply_layout(layout, log_probs, model)
        count = max(1, layout.token_budget // longest) * together
        rows = [_filled(first, longest // together + 1) for first in range(count)]
        try:
            with gradients_dropped(model):
                sized(model, [rows[index] for index in sized.passes(rows, together)[0]]).sum().backward()
            break
        except torch.OutOfMemoryError as error:
            if (following := smaller(layout, model, longest)) is None:
                raise
            if engine.shards_weights:
                raise RestartSmallerError(following) from error
            layout = following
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


def spare_bytes(model: Any, engine: Engine) -> int:
    """What this device has left once gradients and optimizer state are in place."""
    return free_bytes(engine.hardware) - _state_bytes(model, engine)


def _state_bytes(model: Any, engine: Engine) -> int:
    return engine.state_bytes(4 * sum(weight.numel() for weight in trained_weights(model).values()))


def _most_bytes_per_token(model: Any) -> int:
    """Four fp32 copies of every matrix's input and output. Llama and its kin keep about one."""
    vocabulary = model.config.get_text_config().vocab_size
    shapes = [weight.shape for weight in model.parameters() if weight.ndim > 1 and vocabulary not in weight.shape]
    return 16 * sum(math.prod(experts) * (rows + columns) for *experts, rows, columns in shapes)


def cached_numbers_per_token(model: Any) -> int:
    """The keys and values that sampling keeps."""
    config = model.config.get_text_config()
    # Some architectures name none of these. The hidden size is then an upper bound for a token's keys.
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_size * config.num_hidden_layers


def free_bytes(hardware: Hardware) -> int:
    if hardware.cpu:
        return usable_ram().available // hardware.ranks
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]


def saved_bytes_per_token(log_probs: LogProbs, model: Any) -> float:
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
