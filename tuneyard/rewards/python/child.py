"""The process in which a user's Python reward runs. It may be taken over, so its parent trusts nothing it says."""

import math
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from tuneyard.rewards.python import signatures
from tuneyard.rewards.python.user_code import as_module, awaited, compiled, explained, serve_user_code
from tuneyard.rewards.serving import ExplainedError


def load(source: str, name: str, only_check: bool) -> Callable[..., Any]:
    code = compiled(source)
    name = signatures.find_function(source, name)
    if only_check:
        return lambda: None
    if not callable(function := getattr(as_module(code), name, None)):
        raise signatures.no_function(name)
    if (style := signatures.style_of(function, name)) is None:
        raise signatures.misfit("The function's first line", name)

    def score(*arguments: Any) -> Any:
        """Called with no arguments, it returns the names of those that the function wants."""
        with explained():
            return _CALLS[style](function, *arguments) if arguments else style

    return score


def _as_own(function: Callable[..., Any], reply: Any, row: dict[str, Any]) -> float:
    return _number(function(reply, row))


def _as_trl(function: Callable[..., Any], lists: dict[str, Any], state: dict[str, int]) -> list[float | None]:
    if "environments" in lists and all(isinstance(one, dict) for one in lists["environments"]):
        lists["environments"] = [SimpleNamespace(**attributes) for attributes in lists["environments"]]
    logs = dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)
    values, wanted = (
        _by_name(function, lists | logs | {"trainer_state": SimpleNamespace(**state)}),
        lists["completions"],
    )
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | dict) or len(values := [*values]) != len(wanted):
        fix = f"Return a list with a number for each completion, of which there were {len(wanted)}."
        raise ExplainedError(f"The function returned {values!r:.80}. {fix}")
    return [None if value is None or math.isnan(number := _number(value)) else number for value in values]


def _as_verl(function: Callable[..., Any], arguments: dict[str, Any]) -> float:
    value = _by_name(function, arguments)
    if isinstance(value, dict) and "score" not in value:
        raise ExplainedError(f"The function returned {value!r:.80}. Put the number under the key 'score'.")
    return _number(value["score"] if isinstance(value, dict) else value)


_CALLS: dict[signatures.Style, Callable[..., Any]] = {"own": _as_own, "trl": _as_trl, "verl": _as_verl}


def _by_name(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    if missing := sorted(signatures.required_names(function) - offered.keys()):
        raise ExplainedError(
            f"The function takes `{missing[0]}`, and the rows have no such column. Rename it, or give it a default. "
            f"It can take: {', '.join(offered)}."
        )
    taken = signatures.taken_names(function)
    value = function(**{name: value for name, value in offered.items() if taken is None or name in taken})
    return awaited(value)


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise ExplainedError(f"The function returned {value!r:.80}. Return a number on every path.")
    return float(value)


if __name__ == "__main__":
    serve_user_code(load)
