"""Whether GRPO has anything to learn from. A job whose groups all tie runs to the end and changes nothing."""

from statistics import fmean

import numpy as np

from tuneyard.training.session import Session

SILENT_STEPS = 3


def rollout_metrics(rewards: np.ndarray) -> dict[str, float]:
    """`rewards` has a row for each group, and NaN where the scorer failed."""
    scored = np.ma.masked_invalid(rewards)
    metrics = {
        "signal_share": np.mean((scored.max(axis=1) > scored.min(axis=1)).filled(False)),
        "scorer_error_share": np.mean(np.isnan(rewards)),
        "reward": scored.mean() if scored.count() else 0,
        "reward_std": scored.std() if scored.count() else 0,
    }
    return {name: float(value) for name, value in metrics.items()}


class SignalCheck:
    """Warns once if the job's first steps, or all of a shorter job's, have no group whose rewards differ."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_step = min((session.task.resume_step or 0) + SILENT_STEPS, session.plan.total_steps)
        self._seen: list[dict[str, float]] = []

    def observe(self, step: int, metrics: dict[str, float]) -> None:
        if step > self._last_step:
            return
        self._seen.append(metrics)
        if step == self._last_step and self._mean("signal_share") == 0:
            self._session.events.warning(
                "So far the replies to each prompt have all had the same reward, so the model is learning nothing. "
                + self._likely_cause()
            )

    def _likely_cause(self) -> str:
        grpo = self._session.grpo
        if (errors := self._mean("scorer_error_share")) > 0.5:
            return f"The scorer failed on {errors:.0%} of the replies. Try the reward on a row and a reply."
        best = sum(reward.weight for reward in grpo.rewards if reward.weight > 0)
        if self._mean("reward") > best / 2:
            return "The model already answers these prompts correctly. Use harder ones."
        if (cut_off := self._mean("cut_off_share")) > 0.5:
            return (
                f"{cut_off:.0%} of the replies were cut off, probably before their answer. "
                f"Raise grpo.max_completion_tokens from {grpo.max_completion_tokens}."
            )
        if self._mean("reward") > 0:
            return "Each prompt is always right or always wrong. Raise grpo.temperature or grpo.group_size."
        return (
            "No reply was right. Check the answers in the data, then use easier prompts, a stronger model "
            "or a larger grpo.group_size."
        )

    def _mean(self, name: str) -> float:
        return fmean(metrics[name] for metrics in self._seen)
