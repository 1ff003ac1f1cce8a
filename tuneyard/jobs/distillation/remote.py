"""Asking a teacher on another server. A task asks for a while, and then gives other teams their turn.

Many servers ignore `n`, so each reply is a request of its own. They are numbered, with those of one prompt together.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import timedelta
from itertools import islice
from pathlib import Path

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import TuneyardError
from tuneyard.common.openai_server import ClosedError, OpenAIServer
from tuneyard.common.schema import Json
from tuneyard.jobs.batches.requests import REQUESTS, Response, open_lines, read_requests, write_lines
from tuneyard.jobs.distillation import prompts
from tuneyard.jobs.distillation.completions import Completed
from tuneyard.jobs.models import Distillation
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.validation_queue.claims import CLAIM_LIFETIME, Claim, ClaimLostError, Progress
from tuneyard.platform.encryption import decrypt
from tuneyard.platform.tokens import new_id

FOLDER = "teacher"
TURN_SECONDS = 120.0
SECONDS_BETWEEN_CHUNKS = 10.0

Outcome = Completed | str
"""A reply, or why the teacher gives none to this prompt."""


def responses(making: Distillation, folder: Path, progress: Progress) -> Iterator[Response]:
    """Those that are saved, in the order of the requests."""
    offsets: dict[int, list[int]] = defaultdict(list)
    with (folder / "replies").open("w+b") as saved:
        for name in making.chunks:
            progress(0)
            with _fetch(making, name, folder / "chunk").open("rb") as chunk:
                for line in chunk:
                    offsets[json.loads(line)[0]].append(saved.tell())
                    saved.write(line)

        def outcome_at(offset: int) -> Json | str:
            saved.seek(offset)
            return json.loads(saved.readline())[1]

        for place, request in enumerate(read_requests(_fetch(making, REQUESTS, folder / REQUESTS))):
            progress(place / making.so_far.prompts)
            outcomes = list(map(outcome_at, offsets.get(place, [])))
            if replies := [Completed.read(one) for one in outcomes if not isinstance(one, str)]:
                yield Response(request, Completed.joined(replies).model_dump())
            elif outcomes:
                yield Response(request, error={"message": outcomes[0]})


def long_wait(making: Distillation) -> timedelta | None:
    """One that is not worth holding a task's process for."""
    left = making.next_request_at - timezone.now() if making.next_request_at else timedelta(0)
    return left if left > CLAIM_LIFETIME else None


def ask_for_a_while(claim: Claim, making: Distillation, folder: Path) -> bool:
    """Returns whether every request has been answered."""
    path = folder / REQUESTS
    if making.next_number:
        _fetch(making, REQUESTS, path)
    else:
        with open_lines(path) as file:
            write_lines(file, prompts.requests_for(making, folder, lambda _: claim.progress(0)))
        _store(making, REQUESTS, path)
    _Turn(claim, making, folder).take(_unanswered(path, making.spec.samples, making.next_number, {*making.unanswered}))
    return making.so_far.answered == making.so_far.prompts


def _unanswered(path: Path, samples: int, start: int, earlier: set[int]) -> Iterator[tuple[int, Json]]:
    for place, request in enumerate(read_requests(path)):
        body = {key: value for key, value in request.body.items() if key != "n"}
        numbers = range(place * samples, (place + 1) * samples)
        yield from ((number, body) for number in numbers if number >= start or number in earlier)


