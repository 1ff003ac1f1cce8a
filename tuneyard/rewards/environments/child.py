"""The process in which a user's environment runs. It may be taken over, so its parent trusts nothing it says."""

import inspect
import json
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from tuneyard.rewards.python import signatures
from tuneyard.rewards.python.user_code import as_module, awaited, compiled, explained, serve_user_code
from tuneyard.rewards.serving import ExplainedError

_ATTRIBUTE_CHARACTERS = 100_000


class _Player:
    def __init__(self, kind: type, most_characters: int) -> None:
        self._kind, self._most_characters = kind, most_characters
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
        self._tools = [name for name in methods if name not in ("reset", "get_reward")]
        self._instance: Any = None

    def describe(self) -> tuple[list[dict[str, Any]], bool]:
        # Only its schemas are wanted, and with PyTorch it would take seconds and most of the memory.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        from transformers.utils import chat_template_utils as schemas

        instance = self._kind()
        try:
            tools = [schemas.get_json_schema(getattr(instance, name)) for name in self._tools]
        except (schemas.DocstringParsingException, schemas.TypeHintParsingException) as error:
            fix = "Give each public method type hints, and a docstring with an Args: line for each argument."
            raise ExplainedError(f"{str(error).rstrip('.!')}. {fix} Start a helper's name with _.") from None
        return tools, hasattr(instance, "get_reward")

    def reset(self, row: dict[str, Any], seed: int) -> str:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        self._instance = self._kind()
        reset = self._instance.reset
        if missing := sorted(signatures.required_names(reset) - row.keys()):
            cause = f"`reset` takes `{missing[0]}`, and the row has no such column."
            raise ExplainedError(f"{cause} Rename it, or give it a default. It can take: {', '.join(row)}.")
        taken = signatures.taken_names(reset)
        seen = awaited(reset(**{name: value for name, value in row.items() if taken is None or name in taken}))
        if not isinstance(seen, str | None):
            raise ExplainedError(f"`reset` returned {seen!r:.80}. Return text to add to the prompt, or None.")
        return seen or ""

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result, and whether it is an error's."""
        if name not in self._tools:
            return f"Tool {name} not found.", True
        try:
            return str(awaited(getattr(self._instance, name)(**arguments)))[: self._most_characters + 1], False
        except MemoryError:
            raise
        except Exception as error:
            return str(error)[: self._most_characters], True

    def finish(self) -> tuple[float | None, str]:
        instance, self._instance = self._instance, None
        reward = awaited(instance.get_reward()) if hasattr(instance, "get_reward") else None
        if not (reward is None or hasattr(reward, "__float__")):
            raise ExplainedError(f"`get_reward` returned {reward!r:.80}. Return a number on every path.")
        return None if reward is None else float(reward), _attributes(instance)


def _attributes(instance: Any) -> str:
    """For a reward function that takes TRL's `environments`, and runs in another process."""
    kept, room = {}, _ATTRIBUTE_CHARACTERS
    for name in (name for name in dir(instance) if not name.startswith("__")):
        with suppress(Exception):
            if (size := len(json.dumps(value := getattr(instance, name)))) <= room:
                kept[name], room = value, room - size
    return json.dumps(kept)


def _find_class(module: ModuleType, name: str | None) -> type:
    classes = {key: one for key, one in vars(module).items() if inspect.isclass(one) and hasattr(one, "reset")}
    own = [key for key, one in classes.items() if one.__module__ == module.__name__]
    if name in classes or (name is None and len(own) == 1):
        return classes[name or own[0]]
    if not own:
        raise ExplainedError("The source has no class with a `reset` method. Add one.")
    cause = f"The source has no class {name} with a `reset` method." if name else "The source has several classes."
    raise ExplainedError(f"{cause} Set class to one of: {', '.join(own)}.")


def load(source: str, name: str | None, most_characters: int) -> Callable[..., Any]:
    player = _Player(_find_class(as_module(compiled(source)), name), most_characters)

    def act(action: str, *arguments: Any) -> Any:
        with explained():
            return getattr(player, action)(*arguments)

    return act


if __name__ == "__main__":
    serve_user_code(load)
