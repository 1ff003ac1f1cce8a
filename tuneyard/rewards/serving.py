"""The inside of a reward's process: one JSON request a line in, one JSON response a line out.

A time-out in Python needs the main thread, and cannot interrupt a long match or integer operation. Here the kernel
ends the process once a request has used its CPU time. It also ends with its input, and so with its parent.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

MEMORY_BYTES = 2 * 2**30
OUT_OF_MEMORY_STATUS = 86
_ERROR_CHARACTERS = 1000


class ExplainedError(Exception):
    """Its message is written for the user."""


def lower_limit(kind: int, limit: int) -> None:
    current = resource.getrlimit(kind)[0]
    if current == resource.RLIM_INFINITY or limit < current:
        current = limit
    resource.setrlimit(kind, (current, current))


def serve(load: Callable[..., Callable[..., Any]]) -> None:
    """The first request goes to `load`, and the others to the function that it returns."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", buffering=1)
    # What a reward reads or prints must not be taken from a request or for a response.
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    lower_limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        lower_limit(resource.RLIMIT_AS, MEMORY_BYTES)

    function = None
    for line in requests:
        number, cpu_seconds, arguments = json.loads(line)
        value = error = None
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            if function is None:
                function = load(*arguments)
            else:
                value = function(*arguments)
        except MemoryError:
            os._exit(OUT_OF_MEMORY_STATUS)
        except ExplainedError as explained:
            error = str(explained)
        except Exception as unexpected:  # sympy fails in many ways, and none is a wrong answer.
            error = f"It failed with {type(unexpected).__name__}: {unexpected}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        responses.write(json.dumps([number, value, error and error[:_ERROR_CHARACTERS]]) + "\n")