class _Turn:
    def __init__(self, claim: Claim, making: Distillation, folder: Path) -> None:
        self._claim, self._making, self._folder, self._spec = claim, making, folder, making.spec
        key = decrypt(making.encrypted_api_key) if making.encrypted_api_key else ""
        self._server = OpenAIServer(self._spec.url or "", key, settings.ADDRESS_POLICY, self._spec.requests_per_minute)
        if making.next_request_at:
            self._server.wait((making.next_request_at - timezone.now()).total_seconds())
        self._unanswered, self._unsaved = {*making.unanswered}, dict[int, Outcome]()
        self._saved_at = time.monotonic()
        self._ends_at = self._saved_at + TURN_SECONDS

    def take(self, requests: Iterator[tuple[int, Json]]) -> None:
        """However it ends, the requests that were sent get their replies, and those are saved."""
        making, asked, failure = self._making, dict[Future[Outcome], int](), None
        with ThreadPoolExecutor(self._spec.concurrency) as pool:
            try:
                while True:
                    if failure or self._is_over():
                        self._server.close()
                    else:
                        for number, body in islice(requests, self._spec.concurrency - len(asked)):
                            asked[pool.submit(self._ask, body)] = number
                            making.next_number = max(making.next_number, number + 1)
                            self._unanswered.add(number)
                    if not asked:
                        break
                    for done in wait(asked, 0.5, FIRST_COMPLETED).done:
                        number, error = asked.pop(done), done.exception()
                        if error is None:
                            self._note(number, done.result())
                        elif not isinstance(error, ClosedError):
                            failure = failure or error
                    self._claim.progress(self._answered / making.so_far.prompts)
                    if self._unsaved and time.monotonic() >= self._saved_at + SECONDS_BETWEEN_CHUNKS:
                        self._save()
            finally:
                self._server.close()
                self._save()
        if failure:
            raise failure

    @property
    def _answered(self) -> int:
        return (self._making.next_number - len(self._unanswered)) // self._spec.samples

    def _is_over(self) -> bool:
        is_late = time.monotonic() >= self._ends_at or self._server.seconds_to_wait > TURN_SECONDS
        return is_late or self._making.row.filter(is_stopped=True).exists()

    def _ask(self, body: Json) -> Outcome:
        try:
            return Completed.read(self._server.complete(body))
        except TuneyardError as error:
            Completed.read(self._server.complete_harmless(body))
            return error.message

    def _note(self, number: int, outcome: Outcome) -> None:
        self._unsaved[number] = outcome
        self._unanswered.remove(number)

    def _save(self) -> None:
        making, counts, unsaved = self._making, self._making.so_far, self._unsaved
        chunks = making.chunks
        if unsaved:
            with open_lines(self._folder / "chunk") as file:
                for number, one in unsaved.items():
                    said = one if isinstance(one, str) else one.model_dump(exclude_defaults=True)
                    write_lines(file, [(number // self._spec.samples, said)])
            self._require_claim()
            # By a new name, so that a task that has lost its claim cannot replace another's.
            _store(making, name := f"{new_id('replies')}.jsonl", self._folder / "chunk")
            chunks = [*chunks, name]
        counts.answered = self._answered
        for usage in (one.usage for one in unsaved.values() if not isinstance(one, str)):
            counts.input_tokens += usage.prompt_tokens
            counts.output_tokens += usage.completion_tokens
        fields = {"chunks": chunks, "counts": counts.model_dump(), "unanswered": sorted(self._unanswered)}
        with transaction.atomic():
            self._require_claim()
            if unsaved:
                # Only an outage without a reply counts towards giving up.
                self._claim.row.update(validating_since=timezone.now(), claim_count=1)
            next_at = timezone.now() + timedelta(seconds=self._server.seconds_to_wait)
            making.row.update(**fields, next_number=making.next_number, next_request_at=next_at)
        making.chunks, making.counts = chunks, counts.model_dump()
        self._unsaved, self._saved_at = {}, time.monotonic()

    @transaction.atomic
    def _require_claim(self) -> None:
        if self._claim.row.select_for_update().first() is None:
            raise ClaimLostError


def _fetch(making: Distillation, name: str, target: Path) -> Path:
    open_store(making.dataset.storage.bucket).get_file(making.dataset.key(f"{FOLDER}/{name}"), target)
    return target


def _store(making: Distillation, name: str, source: Path) -> None:
    open_store(making.dataset.storage.bucket).put_file(making.dataset.key(f"{FOLDER}/{name}"), source)
