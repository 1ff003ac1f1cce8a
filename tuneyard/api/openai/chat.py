"""POST /v1/chat/completions and POST /v1/completions."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from django.http import HttpResponseBase, JsonResponse
from rest_framework.parsers import BaseParser, JSONParser
from rest_framework.request import Request

from tuneyard.api.errors import explain
from tuneyard.api.openai.base import OpenAIView
from tuneyard.api.openai.models import weights_named
from tuneyard.common.schema import Json
from tuneyard.jobs.chat.completions import Chat, Gain, PromptFormat, follow
from tuneyard.jobs.chat.openai.chat_replies import ChatWriter
from tuneyard.jobs.chat.openai.chat_request import ChatBody
from tuneyard.jobs.chat.openai.text_replies import TextWriter
from tuneyard.jobs.chat.openai.text_request import TextBody
from tuneyard.jobs.chat.text_completions import TextCompletion
from tuneyard.jobs.interactive.results import Waiting
from tuneyard.platform.web.streaming import DeferredResponse, in_thread, live_stream

Updates = AsyncGenerator[Waiting | list[Gain]]


class Writer(Protocol[Gain]):
    def whole(self, deltas: list[Gain]) -> Json: ...
    def first_chunks(self) -> list[Json]: ...
    def chunks(self, delta: Gain) -> list[Json]: ...
    def last_chunks(self) -> list[Json]: ...


class CompletionView(OpenAIView):
    endpoint_methods = ["POST"]

    def respond(self, writer: Writer[Gain], updates: Updates[Gain], *, stream: bool) -> HttpResponseBase:
        respond = partial(self._stream, writer, updates) if stream else partial(self._whole, writer, updates)
        return DeferredResponse(respond, on_error=self.handle_exception)

    async def _whole(self, writer: Writer[Gain], updates: Updates[Gain]) -> HttpResponseBase:
        async with aclosing(updates):
            deltas = [delta async for update in updates if isinstance(update, list) for delta in update]
        return await in_thread(lambda: JsonResponse(writer.whole(deltas)))

    async def _stream(self, writer: Writer[Gain], updates: Updates[Gain]) -> HttpResponseBase:
        # The headers wait for the first token, so that no device is still a 503, which clients know to retry.
        while isinstance(first := await anext(updates), Waiting):
            pass
        return live_stream(self._events(writer, first, updates))

    async def _events(self, writer: Writer[Gain], first: list[Gain], updates: Updates[Gain]) -> AsyncIterator[str]:
        def chunks(deltas: list[Gain]) -> list[Json]:
            return [chunk for delta in deltas for chunk in writer.chunks(delta)]

        async with aclosing(updates):
            try:
                yield _as_events(writer.first_chunks() + chunks(first))
                async for update in updates:
                    events = _as_events(chunks(update)) if isinstance(update, list) else ""
                    yield events or ": proxies close a silent connection\n\n"
            except Exception as error:  # The status has been sent, and the SDK raises on this event.
                yield _as_events([self.error_body(explain(error))])
            else:
                yield _as_events(writer.last_chunks()) + "data: [DONE]\n\n"


class _LargeJsonParser(BaseParser):
    """A `JSONParser` is held to Django's limit for forms, which one photo can pass. See `platform.asgi`."""

    media_type = JSONParser.media_type

    def parse(self, stream: Any, media_type: str | None = None, parser_context: Any = None) -> Any:
        return JSONParser().parse(stream, media_type, parser_context)


class ChatCompletions(CompletionView):
    parser_classes = [_LargeJsonParser]

    def post(self, request: Request) -> HttpResponseBase:
        body = self.body(ChatBody)
        weights = weights_named(self.caller, body.model)
        chat = Chat(PromptFormat.of(self.actor, weights), body.as_request())
        return self.respond(ChatWriter(body, chat), follow(self.actor, weights, [chat]), stream=body.stream)


class TextCompletions(CompletionView):
    def post(self, request: Request) -> HttpResponseBase:
        body = self.body(TextBody)
        weights = weights_named(self.caller, body.model)
        completion = TextCompletion(PromptFormat.of(self.actor, weights).renderer, body.as_request())
        return self.respond(
            TextWriter(body, completion), follow(self.actor, weights, completion.prompts), stream=body.stream
        )


def _as_events(items: list[Json]) -> str:
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items)
