"""Linear layers laid out for sampling on the CPU.

A matrix product first copies its weight into the order that its kernel reads. With one row for each reply, that copy
takes as long as the arithmetic, so here it is made once for all of a batch's tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tuneyard.data.memory import MOST_REPACKED_BYTES
from tuneyard.data.model.layer_names import is_idle
from tuneyard.training.model.lora import AdaptedForward, is_fused, scaled_matrices
from tuneyard.training.model.patching import Forwards, replaced
from tuneyard.training.runtime.hardware import cpu_is_fast_at_bf16

FEWEST_TOKENS = 8
_USUAL_ROWS = 16


def repacked(model: Any, tokens: int) -> AbstractContextManager[None]:
    """For sampling `tokens` tokens with no gradient. It does nothing where it would not pay."""
    return replaced(repacked_forwards(model) if tokens >= FEWEST_TOKENS else {})


def repacked_forwards(model: Any) -> Forwards:
    """They hold a copy of the weights as they are now. There are none for a large model, or on another device."""
    weights, dtype = list(model.parameters()), model.get_input_embeddings().weight.dtype
    is_plain = all(type(weight.data) is torch.Tensor and weight.is_cpu for weight in weights)
    if dtype == torch.bfloat16:
        is_fast = cpu_is_fast_at_bf16()
    else:
        is_fast = (
            dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and torch.backends.mkldnn.is_available()
        )
    if not (is_plain and is_fast and sum(weight.nbytes for weight in weights) <= MOST_REPACKED_BYTES):
        return {}
    return {layer: _repacked_forward(layer) for layer in _linear_layers(model, dtype)}


def _linear_layers(module: Any, dtype: torch.dtype) -> Iterator[Any]:
    if is_fused(module) or type(module) is torch.nn.Linear:
        yield from [module] if module.weight.dtype == dtype else []
    else:
        for name, child in module.named_children():
            # A tower's features are kept, and must be the same whether sampling or training asked for them first.
            yield from () if is_idle(name) else _linear_layers(child, dtype)


def _repacked_forward(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    weight, adapter = layer.weight.detach(), None
    if is_fused(layer) and not layer.disable_adapters:
        down, up = scaled_matrices(layer)
        if weight.dtype == torch.float32:
            weight = torch.addmm(weight, up, down)
        else:
            # Added to weights in bf16, nearly all of a small update would be rounded away.
            adapter = down.to(weight.dtype), up.to(weight.dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    product = partial(_product, packed, layer.bias, weight.dtype)
    return AdaptedForward(product, *adapter, 1) if adapter else product


def _product(packed: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.to(dtype), packed, bias, "none", [], "")
