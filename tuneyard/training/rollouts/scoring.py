"""Turns sampled tokens into what the rewards read, and scores them. For training and evaluation alike."""

from collections.abc import Sequence

from tuneyard.data.tokens import TokenRow
from tuneyard.spec.events import RolloutReply
from tuneyard.training.loop.session import Session


def score_replies(session: Session, rows: Sequence[TokenRow], replies: Sequence[list[int]]) -> list[RolloutReply]:
    """`rows` has an entry for each reply."""
    read = [
        session.read_reply(row.sequences[0].tokens.tolist(), tokens, (row.row or {}).get("tools"))
        for row, tokens in zip(rows, replies, strict=True)
    ]
    with session.heartbeat.untimed():
        scored = session.scorer.score([row.row or {} for row in rows], read)
    return [
        RolloutReply(
            text=reply.text,
            tokens=len(tokens),
            cut_off=reply.cut_off,
            reward=scores.total,
            scores=scores.scores,
            errors=scores.errors,
            reasons=scores.reasons,
        )
        for reply, tokens, scores in zip(read, replies, scored, strict=True)
    ]
