"""Asking a teacher on another server. A task asks for a while, and then gives other teams their turn."""

import json
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from itertools import islice
from pathlib import Path

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import UserError
from tuneyard.common.openai_server import ClosedError, OpenAIServer, RequestRefusedError
from tuneyard.jobs.batches.requests import REQUESTS, Request, Response, open_lines, read_requests, write_lines
from tuneyard.jobs.distillation import prompts
from tuneyard.jobs.distillation.completions import Completed
from tuneyard.jobs.models import Distillation
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.validation_queue.claims import Claim, ClaimLostError, Progress
from tuneyard.platform.encryption import decrypt

FOLDER = "teacher"
TURN_SECONDS = 120.0
SECONDS_BETWEEN_CHUNKS = 10.0
# If this many are refused before one is answered, the fault is in the settings.
_REFUSALS_AT_THE_START = 10


def responses(making: Distillation, folder: Path, progress: Progress) -> Iterator[Response]:
    """Those that are saved, in the order of the requests."""

    def saved() -> Iterator[list[dict[str, object] | None]]:
        for name in making.chunks:
            with _fetch(making, name, folder / "chunk").open("rb") as file:
                yield from map(json.loads, file)

    requests, answered = read_requests(_fetch(making, REQUESTS, folder / REQUESTS)), making.so_far.answered
    for done, (outcome, request) in enumerate(zip(saved(), requests, strict=False)):
        progress(done / answered)
        yield Response(request, *outcome)


def ask_for_a_while(claim: Claim, making: Distillation, folder: Path) -> bool:
    """Returns whether every request has been answered."""
    path = folder / REQUESTS
    if making.chunks:
        _fetch(making, REQUESTS, path)
    else:
        with open_lines(path) as file:
            write_lines(file, prompts.requests_for(making, folder, lambda _: claim.progress(0)))
        _store(making, REQUESTS, path)
    _Turn(claim, making, folder).take(islice(read_requests(path), making.so_far.answered, None))
    return making.so_far.answered == making.so_far.prompts


class _Turn:
    def __init__(self, claim: Claim, making: Distillation, folder: Path) -> None:
        self._claim, self._making, self._folder, self._spec = claim, making, folder, making.spec
        key = decrypt(making.encrypted_api_key) if making.encrypted_api_key else ""
        self._server = OpenAIServer(self._spec.url or "", key, settings.ADDRESS_POLICY, self._spec.requests_per_minute)
        if making.next_request_at:
            self._server.wait((making.next_request_at - timezone.now()).total_seconds())
        self._unsaved: list[Response] = []
        self._saved_at = time.monotonic()

    def take(self, requests: Iterator[Request]) -> None:
        """Responses are saved in order, so that one count says where to go on."""
        ends_at, asked = time.monotonic() + TURN_SECONDS, deque[Future[Response]]()
        with ThreadPoolExecutor(self._spec.concurrency) as pool:
            try:
                while True:
                    if self._making.row.filter(is_stopped=True).exists():
                        ends_at = 0
                        self._server.close()
                    # Further ahead than the threads, so that one slow reply does not leave the others idle.
                    room = 4 * self._spec.concurrency - len(asked) if time.monotonic() < ends_at else 0
                    asked.extend(pool.submit(self._ask, request) for request in islice(requests, room))
                    if time.monotonic() >= ends_at:
                        while asked and asked[-1].cancel():
                            asked.pop()
                    if not asked:
                        break
                    if wait([asked[0]], 0.5).done:
                        self._note(asked.popleft().result())
                    self._show_progress()
            finally:
                self._server.close()
                self._save()

    def _ask(self, request: Request) -> Response:
        """A reply at a time, since many servers ignore `n`."""
        body = {key: value for key, value in request.body.items() if key != "n"}
        try:
            replies = [Completed.read(self._server.complete(body)) for _ in range(request.body["n"])]
        except RequestRefusedError as error:
            return Response(request, error={"message": error.message})
        except ClosedError:
            return Response(request)
        return Response(request, Completed.joined(replies).model_dump(exclude_defaults=True))

    def _note(self, response: Response) -> None:
        self._unsaved.append(response)
        if self._making.chunks or not response.error or any(one.body for one in self._unsaved):
            return
        if len(self._unsaved) >= min(_REFUSALS_AT_THE_START, self._making.so_far.prompts):
            said, self._unsaved = response.error["message"], []
            raise UserError(f"The teacher refuses every request. {said} Change the settings.", code="server_refused")

    def _show_progress(self) -> None:
        so_far = self._making.so_far
        self._claim.progress((so_far.answered + len(self._unsaved)) / so_far.prompts)
        has_a_reply = self._making.chunks or any(one.body for one in self._unsaved)
        if has_a_reply and time.monotonic() >= self._saved_at + SECONDS_BETWEEN_CHUNKS:
            self._save()

    def _save(self) -> None:
        making, counts = self._making, self._making.so_far
        if self._unsaved:
            # By both ends, so that a task that has lost its claim cannot replace a chunk with one of another length.
            name = f"replies-{counts.answered}-{counts.answered + len(self._unsaved)}.jsonl"
            with open_lines(self._folder / "chunk") as file:
                write_lines(file, ([one.body, one.error] for one in self._unsaved))
            self._require_claim()
            _store(making, name, self._folder / "chunk")
            counts.answered += len(self._unsaved)
            for usage in (Completed.read(one.body).usage for one in self._unsaved if one.body):
                counts.input_tokens += usage.prompt_tokens
                counts.output_tokens += usage.completion_tokens
            making.chunks, making.counts = [*making.chunks, name], counts.model_dump()
        with transaction.atomic():
            self._require_claim()
            if self._unsaved:
                # Only an outage without a reply counts towards giving up.
                self._claim.row.update(validating_since=timezone.now(), claim_count=1)
            next_at = timezone.now() + timedelta(seconds=self._server.seconds_to_wait)
            making.row.update(chunks=making.chunks, counts=making.counts, next_request_at=next_at)
        self._unsaved, self._saved_at = [], time.monotonic()

    @transaction.atomic
    def _require_claim(self) -> None:
        if self._claim.row.select_for_update().first() is None:
            raise ClaimLostError


def _fetch(making: Distillation, name: str, target: Path) -> Path:
    open_store(making.dataset.storage.bucket).get_file(making.dataset.key(f"{FOLDER}/{name}"), target)
    return target


def _store(making: Distillation, name: str, source: Path) -> None:
    open_store(making.dataset.storage.bucket).put_file(making.dataset.key(f"{FOLDER}/{name}"), source)
