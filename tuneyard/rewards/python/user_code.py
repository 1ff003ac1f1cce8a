"""Running a user's source inside a sandboxed process, with errors that name its lines."""

import ctypes
import inspect
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, ModuleType
from typing import Any

from tuneyard.rewards.serving import ExplainedError, lower_limit, serve

_FILE = "<source>"
_OPEN_FILES = 64
_PR_SET_PDEATHSIG = 1


def compiled(source: str) -> CodeType:
    try:
        return compile(source, _FILE, "exec")
    except SyntaxError as error:
        raise ExplainedError(f"Line {error.lineno} is not valid Python: {error.msg}.") from None


def as_module(code: CodeType) -> ModuleType:
    # Dataclasses and pickle look a class's module up by its name.
    module = sys.modules["source"] = ModuleType("source")
    with explained():
        exec(code, vars(module))
    return module


def awaited(value: Any) -> Any:
    return _event_loop().run_until_complete(value) if inspect.isawaitable(value) else value


@cache
def _event_loop() -> Any:
    import asyncio  # Slow to import, and a form waits for this process.

    return asyncio.new_event_loop()


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ExplainedError):
        raise
    except BaseException as error:  # Also sys.exit(), which code that a model wrote often calls.
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE]
        where = f"Line {lines[-1]}" if lines else "The call"
        raise ExplainedError(f"{where} raised {type(error).__name__}: {error}".removesuffix(": ")) from None


def serve_user_code(load: Callable[..., Callable[..., Any]]) -> None:
    if sys.platform == "linux":
        # Outside a sandbox, nothing else would end a function that sleeps.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lower_limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    serve(load)
