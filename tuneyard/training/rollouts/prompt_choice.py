"""Which prompts a step draws in place of those that teach nothing. It follows from the seed and the checkpoint."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tuneyard.spec.events import RolloutGroup

PROGRESS_KEY = "solved"
SOLVED_REPLIES = 16
_STREAM = 5
_MOST_CANDIDATES = 4096


class PromptChoice:
    """`progress` is saved in each checkpoint. Prompts are indices into the training rows."""

    def __init__(self, progress: dict[str, Any], row_count: int, seed: int, *, skips_solved: bool) -> None:
        self._state = progress.setdefault(PROGRESS_KEY, {"best": None, "worst": None, "streaks": {}})
        self._row_count, self._seed, self._skips_solved = row_count, seed, skips_solved

    @property
    def best(self) -> float:
        return float(self._state["best"] or 0)

    @property
    def solved_share(self) -> float:
        return sum(map(self.is_solved, map(int, self._state["streaks"]))) / self._row_count

    def is_solved(self, prompt: int) -> bool:
        """A reward's highest value is not known, so the highest so far stands for it, once a lower one was seen."""
        state = self._state
        return state["streaks"].get(str(prompt), 0) >= SOLVED_REPLIES and state["best"] > state["worst"]

    def others(self, step: int, draw: int, count: int, taken: Collection[int]) -> list[int]:
        """Fewer than `count` where few unsolved prompts are left."""
        random, rows = np.random.RandomState([self._seed, _STREAM, step, draw]), self._row_count
        order = random.permutation(rows) if rows <= _MOST_CANDIDATES else random.randint(rows, size=_MOST_CANDIDATES)
        unsolved = (one for one in dict.fromkeys(order.tolist()) if one not in taken and not self.is_solved(one))
        return list(islice(unsolved, count))

    def observe(self, prompts: Sequence[int], groups: Sequence[RolloutGroup]) -> None:
        state = self._state
        rewards = [[reply.reward for reply in group.replies if reply.reward is not None] for group in groups]
        if not (self._skips_solved and (scored := [reward for some in rewards for reward in some])):
            return
        if state["best"] is None or max(scored) > state["best"]:
            state["best"], state["streaks"] = max(scored), {}
        state["worst"] = min(scored) if state["worst"] is None else min(state["worst"], *scored)
        for prompt, some in zip(map(str, prompts), rewards, strict=True):
            streak = state["streaks"].pop(prompt, 0) + len(some)
            if streak and all(reward == state["best"] for reward in some):
                state["streaks"][prompt] = streak
