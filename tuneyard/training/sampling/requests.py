"""What either sampler is asked for, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Past:
    """The keys and values of an episode's earlier turns, which the built-in sampler then need not read again."""

    layers: list[tuple[Any, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return self.layers[0][0].shape[-2] if self.layers else 0

    def forget(self) -> None:
        self.layers = []


class Request(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    temperature: float = 0.0
    seed: Sequence[int] = ()
    top_p: float = 1.0
    past: Past | None = None


class Drawn(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    """How likely vLLM found each token, at the request's temperature. The built-in sampler gives none."""


Write = Callable[[list[Request]], list[Drawn]]
