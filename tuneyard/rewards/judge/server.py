"""A judge on an OpenAI-style server."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.openai_server import OpenAIServer
from tuneyard.common.schema import Json
from tuneyard.rewards.judge.questions import Question
from tuneyard.rewards.process import ScoreError
from tuneyard.spec.rewards import JudgeReward

# A job that has not begun loses nothing by going back to the queue.
_START_SECONDS = 60


class ServerJudge:
    def __init__(self, settings: JudgeReward, key: str, policy: AddressPolicy, patience_seconds: float) -> None:
        self._server = OpenAIServer(settings.url or "", key, policy, settings.requests_per_minute)
        self._concurrency, self._patience_seconds = settings.concurrency, patience_seconds
        self._body = {"model": settings.model, "temperature": settings.temperature}
        self._body["max_completion_tokens"] = settings.max_tokens
        self._has_started = False
        self._outage: TuneyardError | None = None

    def start(self) -> None:
        if self._has_started:
            return
        try:
            self._server.complete_harmless(self._body, time.monotonic() + min(_START_SECONDS, self._patience_seconds))
        except UserError as error:
            raise ScoreError(error.message) from None
        self._has_started = True

    def answer(self, questions: Sequence[Question], *, strictly: bool) -> list[str | ScoreError]:
        def one(question: Question) -> str | ScoreError:
            body = self._body | {"messages": question.messages}
            if strictly:
                schema = {"name": "grade", "schema": question.schema, "strict": True}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
            try:
                return _text_of(self._complete(body))
            except TuneyardError as error:
                return ScoreError(f"The judge at {error.message}")

        self._outage = None
        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(pool.map(one, questions))

    def _complete(self, body: Json) -> Json:
        """Waits out an outage, since a step without scores would be lost. The questions behind it then do not wait."""
        deadline, has_recovered = time.monotonic() + self._patience_seconds, False
        while self._outage is None:
            try:
                return self._server.complete(body, deadline)
            except UnavailableError as error:
                if has_recovered:
                    raise  # It fails on this question alone.
                while not (has_recovered := self._is_up(deadline)) and self._outage is None:
                    if time.monotonic() + self._server.seconds_to_wait >= deadline:
                        self._outage = error
        raise self._outage

    def _is_up(self, deadline: float) -> bool:
        try:
            self._server.complete_harmless(self._body, deadline)
        except UnavailableError:
            return False
        return True


def _text_of(completion: Json) -> str:
    match completion["choices"]:
        case [{"message": {"content": str() as text}}, *_]:
            return text
    return ""
