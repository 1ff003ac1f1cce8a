"""A leaner forward pass for LoRA than PEFT's, with the same weights and the same result."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear


def fuse_lora(model: Any) -> None:
    for layer in model.modules():
        if is_fused(layer):
            layer.forward = MethodType(_forward, layer)
            layer.cast_matrices = None


def is_fused(layer: Any) -> bool:
    return type(layer) is LoraLinear and type(layer.base_layer) is torch.nn.Linear


def has_adapter(layer: Any) -> bool:
    return isinstance(layer, LoraLayer) or isinstance(layer.forward, AdaptedForward)


@contextmanager
def head_adapter_hidden(model: Any) -> Iterator[None]:
    """TRL's trainers refuse an adapter on the head, which their own scoring would miss. Ours does not miss it."""
    head = model.get_output_embeddings()
    model.get_output_embeddings = lambda: getattr(head, "base_layer", head)
    try:
        yield
    finally:
        del model.get_output_embeddings


def scaled_matrices(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The down and the up matrix, with the scaling multiplied into the second."""
    down, up = _matrices(layer)
    return down.detach(), up.detach() * layer.scaling[layer.active_adapters[0]]


@contextmanager
def cast_together(block: torch.nn.Module) -> Iterator[None]:
    """Has a block's adapters scaled and cast to bf16 all at once, and their gradients back: 4 kernels and not 42."""
    layers: list[Any] = [layer for layer in block.modules() if is_fused(layer)]

    def cast(*_: object) -> None:
        # FSDP has cast them as it gathered them.
        weights = [weight for layer in layers for weight in _matrices(layer) if weight.dtype == torch.float32]
        scales = [scale for layer in layers for scale in (1.0, layer.scaling[layer.active_adapters[0]])]
        is_wanted = weights and torch.is_autocast_enabled(weights[0].device.type)
        copies = _Cast.apply(scales, *weights) if is_wanted else ()
        for index, layer in enumerate(layers):
            layer.cast_matrices = copies[2 * index : 2 * index + 2] or None

    try:
        with block.register_forward_pre_hook(cast):
            yield
    finally:
        for layer in layers:
            layer.cast_matrices = None


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: list[float], *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.scales = scales
        return _copies(torch._foreach_mul(weights, scales), torch.bfloat16)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        copies = _copies(gradients, torch.float32)
        torch._foreach_mul_(copies, ctx.scales)
        return None, *copies


def _copies(tensors: tuple[torch.Tensor, ...], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(copies, tensors)
    return copies


class AdaptedForward:
    """For a layer that PEFT has not wrapped, so that one loaded model can change adapters between two tokens."""

    def __init__(self, layer: Any, down: torch.Tensor, up: torch.Tensor, scaling: float) -> None:
        """`layer` may also be a function that stands for one."""
        self._plain_forward = getattr(layer, "forward", layer)
        self._owns_output = type(layer) is torch.nn.Linear or self._plain_forward is layer
        self._down, self._up, self._scaling = down, up, scaling

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self._plain_forward(rows)
        # A quantised layer may return a view that autograd forbids writing to.
        output = output if self._owns_output else output.clone()
        _add_product(output, rows, self._down, self._up, self._scaling)
        return output.view(*inputs.shape[:-1], output.shape[-1])


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = linear(rows, layer.base_layer.weight, layer.base_layer.bias)
    if not layer.disable_adapters:
        [name] = layer.active_adapters
        kept = layer.lora_dropout[name](rows)
        down, up = layer.cast_matrices or _matrices(layer)
        _add_product(output, kept, down, up, 1 if layer.cast_matrices else layer.scaling[name])
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _matrices(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    [name] = layer.active_adapters
    return layer.lora_A[name].weight, layer.lora_B[name].weight


def _add_product(
    output: torch.Tensor, rows: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scaling: float
) -> None:
    """Adds in place, where PEFT makes, scales and adds a second tensor of the output's size."""
    # Autocast leaves in-place operations alone.
    output.addmm_(linear(rows, down).to(output.dtype), up.to(output.dtype).T, alpha=scaling)
