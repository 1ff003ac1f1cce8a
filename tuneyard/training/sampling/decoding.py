"""Replies that grow together, a token at a time, over one key-value cache."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from os.path import commonprefix
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np
import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tuneyard.data.memory import EAGER_PROMPT_TOKENS
from tuneyard.training.logprobs.query_scaling import query_scale, scales_by_place
from tuneyard.training.sampling.requests import Past
from tuneyard.training.vision.inputs import vision_of

_SHORTEST_PREFIX = 16
_SPARE_TOKENS = 16


class Reply:
    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        context_tokens: int,
        stop_token_ids: Collection[int],
        seed: Sequence[int] | None,
    ) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.stop_reason: Literal["stop", "length"] | None = None
        self.past: Past | None = None
        """Of the start of its prompt. Once it has ended, of all but its last token."""
        # A prompt that fills the context still predicts one token, which is never read back.
        self._limit = max(1, min(max_tokens, context_tokens - len(prompt)))
        self._stop_token_ids = stop_token_ids
        self._random = np.random.default_rng(seed)
        self.point = self._random.random()
        """Decides the next token. It moves on only with that token, so a step that fails can be taken again."""

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def is_growing(self) -> bool:
        return self.stop_reason is None

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.point = self._random.random()
        if self._has_stopped():
            self.stop_reason = "stop"
        elif len(self.tokens) >= self._limit:
            self.stop_reason = "length"

    def _has_stopped(self) -> bool:
        return self.tokens[-1] in self._stop_token_ids


AnyReply = TypeVar("AnyReply", bound=Reply)
Choose = Callable[[torch.Tensor, list[AnyReply]], torch.Tensor]
"""Takes a row of logits for each reply, and gives each its next token."""


def draw(logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
    """`logits` are fp64. In fp32, a running sum near 1 would swallow the many tokens that are rarer than 1e-7."""
    cumulative = torch.softmax(logits, dim=-1).cumsum(dim=-1)
    points = cumulative.new_tensor([[reply.point] for reply in replies])
    return torch.searchsorted(cumulative, points, right=True)[:, 0].clamp(max=logits.shape[-1] - 1)


class Decoding(Generic[AnyReply]):
    """Making one reads the prompts, and what the replies already have. After any error it is of no more use."""

    def __init__(self, model: Any, replies: list[AnyReply], device: torch.device, share_prefix: bool = False) -> None:
        """With `share_prefix`, what all prompts start with is read once. Padding then follows it, so never `join`."""
        self.replies = replies
        """Those that are still growing."""
        texts = [(*reply.prompt, *reply.tokens) for reply in replies]
        distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        self._model, self._vision = model, vision_of(model)
        self._shifts = torch.zeros(len(distinct), 1, dtype=torch.long, device=device)
        """Of each row's positions, where an image takes fewer of them than it has tokens."""
        self._cache: Any = None
        self._scaled_by_place = [layer for layer in model.modules() if scales_by_place(layer)]
        is_eager = model.config._attn_implementation == "eager"
        pasts = {text: reply.past for text, reply in zip(texts, replies, strict=True)}
        if all(pasts.values()):
            known = self._recall([past for past in pasts.values() if past])
        else:
            known = [self._read_prefix(list(distinct), device) if share_prefix and not is_eager else 0] * len(distinct)
        for past in filter(None, (reply.past for reply in replies)):
            past.forget()
        # What is in the cache and what is new are each padded in front.
        rests = [text[count:] for text, count in zip(distinct, known, strict=True)]
        shared, width = max(known), max(map(len, rests))
        tokens = torch.tensor([[*[0] * (width - len(rest)), *rest] for rest in rests], device=device)
        mask = torch.cat([_last_places(known, device), _last_places(list(map(len, rests)), device)], dim=1)
        at_once = EAGER_PROMPT_TOKENS if is_eager else width
        for start in range(0, width, at_once):
            self._mask = mask[:, : shared + start + at_once]
            unread = max(0, width - start - at_once)
            self._read(tokens[:, start : start + at_once], [text[: max(1, len(text) - unread)] for text in distinct])
        # A prompt is read once, and each of its replies starts from a copy of the result.
        rows = torch.tensor([distinct[text] for text in texts], device=device)
        self._keep(rows)
        self._logits: torch.Tensor = self._logits[rows]
        self._shifts = torch.tensor([[self._vision.shift(text)] for text in distinct], device=device)[rows]
        if shared:
            self._grow_in_place()

    def step(self, choose: Choose[AnyReply], on_added: Callable[[], None] = lambda: None) -> None:
        """Add a token to each reply, and drop those that have ended. `on_added` comes before the model's next pass."""
        tokens = choose(self._logits, self.replies)
        for reply, token in zip(self.replies, tokens.tolist(), strict=True):
            if reply.is_growing:
                reply.add(token)
        on_added()
        for row, reply in enumerate(self.replies):
            if reply.past is not None and reply.stop_reason == "stop":
                self._remember(row, reply.past)
        rows = [row for row, reply in enumerate(self.replies) if reply.is_growing]
        self.replies = [self.replies[row] for row in rows]
        if not rows:
            return
        if len(rows) < len(tokens):
            index = torch.tensor(rows, device=tokens.device)
            self._keep(index)
            tokens = tokens[index]
        self._mask = pad(self._mask, (0, 1), value=1)
        self._read(tokens[:, None])

    @property
    def can_join(self) -> bool:
        """Whether the cache holds keys and values by position and nothing else, unlike a recurrent layer's."""
        if type(self._cache) is not DynamicCache:
            return False
        layers: list[Any] = self._cache.layers
        return all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            and layer.is_initialized
            and layer.keys.shape[2:-1] == (_kept(layer, self._mask.shape[1]),)
            for layer in layers
        )

    def join(self, other: Self) -> None:
        """Take over the other's replies, which must come from the same weights."""
        self.replies = self.replies + other.replies
        # Exactly as wide as the longest, or a batch that is always joined would grow without end.
        width = max(map(len, self.replies))

        def stacked(first: torch.Tensor, second: torch.Tensor, length: int) -> torch.Tensor:
            return torch.cat([pad(part, (0, 0, length - part.shape[-2], 0)) for part in (first, second)])

        for ours, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            ours.keys = stacked(ours.keys, theirs.keys, _kept(ours, width))
            ours.values = stacked(ours.values, theirs.values, _kept(ours, width))
            if ours.is_sliding:
                ours.cumulative_length = width
        self._mask = stacked(self._mask[..., None], other._mask[..., None], width)[..., 0]
        self._logits, self._shifts = torch.cat([self._logits, other._logits]), torch.cat([self._shifts, other._shifts])

    def _read_prefix(self, texts: list[tuple[int, ...]], device: torch.device) -> int:
        """Leaves a copy of its cache for each text, and returns its length."""
        prefix = commonprefix([text[:-1] for text in texts])  # noqa: RUF071
        if len(texts) == 1 or len(prefix) < _SHORTEST_PREFIX or self._scaled_by_place:
            return 0
        self._mask = torch.ones(1, len(prefix), dtype=torch.long, device=device)
        self._read(torch.tensor([prefix], device=device), [prefix])
        # A window or a recurrent layer would count the padding that follows.
        if not self.can_join or any(layer.is_sliding for layer in self._cache.layers):
            self._cache = None
            return 0
        self._keep(torch.zeros(len(texts), dtype=torch.long, device=device))
        return len(prefix)

    def _remember(self, row: int, past: Past) -> None:
        cache = self._cache
        is_plain = type(cache) is DynamicCache and all(
            type(one) in (DynamicLayer, _GrowingInPlace) for one in cache.layers
        )
        if is_plain and not self._scaled_by_place and all(one.is_initialized for one in cache.layers):
            places = self._mask[row].nonzero()[:, 0]
            past.layers = [(layer.keys[row][:, places], layer.values[row][:, places]) for layer in cache.layers]

    def _recall(self, pasts: list[Past]) -> list[int]:
        """Fills the cache from them, and returns their lengths."""
        lengths, self._cache = list(map(len, pasts)), DynamicCache()
        for number, of_each in enumerate(zip(*(past.layers for past in pasts), strict=True)):
            keys, values = (
                torch.stack([pad(part, (0, 0, max(lengths) - part.shape[-2], 0)) for part in parts])
                for parts in zip(*of_each, strict=True)
            )
            self._cache.update(keys, values, number)
        return lengths

    def _grow_in_place(self) -> None:
        self._cache.layers = [_GrowingInPlace(layer) for layer in self._cache.layers]

    def _keep(self, rows: torch.Tensor) -> None:
        # Unlike batch_select_indices, this also covers the state of recurrent layers.
        self._cache.reorder_cache(rows)
        self._mask, self._shifts = self._mask[rows], self._shifts[rows]

    def _read(self, tokens: torch.Tensor, texts: Sequence[Sequence[int]] = ()) -> None:
        """`texts` are the rows from their start, when the tokens are of prompts."""
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :] + self._shifts[: len(tokens)]
        with ExitStack() as hooks:
            if tokens.shape[1] > 1:
                # Given a slice of the positions, the product would copy the head's weights for each row.
                head = self._model.get_output_embeddings()
                hooks.enter_context(
                    head.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), *given[1:]))
                )
            for layer in self._scaled_by_place:
                rescale = partial(_scaled_by_position, layer, positions, self._mask.shape[1])
                hooks.enter_context(layer.q_proj.register_forward_hook(rescale))
            inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
            inputs = hooks.enter_context(self._vision.in_rows(inputs, texts))
            output = self._model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache, self._logits = output.cache, output.logits[:, -1]


