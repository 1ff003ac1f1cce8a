"""Compares the primitive's shortcuts with the model's plain output, on the job's own device, before step 1."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tuneyard.data.render import TokenSequence
from tuneyard.training.logprobs import LogProbs

# Ordinary text: on random tokens, a real model's rounding errors are too large to tell from a fault.
PROBE_TEXT = (
    "The ferry left the harbour at seven, and by noon the island was in sight. "
    "To make bread, mix flour, water and salt, then let the dough rest overnight. "
    "Seventeen is a prime number, because nothing but one and itself divides it."
)
PROBE_TOKENS = 14

# Mean differences in nats. Passes of one shape run the same kernels, so they must agree more closely.
ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}
SAME_SHAPE_ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 0.01}


@torch.no_grad()
def checked(log_probs: LogProbs, model: Any, tokenizer: Any) -> LogProbs:
    """`log_probs` without the shortcuts that would change this model's results."""
    model.eval()
    tokens = np.resize(tokenizer.encode(PROBE_TEXT, add_special_tokens=False), (3, PROBE_TOKENS))
    probe, neighbour, other_neighbour = (TokenSequence(row, np.ones(PROBE_TOKENS, dtype=bool)) for row in tokens)
    dtype = log_probs.hardware.dtype

    plain = replace(log_probs, chunked_head=False)(model, [probe])
    try:
        head_agrees = _distance(log_probs(model, [probe]), plain) <= ROUNDING[dtype]
    except AttributeError:
        # The model is not a backbone followed by one linear layer.
        head_agrees = False
    log_probs = replace(log_probs, chunked_head=head_agrees)

    # A model that ignores position_ids, or has recurrent layers, lets a sequence see the one before it.
    packed, repacked = (log_probs(model, [before, probe])[-len(plain) :] for before in (neighbour, other_neighbour))
    isolated = _distance(packed, repacked) <= SAME_SHAPE_ROUNDING[dtype]
    return replace(log_probs, packed=isolated and _distance(packed, plain) <= ROUNDING[dtype])


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second).abs().mean().item()
