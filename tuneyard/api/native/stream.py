"""The events of a job or an export as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from tuneyard.jobs import events
from tuneyard.jobs.models import kind_of
from tuneyard.platform.streaming import off_loop, release_request_connection, shutting_down

POLL_SECONDS = 0.3
KEEP_ALIVE_SECONDS = 15
_BATCH = 500


def _read(work_id: str, after: int) -> tuple[list[dict[str, Any]], bool]:
    # The status comes first: every event of work that has ended is then sure to be visible.
    work = kind_of(work_id).objects.only("status", "last_event").get(pk=work_id)
    newer = work.events.filter(number__gt=after).order_by("number")
    return [events.as_dict(event) for event in newer[:_BATCH]] if work.last_event > after else [], work.has_ended


async def event_stream(work_id: str, after: int) -> AsyncIterator[str]:
    await release_request_connection()
    yield "retry: 1000\n\n"
    sent_at = time.monotonic()
    while not shutting_down.is_set():
        batch, ended = await off_loop(partial(_read, work_id, after))
        if batch:
            after, sent_at = batch[-1]["number"], time.monotonic()
            yield "".join(
                f"id: {item['number']}\nevent: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in batch
            )
        if len(batch) == _BATCH:
            continue
        if ended:
            yield "event: end\ndata: {}\n\n"
            return
        if time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
            sent_at = time.monotonic()
            yield ": proxies close a silent connection\n\n"
        await asyncio.sleep(POLL_SECONDS)
