"""The process in which a reply's code runs. It never holds a test, and nothing that it says is trusted."""

import operator
import os
import pickle
import site
import sys
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

from tuneyard.rewards.code.wire import PLAIN, take_output, take_task

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, named: function(*arguments, **named),
    **{one.__name__: one for one in (getattr, setattr, operator.getitem, operator.setitem, list, len, bool, repr)},
}


class _Objects:
    """Those that the tests know by their place."""

    def __init__(self, module: ModuleType) -> None:
        self._objects: list[Any] = [module]
        self._places = {id(module): 0}

    def read(self, file: IO[bytes]) -> Any:
        unpickler = pickle.Unpickler(file)
        unpickler.persistent_load = self._objects.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def write(self, file: IO[bytes], value: Any) -> None:
        objects = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return (
                    None if type(value) in PLAIN or _is_plain_type(value) or _as_plain(value) else objects.place(value)
                )

            def reducer_override(self, value: Any) -> Any:
                return NotImplemented if type(value) in PLAIN else _as_plain(value) or NotImplemented

        Pickler(file).dump(value)
        file.flush()

    def place(self, value: Any) -> int:
        if id(value) not in self._places:
            self._places[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._places[id(value)]


def _is_plain_type(value: Any) -> bool:
    return any(value is kind for kind in PLAIN)


def _as_plain(value: Any) -> tuple[type, tuple[Any]] | None:
    """How to copy a named tuple, or one of NumPy's numbers or arrays."""
    if isinstance(value, tuple):
        return tuple, (list(value),)
    if type(value).__module__ == "numpy" and type(plain := getattr(value, "tolist", object)()) in (
        bool,
        int,
        float,
        list,
    ):
        return type(plain), (plain,)
    return None


def _answer(objects: _Objects, requests: IO[bytes], responses: IO[bytes]) -> None:
    operation, *arguments = objects.read(requests)
    try:
        # With the arguments, which the function may have changed.
        outcome = "returned", _OPERATIONS[operation](*arguments), arguments[1] if operation == "call" else ()
    except Exception as error:
        outcome = "raised", [kind.__name__ for kind in type(error).__mro__], str(error)
    objects.write(responses, outcome)


def main() -> None:
    task = take_task()
    site.setquit()
    if task["is_program"]:
        exec(task["code"], vars(sys.modules.setdefault("program", ModuleType("__main__"))))
        return
    module = sys.modules["solution"] = ModuleType("solution")
    with os.fdopen(take_output(0), "rb") as requests, os.fdopen(take_output(1), "wb") as responses:
        objects = _Objects(module)
        try:
            exec(compile(task["code"], "<reply>", "exec"), vars(module))
        except Exception as error:
            objects.write(responses, ("crashed", type(error).__name__, str(error)))
        else:
            while requests.peek(1):
                _answer(objects, requests, responses)


if __name__ == "__main__":
    main()
