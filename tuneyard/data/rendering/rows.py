"""Which rendered rows are trained on, how long text is split, and which rows count as the same."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tuneyard.data.rendering.chat_template import image_parts, texts_of
from tuneyard.data.rendering.findings import Finding
from tuneyard.data.rendering.render import Rendered, TokenSequence
from tuneyard.data.rendering.replies import is_trained
from tuneyard.spec.dataset import ORIGINAL
from tuneyard.spec.job import LONGEST_ROW
from tuneyard.spec.methods import METHODS, Method

# Plain text has no length of its own. In pieces as long as today's contexts, a whole book would be one step.
TEXT_PIECE_TOKENS = 4096
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


@dataclass
class FittedRow:
    sequences: list[TokenSequence]
    """Empty for a row that is left out."""
    length: int
    """The length of the longest sequence, even if the row is left out."""
    findings: list[Finding]


def length_limit(max_tokens: int | None, context_tokens: int | None, method: Method) -> int:
    # A GRPO prompt must leave room for at least one token of reply.
    return min(max_tokens or LONGEST_ROW, context_tokens - (method == "grpo") if context_tokens else LONGEST_ROW)


def fit(rendered: Rendered, method: Method, max_tokens: int | None, limit: int) -> list[FittedRow]:
    """One row, or the pieces of a long text. A row with given replies has one sequence for each."""
    length = max(map(len, rendered.sequences), default=0)
    if rendered.text_opening is not None:
        first, *others = _pieces(
            rendered.sequences[0], rendered.text_opening, min(limit, max_tokens or TEXT_PIECE_TOKENS)
        )
        later = [FittedRow([piece], len(piece), [Finding("piece")]) for piece in others]
        return [FittedRow([first], len(first), rendered.findings), *later]
    sides = len(METHODS[method].replies)
    if sides and len(rendered.sequences) > sides:
        reason = Finding("pair_split")
    elif sides == 2 and length and np.array_equal(rendered.sequences[0].tokens, rendered.sequences[1].tokens):
        reason = Finding("pair_equal")
    elif length > limit:
        reason = Finding("too_long", f"{length:,} tokens, and the limit is {limit:,}")
    else:
        return [FittedRow(rendered.sequences, length, rendered.findings)]
    return [FittedRow([], length, [reason])]


def _pieces(text: TokenSequence, opening: list[int], limit: int) -> Iterator[TokenSequence]:
    """Splits a text evenly. Each piece has one untrained token in front, so that every token is a target."""
    if len(text) <= limit:
        yield text
        return
    targets = len(text) - 1
    count = -(-targets // (limit - 1))
    for start, end in pairwise(1 + targets * index // count for index in range(count + 1)):
        tokens = np.concatenate([opening or text.tokens[start - 1 : start], text.tokens[start:end]])
        yield TokenSequence(tokens, np.arange(len(tokens)) > 0)


def kept_fields(row: dict[str, Any], method: Method) -> dict[str, Any]:
    """What the trainer needs of a row beside its tokens. GRPO's rewards may read all of it."""
    if method == "grpo":
        return row
    rendered = {"messages", "text", "prompt", "tools", "chat_template_kwargs", *METHODS[method].replies}
    return {key: value for key, value in row.items() if key not in rendered}


def row_hash(row: dict[str, Any], method: Method) -> int:
    """Equal for duplicates. A GRPO row's other fields, such as a running number, do not make it a new row."""
    return _hash([row["prompt"], row.get("tools"), row.get("answer")] if method == "grpo" else row)


def episode_hash(row: dict[str, Any]) -> int:
    """An environment may set its task by any of a row's columns."""
    columns = {name: value for name, value in row.items() if name not in (ORIGINAL, "tools")}
    return _hash(columns | {"prompt": prompt_hash(row)})


def episode_seed(row: dict[str, Any], line: int) -> int:
    """So that every model that is scored on a row meets the same task, and equal rows get different ones."""
    return _hash([episode_hash(row), line]) % 2**31


def prompt_hash(row: dict[str, Any]) -> int:
    return prompt_hashes(row)[0]


def prompt_hashes(row: dict[str, Any]) -> tuple[int, int]:
    """The first is equal for rows that ask the same before their first trained reply, whatever the case and spacing.
    All questions about the same images are equal in it, so that none of a held-out image is trained on.

    The second goes up to their last trained reply, since different conversations may open with the same greeting.
    """
    if "messages" in row and "prompt" not in row:
        turns = row["messages"]
        replies = [index for index in range(1, len(turns)) if is_trained(turns[index])] or [len(turns)]
        opening, messages = turns[: replies[0]], turns[: replies[-1]]
    else:
        opening = messages = row["prompt"] if "prompt" in row else [{"role": "text", "content": row["text"]}]
    first_images, images = ([part["image"] for part in image_parts(some)] for some in (opening, messages))
    said = [(turn["role"], " ".join(" ".join(texts_of(turn)).casefold().split())) for turn in messages]
    whole = _hash([*images, *said])
    return (_hash(first_images or said[: len(opening)]) if images or len(opening) < len(said) else whole), whole


def _hash(content: Any) -> int:
    digest = hashlib.blake2b(_SORTED_JSON.encode(content).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
