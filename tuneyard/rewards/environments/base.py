"""What both kinds of environment can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tuneyard.common.schema import Json
from tuneyard.rewards.base import Row, storable
from tuneyard.rewards.process import ScoreError
from tuneyard.rewards.python.arguments import columns_of
from tuneyard.spec.environment import Environment

# For a first call, which may load the user's libraries beside many other processes.
START_SECONDS = 60.0
MOST_CALLS_A_TURN = 16


class BusyError(ScoreError):
    """A server can begin no episode now, and may later."""


class Result(NamedTuple):
    text: str
    is_done: bool = False


class Ending(NamedTuple):
    reward: float | None
    attributes: str = "{}"


class Instance(ABC):
    """Plays one episode after another. A `ScoreError` from any method ends the present one."""

    def __init__(self, settings: Environment) -> None:
        self.settings = settings

    @abstractmethod
    def describe(self) -> tuple[list[Json], bool]:
        """The tools, as a row lists them, and whether episodes get a reward."""

    @abstractmethod
    def reset(self, row: Row, seed: int) -> str:
        """Begins an episode, and returns what to add to the prompt."""

    @abstractmethod
    def call(self, name: str, arguments: Json) -> Result:
        """A call that the tool refuses is no fault: the model reads why."""

    @abstractmethod
    def finish(self) -> Ending: ...

    @abstractmethod
    def close(self) -> None: ...

    def call_all(self, calls: Sequence[tuple[str, Json]]) -> tuple[list[tuple[str, str]], bool]:
        """One turn's. Returns each tool's name with its result, and whether the episode is over."""
        results, too_many = [], Result(refusal(f"Make at most {MOST_CALLS_A_TURN} calls in a turn."))
        for place, (name, arguments) in enumerate(calls[: MOST_CALLS_A_TURN + 1]):
            result = self.call(name, arguments) if place < MOST_CALLS_A_TURN else too_many
            results.append((name, result.text))
            if result.is_done:
                return results, True
        return results, False

    def shown(self, result: str) -> str:
        most = self.settings.result_characters
        return storable(result if len(result) <= most else f"{result[:most]}\n[cut off]")


def reset_arguments(row: Row) -> Json:
    return {name: value for name, value in columns_of(row).items() if name != "tools"} | {"prompt": row.get("prompt")}


def with_observation(messages: list[Json], seen: str) -> list[Json]:
    """Straight after the last message's text, as in TRL."""
    content = messages[-1].get("content") or ""
    content = [*content, {"type": "text", "text": seen}] if isinstance(content, list) else content + seen
    return [*messages[:-1], messages[-1] | {"content": content}]


def refusal(cause: str) -> str:
    """Written as TRL does, so that a model can go from one trainer to the other."""
    return str({"error": cause})
