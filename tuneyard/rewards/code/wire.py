"""What passes between the tests' process and the reply's. Plain values are copied, and other objects stay behind."""

import json
import os
import pickle
import resource
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

from tuneyard.rewards.serving import MEMORY_BYTES, lower_limit

MOST_OUTPUT_BYTES = 16 * 2**20
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset, range, slice),
    *(Counter, OrderedDict, defaultdict, deque, Decimal, Fraction),
)
# Not the reply's own classes, nor any that could run code: an object whose `==` is always true would pass any test.
_PLAIN_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in PLAIN}


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PLAIN_BY_NAME:
            raise pickle.UnpicklingError(f"{module}.{name} is not a plain value")
        kind = _PLAIN_BY_NAME[module, name]
        # A pickle can set attributes, and these two classes would let it replace their `==`.
        return partial(kind) if kind in (Counter, Fraction) else kind


def take_task() -> dict[str, Any]:
    """From the descriptor on the command line. Its limits then hold, and no code in this process can raise them."""
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        task: dict[str, Any] = json.load(file)
    lower_limit(resource.RLIMIT_CPU, task["seconds"])
    lower_limit(resource.RLIMIT_FSIZE, MOST_OUTPUT_BYTES)
    lower_limit(resource.RLIMIT_NOFILE, 64)
    lower_limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        lower_limit(resource.RLIMIT_AS, MEMORY_BYTES)
    return task


def take_output(descriptor: int) -> int:
    """A copy of it for our own use. What other code reads or prints there then goes nowhere."""
    own = os.dup(descriptor)
    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    return own
