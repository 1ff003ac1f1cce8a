"""A judge's verdict on free text: the tuned model's reply beside each baseline's, in both orders."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from tuneyard.rewards.base import Explained, Row, storable
from tuneyard.rewards.judge.judges import Judges
from tuneyard.rewards.judge.reward import wins
from tuneyard.rewards.reply import Reply
from tuneyard.spec.rewards import JudgeReward
from tuneyard.spec.verdict import WIN_RATE, PredictedReply, Side

Outcomes = Sequence[tuple[float | None, str]]
"""For each row, the tuned model's share of the two comparisons, with the judge's reasons or its error."""


def compared(
    judge: JudgeReward,
    judges: Judges,
    rows: Sequence[Row],
    tuned: Sequence[PredictedReply],
    base: Sequence[PredictedReply],
) -> Outcomes:
    found = wins(judge, judges, rows, *([Reply(reply.text) for reply in side] for side in (tuned, base)))
    return [
        (float(one), storable(one.reason)) if isinstance(one, Explained) else (None, storable(one)) for one in found
    ]


def with_win_rates(
    replies: Mapping[Side, list[PredictedReply]], against: Mapping[Side, Outcomes]
) -> dict[Side, list[PredictedReply]]:
    """A baseline scores what it won. The tuned model scores what it won against the stronger of them."""
    whole = [row for row in zip(*against.values(), strict=True) if all(share is not None for share, _ in row)]
    means = {side: fmean([row[place][0] for row in whole] or [0]) for place, side in enumerate(against)}
    # Where they tie, the prompted one counts as the stronger.
    stronger = min(reversed(means), key=means.__getitem__)

    def scored(reply: PredictedReply, share: float | None, said: str, *, is_tuned: bool) -> PredictedReply:
        score = None if share is None else share if is_tuned else 1 - share
        name = "errors" if share is None else "reasons"
        shown = {} if is_tuned else {WIN_RATE: said}
        changes = {"score": score, "scores": reply.scores | {WIN_RATE: score}, name: getattr(reply, name) | shown}
        return reply.model_copy(update=changes)

    return {
        side: [
            scored(reply, *outcome, is_tuned=side == "tuned")
            for reply, outcome in zip(some, against.get(side, against[stronger]), strict=True)
        ]
        for side, some in replies.items()
    }
