"""QLoRA's 4-bit layers for FSDP, which are quantised a block at a time, as the block is sharded."""

from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module


class ShardableFourBit(torch.nn.Linear):
    """Its packed weight is a plain tensor of bytes, which FSDP slices and gathers like any other.

    Stored as floats, some would be NaNs, whose bits a copy on a GPU does not keep.
    """

    quant_state: Any = None

    def quantise(self, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        whole = self.weight.detach().to(device)
        packed, self.quant_state = quantize_4bit(whole, quant_type="nf4", compress_statistics=True)
        self.weight = torch.nn.Parameter(packed, requires_grad=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        from bitsandbytes import matmul_4bit

        output = matmul_4bit(input.to(self.quant_state.dtype), self.weight, self.quant_state, bias=self.bias)
        return output.to(input.dtype)


def defer_quantising(model: Any) -> None:
    """Marks the layers that transformers would quantise as it loads. Their weights stay mapped from the disk."""
    spared = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    for path, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and should_convert_module(path, spared):
            layer.__class__ = ShardableFourBit


def quantise_deferred(block: torch.nn.Module, device: torch.device) -> None:
    for layer in block.modules():
        if isinstance(layer, ShardableFourBit) and layer.quant_state is None:
            layer.quantise(device)
