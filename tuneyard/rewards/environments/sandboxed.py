"""An environment from a user's class. Each episode has a new instance, in a process that holds no other."""

from functools import partial
from typing import Any, TypeVar

from pydantic import Json as JsonText
from pydantic import TypeAdapter, ValidationError

from tuneyard.common.schema import Json
from tuneyard.rewards.base import Row, storable
from tuneyard.rewards.environments.base import START_SECONDS, Ending, Instance, Result, refusal, reset_arguments
from tuneyard.rewards.process import RewardProcess, ScoreError
from tuneyard.rewards.python.reward import usable_score
from tuneyard.rewards.python.sandbox import launch_python
from tuneyard.spec.environment import Environment

Value = TypeVar("Value")

_DESCRIPTION, _TEXT = TypeAdapter(tuple[list[Json], bool]), TypeAdapter(str)
_RESULT, _ENDING = TypeAdapter(tuple[str, bool]), TypeAdapter(tuple[float | None, str])
_ATTRIBUTES = TypeAdapter(JsonText[Json])


class _Process(RewardProcess):
    RESPONSE_BYTES = 2**21
    ANSWER = "result"

    def act(self, seconds: float, *arguments: Any) -> Any:
        """Never tried again in a new process, which would not know the episode."""
        with self._lock:
            return self._call(arguments, seconds)


class SandboxedInstance(Instance):
    def __init__(self, settings: Environment) -> None:
        super().__init__(settings)
        launch = partial(launch_python, "tuneyard.rewards.environments.child")
        setup = settings.source, settings.class_name, settings.result_characters
        self._process = _Process(launch, setup, cpu_seconds=settings.seconds, load_seconds=START_SECONDS)

    def describe(self) -> tuple[list[Json], bool]:
        return _as(_DESCRIPTION, self._process.act(START_SECONDS, "describe"))

    def reset(self, row: Row, seed: int) -> str:
        return storable(self._act(_TEXT, "reset", reset_arguments(row), seed))

    def call(self, name: str, arguments: Json) -> Result:
        text, is_error = self._act(_RESULT, "call", name, arguments)
        return Result(self.shown(refusal(text) if is_error else text))

    def finish(self) -> Ending:
        reward, attributes = self._act(_ENDING, "finish")
        _as(_ATTRIBUTES, attributes)
        return Ending(None if reward is None else usable_score(reward), attributes)

    def close(self) -> None:
        self._process.close()

    def _act(self, expected: TypeAdapter[Value], *arguments: Any) -> Value:
        return _as(expected, self._process.act(self.settings.seconds, *arguments))


def _as(expected: TypeAdapter[Value], value: Any) -> Value:
    try:
        return expected.validate_python(value)
    except ValidationError:
        raise ScoreError("It wrote to a file descriptor that is not its own.") from None
