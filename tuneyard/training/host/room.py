"""The device's memory beside the base model, and how large a pass it leaves room for."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from tuneyard.data.memory import token_budget
from tuneyard.spec.events import PassLayout
from tuneyard.training.logprobs import LogProbs
from tuneyard.training.sizing import (
    SHARE_FOR_ACTIVATIONS,
    cached_numbers_per_token,
    free_bytes,
    saved_bytes_per_token,
    shrunk,
    smaller,
)


class Room:
    """A GPU says when it is full. On the CPU the kernel would kill every run, so there the estimate is the limit."""

    def __init__(self, model: Any, scoring: LogProbs) -> None:
        self._model, self._hardware = model, scoring.hardware
        self._training_bytes_per_token = saved_bytes_per_token(scoring, model)
        self._cache_bytes_per_token = cached_numbers_per_token(model) * self._hardware.dtype.itemsize
        # Asked once, since the allocators keep what is freed, and it would look taken ever after.
        self._free_bytes = free_bytes(self._hardware)
        self._claims: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._fitting_tokens = math.inf

    def claim(self, owner: object, size: int) -> None:
        """For as long as `owner` lives."""
        self._claims[owner] = size

    def has(self, size: float) -> bool:
        return size <= self._spare_bytes()

    def require(self, size: float) -> None:
        if self._hardware.cpu and not self.has(size):
            raise MemoryError

    def require_cache(self, tokens: int) -> None:
        # Growing, joining and dropping rows each make a copy.
        self.require(2 * tokens * self._cache_bytes_per_token)

    def require_pass(self, layout: PassLayout, tokens: int) -> None:
        size = tokens * self._training_bytes_per_token / SHARE_FOR_ACTIVATIONS
        if layout.checkpoint_activations:
            # Every layer's input, and two layers' worth of what going back needs.
            config = self._model.config.get_text_config()
            inputs = tokens * config.num_hidden_layers * config.hidden_size * self._hardware.dtype.itemsize
            size = inputs + size * min(1, 2 / config.num_hidden_layers)
        self.require(size)

    def layout(self, longest: int) -> PassLayout:
        fitting = SHARE_FOR_ACTIVATIONS * self._spare_bytes() / self._training_bytes_per_token
        largest = PassLayout(token_budget=token_budget(longest, self._hardware.cpu))
        return shrunk(largest, self._model, longest, min(fitting, self._fitting_tokens))

    def after_running_out(self, layout: PassLayout, longest: int) -> PassLayout | None:
        """What to try next. Later requests start below what failed, until `forget_shortage`."""
        if not layout.checkpoint_activations:
            self._fitting_tokens = min(self._fitting_tokens, layout.token_budget - 1)
        return smaller(layout, self._model, longest)

    def forget_shortage(self) -> None:
        self._fitting_tokens = math.inf

    def _spare_bytes(self) -> int:
        return self._free_bytes - sum(self._claims.values())
