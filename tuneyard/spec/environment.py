"""An environment: the tools that a model may call over several turns, and the reward at the end."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.replies import Growing


class _Source(Settings):
    source: str | None = Field(None, min_length=1, max_length=300_000, json_schema_extra={"multiline": True})
    """Python with a class as TRL's `environment_factory` takes: `reset`, tools and `get_reward`."""


if TYPE_CHECKING:
    _Named = _Source
else:
    # A keyword can only be a field's name this way. With an alias, every dump and every form would have to know of it.
    _CLASS = Field(None, pattern=r"^\w{1,100}$", description="Default: the source's only class that has a `reset`.")
    _Named = create_model("_Named", __base__=_Source, **{"class": (str | None, _CLASS)})


class Environment(_Named):
    url: str | None = Field(None, min_length=1, max_length=2000, title="OpenEnv server")
    """In place of `source`: the address of an OpenEnv server, such as https://envs.example.com."""
    max_turns: int = Field(8, ge=1, le=1000, title="Most turns")
    """Of the model's, in one episode."""
    seconds: float = Field(10, ge=0.1, le=600, title="Time limit, in seconds")
    """For each call to the environment. An episode with a slower one is left out."""
    result_characters: int = Field(4000, ge=10, le=100_000, title="Longest result, in characters")
    """The model reads no more of a tool's result."""
    concurrency: int = Field(64, ge=1, le=1024, title="Episodes at a time")
    """On each GPU. Each has a process or a connection of its own."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.source) == bool(self.url):
            raise ValueError("Give either the source of a class, or the url of an OpenEnv server")
        if self.url and self.class_name:
            raise ValueError("class names a class in the source. With a url, leave it out")
        return self

    @property
    def class_name(self) -> str | None:
        return getattr(self, "class")


def refuse_schema(json_schema: object) -> None:
    if json_schema:
        raise ValueError("With json_schema, a model could call no tool. Remove it, or remove the environment")


@dataclass(frozen=True)
class Turn:
    role: Growing[Literal["environment", "assistant", "tool"]]
    """`environment` is what `reset` added to the prompt."""
    text: str
    tool: str | None = None
    """The name of the one that gave this result."""


class EpisodeResult(Message):
    tools: list[dict[str, Any]]
    """As the model is shown them."""
    turns: list[Turn] = []
    """What `reset` added to the prompt, and each call's result."""
    reward: float | None = None
    error: str | None = None
    """Why the episode did not come to its end."""
