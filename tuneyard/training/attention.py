"""Attention over a prefix tree, at a cost that follows the tree and not the square of its row.

A model hands its attention mask to every layer unread, provided that it has four dimensions. So a placeholder mask
carries the tree to our wrapper of transformers' SDPA function, and any other call goes on to the original.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tuneyard.training.packing import Pack

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float | None], torch.Tensor]

FLEX_BLOCK = 128
_SMALLEST_BUCKET = 1024


def by_branch(pack: Pack, device: torch.device) -> Kernel:
    """One SDPA call for each branch, over the keys on its path. It runs on any device."""
    counts, lengths = [count for count, _ in pack.branches], [len(path) for _, path in pack.branches]
    on_paths = torch.from_numpy(np.concatenate([path for _, path in pack.branches])).to(device)
    masks = [
        None if count == length else torch.ones(count, length, dtype=torch.bool, device=device).tril(length - count)
        for count, length in zip(counts, lengths, strict=True)
    ]

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        if device.type != "cpu":
            # The GPU kernel that takes a mask does not take grouped keys.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        # One gather and a split, since the backward pass of each slice would fill a whole row with zeros.
        keys, values = (part.index_select(2, on_paths).split(lengths, dim=2) for part in (key, value))
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            for q, k, v, mask in zip(query.split(counts, dim=2), keys, values, masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    return attend


def tree_block_mask(pack: Pack, device: torch.device) -> BlockMask:
    """For a row padded to a power of two, so that few kernels are built. Blocks of padding are skipped."""
    size = max(_SMALLEST_BUCKET, 1 << (len(pack.ends) - 1).bit_length())
    ends = pad(torch.from_numpy(pack.ends).int(), (0, size - len(pack.ends))).to(device)
    by_block = ends.view(-1, FLEX_BLOCK)
    keys = torch.arange(len(by_block), device=device)
    queries = keys[:, None]
    whole = (keys < queries) & (by_block.amin(dim=1) >= (queries + 1) * FLEX_BLOCK)
    partial = (keys <= queries) & (by_block.amax(dim=1) > queries * FLEX_BLOCK) & ~whole

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        blocks = blocks.int()[None, None]
        return blocks.sum(dim=-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    def is_ancestor(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(whole), BLOCK_SIZE=FLEX_BLOCK, mask_mod=is_ancestor)


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def by_block(pack: Pack, device: torch.device) -> Kernel:
    """One block-sparse FlexAttention call. It has no backward pass on the CPU."""
    mask = tree_block_mask(pack, device)
    length = len(pack.tokens)

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        # Only attention sees the padding: the linear layers, where the time goes, run on the real tokens.
        padding = (0, 0, 0, mask.shape[-1] - length)
        padded = [pad(part.to(value.dtype), padding).contiguous() for part in (query, key, value)]
        # There is a kernel for each bucket, with and without gradients. Past the limit, torch would run dense
        # attention. It is set at each call: it holds for one thread, and checkpointing runs layers again on another.
        with torch._dynamo.config.patch(recompile_limit=64):
            output = _compiled_flex()(*padded, block_mask=mask, scale=scale, enable_gqa=True)
        return output[:, :, :length].transpose(1, 2).contiguous()

    return attend


def carrying(kernel: Kernel, device: torch.device) -> torch.Tensor:
    """The placeholder. Its shape suits no row, so a model that applies it by itself fails and is not misread."""
    mask: Any = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)
    mask.tree_kernel = kernel
    return mask


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    if (kernel := getattr(attention_mask, "tree_kernel", None)) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("dropout") or any(kwargs.get(name) is not None for name in ("position_bias", "softcap")):
        raise NotImplementedError("Attention over a tree takes no dropout, bias or soft cap.")
    return kernel(query, key, value, kwargs.get("scaling")), None


AttentionInterface.register("sdpa", _attention)
