"""An attempt on several machines has a row, with a lease of its own, for each. The first row leads.

The leader's events are the job's, and all members store their files under its prefix.
"""

from django.db.models import Q, QuerySet

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.lifecycle.end_reasons import EndReason
from tuneyard.jobs.models import Attempt
from tuneyard.spec.manifest import Manifest
from tuneyard.spec.members import MEMBER_LOST, Contact

Outcome = Attempt.Outcome


def of(attempt: Attempt) -> QuerySet[Attempt]:
    """Every member of its attempt, itself too, in order."""
    return Attempt.objects.filter(Q(pk=attempt.leading_id) | Q(leader=attempt.leading_id)).order_by("machine")


def exchange_contacts(attempt: Attempt, contact: Contact) -> list[Contact]:
    """Everyone's, once all have given theirs."""
    if (given := contact.model_dump(mode="json")) != attempt.contact:
        Attempt.objects.filter(pk=attempt.pk).update(contact=given)
    contacts = list(of(attempt).values_list("contact", flat=True))
    return [Contact.model_validate(item) for item in contacts] if all(contacts) else []


def add_part(attempt: Attempt, folder: str, part: Manifest) -> Manifest | None:
    """Under the work's lock. Returns the whole manifest if this was the last member's part of it."""
    if attempt.machines == 1:
        return part
    members = list(of(attempt))
    members[attempt.machine].stored_parts[folder] = part.model_dump()
    whole = None
    if all(folder in member.stored_parts for member in members):
        parts = [Manifest.model_validate(member.stored_parts.pop(folder)) for member in members]
        whole = parts[0].model_copy(update={"files": [file for item in parts for file in item.files]})
    Attempt.objects.bulk_update(members if whole else [members[attempt.machine]], ["stored_parts"])
    return whole


def require_completable(attempt: Attempt, folder: str) -> None:
    """Its job is not tried again until every upload has ended, and a part can have hundreds of gigabytes."""
    if attempt.machines > 1 and any(folder not in other.stored_parts for other in of(attempt).exclude(ended_at=None)):
        raise ConflictError("Another machine has ended without storing its part of this.", code=MEMBER_LOST)


def tell_the_others(ended: Attempt, *, is_abrupt: bool) -> None:
    """Under the work's lock, once a member has ended. The others cannot train, but may have files to store."""
    others = of(ended).filter(ended_at=None)
    if ended.failure or is_abrupt:
        states.give_order(others.exclude(order="cancel"), "abandon")
    elif ended.outcome == Outcome.STOPPED:
        others.filter(order="").update(order_reason=f"Its member on {ended.worker.name} has stopped.")
        states.give_order(others.filter(order=""), "yield")


def cause_of_end(members: list[Attempt]) -> Attempt:
    """The member whose end explains the others'. Its ranks fail first, but its supervisor may be the last to say so."""

    def distance(member: Attempt) -> tuple[object, ...]:
        follows = member.end_reason in (EndReason.MEMBER_LOST, EndReason.YIELDED, EndReason.INTERRUPTED)
        is_final = bool(member.failure and not member.failure["retry"])
        weights = is_final, not follows, member.outcome == Outcome.LOST, bool(member.failure)
        return member.outcome == Outcome.SUCCEEDED, *(not weight for weight in weights), member.ended_at

    return min(members, key=distance)
