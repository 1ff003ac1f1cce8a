"""Distillation: a teacher answers a dataset's prompts, and its replies become a new dataset."""

from typing import Self

from pydantic import Field, FiniteFloat, model_validator

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Message, Settings
from tuneyard.spec.evaluation import LONGEST_PROMPT
from tuneyard.spec.fields import ApiKey, Name
from tuneyard.spec.json_schema import SchemaText
from tuneyard.spec.rewards import Reward, refuse_episodes
from tuneyard.spec.template_options import TemplateOptions

MOST_REPLIES = 200_000
OF_A_SERVER = ("api_key", "concurrency", "requests_per_minute", "input_price", "output_price")


class Access(Settings):
    api_key: ApiKey = Field(None, title="API key", exclude=True)
    """For the teacher's server. It is stored encrypted, never shown, and deleted once the dataset is written."""


class DistillationSpec(Access):
    dataset: Name
    """The id of a dataset of prompts. Where its rows have replies, the teacher answers in place of the last."""
    model: Name = Field(title="Teacher")
    """A base model, a job, a checkpoint or an endpoint. With `url`, the model's name on that server."""
    url: str | None = Field(None, min_length=1, max_length=2000, title="Server's URL")
    """Of an OpenAI-style server, such as https://api.example.com/v1. The prompts are sent there."""
    name: Name | None = None
    """Default: the data's and the teacher's names."""
    system_prompt: str | None = Field(
        None, min_length=1, max_length=LONGEST_PROMPT, json_schema_extra={"multiline": True}
    )
    """The teacher reads this in place of a row's own system message. It is not in the new rows."""
    rewards: list[Reward] = Field([], max_length=16)
    """With these, a prompt keeps its best reply, if their weighted sum reaches `min_score`."""
    min_score: FiniteFloat = Field(1, title="Lowest score to keep")
    """The lowest sum of `rewards` that is kept."""
    samples: int = Field(1, ge=1, le=64, title="Replies to each prompt")
    """How many replies each prompt gets. Without rewards, all that differ are kept."""
    temperature: float | None = Field(None, ge=0, le=2)
    """Default: 0 for one reply to each prompt, and 1 for several."""
    max_tokens: int = Field(2048, ge=1, le=131_072, title="Longest reply, in tokens")
    """A reply that is cut off is left out."""
    max_rows: int | None = Field(None, ge=1, le=MOST_REPLIES, title="Most prompts")
    """This many prompts are drawn at random, the same ones each time. Default: all."""
    json_schema: SchemaText | None = Field(None, title="JSON schema", json_schema_extra={"multiline": True})
    """Sent to the teacher as its `response_format`."""
    template_options: TemplateOptions | None = None
    """For the teacher's chat template, such as `{"enable_thinking": false}`."""
    gpu_type: Name | None = Field(None, title="GPU type")
    """For a teacher that runs here. Default: the type with the most memory."""
    concurrency: int = Field(8, ge=1, le=64, title="Requests at a time")
    """How many requests the server at `url` has at a time."""
    requests_per_minute: float | None = Field(None, ge=1, le=1_000_000)
    """Default: as many as that server takes. Its refusals and its `Retry-After` are always obeyed."""
    input_price: float | None = Field(None, ge=0, le=1_000_000, title="Price of a million prompt tokens")
    """Of a million prompt tokens, in any currency, to show the cost."""
    output_price: float | None = Field(None, ge=0, le=1_000_000, title="Price of a million reply tokens")
    """Of a million reply tokens."""

    @model_validator(mode="after")
    def _suits_its_teacher(self) -> Self:
        refuse_episodes(self.rewards, "rewards", "A teacher plays no episodes.")
        if self.url and self.gpu_type:
            raise FieldError("gpu_type", "A teacher at a url takes no GPU here. Leave gpu_type out.")
        for name in () if self.url else OF_A_SERVER:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise FieldError(name, f"{name} is for a teacher on another server. Give its url, or leave {name} out.")
        if self.samples > 1 and self.temperature == 0:
            raise FieldError("temperature", "At 0, a prompt's replies are all the same. Raise it, or set samples to 1.")
        return self

    def price_of(self, input_tokens: int, output_tokens: int) -> float | None:
        if self.input_price is None and self.output_price is None:
            return None
        return (input_tokens * (self.input_price or 0) + output_tokens * (self.output_price or 0)) / 1e6


class Resumption(Access):
    min_score: FiniteFloat | None = Field(None, title="Lowest score to keep")
    """In place of the first, where no reply reached that."""


class Cost(Message):
    """Before a teacher is asked."""

    summary: str
    prompts: int
    replies: int
    input_tokens: int
    """A guess, of four bytes a token, from the file's first rows."""
    most_output_tokens: int
    """If every reply reached `max_tokens`."""
    most_price: float | None
    """With `input_price` or `output_price`."""
    least_minutes: float | None
    """With `requests_per_minute`."""
    most_gpu_hours: float | None
    """For a teacher that runs here, at the speed of the team's last batch on its base model and GPU type."""


class Yield(Message):
    """What a teacher's replies have come to so far."""

    prompts: int = 0
    answered: int = 0
    rows: int = 0
    left_out: dict[str, int] = {}
    """How many prompts gave no row, by the reason."""
    example: str = ""
    """One of the errors behind those."""
    input_tokens: int = 0
    output_tokens: int = 0
