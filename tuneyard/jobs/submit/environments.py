"""Environments on the server: finding their tools, and playing one episode with calls that a user has typed."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from django.conf import settings
from pydantic import Field, field_validator

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Json, Settings
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.data.chat.tool_results import after_calls
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.rendering.rows import episode_seed
from tuneyard.jobs.submit.reward_trials import MAX_CHARACTERS, MAX_SECONDS, as_trained_on, checks, trials
from tuneyard.platform.outside_urls import read_base_url
from tuneyard.rewards.base import storable
from tuneyard.rewards.environments.instances import describe, new_instance, once_free
from tuneyard.rewards.process import ScoreError, TimedOutError
from tuneyard.rewards.python.sandbox import NoSandboxError
from tuneyard.spec.environment import Environment, EpisodeResult, Turn
from tuneyard.spec.rewards import EnvironmentReward, Reward, read_object

PATH = "grpo.environment"
MOST_CALLS = 8
_HURRIED = f" A trial gets {MAX_SECONDS:g} s. A job gets the environment's own time limit."


class Call(Settings):
    name: str = Field(max_length=200)
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _read_arguments(cls, value: Any) -> Json:
        return read_object(value, '{"item": "lamp"}', MAX_CHARACTERS)


class EpisodeTrial(Settings):
    environment: Environment
    """As a job's `grpo.environment`."""
    row: dict[str, Any] = {}
    """A row as it is in your file."""
    calls: list[Call] = Field([], max_length=MOST_CALLS)
    """Made in order, in place of a model's."""

    @field_validator("row", mode="before")
    @classmethod
    def _read_row(cls, value: Any) -> Json:
        return read_object(value, '{"prompt": "What does the lamp cost?", "item": "lamp"}', MAX_CHARACTERS)


def tools_of(environment: Environment | None, path: str = PATH) -> list[Json] | None:
    return None if environment is None else _described(environment, path)[0]


def require_playable(environment: Environment | None, rewards: list[Reward], path: str = PATH) -> None:
    if environment is None:
        return
    tools, has_reward = _described(environment, path)
    if not tools:
        raise FieldError(_origin(environment, path), "The environment has no tools. Give its class a public method.")
    if not has_reward and all(isinstance(reward, EnvironmentReward) for reward in rewards):
        fix = "Add that method, or a reward of another type."
        raise FieldError(f"{path}.source", f"The class has no `get_reward`, so nothing scores an episode. {fix}")


def why_unplayable(environment: Environment, row: Json, renderer: Renderer) -> str | None:
    """Plays the row's episode as a model would that calls nothing."""
    try:
        after_calls(renderer, [(row["tools"][0]["function"]["name"], "OK")], row["tools"], None)
    except UnusableRowError as error:
        return f"This model's chat template cannot show a tool's result: {error.finding.detail}. Choose another model."
    if reply_format(renderer).calls is None:
        return "This model's chat template writes tool calls in a way that cannot be read back. Choose another model."
    why = _play(environment, row, []).error
    return None if why and why.endswith(_HURRIED) else why


def try_episode(trial: EpisodeTrial, path: str = "environment") -> EpisodeResult:
    tools = tools_of(trial.environment, path)
    with trials.taken():
        row, _ = as_trained_on(trial.row, keep_original=True)
    return _play(trial.environment, {"prompt": []} | row | {"tools": tools}, trial.calls)


def _play(environment: Environment, row: Json, calls: Sequence[Call]) -> EpisodeResult:
    result, doing = EpisodeResult(tools=row["tools"]), "reset"
    with trials.taken(), closing(new_instance(_hurried(environment), settings.ADDRESS_POLICY)) as instance:
        try:
            if seen := once_free(partial(instance.reset, row, episode_seed(row, 1))):
                result.turns.append(Turn("environment", seen.strip()))
            doing = "a call"
            results, _ = instance.call_all([(call.name, call.arguments) for call in calls])
            result.turns += [Turn("tool", text, name) for name, text in results]
            doing = "get_reward"
            result.reward = instance.finish().reward
        except ScoreError as error:
            result.error = storable(f"The episode ended in {doing}. {error}")
            if isinstance(error, TimedOutError) and environment.seconds > MAX_SECONDS:
                result.error += _HURRIED
    return result


def _hurried(environment: Environment) -> Environment:
    """A trial holds one of the few places that all teams share."""
    return environment.model_copy(update={"seconds": min(environment.seconds, MAX_SECONDS)})


def _described(environment: Environment, path: str) -> tuple[list[Json], bool]:
    if environment.url:
        read_base_url(environment.url, "https://envs.example.com", f"{path}.url")
    try:
        with checks.taken():
            return describe(_hurried(environment), settings.ADDRESS_POLICY)
    except NoSandboxError as error:
        raise FieldError(f"{path}.source", error.message, code=error.code) from None
    except ScoreError as error:
        raise FieldError(_origin(environment, path), storable(error)) from None


def _origin(environment: Environment, path: str) -> str:
    return f"{path}.{'url' if environment.url else 'source'}"
