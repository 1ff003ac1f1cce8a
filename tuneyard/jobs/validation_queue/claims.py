"""One server task at a time validates a row, and another takes over when that one dies.

The task renews its claim from a thread. At `claim_due_at` the scheduler sends the row's message again,
which covers a lost message and a dead task alike.
"""

import errno
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.db import DataError, Error, IntegrityError, connections, transaction
from django.db.models import F
from django.utils import timezone

from tuneyard.common.errors import UnavailableError, UserError
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Dataset, Generation, Job
from tuneyard.jobs.validation_queue.fair_share import Validating, admit, next_in_line, validating
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks

logger = logging.getLogger(__name__)

CLAIM_LIFETIME = timedelta(seconds=30)
RENEW_SECONDS = 0.5
MAX_CLAIMS = 5
# How long a store or the Hub may be away, or the disk full, before what waits for it fails.
MAX_OUTAGE = timedelta(hours=1)

Progress = Callable[[float], None]
_TASKS: dict[Validating, str] = {
    Dataset: tasks.VALIDATE_DATASET,
    Job: tasks.VALIDATE_JOB,
    Generation: tasks.VALIDATE_GENERATION,
}


class ClaimLostError(Exception):
    """The row was cancelled, changed or taken over."""


def request_validation(model: Validating, id: str) -> None:
    """Start afresh, dropping the claim of any task that is working from older settings."""
    now = timezone.now()
    afresh = {"claim": "", "claim_count": 0, "validation_progress": 0, "waiting_reason": "", "in_line_since": None}
    validating(model).filter(pk=id).update(claim_due_at=now + CLAIM_LIFETIME, validating_since=now, **afresh)
    send_to_server(_TASKS[model], id)


def resend_overdue(now: datetime) -> None:
    for model, task in _TASKS.items():
        overdue = validating(model).filter(claim_due_at__lt=now, in_line_since=None)
        for id in overdue.values_list("pk", flat=True)[:100]:
            if overdue.filter(pk=id).update(claim="", claim_due_at=now + CLAIM_LIFETIME):
                send_to_server(task, id)
    _send_next(now)


def _send_next(now: datetime) -> None:
    for entry in next_in_line(now):
        send_to_server(_TASKS[entry.model], entry.id)


class Claim:
    def __init__(self, model: Validating, id: str) -> None:
        self._model, self._id = model, id
        self._token = secrets.token_hex(16)
        self._unclaimed = validating(model).filter(pk=id, claim="")
        self.row = validating(model).filter(pk=id, claim=self._token)
        self._progress = 0.0
        self._lost = False

    @transaction.atomic
    def take(self) -> bool:
        if not admit(self._model, self._id):
            return False
        due = timezone.now() + CLAIM_LIFETIME
        return bool(self._unclaimed.update(claim=self._token, claim_due_at=due, claim_count=F("claim_count") + 1))

    def give_back(self, reason: str = "") -> None:
        """Release the claim because something that the task needs is unavailable. The scheduler sends the row again."""
        self.row.update(claim="", claim_count=F("claim_count") - 1, waiting_reason=storable(reason))

    def progress(self, share: float) -> None:
        """Record progress. Raises if the claim was lost, which is how a long task learns to stop."""
        if self._lost:
            raise ClaimLostError
        self._progress = share

    @contextmanager
    def renewed(self) -> Iterator[None]:
        done = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=[done], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            try:
                due = timezone.now() + CLAIM_LIFETIME
                self._lost = not self.row.update(claim_due_at=due, validation_progress=self._progress)
            except Error as error:
                logger.warning("Could not renew a claim: %s", error)
            finally:
                connections.close_all()


def within(progress: Progress, start: float, end: float) -> Progress:
    return lambda share: progress(start + share * (end - start))


def run_claimed(
    model: Validating, id: str, work: Callable[[Claim], None], fail: Callable[[Claim, str, str], None]
) -> None:
    """Run `work` under a claim. `fail` gets the code and message of a fault that trying again will not mend."""
    claim = Claim(model, id)
    if not claim.take():
        return
    _run(claim, id, work, fail)
    _send_next(timezone.now())


def _run(claim: Claim, id: str, work: Callable[[Claim], None], fail: Callable[[Claim, str, str], None]) -> None:
    tries = claim.row.values_list("claim_count", flat=True).first() or 0
    if tries > MAX_CLAIMS:
        message = f"The server's task died {MAX_CLAIMS} times while validating. Ask the operator to check its memory."
        fail(claim, "validation_crashed", message)
        return
    try:
        with claim.renewed(), _naming_a_full_disk():
            work(claim)
    except ClaimLostError:
        logger.info("Stopped validating %s, which was cancelled or changed", id)
    except UserError as error:
        fail(claim, error.code, error.message)
    except UnavailableError as error:
        logger.warning("Validating %s: %s", id, error.message)
        if claim.row.filter(validating_since__lt=timezone.now() - MAX_OUTAGE).exists():
            fail(claim, error.code, error.message)
        else:
            claim.give_back(f"{error.message} This is tried again by itself.")
    except Exception as error:
        if _is_database_down(error):
            # If the database is still down, the try stays counted. But then nobody can take another claim either.
            connections.close_all()
            claim.give_back()
            raise
        logger.exception("Validating %s failed", id)
        message = f"Validation failed with {type(error).__name__}, a fault in Tuneyard. The server's log has the trace."
        fail(claim, "internal", message)


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    """Turn any error that a full disk caused into a clear one, however a library has wrapped it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        message = "The server's disk is full. Ask its operator to free space in its home folder."
        raise UnavailableError(message, code="disk_full") from error


def _is_database_down(error: Exception) -> bool:
    """A value that the database rejects is not an outage.

    It would fail every try, and the row would validate for ever.
    """
    return isinstance(error, Error) and not isinstance(error, DataError | IntegrityError)
