"""The process in which math-verify runs."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from tuneyard.rewards.answers import marked_answer, stated_answer, words
from tuneyard.rewards.serving import serve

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


def judge(gold: str, reply: str | None) -> bool:
    """Whether the reply's answer is the gold one. With no reply, whether the gold one can be read."""
    expected = _gold(gold)
    return bool(expected and verify(expected, expected if reply is None else _reply(reply), timeout_seconds=None))


def load() -> Callable[[str, str | None], bool]:
    logging.disable()
    judge(r"\frac{\sqrt{2}}{2}", "The answer is 1")  # Builds the parser's tables on no reply's clock.
    return judge


if __name__ == "__main__":
    serve(load)
