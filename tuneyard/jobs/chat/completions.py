"""A completion: its prompt is rendered here, a host draws the tokens, and they are read back into text."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import NamedTuple, Protocol, Self, TypeVar

from django.conf import settings

from tuneyard.common.errors import UnavailableError, UserError
from tuneyard.data.chat.grammar import Constraint, grammar_for
from tuneyard.data.chat.prompts import prompt_tokens, read_chat
from tuneyard.data.chat.reader import Piece, ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.chat_template import Messages, Options, Tools
from tuneyard.data.rendering.render import Renderer
from tuneyard.jobs.interactive import results, samples
from tuneyard.jobs.interactive.results import Waiting
from tuneyard.jobs.interactive.weights import Weights
from tuneyard.jobs.models import Operation
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.platform.models import Membership
from tuneyard.platform.web.streaming import in_thread
from tuneyard.spec.interactive import Drawn, Refused, Sample, Sampled, Sequence
from tuneyard.spec.job import Training

Gain = TypeVar("Gain")

_POLL_SECONDS = 0.1


class InterruptedChatError(UnavailableError):
    retry_after_seconds = 10


class NotReadyError(InterruptedChatError):
    """Nothing was drawn in the time that a chat may wait. Its model stays in the queue, or goes on loading."""

    def __init__(self, waiting: Waiting) -> None:
        waited = f"{settings.CHAT_WAIT_SECONDS:g} s"
        if waiting.state == "loading":
            super().__init__(f"The model is still loading after {waited}. Try again shortly.", code="model_loading")
        else:
            cause = f"No device came free for this model in {waited}. {waiting.reason}"
            super().__init__(f"{cause} Chats give way to training, so try again later.", code="no_device")


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    """As OpenAI's clients write them, and so are the tools."""
    sample: Sample
    """How to draw. Its prompt and stop tokens come from the renderer."""
    tools: Tools = None
    stop_texts: list[str] = field(default_factory=list)
    logprobs: bool = False
    template_options: Options = None
    """They win over those that the weights were trained with."""
    constraint: Constraint | None = None


class TokenLogprob(NamedTuple):
    spelling: bytes
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    likeliest: tuple["TokenLogprob", ...] = ()


class Delta(NamedTuple):
    """What one of the replies has gained."""

    reply: int
    piece: Piece
    token_logprobs: list[TokenLogprob]
    """Of the tokens of the piece's answer, if the request asks for log-probabilities."""


class Replies(Protocol[Gain]):
    """The replies to one prompt: what a host is asked for, and how its tokens are read."""

    sample: Sample

    @property
    def is_finished(self) -> bool: ...

    def read(self, update: Drawn | Sampled) -> list[Gain]: ...


async def follow(
    actor: Membership, weights: Weights, prompts: Collection[Replies[Gain]]
) -> AsyncGenerator[Waiting | list[Gain]]:
    """Queues every sample, so that they share a batch, and reads them in order.

    Closing this early abandons them, and so does waiting too long for a loaded model.
    """
    deadline = monotonic() + settings.CHAT_WAIT_SECONDS
    unread: list[Operation] = []
    try:
        for replies in prompts:
            unread.append(await in_thread(partial(samples.submit, actor, weights, replies.sample)))
        for replies in prompts:
            async with aclosing(results.follow(unread.pop(0))) as updates:
                async for update in updates:
                    if isinstance(update, Refused):
                        raise (UserError if update.blame == "user" else InterruptedChatError)(update.message)
                    if isinstance(update, Waiting):
                        if update.state != "working" and monotonic() >= deadline:
                            raise NotReadyError(update)
                        yield update
                        continue
                    assert isinstance(update, Drawn | Sampled)
                    yield await in_thread(partial(replies.read, update))
                    if replies.is_finished:
                        break
            if not replies.is_finished:
                raise InterruptedChatError(
                    "The reply was cut short, as its model was unloaded. Send the request again."
                )
    finally:
        if unread:
            await asyncio.shield(in_thread(partial(_abandon, unread)))