class _GrowingInPlace(DynamicLayer):
    """Keeps room for a few more tokens. Behind a shared prefix, copying the cache for each took a fifth of the time."""

    def __init__(self, filled: DynamicLayer) -> None:
        vars(self).update(vars(filled))

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.keys, self.values = _appended(self.keys, key_states), _appended(self.values, value_states)
        return self.keys, self.values


def _last_places(counts: list[int], device: torch.device) -> torch.Tensor:
    """A mask as wide as the largest count."""
    return (torch.arange(max(counts), 0, -1, device=device) <= torch.tensor(counts, device=device)[:, None]).long()


def _appended(held: Any, new: torch.Tensor) -> torch.Tensor:
    """`held` is a view of its room, until dropping some replies makes a new tensor of it."""
    length, room = held.shape[-2], held._base
    total = length + new.shape[-2]
    if room is None or room.shape[-2] < total:
        room = held.new_empty(*held.shape[:-2], total + _SPARE_TOKENS, held.shape[-1])
        room[..., :length, :] = held
    room[..., length:total, :] = new
    return room[..., :total, :]


def _scaled_by_position(layer: Any, positions: torch.Tensor, width: int, *call: Any) -> torch.Tensor:
    """A hook on the queries of a layer that would count a row's padding among its positions."""
    queries, places = call[-1], torch.arange(width - positions.shape[1], width, device=positions.device)
    return (queries * (query_scale(layer, positions) / query_scale(layer, places))[..., None]).to(queries.dtype)


def _kept(layer: Any, width: int) -> int:
    """How many positions one layer of the cache holds."""
    return min(width, layer.sliding_window - 1) if layer.is_sliding else width
