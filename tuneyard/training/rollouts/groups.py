"""A step's groups. Those whose rewards are all equal are drawn again, for other prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.base import Progress
from tuneyard.spec.events import RolloutGroup
from tuneyard.training.evaluation.samples import EvalPrompt
from tuneyard.training.loop.session import Session
from tuneyard.training.rollouts.episodes import Rollout
from tuneyard.training.rollouts.prompt_choice import PromptChoice
from tuneyard.training.rollouts.reporting import has_signal, rollout_metrics
from tuneyard.training.rollouts.sampling import sampled
from tuneyard.training.rollouts.scoring import score_replies

# Keeps these draws apart from other uses of the job's seed.
SAMPLING_STREAM = 3


@dataclass(frozen=True)
class StepGroups:
    groups: list[RolloutGroup]
    """The whole step, the same on every rank."""
    places: list[tuple[int, int]]
    """This rank's share: each one's group, and its place in that. A group can be split between two ranks."""
    rollouts: list[Rollout]
    metrics: dict[str, float]


def draw_groups(session: Session, step: int, rows: Sequence[TokenRow]) -> StepGroups:
    """All ranks call this together. `rows` are those that the plan has for the step."""
    grpo, hardware, train = session.grpo, session.hardware, session.split.train
    choice = PromptChoice(session.state.method, len(train), session.spec.training.seed, skips_solved=grpo.skip_solved)
    session.scorer.progress = Progress(step - 1, session.plan.total_steps)
    # Each rank takes a run of the step's replies, which is the order in which TRL gathers their rewards.
    share = len(rows) * grpo.group_size // hardware.ranks
    places = [divmod(reply, grpo.group_size) for reply in range(hardware.rank * share, (hardware.rank + 1) * share)]

    prompts = dict(enumerate(session.plan.rows(step)))
    taken, read = set(prompts.values()), dict(zip(prompts.values(), rows, strict=True))

    def in_place_of(slots: list[int], draw: int) -> dict[int, int]:
        others = choice.others(step, draw, len(slots), taken) if slots else []
        taken.update(others)
        read.update({prompt: train[prompt] for prompt in others})
        return dict(zip(slots, others, strict=False))

    skipped = in_place_of([slot for slot, prompt in prompts.items() if choice.is_solved(prompt)], 0)
    best, wanted = choice.best, prompts | skipped
    groups: dict[int, RolloutGroup] = {}
    own: dict[tuple[int, int], Rollout] = {}
    metrics, redrawn = dict[str, float](), 0
    for draw in range(grpo.most_redraws + 1):
        mine = [place for place in places if place[0] in wanted]
        drawn, found = _draw(session, step, draw, {slot: read[prompt] for slot, prompt in wanted.items()}, mine)
        groups, own = groups | found, own | dict(zip(mine, drawn, strict=True))
        choice.observe(list(wanted.values()), list(found.values()))
        if draw:
            redrawn += len(wanted)
        else:
            metrics = _first_metrics(found, skipped, best)
        # Where the scorer failed, another prompt would do no better.
        tied = [slot for slot, group in found.items() if not has_signal(group) and _rewards(group)]
        is_enough = grpo.redraws is None and any(map(has_signal, groups.values()))
        if is_enough or draw == grpo.most_redraws or not (wanted := in_place_of(tied, draw + 1)):
            break
    metrics["signal_share"] = fmean(map(has_signal, groups.values()))
    metrics |= {"redrawn_share": redrawn / len(rows)} if grpo.most_redraws else {}
    metrics |= {"solved_share": choice.solved_share} if grpo.skip_solved else {}
    return StepGroups([groups[slot] for slot in prompts], places, [own[place] for place in places], metrics)


def _draw(
    session: Session, step: int, draw: int, rows: dict[int, TokenRow], places: list[tuple[int, int]]
) -> tuple[list[Rollout], dict[int, RolloutGroup]]:
    """This rank's rollouts, and every rank's groups."""
    size, own_rows = session.grpo.group_size, [rows[slot] for slot, _ in places]
    first_slot = draw * session.spec.training.batch_size
    seeds = [(session.spec.training.seed, SAMPLING_STREAM, step, first_slot + slot, place) for slot, place in places]
    rollouts = sampled(session, own_rows, seeds)
    scored = score_replies(session, own_rows, [rollout.reply for rollout in rollouts])
    replies = list(chain.from_iterable(session.hardware.gather(scored)))
    groups = {}
    for (slot, row), start in zip(rows.items(), range(0, len(replies), size), strict=True):
        question = EvalPrompt.of(row, session)
        groups[slot] = RolloutGroup(
            prompt=question.text, images=question.images, expected=question.expected, replies=replies[start:][:size]
        )
    return rollouts, groups


def _first_metrics(groups: dict[int, RolloutGroup], skipped: dict[int, int], best: float) -> dict[str, float]:
    """Of the planned prompts, with a skipped one as solved. Otherwise the reward would fall as the model learns."""
    rewards = ([best] * len(group.replies) if slot in skipped else _rewards(group) for slot, group in groups.items())
    return rollout_metrics(list(groups.values())) | {"reward": fmean([*chain.from_iterable(rewards)] or [0])}


def _rewards(group: RolloutGroup) -> list[float]:
    return [reply.reward for reply in group.replies if reply.reward is not None]