def drawn_now(actor: Membership, weights: Weights, wanted: list[Sample]) -> list[list[int] | str]:
    """Blocks until each sample has its tokens, or a reason why it has none."""
    unread: list[Operation] = []
    drawn, deadline = list[list[int] | str](), monotonic() + settings.CHAT_WAIT_SECONDS
    try:
        unread += (samples.submit(actor, weights, sample) for sample in wanted)
        while unread:
            if isinstance(state := results.state_now(unread[0].id), Waiting):
                if state.state != "working" and monotonic() >= deadline:
                    raise NotReadyError(state)
                sleep(_POLL_SECONDS)
                continue
            assert isinstance(state, Refused | Sampled)
            drawn.append(state.message if isinstance(state, Refused) else state.sequences[0].tokens)
            unread.pop(0)
    finally:
        _abandon(unread)
    return drawn


def _abandon(operations: list[Operation]) -> None:
    for operation in operations:
        samples.abandon(operation.id)


def extend(drawn: Sequence, new: Sequence, *, is_whole: bool) -> list[int]:
    """Returns the tokens that `drawn` has gained. A whole sequence repeats what its pieces have brought."""
    start = len(drawn.tokens) if is_whole else 0
    drawn.tokens += new.tokens[start:]
    drawn.logprobs += new.logprobs[start:]
    drawn.top_logprobs += new.top_logprobs[start:]
    return new.tokens[start:]


def logprob_at(drawn: Sequence, position: int, spell: Callable[[int], bytes]) -> TokenLogprob:
    others = drawn.top_logprobs[position] if drawn.top_logprobs else []
    likeliest = tuple(TokenLogprob(spell(token), logprob) for token, logprob in others)
    return TokenLogprob(spell(drawn.tokens[position]), drawn.logprobs[position], likeliest)


class PromptFormat(NamedTuple):
    renderer: Renderer
    options: Options
    """The template's, as the weights were trained."""

    @classmethod
    def of(cls, actor: Membership, weights: Weights) -> Self:
        trained = weights.job.spec.training if weights.job else Training()
        renderer = Renderer.load(description_folder(weights.model, actor.user), trained.image_size)
        return cls(renderer, trained.template_options)


class Chat:
    def __init__(self, form: PromptFormat, request: ChatRequest) -> None:
        """Refuses what can be refused without a device, and queues nothing."""
        self._request, renderer = request, form.renderer
        messages, tools = read_chat(request.messages, request.tools)
        self.prompt = prompt_tokens(renderer, messages, tools, (form.options or {}) | (request.template_options or {}))
        self._form = reply_format(renderer)
        # Only the reader knows where the answer starts, so it looks for stop texts, and needs the tokens as they come.
        streamed = request.sample.streamed or bool(request.stop_texts)
        rendered = {"prompt": self.prompt, "stop_tokens": renderer.stop_token_ids, "streamed": streamed}
        rendered["image_size"] = renderer.images and renderer.images.size
        grammar = request.constraint and grammar_for(
            request.constraint, self._form, self._form.state_after(self.prompt)
        )
        self.sample = request.sample.model_copy(
            update=rendered | {"watched": True, "grammar": grammar and grammar.text}
        )
        calls = grammar.calls if grammar else None
        replies = range(self.sample.count)
        self._readers = [ReplyReader(self._form, self.prompt, request.stop_texts, tools, calls) for _ in replies]
        self._drawn = [Sequence(tokens=[], logprobs=[]) for _ in replies]

    @property
    def reply_tokens(self) -> int:
        return sum(reader.token_count for reader in self._readers)

    @property
    def is_finished(self) -> bool:
        return all(reader.finish for reader in self._readers)

    @property
    def may_reason(self) -> bool:
        return self._form.reasoning.is_native

    def read(self, update: Drawn | Sampled) -> list[Delta]:
        deltas = []
        for reply, (reader, drawn, new) in enumerate(zip(self._readers, self._drawn, update.sequences, strict=True)):
            piece = reader.read(extend(drawn, new, is_whole=isinstance(update, Sampled)), new.stop_reason)
            if piece != Piece():
                positions = piece.positions if self._request.logprobs else []
                deltas.append(Delta(reply, piece, [logprob_at(drawn, at, self._form.spell) for at in positions]))
        return deltas
