"""Workers that report, and open pages that follow them, making the requests that the real ones make."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from benchmarks.load.connection import Connection
from benchmarks.load.pages import signed_in
from benchmarks.load.seed import DEVICES, MACHINE_SAMPLE, METRICS, Estate, LiveJob
from tuneyard.spec.worker import WORKER_API

HEARTBEAT_SECONDS = 2
# Every so many steps, of one a second, a worker also sends these.
SAMPLE_EVERY, LOG_EVERY, PHASE_EVERY = 5, 10, 300
# One page in so many is a list, has the machine's charts on screen, and loses its connection once.
LIST_ONE_IN, MACHINE_ONE_IN, RECONNECT_ONE_IN = 10, 5, 7
MACHINE_SECONDS, LIST_SECONDS, LIST_ROWS = 15, 30, 50
_SETTLING_SECONDS = 15


@dataclass
class JobPage:
    job: LiveJob
    numbers: list[int] = field(default_factory=list)


@dataclass
class Tally:
    sent: Counter[str] = field(default_factory=Counter)
    """By job, the events that its pages must get."""
    job_pages: list[JobPage] = field(default_factory=list)
    list_pages: list[dict[str, int]] = field(default_factory=list)
    """The step that each shows, by job."""
    steps: Counter[str] = field(default_factory=Counter)
    delays: list[float] = field(default_factory=list)
    """Milliseconds from when an event was due at its worker until a page had it."""
    requests: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    @property
    def wrong_events(self) -> int:
        """Lost, doubled or out of order, on all pages together. A list's row that is behind counts as one."""
        wrong = sum(step != self.steps[job_id] for page in self.list_pages for job_id, step in page.items())
        for page in self.job_pages:
            misplaced = sum(number != place for place, number in enumerate(page.numbers, page.job.last_event + 1))
            wrong += misplaced + abs(self.sent[page.job.id] - len(page.numbers))
        return wrong


