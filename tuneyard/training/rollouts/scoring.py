"""Scores replies with a GRPO job's rewards. For training and evaluation alike."""

from collections.abc import Sequence

from tuneyard.data.tokens import TokenRow
from tuneyard.rewards.reply import Reply
from tuneyard.spec.events import RolloutReply
from tuneyard.training.loop.session import Session


def score_replies(session: Session, rows: Sequence[TokenRow], replies: Sequence[Reply]) -> list[RolloutReply]:
    """`rows` has an entry for each reply."""
    with session.heartbeat.untimed():
        scored = session.scorer.score([row.row or {} for row in rows], replies)
    return [
        RolloutReply(
            text=reply.text,
            tokens=len(reply.token_ids),
            cut_off=reply.cut_off,
            reward=scores.total,
            scores=scores.scores,
            errors=scores.errors,
            reasons=scores.reasons,
            turns=list(reply.episode.turns) if reply.episode else [],
        )
        for reply, scores in zip(replies, scored, strict=True)
    ]
