"""What chats and text completions share. An option that we lack is refused, unless leaving it out changes no reply."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator, model_validator

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Message, Settings
from tuneyard.spec.interactive import Sample

# Each option with the values that ask for nothing, and what to do instead.
Lacking = dict[str, tuple[list[Any], str]]

MAX_CHOICES = 128
_HARMLESS = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}


class StreamOptions(Message):
    include_usage: bool = False


class SamplingBody(Settings):
    lacking: ClassVar[Lacking]

    model: str = Field(min_length=1, max_length=500)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=1, lt=2**31)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]] = {}
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=16)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, body: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in body.items() if value is not None and key not in _HARMLESS}
        for key, (neutral, fix) in cls.lacking.items():
            if key in given and given[key] not in neutral:
                what = f"This value of {key}" if neutral else f"The option {key}"
                raise FieldError(key, f"{what} is not supported. {fix}", code="unsupported_parameter")
        return {key: given[key] for key in given if key in cls.model_fields or key not in cls.lacking}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sample(self, max_tokens: int | None, top_logprobs: int) -> Sample:
        """It has no prompt yet, and nothing to stop at."""
        return Sample(
            prompt=[],
            count=self.n,
            max_tokens=max_tokens,
            # A top_p of 0 leaves only the likeliest token.
            temperature=self.temperature if self.top_p else 0,
            top_p=self.top_p or 1,
            top_k=self.top_k,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=None if self.seed is None else self.seed % 2**63,
            top_logprobs=top_logprobs,
            streamed=self.stream,
        )
