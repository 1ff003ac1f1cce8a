"""Three ways to attend over a prefix tree, each at a cost that follows the tree and not the square of its row."""

import inspect
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from tuneyard.data.memory import LONGEST_WRITTEN_OUT, SHORTEST_RUN, SMALLEST_FLEX_ROW
from tuneyard.data.rendering.image_ids import is_image
from tuneyard.training.logprobs.packing import Pack
from tuneyard.training.model.patching import many_recompiles
from tuneyard.training.runtime.hardware import Hardware

FLEX_BLOCK = 128
_WIDEST_USUAL_HEAD = 128
# PyTorch 2.11 takes grouped keys without being told.
_GROUPED_KEYS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True)


class Reach(NamedTuple):
    """How far back a layer sees: a sliding window that includes the token itself, or to the start of its chunk."""

    tokens: int | None = None
    is_chunked: bool = False

    def earliest(self, positions: Any) -> Any:
        """The first position that each of these sees."""
        if self.tokens is None:
            return 0 * positions
        return positions - positions % self.tokens if self.is_chunked else np.maximum(positions - self.tokens + 1, 0)


Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float, Reach, torch.Tensor | None], torch.Tensor]
"""Takes queries, keys and values as (1, head, node, feature), the scale, the reach, and each head's sink: a logit that
joins the softmax and has no value. Gives (1, node, head, feature)."""
Kernel = Callable[[Pack, Hardware], Attend]


class _Runs:
    """A pack's branches, cut wherever a position is a multiple of `step`, each with the keys that it can see."""

    def __init__(self, pack: Pack, hardware: Hardware, reach: Reach, step: int | None, whole: bool = False) -> None:
        """With `whole`, no cut goes through an image."""
        self.counts, self.keys = [], []
        for count, path in pack.branches:
            start = len(path) - count
            steps = range(start - start % step + step, len(path), step) if step else []
            cuts = [cut for cut in steps if not (whole and is_image(pack.tokens[path[cut]]))]
            for begin, end in pairwise([start, *cuts, len(path)]):
                self.counts.append(end - begin)
                self.keys.append(path[reach.earliest(begin) : end])
        self.lengths = [len(part) for part in self.keys]
        self._nodes = None if self.lengths == self.counts else hardware.upload(np.concatenate(self.keys))

    def gathered(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor if self._nodes is None else tensor.index_select(dim, self._nodes)


def by_branch(pack: Pack, hardware: Hardware, *, whole_images: bool = False) -> Attend:
    """One SDPA call for each branch. It runs on any device. With `whole_images`, a token sees all of its image."""

    @cache
    def plan(reach: Reach, has_sinks: bool) -> tuple[_Runs, list[torch.Tensor | None]]:
        # Cut by the window, a long branch costs its length and not the square of it.
        step = reach.tokens if reach.is_chunked else reach.tokens and max(reach.tokens, SHORTEST_RUN)
        runs = _Runs(pack, hardware, reach, step, whole_images)

        def mask(count: int, keys: np.ndarray) -> torch.Tensor | None:
            length = len(keys)
            window = min(reach.tokens or length, length)
            if whole_images and is_image(pack.tokens[keys[-count:]]).any():
                return _with_whole_images(pack.tokens[keys], count, window, hardware)
            is_long = hardware.cpu and length > LONGEST_WRITTEN_OUT
            if length == window and not has_sinks and (count == length or is_long):
                return None
            seen = torch.ones(count, length, dtype=torch.bool, device=hardware.device)
            seen = seen.tril(length - count).triu(length - count - window + 1)
            return pad(seen, (0, 1), value=True) if has_sinks else seen

        return runs, list(map(mask, runs.counts, runs.keys))

    most_written_out = LONGEST_WRITTEN_OUT if hardware.cpu and hardware.mixed_precision else 0

    def attend(query: Any, key: Any, value: Any, scale: float, reach: Reach, sinks: torch.Tensor | None) -> Any:
        runs, masks = plan(reach, sinks is not None)
        features = value.shape[-1]
        if sinks is not None:
            # A sink is one more key, which only a feature of its own can score. Kernels want multiples of 8.
            logits = (sinks / scale).to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:-1], 1)
            query, key, value = torch.cat([pad(query, (0, 7)), logits], dim=-1), pad(key, (0, 8)), pad(value, (0, 8))
        if not hardware.cpu:
            # The GPU kernel that takes a mask does not take grouped keys.
            key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        # One gather and a split, since the backward pass of each slice would fill a whole row with zeros.
        keys, values = (runs.gathered(part, 2).split(runs.lengths, dim=2) for part in (key, value))
        if sinks is not None:
            sink_key = pad(torch.ones_like(key[:, :, :1, :1]), (key.shape[-1] - 1, 0))
            keys = tuple(torch.cat([part, sink_key], dim=2) for part in keys)
            values = tuple(pad(part, (0, 0, 0, 1)) for part in values)
        outputs = [
            (_written_out if k.shape[2] <= most_written_out else _attend_run)(q, k, v, mask, scale)
            for q, k, v, mask in zip(query.split(runs.counts, dim=2), keys, values, masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2)[..., :features] for output in outputs], dim=1)

    return attend