class Crowd:
    def __init__(self, estate: Estate, jobs: list[LiveJob], ports: list[int], seconds: int) -> None:
        self.tally = Tally()
        self._estate, self._jobs, self._ports, self._seconds = estate, jobs, ports, seconds
        self._draw = random.Random(0)
        self._tasks: list[asyncio.Task[None]] = []
        self._began = asyncio.Event()

    async def run(self, pages: int, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        try:
            for number in range(1, pages + 1):
                await (self._open_list() if number % LIST_ONE_IN == 0 else self._open_job_page(number))
            on_begin()
            self._began.set()
            for number, job in enumerate(self._jobs):
                self._beat(number, job)
            await asyncio.gather(*(self._train(job) for job in self._jobs))
            on_end()
            deadline = time.monotonic() + _SETTLING_SECONDS
            while self.tally.wrong_events and time.monotonic() < deadline:
                await asyncio.sleep(0.5)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def note_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self.tally.failures.append(repr(task.exception()))

        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(note_failure)
        return task

    def _browser(self) -> Connection:
        return signed_in(self._draw.choice(self._ports), self._estate.session)

    def _machine(self, token: str) -> Connection:
        return Connection(self._draw.choice(self._ports), {"Authorization": f"Bearer {token}"})

    async def _call(self, kind: str, connection: Connection, path: str, body: Any = None) -> bool:
        self.tally.requests[kind] += 1
        try:
            await connection.call(path, body)
        except OSError as error:
            self.tally.failures.append(f"{kind}: {error!r}")
            return False
        return True

    async def _refetch(self, *paths: str) -> None:
        browser = self._browser()
        for path in paths:
            await self._call("refetch", browser, path)
        browser.close()

    def _every(self, seconds: float, act: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            await self._began.wait()
            first = time.monotonic() + self._draw.uniform(0, seconds)
            for turn in count():
                await asyncio.sleep(first + turn * seconds - time.monotonic())
                await act()

        self._start(repeat())

    def _beat(self, number: int, job: LiveJob) -> None:
        server, path = self._machine(self._estate.worker_token), f"{WORKER_API}/workers/{job.worker_id}/heartbeat"
        state = {"instance": f"gpu-{number}", "devices": DEVICES, "models": [self._estate.model.ref.model_dump()]}
        state |= {"running": [job.attempt_id], "kept": [job.id]}
        self._every(HEARTBEAT_SECONDS, lambda: self._call("heartbeat", server, path, state))

    async def _train(self, job: LiveJob) -> None:
        """Steps are due by the clock. As on a real worker, those that wait for a slow report go together."""
        server, began = self._machine(job.attempt_token), time.time() + self._draw.random()
        numbers, offset, done = count(1), self._draw.randrange(PHASE_EVERY), 0
        while done < self._seconds:
            await asyncio.sleep(began + done - time.time())
            batch, due = [], min(self._seconds, max(done, int(time.time() - began)) + 1)
            for second in range(done, due):
                bodies = self._bodies(job.step + second + 1, second + offset)
                batch += [{"number": next(numbers), "time": began + second, "body": body} for body in bodies]
                self.tally.sent[job.id] += sum(body["type"] != "machine" for body in bodies)
            done, self.tally.steps[job.id] = due, job.step + due
            if not await self._call("report", server, f"{WORKER_API}/attempt/report", {"events": batch}):
                return
        server.close()

    def _bodies(self, step: int, turn: int) -> list[dict[str, Any]]:
        extras = {
            SAMPLE_EVERY: {"type": "machine", **MACHINE_SAMPLE},
            LOG_EVERY: {"type": "log", "level": "output", "message": f"A library's line about step {step}."},
            PHASE_EVERY: {"type": "phase", "phase": "training"},
        }
        stepped = {"type": "step", "step": step, "metrics": {name: self._draw.random() for name in METRICS}}
        return [stepped, *(body for every, body in extras.items() if turn % every == 0)]

    async def _listen(self, path: str, receive: Callable[[str, dict[str, Any]], None]) -> asyncio.Task[None]:
        """Returns once the stream is open."""
        is_open, rest = asyncio.Event(), b""

        def split(chunk: bytes) -> None:
            nonlocal rest
            is_open.set()
            *messages, rest = (rest + chunk).split(b"\n\n")
            for message in messages:
                fields = dict(line.split(": ", 1) for line in message.decode().splitlines())
                if "data" in fields:
                    receive(fields["event"], json.loads(fields["data"]))

        task = self._start(self._browser().stream(path, split))
        task.add_done_callback(lambda _: is_open.set())
        await asyncio.wait_for(is_open.wait(), 30)
        return task

    async def _open_job_page(self, number: int) -> None:
        page = JobPage(self._jobs[len(self.tally.job_pages) % len(self._jobs)])
        self.tally.job_pages.append(page)

        def receive(type: str, event: dict[str, Any]) -> None:
            page.numbers.append(event["number"])
            self.tally.delays.append(1000 * (time.time() - event["time"]))
            if type == "phase":
                parts = f"/jobs/{page.job.id}"
                self._start(self._refetch(f"{parts}/progress", f"{parts}/log?after={event['number'] - 1}"))

        async def follow() -> asyncio.Task[None]:
            after = max(page.numbers, default=page.job.last_event)
            return await self._listen(f"/api/v1/jobs/{page.job.id}/stream?after={after}", receive)

        async def reconnect(stream: asyncio.Task[None]) -> None:
            await self._began.wait()
            await asyncio.sleep(self._draw.uniform(0, self._seconds))
            stream.cancel()
            with suppress(asyncio.CancelledError):
                await stream
            await follow()

        stream = await follow()
        if number % RECONNECT_ONE_IN == 0:
            self._start(reconnect(stream))
        if number % MACHINE_ONE_IN == 1:
            self._every(MACHINE_SECONDS, lambda: self._refetch(f"/api/v1/jobs/{page.job.id}/machine"))

    async def _open_list(self) -> None:
        shown = {job.id: 0 for job in self._jobs[-LIST_ROWS:]}
        self.tally.list_pages.append(shown)
        path = "/api/v1/jobs/progress?" + "&".join(f"id={job_id}" for job_id in shown)
        await self._listen(path, lambda _, progress: shown.update({progress["id"]: progress["step"]}))
        self._every(LIST_SECONDS, lambda: self._refetch("/jobs"))
