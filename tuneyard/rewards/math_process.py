"""The process in which math-verify runs: one JSON request a line in, one JSON verdict a line out.

math-verify's own time-out needs the main thread, and cannot interrupt a long integer operation. Here the kernel
ends the process once a request has used its CPU time. It also ends with its input, and so with its parent.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from tuneyard.rewards.answers import marked_answer, stated_answer, words

_MEMORY_BYTES = 2 * 2**30
_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]")
_BARE_LATEX = re.compile(r"\d[\d +\-*/.]*\\(?:sqrt|pi|d?frac)(?:\S*[^\s.,])?")
_CJK = re.compile("[\u3000-\u9fff\uff00-\uffef]")


def _formula(text: str) -> list[Any]:
    """Reads all of `text` as LaTeX. Without delimiters, math-verify would take the 3 out of `3\\sqrt{13}`."""
    text = " ".join(text.split()).removesuffix(".")
    if delimited := _DELIMITED.fullmatch(text):
        text = next(group for group in delimited.groups() if group)
    return parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)


def _prose(text: str) -> list[Any]:
    """Lets math-verify find the answer. It sees a number only after a space, and LaTeX only between delimiters."""
    if not any(delimiter in text for delimiter in ("$", "\\(", "\\[")):
        text = _BARE_LATEX.sub(r"$\g<0>$", text)
    return parse(_CJK.sub(" ", text), fallback_mode="no_fallback", parsing_timeout=None)


@lru_cache(maxsize=1024)
def _gold(text: str) -> list[Any]:
    is_prose = any(len(word) > 3 for word in words(text)) or len(words(text)) > 3
    return [] if is_prose else _formula(text)


def _reply(text: str) -> list[Any]:
    if (marked := marked_answer(text)) is not None:
        return _formula(marked) or _prose(marked)
    # "72 or 73" is both of them, and not whichever is right.
    answer = (stated_answer(text) or text).replace(" or ", ", ")
    if "\n" not in answer and not words(answer) and (formula := _formula(answer)):
        return formula
    return _prose(text)


def judge(gold: str, reply: str | None) -> bool | None:
    """Whether the reply's answer is the gold one; None if that cannot be told. With no reply, reads only the gold."""
    expected = _gold(gold)
    if not expected:
        return None
    return bool(verify(expected, expected if reply is None else _reply(reply), timeout_seconds=None))


def main() -> None:
    cpu_seconds = float(sys.argv[1])
    # Whatever a library prints must not be taken for a verdict.
    verdicts = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Ctrl-C reaches the whole process group, and the parent may still want to finish its step.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    judge(r"\frac{\sqrt{2}}{2}", "The answer is 1")  # Builds the parser's tables on no request's clock.
    print(json.dumps("ready"), file=verdicts)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = judge(*json.loads(line))
        except Exception:  # sympy fails in many ways, and none is a wrong answer.
            verdict = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts)


if __name__ == "__main__":
    main()
