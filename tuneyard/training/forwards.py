"""Running a model with other code in some of its layers, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Forwards = dict[torch.nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    before = {layer: layer.forward for layer in forwards}
    try:
        _set(forwards)
        yield
    finally:
        _set(before)


def _set(forwards: Forwards) -> None:
    for layer, forward in forwards.items():
        # A module's own __setattr__ is several times slower, and a host does this for every token.
        vars(layer)["forward"] = forward
