"""A GRPO step's replies and their scores: as metrics, and as events for a person to read."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, pstdev

import numpy as np

from tuneyard.spec.environment import Turn
from tuneyard.spec.events import RolloutGroup, RolloutReply, Rollouts
from tuneyard.training.runtime.eventlog import EventLog

# However long a job is, it shows about this many steps, and its first few.
SHOWN_STEPS = 200
FIRST_STEPS = 5
SHOWN_GROUPS = 3
SHOWN_REPLIES = 8
SHOWN_CHARACTERS = 3000
_SHOWN_TURNS = 60
LOGGED_ERRORS = 3
"""Different ones, for each reward."""


def has_signal(group: RolloutGroup) -> bool:
    """Whether a group's rewards differ in fp32, in which TRL compares them."""
    return len({np.float32(reply.reward) for reply in group.replies if reply.reward is not None}) > 1


def rollout_metrics(groups: list[RolloutGroup]) -> dict[str, float]:
    replies = [reply for group in groups for reply in group.replies]
    rewards = [reply.reward for reply in replies if reply.reward is not None]
    metrics = {
        "reward": fmean(rewards or [0]),
        "reward_std": pstdev(rewards or [0]),
        "reply_tokens": fmean(reply.tokens for reply in replies),
        "cut_off_share": fmean(reply.cut_off for reply in replies),
        "signal_share": fmean(map(has_signal, groups)),
        "scorer_error_share": fmean(reply.reward is None and bool(reply.errors) for reply in replies),
    }
    if episodes := [[turn.role for turn in reply.turns] for reply in replies if reply.turns]:
        metrics["turns"] = fmean(roles.count("assistant") for roles in episodes)
        metrics["tool_calls"] = fmean(roles.count("tool") for roles in episodes)
    for name in replies[0].scores:
        scores = [score for reply in replies if (score := reply.scores[name]) is not None]
        metrics[f"scorer_error_share/{name}"] = fmean(
            reply.scores[name] is None and name in reply.errors for reply in replies
        )
        if scores:
            metrics[f"reward/{name}"] = fmean(scores)
    return metrics


class RolloutLog:
    def __init__(self, events: EventLog, total_steps: int) -> None:
        self._events = events
        self._total_steps = total_steps
        self._errors: dict[str, set[str]] = defaultdict(set)

    def record(self, step: int, groups: list[RolloutGroup], last: bool = False) -> None:
        """`last` says that the job ends here, before its planned end."""
        self._log_errors(step, groups)
        interval = math.ceil(self._total_steps / SHOWN_STEPS)
        if last or step <= FIRST_STEPS or step % interval == 0 or step == self._total_steps:
            self._events.emit(Rollouts(step=step, groups=[_abridged(group) for group in _most_telling(groups)]))

    def _log_errors(self, step: int, groups: list[RolloutGroup]) -> None:
        for name, error in (item for group in groups for reply in group.replies for item in reply.errors.items()):
            logged = self._errors[name]
            if error not in logged and len(logged) < LOGGED_ERRORS:
                logged.add(error)
                more = " Its later errors are only counted." if len(logged) == LOGGED_ERRORS else ""
                self._events.warning(
                    f"At step {step}, the reward {name} could not score a reply: {_clipped(error).rstrip('.')}.{more}"
                )


def _most_telling(groups: list[RolloutGroup]) -> list[RolloutGroup]:
    """The first with signal, the first without and the first with a scorer's error, and then the first of the rest."""
    first_of_kind: dict[bool | str, int] = {}
    for index, group in enumerate(groups):
        failed = any(reply.errors for reply in group.replies)
        first_of_kind.setdefault("failed" if failed else has_signal(group), index)
    chosen = list(dict.fromkeys([*first_of_kind.values(), *range(len(groups))]))[:SHOWN_GROUPS]
    return [groups[index] for index in sorted(chosen)]


def _abridged(group: RolloutGroup) -> RolloutGroup:
    """A large group is shown by replies from all over its ranking, with the best and the worst."""
    ranked = sorted(group.replies, key=lambda reply: math.inf if reply.reward is None else -reply.reward)
    places = np.linspace(0, len(ranked) - 1, min(len(ranked), SHOWN_REPLIES)).round().astype(int)
    return RolloutGroup(
        prompt=_clipped(group.prompt),
        images=group.images,
        expected=group.expected and _clipped(group.expected),
        replies=[_abridged_reply(ranked[place]) for place in places],
    )


def _abridged_reply(reply: RolloutReply) -> RolloutReply:
    errors = {name: _clipped(error) for name, error in reply.errors.items()}
    turns = abridged_turns(reply.turns, 4 * SHOWN_CHARACTERS)
    return reply.model_copy(update={"text": _clipped(reply.text), "errors": errors, "turns": turns})


def abridged_turns(turns: list[Turn], most_characters: int) -> list[Turn]:
    """The longest turns are cut first, and a very long episode loses its middle."""
    if (extra := len(turns) - _SHOWN_TURNS) > 0:
        half = _SHOWN_TURNS // 2
        turns = [*turns[:half], Turn("environment", f"[{extra:,} turns left out]"), *turns[-half:]]
    each, room = most_characters, most_characters
    for done, length in enumerate(sorted(len(turn.text) for turn in turns)):
        each = room // (len(turns) - done)
        if length > each:
            break
        room -= length
    else:
        return turns
    return [replace(turn, text=_clipped(turn.text, each)) for turn in turns]


def _clipped(text: str, most: int = SHOWN_CHARACTERS) -> str:
    """Cuts the middle out of a long reply, since its answer is at its end."""
    half = most // 2
    if len(text) <= most:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
