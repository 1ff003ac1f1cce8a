"""The part of a dataset's task that comes before its reading: having the teacher answer, and writing the file."""

from collections.abc import Iterator
from pathlib import Path

from django.db import transaction

from tuneyard.common.errors import UserError
from tuneyard.jobs.batches import outputs
from tuneyard.jobs.batches.requests import Response, open_lines, write_lines
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.distillation import remote
from tuneyard.jobs.distillation.describe import answered_so_far
from tuneyard.jobs.distillation.rows import CUT_OFF, Sieve
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Dataset, Distillation, Generation
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit import judges
from tuneyard.jobs.validation_queue.claims import Claim, ClaimLostError, request_validation
from tuneyard.platform.models import Membership
from tuneyard.rewards.judge.judges import Judges
from tuneyard.spec.manifest import file_sha256

_JUDGE_SECONDS = 120


def make(claim: Claim, making: Distillation) -> bool:
    """Returns whether the dataset has its file now. If not, its task will be sent again."""
    dataset = making.dataset
    if not making.is_stopped and (wait := remote.long_wait(making)):
        claim.give_back(f"Waiting {wait.total_seconds():,.0f} s more for the teacher's rate limit.")
        return False
    with readings.scratch_folder() as scratch:
        folder = Path(scratch)
        if making.spec.url and not making.is_stopped and not remote.ask_for_a_while(claim, making, folder):
            with transaction.atomic():
                if claim.row.select_for_update().first():
                    request_validation(Dataset, dataset.id)
            return False
        sieve, path = Sieve(making.spec, making.teacher, making.so_far), folder / "written"
        with open_lines(path) as file:
            write_lines(file, sieve.rows(_responses(claim, making, folder), _judges(dataset)))
        if not (counts := sieve.counts).rows:
            raise UserError(_why_empty(sieve))
        open_store(dataset.storage.bucket).put_file(dataset.key("original"), path)
        dataset.size, dataset.sha256 = path.stat().st_size, file_sha256(path)
    with transaction.atomic():
        if not claim.row.update(size=dataset.size, sha256=dataset.sha256):
            raise ClaimLostError
        making.row.update(counts=storable(counts.model_dump()), encrypted_api_key="", chunks=[])
        if making.spec.url:
            trash.add(dataset.storage, dataset.key(remote.FOLDER))
    return True


def _responses(claim: Claim, making: Distillation, folder: Path) -> Iterator[Response]:
    work = making.dataset.made_by
    if work and work.status != Generation.Status.SUCCEEDED and not making.is_stopped:
        raise UserError(work.error["message"] if work.error else "The teacher's batch was cancelled.")
    if not (making.chunks or answered_so_far(making)):
        raise UserError("It was stopped before the teacher's first reply was saved.")
    if work:
        return outputs.responses(work, folder, claim.progress)
    return remote.responses(making, folder, claim.progress)


def _judges(dataset: Dataset) -> Judges:
    if not (named := list(dataset.judges.all())):
        return Judges()
    if (actor := Membership.objects.filter(user=dataset.created_by, team=dataset.team).first()) is None:
        raise UserError(f"{dataset.created_by} has left the team, so their judge is not asked. Start again.")
    return judges.on_the_server(actor, named, _JUDGE_SECONDS)


def _why_empty(sieve: Sieve) -> str:
    counts = sieve.counts
    reasons = "; ".join(f"{count:,} since {why}" for why, count in counts.left_out.items())
    fix = "" if sieve.best_score is None else f"The best score was {sieve.best_score:g}: resume with a lower min_score."
    fix = fix or ("Start again with a higher max_tokens." if CUT_OFF in counts.left_out else "")
    return " ".join(filter(None, [f"Every prompt was left out: {reasons}.", counts.example, fix]))
