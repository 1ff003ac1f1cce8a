"""The final answer in a worked solution."""

import re

_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)


def after_marker(text: str) -> str | None:
    """GSM8K's way: the last line ends with `#### 42`."""
    _, marker, answer = text.rpartition("####")
    answer = answer.strip()
    return answer if marker and "\n" not in answer else None


def last_boxed(text: str) -> str | None:
    """MATH's way: the last `\\boxed{…}`."""
    start = text.rfind("\\boxed{")
    if start < 0:
        return None
    start += len("\\boxed{")
    depth = 1
    for brace in _BRACES.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip()
    return None
