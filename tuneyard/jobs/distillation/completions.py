"""What is used of a teacher's chat completion."""

from typing import Any, Self

from pydantic import AliasChoices, Field, ValidationError, model_validator

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Json, Message
from tuneyard.data.rendering.reasoning import END_THINK, THINK
from tuneyard.rewards.reply import Reply


class _Part(Message):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Function(_Part):
    name: str
    arguments: str


class Call(_Part):
    function: Function


class Said(_Part):
    content: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[Call] = []

    def as_turn(self) -> Json:
        return {"role": "assistant", "content": self.content} | self.model_dump(exclude_defaults=True)

    def for_rewards(self, tokens: int) -> Reply:
        thought = f"{THINK}{self.reasoning_content}{END_THINK}" if self.reasoning_content else ""
        calls = tuple((call.function.name, call.function.arguments) for call in self.tool_calls)
        return Reply(thought + self.content, tokens, calls=calls)


class Choice(_Part):
    message: Said
    finish_reason: str = "stop"

    @property
    def is_whole(self) -> bool:
        """By the words that servers have for an end that the model chose."""
        return self.finish_reason.lower() in (
            "stop",
            "tool_calls",
            "function_call",
            "eos",
            "eos_token",
            "end_turn",
            "stop_sequence",
            "",
        )


class Usage(_Part):
    prompt_tokens: int = Field(0, ge=0, lt=2**40)
    completion_tokens: int = Field(0, ge=0, lt=2**40)


class Completed(_Part):
    choices: list[Choice]
    usage: Usage = Usage()

    @classmethod
    def read(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The teacher's reply has no usable {where}.") from None

    @classmethod
    def joined(cls, several: list[Self]) -> Self:
        counts = {name: sum(getattr(one.usage, name) for one in several) for name in Usage.model_fields}
        return cls(choices=[choice for one in several for choice in one.choices], usage=Usage(**counts))
