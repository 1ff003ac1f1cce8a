"""Takes requests, and shares the device's time among them in short turns."""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from tuneyard.common.errors import TuneyardError
from tuneyard.spec.interactive import (
    Abandon,
    Adapter,
    Close,
    Done,
    Forward,
    Load,
    Open,
    OptimStep,
    Outcome,
    Reply,
    Request,
    Sample,
    Save,
    Serve,
)
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.host.errors import refusal
from tuneyard.training.host.forward import forward
from tuneyard.training.host.lora_weights import LoraWeights, count_numbers
from tuneyard.training.host.run import COPIES_KEPT, Run
from tuneyard.training.host.sampling import Sampling
from tuneyard.training.host.saved import Saved
from tuneyard.training.host.shared_model import SharedModel
from tuneyard.training.loop.sizing import release_memory
from tuneyard.training.runtime.eventlog import EventLog


@dataclass
class _Queue:
    """One run's requests."""

    requests: deque[Request] = field(default_factory=deque)
    current: Generator[None, None, Outcome | None] | None = None
    """The first request, once it has begun."""


class Host:
    """Runs take a pass each in turn. While there are samples too, those get half of the time."""

    def __init__(self, base: SharedModel, folder: WorkFolder, events: EventLog, send: Callable[[Reply], None]) -> None:
        self._base, self._events, self._send = base, events, send
        self._saved = Saved(base, folder)
        self._sampling = Sampling(base, self._saved, events, send)
        self._runs: dict[str | None, Run] = {}
        self._queues: dict[str | None, _Queue] = {}
        """In the order of their next turns."""
        self._abandoned: set[str] = set()
        """Samples that are still in a run's queue."""
        self._runs_lead_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._queues) or self._sampling.is_busy

    def receive(self, request: Request) -> None:
        if isinstance(request.operation, Abandon):
            self._sampling.abandon(request.id)
            if any(waiting.id == request.id for queue in self._queues.values() for waiting in queue.requests):
                self._abandoned.add(request.id)
        elif isinstance(request.operation, Serve):
            self._sampling.serve()
        elif isinstance(request.operation, Sample) and request.run not in self._queues:
            self._sampling.begin(request.id, request.operation)
        else:
            self._queues.setdefault(request.run, _Queue()).requests.append(request)

    def take_turn(self) -> None:
        contested, started = bool(self._queues) and self._sampling.is_busy, time.monotonic()
        if not contested:
            self._runs_lead_seconds = 0
        if self._queues and self._runs_lead_seconds <= 0:
            self._advance_a_run()
            self._runs_lead_seconds += (time.monotonic() - started) * contested
        elif self._sampling.is_busy:
            self._sampling.take_turn()
            self._runs_lead_seconds -= (time.monotonic() - started) * contested

    def _advance_a_run(self) -> None:
        run_id = next(iter(self._queues))
        queue = self._queues[run_id] = self._queues.pop(run_id)
        queue.current = queue.current or self._do(queue.requests[0])
        try:
            next(queue.current)
            return
        except StopIteration as finished:
            outcome = finished.value
        except Exception as error:
            outcome = refusal(error, self._events)
        request, queue.current = queue.requests.popleft(), None
        if not queue.requests:
            del self._queues[run_id]
        if outcome:
            self._send(Reply(id=request.id, outcome=outcome))
        if isinstance(request.operation, Close):
            self._base.room.forget_shortage()
            release_memory(self._base.hardware)

    def _do(self, request: Request) -> Generator[None, None, Outcome | None]:
        match operation := request.operation:
            case Forward():
                return (yield from forward(operation, self._run(request), self._base, self._free_caches))
            case OptimStep():
                return self._run(request).step(operation)
            case Open():
                return self._install(request, self._new_run(operation.adapter))
            case Load():
                run = self._saved.read_run(operation.folder, with_optimizer=operation.with_optimizer)
                return self._install(request, run)
            case Save():
                self._saved.write(self._run(request), operation.folder, with_optimizer=operation.with_optimizer)
            case Close():
                self._runs.pop(request.run, None)
            case Sample():
                self._sampling.begin(request.id, operation)
                if request.id in self._abandoned:
                    self._abandoned.remove(request.id)
                    self._sampling.abandon(request.id)
                return None
        return Done()

    def _new_run(self, adapter: Adapter) -> Run:
        base = self._base
        size = 4 * count_numbers(base.targets.select(adapter.tuning.target_modules), adapter.rank)
        base.room.require(2 * COPIES_KEPT * size)
        return Run(LoraWeights.new(adapter, base.targets, base.hardware.device))

    def _install(self, request: Request, run: Run) -> Done:
        self._base.room.claim(run, COPIES_KEPT * run.weights.flat.nbytes)
        self._runs[request.run] = run
        return Done(adapter=run.weights.adapter)

    def _run(self, request: Request) -> Run:
        if request.run not in self._runs:
            raise TuneyardError("This run has no adapter on the worker. Create it again, or load a saved state.")
        return self._runs[request.run]

    def _free_caches(self) -> bool:
        return self._sampling.free_caches() | self._saved.forget() | self._sampling.give_up_vllm()
