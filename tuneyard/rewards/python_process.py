"""The process in which a user's Python reward runs. It may be taken over, so its parent trusts nothing it says."""

import ast
import ctypes
import resource
import signal
import symtable
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

from tuneyard.rewards.serving import ExplainedError, lower_limit, serve

_FILE = "<reward>"
_OPEN_FILES = 64
_PR_SET_PDEATHSIG = 1
_SIGNATURES = {"reward": "reward(reply, row)", "grade": "grade(sample, item)"}


def load(source: str, name: str, only_check: bool) -> Callable[..., Any]:
    code = _compile(source, name)
    # Dataclasses and pickle look a class's module up by its name.
    module = sys.modules["reward"] = ModuleType("reward")
    if not only_check:
        with _explained():
            exec(code, vars(module))
        if not callable(getattr(module, name, None)):
            raise _no_function(name)

    def score(reply: Any, row: dict[str, Any]) -> float:
        with _explained():
            value = getattr(module, name)(reply, row)
            if not hasattr(value, "__float__"):
                raise ExplainedError(f"The function returned {value!r:.80}. Return a number on every path.")
            return float(value)

    return score


def _no_function(name: str) -> ExplainedError:
    return ExplainedError(f"The source must define a function `{_SIGNATURES[name]}` that returns a number.")


def _compile(source: str, name: str) -> CodeType:
    """Finds what can be found without running anything."""
    try:
        code = compile(source, _FILE, "exec")
    except SyntaxError as error:
        raise ExplainedError(f"Line {error.lineno} is not valid Python: {error.msg}.") from None
    if name not in symtable.symtable(source, _FILE, "exec").get_identifiers():
        raise _no_function(name)
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name and not _fits(node):
            raise ExplainedError(f"Line {node.lineno} must read `def {_SIGNATURES[name]}:`.")
    return code


def _fits(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    if function.decorator_list:
        return True
    count = len(function.args.posonlyargs) + len(function.args.args)
    takes_two = count - len(function.args.defaults) <= 2 and (count >= 2 or function.args.vararg is not None)
    return takes_two and isinstance(function, ast.FunctionDef)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ExplainedError):
        raise
    except BaseException as error:  # Also sys.exit(), which code that a model wrote often calls.
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE]
        where = f"Line {lines[-1]}" if lines else "The call"
        raise ExplainedError(f"{where} raised {type(error).__name__}: {error}".removesuffix(": ")) from None


if __name__ == "__main__":
    if sys.platform == "linux":
        # Outside a sandbox, nothing else would end a function that sleeps.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lower_limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    serve(load)
