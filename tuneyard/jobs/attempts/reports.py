"""An attempt's reports. Each stores its events, renews its lease, and is answered with any order to stop."""

from collections import defaultdict

from django.utils import timezone

from tuneyard.jobs import kinds
from tuneyard.jobs.attempts import leases, lifecycle, members
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import AnyWork, Attempt
from tuneyard.jobs.quotas import usage
from tuneyard.platform.batching import update_rows
from tuneyard.spec.events import Event
from tuneyard.spec.worker import Report, ReportReply


def record(batch: list[tuple[Attempt, Report]]) -> list[ReportReply | None]:
    """By the rules of `platform.batching.Batcher`."""
    # Of two reports from one attempt, the batch takes the first.
    reports = {attempt.id: report for attempt, report in reversed(batch)}
    by_kind = defaultdict(list)
    for attempt, _ in batch:
        by_kind[kinds.of_id(attempt.work_id)].append(attempt)
    replies: dict[str, ReportReply] = {}
    for kind, attempts in by_kind.items():
        # These would hold up the batch: a kind's only attempt waits for its lock, and a host for those of its runs.
        if len(batch) == 1 or (len(attempts) > 1 and not kind.is_service):
            with lifecycle.fenced(attempts, kind.report_columns) as live:
                _store(kind, live, reports)
                replies |= {attempt.id: _reply(attempt, reports[attempt.id]) for attempt in live}
    return [replies.pop(attempt.id, None) for attempt, _ in batch]


def _reply(attempt: Attempt, report: Report) -> ReportReply:
    contacts = members.exchange_contacts(attempt, report.contact) if report.contact else []
    return ReportReply.model_validate({"order": attempt.order or None, "members": contacts})


def _store(kind: kinds.Kind, attempts: list[Attempt], reports: dict[str, Report]) -> None:
    now, received = timezone.now(), defaultdict[AnyWork, list[Event]](list)
    for attempt in attempts:
        report, attempt.reported_at = reports[attempt.id], now
        if report.waiting_reason or report.devices_released or attempt.started_at is None:
            _update_devices(attempt, report)
        # A report whose answer was lost is sent again.
        if fresh := [event for event in report.events if event.number > attempt.last_event]:
            attempt.last_event = fresh[-1].number
            if not attempt.work.has_ended:
                received[attempt.work] += fresh
    kind.apply_events(received)
    # Last, since storing a backlog of events takes time.
    renewal = {"reported_at": now, "lease_expires_at": leases.new_lease()}
    update_rows(Attempt, {attempt.id: {"last_event": attempt.last_event, **renewal} for attempt in attempts})


def _update_devices(attempt: Attempt, report: Report) -> None:
    """It is waiting for its devices, has just got them, or has given them back."""
    if report.waiting_reason:
        states.explain_wait(attempt.work, report.waiting_reason)
    elif attempt.started_at is None:
        lifecycle.start(attempt)
    if report.devices_released and attempt.devices_released_at is None:
        attempt.devices_released_at = attempt.reported_at
        usage.charge(attempt)
    attempt.save(update_fields=["started_at", "devices_released_at"])
    attempt.work.refresh_from_db(fields=["last_event"])
