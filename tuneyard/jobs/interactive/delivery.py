"""What a host's supervisor is to do next: which operations, and which runs come and go."""

from collections import defaultdict
from datetime import timedelta
from functools import cache
from typing import Literal

from django.conf import settings
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone
from pydantic import TypeAdapter

from tuneyard.jobs.attempts import credentials, lifecycle
from tuneyard.jobs.interactive import hosts, operations, payloads, run_states, saves
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Attempt, Checkpoint, Host, Operation, Quota, Run
from tuneyard.jobs.models.attempts import save_folder
from tuneyard.jobs.quotas import usage
from tuneyard.platform.tokens import new_id
from tuneyard.spec import interactive
from tuneyard.spec.interactive import Load, Open, Save
from tuneyard.spec.relay import LONGEST_POLL_SECONDS, Errand, Errands, Poll, weights_folder
from tuneyard.spec.worker import CPU

Kind = Operation.Kind

# Enough to keep the GPU busy. More would delay a run that must leave, since it first finishes those that it has.
CALLS_IN_FLIGHT = 4
SAMPLES_IN_FLIGHT = 512
_BYTES_PER_POLL = 32 * 2**20
_EMPTY_POLL_SECONDS, _LEAVING_POLL_SECONDS = 1, 0.1
# Time for the scheduler to find a new host a free GPU, before an idle one gives up its own.
_PLACING = timedelta(seconds=0.5)
_GONE = "The weights that this call reads were deleted, have expired, or could not be saved. Save them again."
_PAUSED = "The weights that this call reads are not saved yet, and their run is paused. Resume it, and call again."
_QUEUE_COLUMNS = ("kind", "run", "weights_id", "details", "request_bytes", "place", "delivery", "version", "ended_at")
_REQUEST: TypeAdapter[interactive.Operation] = TypeAdapter(interactive.Operation)


def take(attempt: Attempt, poll: Poll) -> Errands:
    """Safe to repeat: whatever was delivered after `poll.after` is in the reply again."""
    with lifecycle.live(attempt) as attempt:
        dispatch = _Dispatch(attempt, poll.stopping)
        dispatch.choose()
        reply = dispatch.reply()
        unseen = sorted((item for item in dispatch.delivered if (item.delivery or 0) > poll.after), key=_delivery)
    sending: list[str] = []
    size = 0
    for operation in unseen:
        if sending and (size := size + operation.request_bytes) > _BYTES_PER_POLL:
            reply.wait_seconds = 0
            break
        sending.append(operation.pk)
    # Outside the lock, since a request may have to be read from the store.
    reply.errands = _errands(attempt, sending) if sending else []
    return reply


def _delivery(operation: Operation) -> int:
    return operation.delivery or 0


