"""Waiting for an operation's outcome, with no thread or connection held."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import TypeAdapter

from tuneyard.jobs.history import events
from tuneyard.jobs.interactive import operations, payloads, run_states, samples
from tuneyard.jobs.models import Operation, Piece
from tuneyard.platform.models import Team
from tuneyard.platform.web.streaming import in_thread, shutting_down, store_threads
from tuneyard.spec.interactive import Drawn, Outcome, Refused

_OUTCOME: TypeAdapter[Outcome] = TypeAdapter(Outcome)
_WAITING_SECONDS, _WORKING_SECONDS = 1, 10
_EXPIRED = Refused(message="The call's result is no longer in storage.", blame="server")


@dataclass(frozen=True)
class Waiting:
    state: Literal["queued", "loading", "working"]
    reason: str = ""


def find(team: Team, id: str) -> Operation | None:
    return (
        Operation.objects.only("kind", "run", "weights_id", "note", "outcome", "storage", "version", "ended_at")
        .filter(team=team, pk=events.storable(id))
        .first()
    )


async def wait(operation: Operation, seconds: float) -> Outcome | Waiting:
    """`Waiting` when the time is up, or the server is stopping."""
    if operation.ended_at:
        return await _outcome(operation)
    deadline, seen = time.monotonic() + seconds, operation.version
    while True:
        changed = await operations.progress.wait(operation.id, seen, deadline - time.monotonic())
        seen, _, state = await _read_latest(operation.id)
        if not changed or not isinstance(state, Waiting):
            return state


def state_now(operation_id: str) -> Outcome | Waiting:
    """For a caller that has a thread to itself, and no event loop."""
    operation, _, waiting = _read(operation_id, None)
    return _EXPIRED if operation is None else waiting or _parsed(operation)


async def follow(operation: Operation) -> AsyncGenerator[Outcome | Waiting]:
    """A sample's pieces as they come, and then its outcome. If this is closed before that, the sample is abandoned."""
    seen = 0
    state: Outcome | Waiting = Waiting("queued")
    try:
        while not shutting_down.is_set():
            seen, pieces, state = await _read_latest(operation.id, pieces_after=seen)
            for piece in pieces:
                yield piece
            if not isinstance(state, Waiting):
                yield state
                return
            if not pieces:
                yield state
            seconds = _WORKING_SECONDS if state.state == "working" else _WAITING_SECONDS
            await operations.progress.wait(operation.id, seen, seconds)
        yield Refused(message="The server is restarting. Send the request again.", blame="server")
    finally:
        if isinstance(state, Waiting):
            await asyncio.shield(in_thread(partial(samples.abandon, operation.id)))


async def _read_latest(
    operation_id: str, pieces_after: int | None = None
) -> tuple[int, list[Drawn], Outcome | Waiting]:
    """The operation's version, its new pieces if they are asked for, and how it stands."""
    operation, pieces, waiting = await in_thread(partial(_read, operation_id, pieces_after))
    if operation is None:
        return 0, [], _EXPIRED
    return operation.version, pieces, waiting or await _outcome(operation)


def _read(operation_id: str, pieces_after: int | None) -> tuple[Operation | None, list[Drawn], Waiting | None]:
    operation = Operation.objects.defer("request", "note").filter(pk=operation_id).first()
    if operation is None:
        return None, [], None
    pieces = []
    if pieces_after is not None and operation.version > pieces_after:
        newer = Piece.objects.filter(operation=operation, number__gt=pieces_after, number__lte=operation.version)
        pieces = [Drawn.model_validate_json(piece.drawn) for piece in newer.order_by("number")]
    return operation, pieces, None if operation.ended_at else _waiting(operation)


async def _outcome(ended: Operation) -> Outcome:
    parse = partial(_parsed, ended)
    return await in_thread(parse, store_threads) if payloads.is_stored(ended.outcome) else parse()


def _parsed(ended: Operation) -> Outcome:
    text = payloads.read(ended, ended.outcome)
    return _EXPIRED if text is None else _OUTCOME.validate_json(text)


def _waiting(operation: Operation) -> Waiting:
    if operation.delivery:
        return Waiting("working")
    if (host := operation.host) is None:
        return Waiting("queued", run_states.PAUSED_BY_A_USER)
    if host.is_loaded:
        return Waiting("working")
    return Waiting("queued" if host.status == host.Status.QUEUED else "loading", run_states.wait_reason(host))
