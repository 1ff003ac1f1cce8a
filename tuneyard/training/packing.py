"""Sequences laid out as one row without padding, and shared out among passes and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from tuneyard.data.render import TokenSequence


def scored_positions(sequence: TokenSequence) -> np.ndarray:
    """The trained tokens that can be predicted, which leaves out the first."""
    return np.flatnonzero(sequence.trained[1:]) + 1


def input_length(sequence: TokenSequence) -> int:
    """The tokens that the model must read: those before the last scored one."""
    scored = scored_positions(sequence)
    return int(scored[-1]) if len(scored) else 0


@dataclass(frozen=True)
class Pack:
    """One forward pass. Scores are (source, target) pairs and not labels, so that a token can have several."""

    tokens: torch.Tensor
    positions: torch.Tensor
    """Each token's depth in its own sequence. The model starts a new attention block wherever it is 0."""
    sources: torch.Tensor
    """Indices into `tokens` whose output is scored: sequence by sequence, each from left to right."""
    targets: torch.Tensor
    """The token that each source should predict."""

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], device: torch.device) -> Self:
        tokens, positions, sources, targets = [], [], [], []
        start = 0
        for sequence in sequences:
            scored, length = scored_positions(sequence), input_length(sequence)
            tokens.append(sequence.tokens[:length])
            positions.append(np.arange(length))
            sources.append(start + scored - 1)
            targets.append(sequence.tokens[scored])
            start += length
        columns = (tokens, positions, sources, targets)
        return cls(*(torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(device) for parts in columns))


def fill_passes(lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Group the indices of `lengths` into few passes within the budget. A longer one gets a pass of its own."""
    passes: list[list[int]] = []
    room: list[int] = []
    for index in _longest_first(lengths):
        place = next((place for place, left in enumerate(room) if lengths[index] <= left), len(room))
        if place == len(room):
            passes.append([])
            room.append(token_budget)
        passes[place].append(index)
        room[place] -= lengths[index]
    return passes


def share_out(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Give each rank indices of about the same total length, since a step lasts as long as its slowest rank."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in _longest_first(lengths):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += lengths[index]
    return shares


def _longest_first(lengths: Sequence[int]) -> list[int]:
    """Without the empty ones, which have nothing to score."""
    return sorted((index for index, length in enumerate(lengths) if length), key=lambda index: -lengths[index])