class _Dispatch:
    """One poll's decisions, under the host's lock. `choose` makes them, and `reply` says where they leave the host."""

    def __init__(self, attempt: Attempt, stopping: bool) -> None:
        assert attempt.host is not None
        self._attempt, self._host, self._now = attempt, attempt.host, timezone.now()
        self._is_stopping = stopping or bool(attempt.order) or self._host.has_ended
        self._wait_seconds: float = LONGEST_POLL_SECONDS
        self._last_delivery = self._host.last_delivery
        self._find_weights = cache(_find_weights)
        self._queues: dict[str | None, list[Operation]] = defaultdict(list)
        for operation in operations.pending(host=self._host).only(*_QUEUE_COLUMNS):
            self._queues[operation.run_id].append(operation)
        self.delivered = [item for queue in self._queues.values() for item in queue if item.delivery]
        self._runs = list(Run.objects.filter(Q(attempt=attempt) | Q(pk__in=list(self._queues))).order_by("pk"))

    def choose(self) -> None:
        self._runs = [self._advance(run, self._queues[run.pk]) for run in self._runs]
        samples = self._queues[None]
        free_slots = 0 if self._is_stopping else SAMPLES_IN_FLIGHT - sum(1 for sample in samples if sample.delivery)
        for sample in samples:
            if free_slots > 0 and not sample.delivery and self._can_read(sample):
                self._deliver(sample)
                free_slots -= 1
        host = self._host
        if self._last_delivery > host.last_delivery or not host.is_loaded:
            host.row.update(last_delivery=self._last_delivery, is_loaded=True)

    def reply(self) -> Errands:
        host = self._host
        busy = {item.run_id for item in self.delivered}
        here = [run.pk for run in self._runs if run.attempt_id == self._attempt.id or run.pk in busy]
        waiting = [item for queue in self._queues.values() for item in queue if item.ended_at is None]
        hosts.set_priority(host, trains=bool(here) or any(item.run_id for item in waiting))
        if not here:
            self._poll_again_in(min(_EMPTY_POLL_SECONDS, settings.IDLE_SECONDS))
            is_needed = waiting or host.is_warm
            if not is_needed and not self._is_stopping and (self._is_idle() or self._blocks_another_host()):
                self._is_stopping = states.move(host.id, Host.Status.SUCCEEDED)
        return Errands(
            version=host.version,
            wait_seconds=self._wait_seconds,
            stall_seconds=settings.STALL_SECONDS,
            errands=[],
            awaited=[item.id for item in self.delivered],
            runs=here,
            may_stop=self._is_stopping and not here,
            serves=host.is_warm and host.gpu_type_id != CPU,
        )

    def _advance(self, run: Run, queue: list[Operation]) -> Run:
        """Hands out what the run can do next, or parks or restores it. Returns the run as it then is."""
        in_flight = [item for item in queue if item.delivery]
        # What follows a load or a save depends on how that ends.
        if any(item.kind in (*Operation.LOADS, *Operation.SAVES) for item in in_flight):
            return run
        is_here = run.attempt_id == self._attempt.id
        if run.attempt_id and not is_here:
            # An earlier host is still stopping, and only its end tells what the run's weights are.
            self._poll_again_in(_EMPTY_POLL_SECONDS)
            return run
        if is_here and (self._is_stopping or run.is_paused or (not queue and self._has_idled(run))):
            if in_flight:
                self._poll_again_in(_LEAVING_POLL_SECONDS)
                return run
            return self._park(run)
        for operation in [] if self._is_stopping else queue[len(in_flight) : CALLS_IN_FLIGHT]:
            if operation.kind in Operation.LOADS:
                if self._can_read(operation):
                    self._deliver(operation)
            elif operation.kind == Kind.CLOSE and not is_here:
                run = self._lock(run.pk)
                run_states.close(run, operation)
            elif run.why_lost:
                operations.refuse([operation], run.why_lost)
                run_states.show_status(self._lock(run.pk))
                self._poll_again_in(0)
            elif not is_here:
                self._restore(run)
            else:
                self._deliver(operation)
                if operation.kind not in Operation.SAVES:
                    continue
            break
        return run

    def _has_idled(self, run: Run) -> bool:
        """Whether the run has been idle long enough to park. If not, times the next poll for when it will have been."""
        seconds_left = settings.IDLE_SECONDS - (self._now - run.last_used_at).total_seconds()
        self._poll_again_in(seconds_left if seconds_left > 0 else LONGEST_POLL_SECONDS)
        return seconds_left <= 0

    def _is_idle(self) -> bool:
        return (self._now - self._host.used_at).total_seconds() > settings.IDLE_SECONDS

    def _blocks_another_host(self) -> bool:
        """Whether another host waits for this one's GPU.

        The scheduler preempts for a job or a run, but not for a chat.
        """
        host = self._host
        rivals = Host.objects.filter(status=Host.Status.QUEUED, region=host.region_id, gpu_type=host.gpu_type_id)
        rivals = rivals.filter(created_at__lt=self._now - _PLACING).exclude(not_before__gt=self._now - _PLACING)
        is_placed = Exists(Attempt.objects.filter(host=OuterRef("pk"), ended_at__isnull=True))
        rivals = rivals.filter(Exists(operations.pending(host=OuterRef("pk"))), ~is_placed)
        return any(map(self._could_take_over, rivals.select_related("model")))

    def _could_take_over(self, rival: Host) -> bool:
        """False if it waits for something other than a device."""
        if rival.model.source == "folder" and rival.model.ref.key not in self._attempt.worker.model_keys:
            return False
        if (limit := Quota.of(rival.team_id).gpus) is None:
            return True
        freed = self._host.gpus if rival.team_id == self._host.team_id else 0
        return usage.gpu_use(rival.team_id, self._now).gpus - freed < limit

    def _poll_again_in(self, seconds: float) -> None:
        self._wait_seconds = min(self._wait_seconds, seconds)

    def _lock(self, run_id: str) -> Run:
        locked = run_states.lock(run_id)
        assert locked is not None, "A run is deleted only after it has ended, which takes its host's lock"
        return locked

    def _park(self, run: Run) -> Run:
        run = self._lock(run.pk)
        if run.is_unsaved:
            checkpoint_id = new_id("ckpt")
            request = Save(folder=weights_folder(checkpoint_id), with_optimizer=True)
            self._deliver_own(run, Kind.PARK, request, checkpoint_id, saves.AUTOMATIC)
        else:
            run_states.leave(run)
        return run

    def _restore(self, run: Run) -> None:
        request: Open | Load = Open(adapter=run.adapter)
        if run.state_id:
            request = Load(folder=weights_folder(run.state_id), with_optimizer=run.state_has_optimizer)
        self._deliver_own(self._lock(run.pk), Kind.RESTORE, request, run.state_id or "", {})

    def _deliver_own(self, run: Run, kind: Kind, request: Open | Load | Save, weights_id: str, details: dict) -> None:
        operation = Operation(run=run, kind=kind, host=self._host, weights_id=weights_id, details=details)
        operation.team_id, operation.storage_id = run.job.team_id, run.job.storage_id
        operation.request = request.model_dump_json()
        operation.save(force_insert=True)
        self._deliver(operation)

    def _deliver(self, operation: Operation) -> None:
        self._last_delivery += 1
        operation.delivery = self._last_delivery
        self.delivered.append(operation)
        if operation.kind in Operation.SAVES:
            operation.details = operation.details | {"may_have_files": True}
        Operation.objects.filter(pk=operation.pk).update(delivery=operation.delivery, details=operation.details)

    def _can_read(self, operation: Operation) -> bool:
        """Whether its weights are stored. If they will never be, the operation is refused, or it would hold the GPU."""
        found = self._find_weights(operation.weights_id) if operation.weights_id else "stored"
        if message := {"gone": _GONE, "paused": _PAUSED}.get(found):
            if operation.run_id:
                run_states.refuse_load(self._lock(operation.run_id), operation, message, "user")
            else:
                operations.refuse([operation], message, "user")
            self._poll_again_in(0)
        return found == "stored"


