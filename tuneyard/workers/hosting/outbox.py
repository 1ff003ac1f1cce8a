"""Answers on their way to the server, in order, and together where several are ready."""

import threading
import time
from collections import Counter

from tuneyard.client.relay import RelayClient
from tuneyard.spec.interactive import Drawn, Refused
from tuneyard.spec.relay import MAX_ANSWERS_BYTES, Answer, Answers

# A reply's later tokens are batched, since a request costs the server a commit, and each piece a write and a read.
_LEAST_SECONDS, _SECONDS_A_PIECE, _MOST_SECONDS = 0.04, 0.02, 0.25
_BATCH_BYTES = 8 * 2**20
_TOO_LARGE = Refused(message="The result is too large to return. Ask for fewer or shorter samples at a time.")


class Outbox:
    def __init__(self, server: RelayClient) -> None:
        self._server = server
        self._changed = threading.Condition()
        self._waiting: list[Answer] = []
        self._pieces: Counter[str] = Counter()
        self._is_sending = False
        self._stopping = self._reported_stopping = False

    def put(self, answer: Answer) -> None:
        with self._changed:
            if not isinstance(answer.outcome, Drawn):
                self._pieces.pop(answer.id, None)
            elif unsent := next((item for item in self._waiting if item.id == answer.id), None):
                assert isinstance(unsent.outcome, Drawn)
                _extend(unsent.outcome, answer.outcome)
                return
            else:
                answer.piece = self._pieces[answer.id] = self._pieces[answer.id] + 1
            self._waiting.append(answer)
            self._changed.notify_all()

    def report_stopping(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def flush(self, timeout_seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._is_sending, timeout_seconds)

    def send_forever(self) -> None:
        pieces_due_at = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._stopping != self._reported_stopping)
                self._changed.wait_for(self._is_urgent, pieces_due_at - time.monotonic())
                ready, self._waiting, self._reported_stopping, self._is_sending = (
                    self._waiting,
                    [],
                    self._stopping,
                    True,
                )
            pieces_due_at = time.monotonic() + min(_MOST_SECONDS, max(_LEAST_SECONDS, _SECONDS_A_PIECE * len(ready)))
            try:
                for batch in _batches(ready):
                    self._server.answer(Answers(answers=batch, stopping=self._reported_stopping))
            finally:
                with self._changed:
                    self._is_sending = False
                    self._changed.notify_all()

    def _is_urgent(self) -> bool:
        return not self._waiting or any(
            not isinstance(item.outcome, Drawn) or item.piece == 1 for item in self._waiting
        )


def _extend(earlier: Drawn, later: Drawn) -> None:
    for ours, more in zip(earlier.sequences, later.sequences, strict=True):
        ours.tokens += more.tokens
        ours.logprobs += more.logprobs
        ours.top_logprobs += more.top_logprobs
        ours.stop_reason = ours.stop_reason or more.stop_reason


def _batches(answers: list[Answer]) -> list[list[Answer]]:
    batches: list[list[Answer]] = [[]]
    total = 0
    for answer in answers:
        size = len(answer.model_dump_json())
        if size > MAX_ANSWERS_BYTES - _BATCH_BYTES:
            answer, size = Answer(id=answer.id, outcome=_TOO_LARGE), 0
        if total > _BATCH_BYTES or (total and size > _BATCH_BYTES):
            batches, total = [*batches, []], 0
        batches[-1].append(answer)
        total += size
    return batches
