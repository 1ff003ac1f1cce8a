"""Finds the final answer in a reply or a gold answer, as text. Comparing formulas is math-verify's job."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?", re.ASCII)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\],;]|\\q?quad|(?:\\text\{)?\s?(?:and|or)\s?\}?)*")
_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_HEADING = re.compile(r"\**(?:\d+[.):]\s+\**)?[^\W\d]{2}|\s*$")
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{2,}")


def plain_number(text: str) -> Decimal | None:
    text = text.strip()
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


def final_part(text: str) -> str:
    """What is left without the reasoning, where numbers are only tried out."""
    text = text.rpartition("</think>")[2]
    tagged = _ANSWER_TAGS.findall(text)
    return tagged[-1].strip() if tagged else text.strip()


def marked_answer(text: str) -> str | None:
    """The answer in the last box, or else after GSM8K's `####`."""
    if boxes := _last_boxes(text):
        return ", ".join(dict.fromkeys(boxes))
    # Markdown headings start with the same mark.
    after_hashes = [line.strip() for line in _HASHES.findall(text) if not _HEADING.match(line)]
    return after_hashes[-1] if after_hashes else None


def count_words(text: str) -> int:
    """Words outside LaTeX commands. math-verify would read each as a product of letters."""
    return len(_WORD.findall(_LATEX_WORDS.sub(" ", text)))


def _last_boxes(text: str) -> list[str]:
    """Boxes side by side are one answer with several parts, so that listing guesses earns nothing."""
    boxes: list[str] = []
    position = 0
    while opening := _BOX.search(text, position):
        end = _closing_brace(text, opening.end())
        if end is None:
            break
        if content := text[opening.end() : end].strip():
            gap = text[position : opening.start()]
            boxes = [*boxes, content] if len(gap) < 24 and _BETWEEN_BOXES.fullmatch(gap) else [content]
        position = end + 1
    return boxes


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