def _find_weights(checkpoint_id: str) -> Literal["stored", "coming", "paused", "gone"]:
    if Checkpoint.objects.filter(pk=checkpoint_id).exists():
        return "stored"
    if save := operations.pending(kind=Kind.SAVE, weights_id=checkpoint_id).first():
        return "coming" if save.host_id else "paused"
    return "gone"


def _errands(attempt: Attempt, ids: list[str]) -> list[Errand]:
    stored = cache(lambda checkpoint_id: Checkpoint.objects.filter(pk=checkpoint_id).first())
    errands = []
    for operation in (
        operations.pending(pk__in=ids).only("run", "weights_id", "request", "delivery").order_by("delivery")
    ):
        if (text := payloads.read(operation, operation.request)) is None:
            with lifecycle.live(attempt):
                operations.refuse([operation], "The storage has lost this call's data. Send the call again.")
            continue
        request = _REQUEST.validate_json(text)
        errand = Errand(id=operation.id, run=operation.run_id, operation=request, delivery=_delivery(operation))
        if isinstance(request, Save):
            errand.upload = save_folder(operation.weights_id)
        elif operation.weights_id and (checkpoint := stored(operation.weights_id)):
            wanted = ("adapter_", "optimizer") if isinstance(request, Load) and request.with_optimizer else "adapter_"
            files = [file for file in checkpoint.manifest.files if file.name.startswith(wanted)]
            errand.download = credentials.downloads(attempt.id, checkpoint, files)
        errands.append(errand)
    return errands