def _with_whole_images(keys: np.ndarray, count: int, window: int, hardware: Hardware) -> torch.Tensor:
    """The mask for the last `count` of these tokens. A window limits only how far back they see."""
    runs = hardware.upload(np.cumsum(np.r_[True, keys[1:] != keys[:-1]] | ~is_image(keys)))
    return (runs <= runs[-count:, None]).triu(len(keys) - count - window + 1)


def _attend_run(query: Any, key: Any, value: Any, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Without a mask, each query sees all keys up to its own, and the last query's is the last key."""
    count, length = query.shape[2], key.shape[2]
    if mask is not None or count == length:
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
    # Every layer would keep a mask of count * length numbers. With the queries in reverse, each row of it is the one
    # before moved by a place, so all can be views of one line. Autocast would write it out, to change its type.
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    line = torch.zeros(count + length - 1, dtype=dtype)
    line[length:] = -torch.inf
    mask = line.as_strided((count, length), (1, 1))
    return scaled_dot_product_attention(query.flip(2), key, value, mask, scale=scale, enable_gqa=True).flip(2)


def _written_out(query: Any, key: Any, value: Any, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """As `_attend_run`, by plain products. In bf16 on the CPU, SDPA takes three times as long over a short run."""
    (_, heads, count, features), (_, groups, length, _) = query.shape, key.shape
    rows, keys = query.to(torch.bfloat16).reshape(groups, -1, features), key[0].to(torch.bfloat16).mT
    hidden = torch.full((count, length), -torch.inf, dtype=torch.bfloat16)
    hidden = hidden.triu_(length - count + 1) if mask is None else hidden.masked_fill_(mask, 0)
    with torch.no_grad():
        # A product rounds only after it has added this. So scores in the hundreds, as Qwen has, keep their digits.
        offsets = hidden.repeat(heads, 1).view(groups, -1, length)
        offsets -= torch.baddbmm(offsets, rows, keys, alpha=scale).amax(2, keepdim=True)
    weights = torch.baddbmm(offsets, rows, keys, alpha=scale).softmax(2)
    return (weights @ value[0].to(torch.bfloat16)).view(1, heads, count, -1)


def by_varlen(pack: Pack, hardware: Hardware) -> Attend:
    """One call of FlashAttention for all branches. It aligns a branch's last query with its last key."""

    @cache
    def plan(reach: Reach) -> tuple[_Runs, torch.Tensor, torch.Tensor]:
        runs = _Runs(pack, hardware, reach, reach.tokens if reach.is_chunked else None)
        queries, keys = (hardware.upload(np.cumsum([0, *part], dtype=np.int32)) for part in (runs.counts, runs.lengths))
        return runs, queries, keys

    def attend(query: Any, key: Any, value: Any, scale: float, reach: Reach, sinks: torch.Tensor | None) -> Any:
        assert sinks is None, "The self-check does not offer this kernel to a model with sinks."
        runs, query_starts, key_starts = plan(reach)
        query, key, value = (part.squeeze(0).transpose(0, 1).to(hardware.dtype) for part in (query, key, value))
        output: Any = varlen_attn(
            *(query, runs.gathered(key, 0), runs.gathered(value, 0), query_starts, key_starts),
            # With one query at most, FlashAttention takes a path that is meant for decoding.
            *(max(2, *runs.counts), max(2, *runs.lengths)),
            scale=scale,
            window_size=(reach.tokens - 1 if reach.tokens and not reach.is_chunked else -1, 0),
            **_GROUPED_KEYS,
        )
        return output[None]

    return attend


def tree_block_mask(pack: Pack, hardware: Hardware, reach: Reach) -> BlockMask:
    """For a row padded to a power of two, so that few kernels are built. Blocks of padding are skipped."""
    size = max(SMALLEST_FLEX_ROW, 1 << (len(pack.ends) - 1).bit_length())
    columns = [
        np.pad(column, (0, size - len(column))).astype(np.int32)
        for column in (pack.ends, pack.positions, reach.earliest(pack.positions))
    ]
    block_ends, block_positions, block_earliest = (column.reshape(-1, FLEX_BLOCK) for column in columns)
    keys = np.arange(len(block_ends))
    queries = keys[:, None]
    whole = (keys < queries) & (block_ends.min(1) >= (queries + 1) * FLEX_BLOCK)
    whole &= block_positions.min(1) >= block_earliest.max(1)[queries]
    partial = (keys <= queries) & (block_ends.max(1) > queries * FLEX_BLOCK) & ~whole
    partial &= block_positions.max(1) >= block_earliest.min(1)[queries]

    def listed(blocks: np.ndarray) -> list[torch.Tensor]:
        parts = blocks.sum(1), np.argsort(~blocks, kind="stable")
        return [hardware.upload(part.astype(np.int32)[None, None]) for part in parts]

    ends, positions, earliest = map(hardware.upload, columns)

    def is_seen(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] >= earliest[query])

    lists: Any = [*listed(partial), *listed(whole)]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=is_seen)  # type: ignore[misc]


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def flex_options(head_size: int) -> dict[str, int] | None:
    """With its usual tiles, FlexAttention needs more shared memory for a wide head than most cards have."""
    if head_size <= _WIDEST_USUAL_HEAD:
        return None
    tile = 32 if head_size <= 2 * _WIDEST_USUAL_HEAD else 16
    return {f"BLOCK_{name}": tile for name in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_stages": 1}


def by_block(pack: Pack, hardware: Hardware) -> Attend:
    """One block-sparse FlexAttention call. It has no backward pass on the CPU."""
    plan = cache(lambda reach: tree_block_mask(pack, hardware, reach))
    length = len(pack.tokens)

    def attend(query: Any, key: Any, value: Any, scale: float, reach: Reach, sinks: torch.Tensor | None) -> Any:
        mask = plan(reach)
        # Only attention sees the padding: the linear layers, where the time goes, run on the real tokens.
        padding = (0, 0, 0, mask.shape[-1] - length)
        padded = [pad(part.to(hardware.dtype), padding).contiguous() for part in (query, key, value)]
        # There is a kernel for each bucket, with and without gradients. Past the limit, torch runs dense attention.
        with many_recompiles():
            output, extras = _compiled_flex()(
                *padded,
                block_mask=mask,
                scale=scale,
                enable_gqa=True,
                kernel_options=flex_options(query.shape[-1]),
                return_aux=AuxRequest(lse=sinks is not None),
            )
        output = output[:, :, :length]
        if sinks is not None:
            # The share of the softmax that the sink leaves to the keys.
            output = output * (extras.lse[:, :, :length] - sinks[:, None]).sigmoid()[..., None].to(output.dtype)
        return output.transpose(1, 2).contiguous()

    return attend
