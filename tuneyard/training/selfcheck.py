"""Compares the primitive's shortcuts with the model's plain output, on the job's own device, before step 1."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from tuneyard.data.render import TokenSequence
from tuneyard.training.logprobs import LogProbs, Packing
from tuneyard.training.weights import gradients_dropped

# Ordinary text: on random tokens, a real model's rounding errors are too large to tell from a fault.
PROBE_TEXT = (
    "The ferry left the harbour at seven, and by noon the island was in sight. "
    "To make bread, mix flour, water and salt, then let the dough rest overnight. "
    "Seventeen is a prime number, because nothing but one and itself divides it."
)
PROBE_TOKENS = 12
SHARED_TOKENS = 3
# Numbers compared of each weight's gradient.
_SAMPLE = 2**18

# Mean differences in nats. Passes of one shape run the same kernels, so they must agree more closely.
ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}
SAME_SHAPE_ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 0.01}
GRADIENT_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def checked(
    log_probs: LogProbs,
    model: Any,
    tokenizer: Any,
    longest: int,
    warn: Callable[[str], None],
    *,
    try_blocks: bool,
) -> LogProbs:
    """`log_probs` with every shortcut that leaves this model's results as they are, on rows up to `longest`."""
    probes = _probes(tokenizer)
    model.eval()
    exact = _without_blocks(log_probs, model, probes, longest)
    if not try_blocks or exact.packing is not Packing.TREE_BY_BRANCH:
        return exact
    blocks, rows = replace(exact, packing=Packing.TREE_BY_BLOCK), replace(exact, packing=Packing.ROW_EACH)
    if fault := next(filter(None, exact.hardware.gather(_fault_of(blocks, rows, model, probes))), None):
        warn(f"FlexAttention {fault}, so attention runs branch by branch. The result is the same, but slower.")
        return exact
    return blocks


@torch.no_grad()
def _without_blocks(log_probs: LogProbs, model: Any, probes: list[TokenSequence], longest: int) -> LogProbs:
    """The quickest way that needs no compiled attention."""
    plain = replace(log_probs, chunked_head=False, pad_tokens=0)(model, probes[-1:])
    suits_a_tree = not log_probs.pad_tokens and longest <= attention_window(model)
    tree = replace(log_probs, packing=Packing.TREE_BY_BRANCH)
    # Most models pass with both shortcuts at once, which spares a pass.
    if suits_a_tree and _tree_is_exact(tree, model, probes, plain):
        return tree
    if not _head_agrees(replace(log_probs, pad_tokens=0), model, probes[-1], plain):
        log_probs, tree = replace(log_probs, chunked_head=False), replace(tree, chunked_head=False)
        if suits_a_tree and _tree_is_exact(tree, model, probes, plain):
            return tree
    unshared = replace(log_probs, packing=Packing.UNSHARED)
    return unshared if not log_probs.pad_tokens and _keeps_apart(unshared, model, probes, plain) else log_probs


def _probes(tokenizer: Any) -> list[TokenSequence]:
    """Three sequences that part at the same token. In a tree, the last one comes after either of the others."""
    tokens = np.resize(tokenizer.encode(PROBE_TEXT, add_special_tokens=False), (3, PROBE_TOKENS))
    tokens[:, : SHARED_TOKENS + 1] = tokens[0, : SHARED_TOKENS + 1]
    tokens[:, SHARED_TOKENS] = np.unique(tokens)[:3]
    return [TokenSequence(row, np.ones(PROBE_TOKENS, dtype=bool)) for row in tokens]


def attention_window(model: Any) -> float:
    """A tree's mask has no window, which is exact only while every sequence fits in the model's."""
    config = model.config.get_text_config()
    if set(getattr(config, "layer_types", None) or [None]) == {"full_attention"}:
        return float("inf")
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    return min((window for window in windows if isinstance(window, int) and window > 0), default=float("inf"))


def _head_agrees(log_probs: LogProbs, model: Any, probe: TokenSequence, plain: torch.Tensor) -> bool:
    try:
        return _distance(log_probs(model, [probe]), plain) <= ROUNDING[log_probs.hardware.dtype]
    except AttributeError:
        # The model is not a backbone followed by one linear layer.
        _recover(model)
        return False


def _tree_is_exact(tree: LogProbs, model: Any, probes: list[TokenSequence], plain: torch.Tensor) -> bool:
    # In training mode, so that dropout shows as a difference: sequences that share a node would share its noise.
    model.train()
    try:
        return _keeps_apart(tree, model, probes, plain)
    except Exception:
        # A model that applies the mask by itself fails on our placeholder, each in a way of its own.
        _recover(model)
        return False
    finally:
        model.eval()


def _keeps_apart(log_probs: LogProbs, model: Any, probes: list[TokenSequence], plain: torch.Tensor) -> bool:
    """A model that ignores position_ids, or has recurrent layers, lets a sequence see the one before it."""
    dtype = log_probs.hardware.dtype
    first, second = (log_probs(model, [before, probes[-1]])[-len(plain) :] for before in probes[:2])
    return _distance(first, second) <= SAME_SHAPE_ROUNDING[dtype] and _distance(first, plain) <= ROUNDING[dtype]


def _fault_of(fast: LogProbs, plain: LogProbs, model: Any, probes: list[TokenSequence]) -> str | None:
    def run(way: LogProbs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        samples: dict[str, torch.Tensor] = {}
        with gradients_dropped(model, lambda name, whole: samples.update({name: whole.flatten()[:_SAMPLE].clone()})):
            (scores := way(model, probes)).sum().backward()
        return scores.detach(), samples

    expected, expected_samples = run(plain)
    try:
        scores, samples = run(fast)
    except Exception as error:
        _recover(model)
        return f"failed on this device ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    dtype, expected_gradient = fast.hardware.dtype, torch.cat(list(expected_samples.values()))
    gradient = torch.cat([samples.get(name, 0 * sample) for name, sample in expected_samples.items()])
    gradient_error = ((gradient - expected_gradient).norm() / expected_gradient.norm()).item()
    if _distance(scores, expected) <= ROUNDING[dtype] and gradient_error <= GRADIENT_ROUNDING[dtype]:
        return None
    return f"disagreed with plain attention on this device (gradient error {gradient_error:.1e})"


def _recover(model: Any) -> None:
    """From a pass that raised halfway."""
    if isinstance(model, FSDPModule):
        model.reset_iter_state()
    model.zero_grad()


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second).abs().mean().item()
