"""Completions of plain text or token ids, with no chat template. Benchmarks score a model through these."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from tuneyard.common.errors import FieldError
from tuneyard.data.chat.plain_text import TextReader, offsets_in
from tuneyard.data.chat.prompts import plain_prompt_tokens
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.rendering.render import Renderer
from tuneyard.jobs.chat.completions import TokenLogprob, extend, logprob_at
from tuneyard.spec.interactive import Drawn, Sample, Sampled, Sequence

# The answer is built in the server's memory, and this many make about 50 MB of JSON.
MAX_PROMPT_LOGPROBS = 1_000_000


@dataclass(frozen=True)
class TextRequest:
    prompts: list[str] | list[list[int]]
    sample: Sample
    """How to draw after each prompt."""
    logprobs: bool = False
    echo: bool = False
    needs_reply: bool = True
    """A host always draws a token. Without this, that token is dropped."""

    @property
    def scores_prompts(self) -> bool:
        return self.echo and self.logprobs


class TextDelta(NamedTuple):
    """What one choice has gained. The choices of the first prompt come first."""

    choice: int
    text: str
    token_logprobs: list[TokenLogprob]
    """If asked for, of every token, also one that ends the text and is not in it: clients count them from the end."""
    offsets: list[int]
    """Of those tokens, in characters from the start of the prompt."""
    finish: Literal["stop", "length"] | None = None


class TextCompletion:
    def __init__(self, renderer: Renderer, request: TextRequest) -> None:
        """Refuses what can be refused without a device, and queues nothing."""
        self.prompts = [_Continuations(renderer, request, index) for index in range(len(request.prompts))]
        count = self.prompt_tokens * request.sample.count * (1 + request.sample.top_logprobs)
        if request.scores_prompts and count > MAX_PROMPT_LOGPROBS:
            cause = f"This asks for {count:,} log-probabilities of prompts, and the most is {MAX_PROMPT_LOGPROBS:,}."
            raise FieldError("prompt", f"{cause} Send fewer prompts at a time, or lower logprobs or n.")

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.sample.prompt) for prompt in self.prompts)

    @property
    def reply_tokens(self) -> int:
        return sum(len(reader.offsets) for prompt in self.prompts for reader in prompt.readers)


class _Continuations:
    """Of one prompt."""

    def __init__(self, renderer: Renderer, request: TextRequest, index: int) -> None:
        prompt, sample = request.prompts[index], request.sample
        name = f"The prompt at index {index}" if len(request.prompts) > 1 else "The prompt"
        tokens = plain_prompt_tokens(renderer, prompt, name, needs_reply=request.needs_reply)
        rendered = {
            "prompt": tokens,
            "stop_tokens": renderer.stop_token_ids,
            "prompt_logprobs": request.scores_prompts,
            "top_prompt_logprobs": sample.top_logprobs * request.scores_prompts,
            # The prompt's log-probabilities have to go out first, and they come only with the whole sample.
            "streamed": sample.streamed and not request.scores_prompts,
            # A benchmark does not go ahead of a training loop's samples.
            "watched": sample.streamed,
        }
        self.sample = sample.model_copy(update=rendered)
        decode, form = renderer.tokenizer.backend_tokenizer.decode, reply_format(renderer)
        self._text: str = prompt if isinstance(prompt, str) else decode(tokens, skip_special_tokens=False)
        self._request, self._spell, self._has_begun = request, cache(form.spell), False
        self._choices = range(index * sample.count, (index + 1) * sample.count)
        self._drawn = [Sequence(tokens=[], logprobs=[]) for _ in self._choices]
        self.readers = [TextReader(form, sample.stop_texts) for _ in self._choices]

    @property
    def is_finished(self) -> bool:
        return all(reader.finish for reader in self.readers)

    def read(self, update: Drawn | Sampled) -> list[TextDelta]:
        deltas = self._echoes(update) if self._request.echo and not self._has_begun else []
        self._has_begun = True
        for choice, reader, drawn, new in zip(self._choices, self.readers, self._drawn, update.sequences, strict=True):
            if reader.finish:
                continue
            start, tokens = len(reader.offsets), extend(drawn, new, is_whole=isinstance(update, Sampled))
            if self._request.needs_reply:
                text = reader.read(tokens, new.stop_reason)
            else:
                text = reader.read([], "length" if new.stop_reason else None)
            positions = range(start, len(reader.offsets) if self._request.logprobs else start)
            if text or positions or reader.finish:
                token_logprobs = [logprob_at(drawn, position, self._spell) for position in positions]
                offsets = [len(self._text) + reader.offsets[position] for position in positions]
                deltas.append(TextDelta(choice, text, token_logprobs, offsets, reader.finish))
        return deltas

    def _echoes(self, update: Drawn | Sampled) -> list[TextDelta]:
        token_logprobs = []
        if isinstance(update, Sampled) and update.prompt_logprobs:
            first, *rest = self.sample.prompt
            scored = Sequence(
                tokens=rest, logprobs=update.prompt_logprobs[1:], top_logprobs=update.top_prompt_logprobs[1:]
            )
            token_logprobs = [TokenLogprob(self._spell(first), None)]
            token_logprobs += [logprob_at(scored, position, self._spell) for position in range(len(rest))]
        offsets = offsets_in(self._text, (each.spelling for each in token_logprobs))
        return [TextDelta(choice, self._text, token_logprobs, offsets) for choice in self._choices]
