"""Linear layers laid out for sampling on the CPU.

A matrix product first copies its weight into the order that its kernel reads. With one row for each reply, that copy
takes as long as the arithmetic, so here it is made once for all of a batch's tokens, with the adapter added in.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from tuneyard.data.memory import MOST_REPACKED_BYTES
from tuneyard.training.lora import is_fused, merged_weight

FEWEST_TOKENS = 8
_USUAL_ROWS = 16


@contextmanager
def repacked(model: Any, tokens: int) -> Iterator[None]:
    """For sampling `tokens` tokens with no gradient. It does nothing where it would not pay."""
    weights = list(model.parameters())
    suited = (
        all(_is_plain(weight) for weight in weights) and sum(weight.nbytes for weight in weights) <= MOST_REPACKED_BYTES
    )
    with ExitStack() as stack:
        if suited and tokens >= FEWEST_TOKENS and torch.backends.mkldnn.is_available():
            for layer, weight in _linear_layers(model):
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
                stack.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(_product, packed, layer.bias)
        yield


def _is_plain(weight: torch.Tensor) -> bool:
    is_whole = type(weight.data) is torch.Tensor
    return is_whole and weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _linear_layers(module: torch.nn.Module) -> Iterator[tuple[Any, torch.Tensor]]:
    if is_fused(module):
        yield module, merged_weight(module)
    elif type(module) is torch.nn.Linear:
        yield module, module.weight.detach()
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _product(packed: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
