"""Compares the base and the tuned model on the same held-out rows."""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from tuneyard.data.tokens import TokenRow
from tuneyard.spec.errors import TuneyardError
from tuneyard.spec.events import Evaluated, Sample
from tuneyard.training.failures import explain
from tuneyard.training.process import StopRequestedError
from tuneyard.training.samples import Question
from tuneyard.training.session import Session

Value = TypeVar("Value")

# An evaluation dataset can be of any size, so it is read a part at a time.
ROWS_AT_A_TIME = 256


@dataclass
class _Share:
    """What one rank found on its rows."""

    rows: int = 0
    count: int = 0
    """What the sums are divided by: trained tokens for SFT, rows for GRPO."""
    base: float = 0
    tuned: float = 0
    samples: dict[int, Sample] = field(default_factory=dict)
    stopped: bool = False
    problem: str | None = None


def evaluate(session: Session) -> None:
    """Emits `Evaluated`, or a warning: by now the result is saved, and no fault here should cost it."""
    # Ranks meet only here, so that one that stops or fails cannot leave the others waiting.
    shares = session.hardware.gather(_own_share(session))
    if any(share.stopped for share in shares):
        raise StopRequestedError
    try:
        session.events.emit(_combine(shares, session))
    except TuneyardError as error:
        session.events.warning(f"The result is saved, but could not be compared with the base model. {error.message}")


def _combine(shares: list[_Share], session: Session) -> Evaluated:
    for share in shares:
        if share.problem:
            raise TuneyardError(share.problem)
    count = sum(share.count for share in shares)
    if count == 0:
        raise TuneyardError("The scorer failed on every evaluation row.")
    base, tuned = sum(share.base for share in shares) / count, sum(share.tuned for share in shares) / count
    if not math.isfinite(base + tuned):
        raise TuneyardError(f"The base model scored {base} and the tuned one {tuned}. Lower training.learning_rate.")
    samples = {index: sample for share in shares for index, sample in share.samples.items()}
    return Evaluated(
        metric="reward" if session.spec.method == "grpo" else "loss",
        rows=sum(share.rows for share in shares),
        base=base,
        tuned=tuned,
        samples=[samples[index] for index in sorted(samples)],
    )


def _own_share(session: Session) -> _Share:
    indices = range(session.hardware.rank, len(session.split.evaluation), session.hardware.ranks)
    add_rows = _add_rewards if session.spec.method == "grpo" else _add_losses
    share = _Share()
    session.model.eval()
    try:
        for start in range(0, len(indices), ROWS_AT_A_TIME):
            rows = {index: session.split.evaluation[index] for index in indices[start : start + ROWS_AT_A_TIME]}
            add_rows(share, rows, session)
    except StopRequestedError:
        share.stopped = True
    except Exception as error:
        traceback.print_exc()
        share.problem = explain(error).message
    return share


def _add_losses(share: _Share, rows: dict[int, TokenRow], session: Session) -> None:
    sequences = [sequence for row in rows.values() for sequence in row.sequences]
    for group in session.log_probs.passes(sequences):
        session.stop.raise_if_requested()
        base, tuned = _base_and_tuned(session, session.log_probs, session.model, [sequences[index] for index in group])
        share.base -= base.sum().item()
        share.tuned -= tuned.sum().item()
        share.count += len(base)
    share.rows += len(rows)

    settings = session.spec.evaluation
    questions = {index: Question.of(row, session) for index, row in rows.items() if index < settings.samples}
    replies = _base_and_tuned(session, _replies, session, list(questions.values()), settings.sample_tokens)
    for (index, question), base_reply, tuned_reply in zip(questions.items(), *replies, strict=True):
        share.samples[index] = question.answered(base_reply, tuned_reply)


def _add_rewards(share: _Share, rows: dict[int, TokenRow], session: Session) -> None:
    questions = [Question.of(row, session) for row in rows.values()]
    replies = _base_and_tuned(session, _replies, session, questions, session.grpo.max_completion_tokens)
    for (index, row), question, *pair in zip(rows.items(), questions, *replies, strict=True):
        session.stop.raise_if_requested()
        if index < session.spec.evaluation.samples:
            share.samples[index] = question.answered(*pair)
        base, tuned = session.rewards([row.row] * 2, pair)
        # A row counts for both models or for neither.
        if base is not None and tuned is not None:
            share.base += base
            share.tuned += tuned
            share.count += 1
            share.rows += 1


def _replies(session: Session, questions: Sequence[Question], max_tokens: int) -> list[str]:
    prompts = [question.tokens for question in questions]
    replies = session.sampler.greedy(prompts, max_tokens, between_tokens=session.stop.raise_if_requested)
    return [session.decode(reply) for reply in replies]


@torch.no_grad()
def _base_and_tuned(session: Session, function: Callable[..., Value], *arguments: object) -> tuple[Value, Value]:
    with session.model.disable_adapter():
        base = function(*arguments)
    return base, function(*arguments)
