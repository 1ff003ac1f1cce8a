"""The process in which a row's tests run. The reply's code is in another, and cannot reach this one's verdict."""

import builtins
import json
import math
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from tuneyard.rewards.code.wire import PlainUnpickler, take_output, take_task

_TESTS = "<tests>"


class Tester:
    def __init__(self, task: dict[str, Any]) -> None:
        self._task, self._verdict = task, take_output(1)
        self._requests, self._responses = (os.fdopen(task[name], mode) for name, mode in (("to", "wb"), ("from", "rb")))
        self._remotes: dict[int, _Remote] = {}
        self.solution, self._has_asked = self._remote(0), False

    def end(self, outcome: str, reason: str = "") -> NoReturn:
        """Not by raising, which a test that expects an exception could take for that."""
        os.write(self._verdict, json.dumps([outcome, reason[:500]]).encode())
        os._exit(0)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._has_asked = True
        try:
            pickler = pickle.Pickler(self._requests)
            pickler.persistent_id = lambda value: value._place if type(value) is _Remote else None  # type: ignore[method-assign]
            pickler.dump((operation, *arguments))
            self._requests.flush()
        except BrokenPipeError:
            pass  # It may have said why.
        except (pickle.PicklingError, AttributeError, TypeError):
            self.end("broken", "The tests pass the reply a function or an object of their own. Pass plain values.")
        match self._response():
            case "returned", value, tuple(changed):
                for ours, theirs in zip(arguments[1] if operation == "call" else (), changed, strict=False):
                    _copy_into(ours, theirs)
                return value
            case "raised", list(kinds), str(message):
                known = (vars(builtins).get(name) for name in kinds if isinstance(name, str))
                raise next(
                    (kind for kind in known if isinstance(kind, type) and issubclass(kind, Exception)), Exception
                )(message)
            case "crashed", str(kind), str(message):
                self.end("failed", f"The code raised {kind}: {message}")
        return self.end("ended")

    def run(self) -> NoReturn:
        task = self._task
        try:
            tests = compile(task["source"], _TESTS, "exec")
        except (SyntaxError, ValueError) as error:
            self.end("broken", f"The row's tests are not valid Python: {error}.")
        try:
            self._run_asserts(tests)
            for number, (arguments, wanted) in enumerate(task["cases"], 1):
                # APPS puts some expected values into a list of one.
                found = self._entry_point()(*arguments)
                if not (_is_same(found, wanted) or _is_same([found], wanted)):
                    self.end("failed", f"Test {number} wants {wanted!r:.100}, and got {found!r:.100}.")
        except BaseException as error:
            lines = [
                line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _TESTS
            ]
            where = f"`{task['source'].splitlines()[lines[-1] - 1].strip()[:200]}`" if lines else "A test"
            self.end("failed", f"{where} raised {type(error).__name__}: {error}".removesuffix(": "))
        if not self._has_asked:
            self.end(
                "broken",
                "The row's tests use nothing of the reply's. Call its function, and not one of Python's own name.",
            )
        self.end("passed")

    def _run_asserts(self, tests: Any) -> None:
        names, entry_point = _Names(self.solution), self._task["entry_point"]
        sys.modules["solution"] = module = ModuleType("solution")
        module.__getattr__ = lambda name: getattr(self.solution, name)  # type: ignore[method-assign]
        # The prompt's own helpers, which the reply could otherwise replace.
        exec(self._task["stub"], names)
        if entry_point and self._task["source"]:
            names[entry_point] = self._entry_point()
        given = set(names)
        exec(tests, names)
        for name, function in [item for item in names.items() if item[0] not in given and type(item[1]) is not _Remote]:
            if name == "check" and entry_point:
                function(names[entry_point])
            elif name.startswith("test") and callable(function) and not function.__code__.co_argcount:
                function()

    def _entry_point(self) -> Any:
        name = self._task["entry_point"]
        is_method = not hasattr(self.solution, name) and hasattr(self.solution, "Solution")
        return getattr(self.solution.Solution() if is_method else self.solution, name)

    def _response(self) -> Any:
        unpickler = PlainUnpickler(self._responses)
        unpickler.persistent_load = self._remote  # type: ignore[method-assign]
        try:
            return unpickler.load()
        except Exception:
            return None

    def _remote(self, place: int) -> "_Remote":
        return self._remotes.setdefault(place, _Remote(self, place))


class _Remote:
    """One of the reply's objects. It equals only itself."""

    _tester: Tester
    _place: int

    def __init__(self, tester: Tester, place: int) -> None:
        vars(self).update(_tester=tester, _place=place)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._tester.ask("call", self, arguments, named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._tester.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tester.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._tester.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tester.ask("setitem", self, key, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tester.ask("list", self))

    def __len__(self) -> int:
        return int(self._tester.ask("len", self))

    def __bool__(self) -> bool:
        return bool(self._tester.ask("bool", self))

    def __repr__(self) -> str:
        return str(self._tester.ask("repr", self))


class _Names(dict[str, Any]):
    """Python's own names come before the reply's, or it could bring an `abs` or a `math` that passes any test."""

    def __init__(self, solution: _Remote) -> None:
        super().__init__(__name__="tests")
        self._solution = solution

    def __missing__(self, name: str) -> Any:
        if hasattr(builtins, name):
            raise KeyError(name)
        if name in _USUAL_MODULES:
            return import_module(name)
        try:
            return getattr(self._solution, name)
        except AttributeError:
            raise KeyError(name) from None


# Those that tests use without importing them, since the dataset's own solution does.
_USUAL_MODULES = ("math", "cmath", "re", "sys", "collections", "itertools", "functools", "operator", "heapq")


def _copy_into(ours: Any, theirs: Any) -> None:
    if type(ours) is type(theirs) is list:
        ours[:] = theirs
    elif type(ours) is type(theirs) and isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)


def _is_same(found: Any, wanted: Any) -> bool:
    """`wanted` has been through JSON, which has no tuples and only text for keys."""
    if isinstance(found, list | tuple) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_is_same, found, wanted))
    if isinstance(found, dict) and isinstance(wanted, dict):
        found = {str(key): value for key, value in found.items()}
        return found.keys() == wanted.keys() and all(_is_same(found[key], wanted[key]) for key in wanted)
    if isinstance(found, int | float) and isinstance(wanted, float):
        return math.isclose(found, wanted, rel_tol=1e-6, abs_tol=1e-6)
    return bool(found == wanted)


if __name__ == "__main__":
    Tester(take_task()).run()
