"""A row's tests, from the layouts of MBPP, HumanEval and APPS, or from a column named `tests`."""

import json
from typing import Any, NamedTuple

from tuneyard.rewards.base import Row

TEST_COLUMNS = ("tests", "test_list", "test", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")


class Asserts(NamedTuple):
    source: str
    entry_point: str = ""
    """What `check(candidate)` is called with. It is the reply's, even where Python has a function of that name."""


class Calls(NamedTuple):
    function: str
    cases: list[tuple[list[Any], Any]]


class Runs(NamedTuple):
    cases: list[tuple[str, str]]
    """What the program reads, and what it must print."""


def tests_of(row: Row) -> Asserts | Calls | Runs:
    """Raises `ValueError` with a clause that says what is wrong."""
    entry_point = row["entry_point"] if isinstance(row.get("entry_point"), str) else ""
    match next(filter(None, (_decoded(row.get(name)) for name in TEST_COLUMNS)), None):
        case {"inputs": list(inputs), "outputs": list(outputs), **given} if inputs and len(inputs) == len(outputs):
            return _pairs(list(zip(inputs, outputs, strict=True)), given.get("fn_name") or entry_point)
        case [*listed] if all(isinstance(one, dict) and one.keys() >= {"input", "output"} for one in listed):
            return _pairs([(one["input"], one["output"]) for one in listed], entry_point)
        case tests if "assert" in (source := _lines(tests)):
            setup = [_lines(_decoded(row.get(name))) for name in _SETUP_COLUMNS]
            return Asserts("\n".join(filter(None, [*setup, source])), entry_point)
    raise ValueError("it has no `tests` for the code reward. Give asserts, or a list of inputs and outputs")


def _pairs(cases: list[tuple[Any, Any]], function: Any) -> Calls | Runs:
    if function:
        return Calls(
            str(function), [(given if isinstance(given, list) else [given], wanted) for given, wanted in cases]
        )
    runs = [(_lines(given), _lines(wanted)) for given, wanted in cases]
    if not any(wanted.strip() for _, wanted in runs):
        raise ValueError("its tests expect no output, so that any program would pass. Give outputs as text")
    return Runs(runs)


def _decoded(cell: Any) -> Any:
    """A table's cell, and APPS, hold lists and objects as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    except (ValueError, RecursionError):
        return cell


def _lines(value: Any) -> str:
    return "\n".join(
        str(line) for line in (value if isinstance(value, list) else [value]) if isinstance(line, str | int | float)
    )
