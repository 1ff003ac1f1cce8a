"""Whether the tuned model differs from the base model by more than chance would explain."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tuneyard.data.step_plan import VERDICT_ROWS
from tuneyard.spec.methods import Metric
from tuneyard.spec.verdict import Verdict

TAIL = 0.025
"""The chance that the true change lies below an interval, and that it lies above."""
# Two models that are the same still differ by rounding, and can do so in the same direction on every row.
ROUNDING = 1e-4


def preference_score(gain: float) -> float:
    """Scores a pair whose chosen reply has gained this many nats on the rejected one. A tie counts half."""
    return 0.5 if abs(gain) < ROUNDING else float(gain > 0)


def is_gain(metric: Metric, change: float) -> bool:
    return change < 0 if metric == "loss" else change > 0


@dataclass(frozen=True)
class Comparison:
    base: float
    tuned: float
    interval: tuple[float, float] | None

    @classmethod
    def of(
        cls,
        base: np.ndarray,
        tuned: np.ndarray,
        counts: np.ndarray,
        prompts: np.ndarray,
        tails: tuple[float, float] = (TAIL, TAIL),
    ) -> Self:
        """From each row's two totals, what they are totals over (tokens, or 1), and its prompt's hash.

        A paired t interval. Rows with the same prompt rise and fall together, so they count as one.
        """
        # Imported here, since it takes half a second that would otherwise come before step 1.
        from scipy.special import stdtrit

        means = float(base.sum() / counts.sum()), float(tuned.sum() / counts.sum())
        _, groups = np.unique(prompts, return_inverse=True)
        changes, sizes = np.bincount(groups, tuned - base), np.bincount(groups, counts)
        if len(sizes) < VERDICT_ROWS:
            return cls(*means, None)
        change = means[1] - means[0]
        # The change is a ratio of sums, so its error comes from how far each group is from that ratio.
        error = np.std(changes - change * sizes, ddof=1) / sizes.mean() / np.sqrt(len(sizes))
        below, above = (float(stdtrit(len(sizes) - 1, 1 - tail) * error) for tail in tails)
        if np.ptp(changes / sizes) == 0:
            # All alike is not certainty. By the rule of three, up to 3 in n rows could still go wholly otherwise.
            below = above = 3 / len(sizes) * float(np.abs([base / counts, tuned / counts]).max())
        return cls(*means, (change - below, change + above))

    def verdict(self, metric: Metric) -> Verdict:
        if self.interval is None:
            return "too_few_rows"
        low, high = self.interval
        if low <= 0 <= high or abs(self.tuned - self.base) < ROUNDING:
            return "no_clear_change"
        return "better" if is_gain(metric, low) else "worse"


def against_the_stronger(
    baselines: list[np.ndarray], tuned: np.ndarray, prompts: np.ndarray, tail: float = TAIL
) -> Comparison:
    """For one score a row. The change from the stronger baseline is the least of the changes, and so are its bounds.

    Each baseline is one more chance to look worse by luck, so they share the upper tail.
    """
    strongest, intervals = max(float(scores.mean()) for scores in baselines), []
    _, groups = np.unique(prompts, return_inverse=True)
    if groups.max() + 1 < VERDICT_ROWS:
        return Comparison(strongest, float(tuned.mean()), None)
    is_binary = np.isin([*baselines, tuned], [0, 1]).all()
    for scores in baselines:
        # A t interval is too sure of a few rows that all changed one way. As Bonett and Price do for paired
        # proportions, this adds one that changed each way.
        before, after, own = scores, tuned, groups
        if most := 1 if is_binary else np.abs(tuned - scores).max():
            before, after = np.append(scores, [0, most]), np.append(tuned, [most, 0])
            own = np.append(groups, [-1, -2])
        intervals.append(Comparison.of(before, after, np.ones(len(own)), own, (tail, tail / len(baselines))).interval)
    low, high = np.min(np.array(intervals), axis=0).tolist()
    # Those two rows draw the interval towards zero, and must not draw it past the change that was seen.
    change = float(tuned.mean()) - strongest
    low, high = min(low, change), max(high, change)
    if is_binary:
        low, high = max(low, -1), min(high, 1)
    return Comparison(strongest, float(tuned.mean()), (low, high))
