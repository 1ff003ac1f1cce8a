"""A batch's requests. Each goes a chat's way from its body to samples, and from their tokens to its response."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tuneyard.common.errors import FieldError, UserError
from tuneyard.common.schema import Json, parse
from tuneyard.data.generation import Prompt
from tuneyard.jobs.chat.completions import Chat, PromptFormat
from tuneyard.jobs.chat.openai.chat_replies import ChatWriter
from tuneyard.jobs.chat.openai.chat_request import ChatBody
from tuneyard.jobs.chat.openai.text_replies import TextWriter
from tuneyard.jobs.chat.openai.text_request import TextBody
from tuneyard.jobs.chat.text_completions import TextCompletion
from tuneyard.spec.batch import REPLY_TOKENS, Route
from tuneyard.spec.interactive import Sampled, Sequence

REQUESTS = "requests.jsonl"


class Request(NamedTuple):
    custom_id: str
    body: Json
    kept: Any = None
    """Whatever its maker needs beside the response."""
    prompts: list[int] | None = None
    """Which of the generation's are its own. None if it has been refused."""
    error: Json | None = None


class Response(NamedTuple):
    """With neither a body nor an error, the work ended before its turn."""

    request: Request
    body: Json | None = None
    error: Json | None = None


class Completion:
    def __init__(self, route: Route, body: Json, form: PromptFormat) -> None:
        """Raises `UserError` where the route would answer 400."""
        if body.get("stream"):
            raise FieldError("stream", "A batch cannot stream. Leave stream out.")
        self._writer: ChatWriter | TextWriter
        self._parts: list[Any]
        if route == "/v1/completions":
            text = parse(TextBody, body)
            request = text.as_request()
            if request.scores_prompts:
                raise FieldError("echo", "A batch has no log-probabilities of prompts. Ask /v1/completions itself.")
            completion = TextCompletion(form.renderer, request)
            self._parts, self._writer = completion.prompts, TextWriter(text, completion)
            self._keeps_logprobs, self._stop_texts = request.logprobs, text.stop
        else:
            chat_body = parse(ChatBody, body)
            chat = Chat(form, chat_body.as_request())
            self._parts, self._writer = [chat], ChatWriter(chat_body, chat)
            # Where a model reasons, a stop text is found only when the reply is read.
            self._keeps_logprobs, self._stop_texts = chat_body.logprobs, [] if chat.may_reason else chat_body.stop

    def prompts(self) -> Iterator[Prompt]:
        unattended = {"streamed": False, "watched": False, "stop_tokens": None, "stop_texts": self._stop_texts}
        for part in self._parts:
            sample = part.sample.model_copy(update=unattended | {"max_tokens": part.sample.max_tokens or REPLY_TOKENS})
            yield Prompt(sample=sample, keeps_logprobs=self._keeps_logprobs)

    def response(self, drawn: list[list[Sequence]]) -> Json:
        updates = zip(self._parts, drawn, strict=True)
        return self._writer.whole([delta for part, some in updates for delta in part.read(Sampled(sequences=some))])


def error_of(error: UserError) -> Json:
    param = next(iter(error.fields or {}), None)
    return {"message": error.message, "type": "invalid_request_error", "param": param, "code": error.code}


def open_lines(path: Path) -> TextIO:
    """For `write_lines`. Half of a surrogate pair comes out as JSON's own escape for it."""
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def write_lines(file: TextIO, values: Iterable[Any]) -> None:
    file.writelines(f"{json.dumps(value, ensure_ascii=False)}\n" for value in values)


def read_requests(path: Path) -> Iterator[Request]:
    with path.open("rb") as file:
        yield from (Request(*json.loads(line)) for line in file)
