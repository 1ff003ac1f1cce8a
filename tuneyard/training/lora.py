"""A leaner forward pass for PEFT's LoRA layers, with the same weights and the same result."""

from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch.nn.functional import linear


def fuse_lora(model: Any) -> None:
    for layer in model.modules():
        if is_fused(layer):
            layer.forward = MethodType(_forward, layer)


def is_fused(layer: Any) -> bool:
    return type(layer) is LoraLinear and type(layer.base_layer) is torch.nn.Linear


def merged_weight(layer: Any) -> torch.Tensor:
    weight = layer.base_layer.weight.detach()
    if layer.disable_adapters:
        return weight
    [name] = layer.active_adapters
    return torch.addmm(weight, layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Adds the adapter's product into the output, where PEFT makes, scales and adds a second tensor of that size."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = linear(rows, layer.base_layer.weight, layer.base_layer.bias)
    if not layer.disable_adapters:
        [name] = layer.active_adapters
        # Autocast leaves in-place operations alone.
        up = layer.lora_B[name].weight.to(output.dtype)
        down = linear(layer.lora_dropout[name](rows), layer.lora_A[name].weight)
        output.addmm_(down, up.T, alpha=layer.scaling[name])
    return output.view(*inputs.shape[:-1], output.shape[-1])
