"""The job page's playground. The browser asks for each side apart, and reads its reply as lines of JSON."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal

from django.core.files.uploadedfile import UploadedFile
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST
from pydantic import Field

from tuneyard.common.errors import FieldError, TuneyardError, UserError
from tuneyard.common.schema import Settings, parse
from tuneyard.data.chat.reader import Piece
from tuneyard.data.reading.problems import quote
from tuneyard.data.rendering.chat_template import Messages
from tuneyard.frontend.views.base import member_page
from tuneyard.jobs.chat.completions import Chat, ChatRequest, Delta, NotReadyError, PromptFormat, follow
from tuneyard.jobs.chat.images import RequestImages
from tuneyard.jobs.interactive.results import Waiting
from tuneyard.jobs.interactive.weights import Weights, trained
from tuneyard.jobs.models import Job
from tuneyard.jobs.storage.sources import has_lost_starting_weights
from tuneyard.platform.models import Membership
from tuneyard.platform.web.streaming import DeferredResponse, live_stream
from tuneyard.spec.interactive import Sample


class Question(Settings):
    side: Literal["base", "tuned"]
    weights: str = Field(max_length=100)
    system: str = ""
    prompt: str = ""
    temperature: float = Field(0, ge=0, le=2)
    max_tokens: int = Field(512, ge=1, lt=2**31)

    def as_request(self, files: list[UploadedFile]) -> ChatRequest:
        if not (self.prompt or files):
            raise FieldError("prompt", "Type a prompt, or attach an image.")
        said = {"system": self.system, "user": self.prompt}
        # A form writes each line break as CRLF, which is not what was typed, and makes other tokens.
        messages: Messages = [
            {"role": role, "content": text.replace("\r\n", "\n")} for role, text in said.items() if text
        ]
        images = RequestImages()
        if parts := [images.add(file.read(), "images", f"The image {quote(file.name)}") for file in files]:
            typed = [{"type": "text", "text": messages.pop()["content"]}] if self.prompt else []
            messages.append({"role": "user", "content": parts + typed})
        sample = Sample(
            prompt=[], images=images.files, max_tokens=self.max_tokens, temperature=self.temperature, streamed=True
        )
        return ChatRequest(messages, sample)


def _base_of(actor: Membership, job: Job) -> Weights:
    """What the job started from, as in its verdict."""
    if has_lost_starting_weights(job):
        raise UserError("The weights that this job started from have been deleted, so they cannot answer.")
    return trained(actor, job.start.id) if job.start else Weights(job.model, job, None)


@require_POST
@member_page
def ask(request: HttpRequest, actor: Membership, id: str) -> HttpResponseBase:
    job = get_object_or_404(actor.team.jobs, pk=id)
    try:
        question = parse(Question, {name: value for name, value in request.POST.items() if value})
        weights = _base_of(actor, job) if question.side == "base" else trained(actor, question.weights)
        chat = Chat(PromptFormat.of(actor, weights), question.as_request(request.FILES.getlist("images")))
    except TuneyardError as error:
        return JsonResponse({"error": {"message": error.message}}, status=400)

    async def respond() -> HttpResponseBase:
        return live_stream(_lines(actor, weights, chat), "application/x-ndjson")

    return DeferredResponse(respond)


async def _lines(actor: Membership, weights: Weights, chat: Chat) -> AsyncIterator[str]:
    """It waits for a device for as long as its user does."""
    while True:
        try:
            async with aclosing(follow(actor, weights, [chat])) as updates:
                async for update in updates:
                    yield _line_for(update, chat)
        except NotReadyError:
            continue
        except TuneyardError as error:
            yield _line(state="failed", reason=error.message)
        return


def _line_for(update: Waiting | list[Delta], chat: Chat) -> str:
    if isinstance(update, Waiting):
        return _line(state=update.state, reason=update.reason)
    piece = update[0].piece if update else Piece()
    state = piece.finish or "writing"
    return _line(state=state, tokens=chat.reply_tokens, reasoning=piece.reasoning, answer=piece.answer)


def _line(**fields: object) -> str:
    return json.dumps(fields) + "\n"
