"""The body of a text completion."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tuneyard.common.errors import FieldError
from tuneyard.jobs.chat.openai.sampling_request import MAX_CHOICES, Lacking, SamplingBody
from tuneyard.jobs.chat.text_completions import TextRequest

_LACKING: Lacking = {
    "best_of": ([1], "Ask for n choices with logprobs, and take the likeliest."),
    "suffix": ([""], "Text can only be continued at its end."),
}
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class TextBody(SamplingBody):
    lacking = _LACKING

    prompt: list[str] | list[list[int]]
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_several(cls, prompt: Any) -> list[Any]:
        """Checked by hand, since a union would give an error for each of its forms and each token."""
        prompts = [prompt] if isinstance(prompt, str) or _is_token_ids(prompt) else prompt
        if isinstance(prompts, list) and all(isinstance(each, str) for each in prompts):
            if any(map(_SURROGATE.search, prompts)):
                raise ValueError("A text holds half of a surrogate pair. Remove it")
        elif not (isinstance(prompts, list) and all(map(_is_token_ids, prompts))):
            raise ValueError("Give a text, a list of texts, a list of token ids, or a list of lists of token ids")
        return prompts

    @model_validator(mode="after")
    def _refuse_too_many(self) -> Self:
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            cause = f"This asks for {count:,} choices, n for each prompt, and the most is {MAX_CHOICES}."
            raise FieldError("prompt", f"{cause} Send fewer prompts at a time, or lower n.")
        return self

    def as_request(self) -> TextRequest:
        sample = self.sample(self.max_tokens or 1, self.logprobs or 0).model_copy(update={"stop_texts": self.stop})
        return TextRequest(self.prompt, sample, self.logprobs is not None, self.echo, needs_reply=self.max_tokens > 0)


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)
