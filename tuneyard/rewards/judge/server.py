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

    def start(self) -> None:
        if self._has_started:
            return
        try:
            self._server.complete_harmless(self._body, time.monotonic() + min(_START_SECONDS, self._patience_seconds))
        except UserError as error:
            raise ScoreError(error.message) from None
        self._has_started = True

    def answer(self, questions: Sequence[Question], *, strictly: bool) -> list[str | ScoreError]:
        """Raises where the server, the key or the credit is at fault, since the work would go on with no scores."""

        def one(question: Question) -> str | ScoreError:
            body = self._body | {"messages": question.messages}
            if strictly:
                schema = {"name": "grade", "schema": question.schema, "strict": True}
                body["response_format"] = {"type": "json_schema", "json_schema": schema}
            try:
                return self._answer(body)
            except TuneyardError as error:
                failures.append(type(error)(f"The judge at {error.message}", code=error.code))
                return ""

        failures: list[TuneyardError] = []
        with ThreadPoolExecutor(self._concurrency) as pool:
            answers = list(pool.map(lambda question: "" if failures else one(question), questions))
        if failures:
            raise failures[0]
        return answers

    def _answer(self, body: Json) -> str | ScoreError:
        deadline = time.monotonic() + self._patience_seconds
        for _ in range(2):
            try:
                return _text_of(self._server.complete(body, deadline))
            except TuneyardError as error:
                cause = error
            self._wait_until_up(deadline)
            if not isinstance(cause, UnavailableError):
                break
        # It fails on this question alone.
        return ScoreError(f"The judge at {cause.message}")

    def _wait_until_up(self, deadline: float) -> None:
        while True:
            try:
                self._server.complete_harmless(self._body, deadline)
            except UnavailableError:
                if time.monotonic() + self._server.seconds_to_wait >= deadline:
                    raise
            else:
                return


def _text_of(completion: Json) -> str:
    match completion["choices"]:
        case [{"message": {"content": str() as text}}, *_]:
            return text
    return ""
