"""Whether GRPO has anything to learn from. A job whose groups all tie would run to its end and change nothing."""

from collections import Counter
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from tuneyard.common.errors import UserError
from tuneyard.spec.events import RolloutGroup, RolloutReply
from tuneyard.spec.methods import Grpo
from tuneyard.spec.rewards import JudgeReward, Reward, reward_names
from tuneyard.training.rollouts.reporting import has_signal
from tuneyard.training.runtime.eventlog import EventLog

WARNING_STEPS = 3
PROGRESS_KEY = "silence"
# Steps in a row in which the rewards scored no reply. In a long job, a few may come together by chance.
FAILED_FIRST_STEPS, FAILED_LATER_STEPS = 3, 20
_ERROR_CHARACTERS = 500


class Silence(BaseModel):
    """The steps since the last one with signal. A checkpoint holds it."""

    after_signal: bool = False
    steps: int = 0
    unscored_steps: int = 0
    """How many of the latest steps had no reply that the rewards could score."""
    sums: dict[str, float] = {}
    """The sums of what `_symptoms` gives, over the steps without signal."""


class SignalCheck:
    def __init__(self, grpo: Grpo, events: EventLog, total_steps: int) -> None:
        self._grpo = grpo
        self._events = events
        self._total_steps = total_steps

    def observe(self, step: int, groups: list[RolloutGroup], progress: dict[str, Any]) -> str | None:
        """Why the job should end with this step and keep its result, if it should. Fails one that never had signal."""
        if any(map(has_signal, groups)):
            progress[PROGRESS_KEY] = Silence(after_signal=True).model_dump()
            return None
        silence = Silence.model_validate(progress.get(PROGRESS_KEY, {}))
        silence.steps += 1
        silence.sums = {name: silence.sums.get(name, 0) + value for name, value in self._symptoms(groups).items()}
        replies = [reply for group in groups for reply in group.replies]
        silence.unscored_steps = silence.unscored_steps + 1 if all(map(self._is_unscored, replies)) else 0
        progress[PROGRESS_KEY] = silence.model_dump()

        is_over = 0 < self._grpo.silent_steps <= silence.steps
        if silence.unscored_steps:
            from_the_start = silence.unscored_steps == step >= min(FAILED_FIRST_STEPS, self._total_steps)
            has_errors = any(reply.errors for reply in replies)
            if from_the_start or silence.unscored_steps >= FAILED_LATER_STEPS or (is_over and has_errors):
                return self._end_unscored(step, silence, replies)

        span = f"{silence.steps:,} steps" if silence.steps > 1 else "step"
        tied = "the replies to each prompt all had the same reward"
        if silence.after_signal:
            if is_over and step < self._total_steps:
                return (
                    f"In the last {span}, {tied}, so there is nothing more to learn from them (grpo.silent_steps). "
                    + self._likely_cause(silence)
                )
            return None
        message = f"In the first {span}, {tied}, so the model has learned nothing. {self._likely_cause(silence)}"
        if is_over:
            raise UserError(f"{message} To wait longer, raise grpo.silent_steps.", code="no_signal")
        if step == min(WARNING_STEPS, self._total_steps):
            self._events.warning(message)
        return None

    def _is_unscored(self, reply: RolloutReply) -> bool:
        """Also true where every reward that counts has failed, though a grader's failure is recorded as a 0."""
        named = dict(zip(reward_names(self._grpo.rewards), self._grpo.rewards, strict=True))
        weighted = {name for name, reward in named.items() if reward.weight}
        readers = {name for name, reward in named.items() if reward.type != "formula"}
        return reply.reward is None or any(names and names <= reply.errors.keys() for names in (weighted, readers))

    def _end_unscored(self, step: int, silence: Silence, replies: list[RolloutReply]) -> str | None:
        """Ends the job whatever `grpo.silent_steps` says, since a broken reward will not mend itself."""
        named = zip(reward_names(self._grpo.rewards), self._grpo.rewards, strict=True)
        # A reward that is only charted is the cause only by way of a formula.
        counted = {name for name, reward in named if reward.weight and reward.type != "formula"}
        errors = Counter(item for reply in replies for item in reply.errors.items()).most_common()
        cause = "Every reward that has a weight returned None, for 'does not apply'"
        if errors:
            (name, error), _ = min(errors, key=lambda item: item[0][0] not in counted)
            cause = f"The reward '{name}' failed: {error[:_ERROR_CHARACTERS].rstrip('.')}"
        span = f"{silence.unscored_steps:,} steps" if silence.unscored_steps > 1 else "step"
        message = (
            f"No reply could be scored in the {'first' if silence.unscored_steps == step else 'last'} {span}. {cause}."
        )
        if not silence.after_signal:
            raise UserError(f"{message} Mend it, and try it on a row and a reply.", code="reward_failed")
        return message if step < self._total_steps else None

    def _symptoms(self, groups: list[RolloutGroup]) -> dict[str, float]:
        replies = [reply for group in groups for reply in group.replies]
        return {
            "failed": fmean(reply.reward is None for reply in replies),
            "full_marks": fmean(map(self._has_full_marks, replies)),
            "cut_off": fmean(reply.cut_off for reply in replies),
            "identical": fmean(len({reply.text for reply in group.replies}) == 1 for group in groups),
            "no_calls": fmean(all(turn.role != "tool" for turn in reply.turns) for reply in replies),
            "no_marks": fmean(reply.reward is not None and reply.reward <= 0 for reply in replies),
        }

    def _has_full_marks(self, reply: RolloutReply) -> bool:
        """Never with Python or a formula, whose best score is not known. A length penalty has no marks to earn."""
        named = zip(reward_names(self._grpo.rewards), self._grpo.rewards, strict=True)
        checks = [
            reward.type not in ("python", "formula") and reply.scores[name] == _best_score(reward)
            for name, reward in named
            if reward.weight
            and reward.type != "length"
            and (reward.type != "environment" or reply.scores[name] is not None)
        ]
        return bool(checks) and all(checks)

    def _likely_cause(self, silence: Silence) -> str:
        share = {name: total / silence.steps for name, total in silence.sums.items()}
        if share["failed"] > 0.5:
            return (
                f"The scorer failed on {share['failed']:.0%} of the replies, and the log has its first errors. "
                "Try the rewards on a row and a reply."
            )
        if share["full_marks"] > 0.9:
            return "The model earns full marks on these prompts. To teach it more, use harder ones or stricter rewards."
        if share["cut_off"] > 0.5:
            return (
                f"{share['cut_off']:.0%} of the replies were cut off, probably before their answer. "
                f"Raise grpo.max_completion_tokens from {self._grpo.max_completion_tokens}."
            )
        if self._grpo.environment and share["no_calls"] > 0.9:
            return (
                "Hardly any episode called a tool. Choose a model that can call tools, or first tune this one with SFT "
                "on a few conversations that do, and start from that."
            )
        if share["identical"] > 0.5:
            advice = " If that began during training, lower training.learning_rate or set grpo.kl_weight."
            return (
                f"In {share['identical']:.0%} of the groups, all the replies were the same text. "
                f"Raise grpo.temperature from {self._grpo.temperature:g}.{advice if silence.after_signal else ''}"
            )
        if share["no_marks"] > 0.9:
            return (
                "Hardly any reply scored above 0. Read the rollouts: if good replies score 0, mend the rewards or the "
                "data's answers. If none is good, add a reward for partial credit, such as similarity or format, or "
                "use easier prompts, a stronger model or a larger grpo.group_size."
            )
        return (
            "The replies differ, but the rewards do not tell them apart. Read the rollouts, then add a finer reward, "
            "such as similarity or length, or raise grpo.group_size."
        )


def _best_score(reward: Reward) -> float:
    """An environment's is taken to be 1, as it nearly always is."""
    scale: tuple[float, ...] = (0, 1)
    if isinstance(reward, JudgeReward):
        scale = (*reward.labels.values(),) if reward.labels else (reward.min_score, reward.max_score)
    return max(scale) if reward.weight > 0 else min(scale)
