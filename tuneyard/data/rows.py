"""The rules that decide how much of a rendered row is trained on, and which rows count as the same."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuneyard.data.findings import Finding
from tuneyard.data.render import Rendered, TokenSequence
from tuneyard.data.replies import is_trained
from tuneyard.spec.dataset import Method


@dataclass
class FittedRow:
    sequences: list[TokenSequence]
    """Empty for a row that is left out."""
    length: int
    """Of the longest sequence, before cutting."""
    findings: list[Finding]


def length_limit(max_tokens: int, context_tokens: int | None, method: Method) -> int:
    # A GRPO prompt must leave room for at least one token of reply.
    return min(max_tokens, context_tokens - (method == "grpo")) if context_tokens else max_tokens


def fit(rendered: Rendered, method: Method, limit: int) -> FittedRow:
    """A DPO row that is kept has two sequences, the chosen and then the rejected, and they differ."""
    length = max(map(len, rendered.sequences), default=0)
    is_pair = method == "dpo" and length > 0
    if is_pair and len(rendered.sequences) > 2:
        return FittedRow([], length, [Finding("pair_split")])
    if is_pair and _are_equal(*rendered.sequences):
        return FittedRow([], length, [Finding("pair_equal")])
    if length <= limit:
        return FittedRow(rendered.sequences, length, rendered.findings)
    sizes = f"{length:,} tokens, and the limit is {limit:,}"
    if method == "grpo":
        return FittedRow([], length, [Finding("prompt_too_long", sizes)])
    kept = [cut for sequence in rendered.sequences if (cut := _cut(sequence, limit))]
    # A preference needs both of its sides.
    if not kept or (is_pair and len(kept) < 2):
        return FittedRow([], length, [Finding("reply_cut_off", sizes)])
    if is_pair and _are_equal(*kept):
        return FittedRow([], length, [Finding("pair_equal_when_cut", sizes)])
    return FittedRow(kept, length, [*rendered.findings, Finding("truncated", sizes)])


def _are_equal(chosen: TokenSequence, rejected: TokenSequence) -> bool:
    return np.array_equal(chosen.tokens, rejected.tokens)


def _cut(sequence: TokenSequence, limit: int) -> TokenSequence | None:
    """Tokens after the last target would be computed for nothing, so they go too."""
    targets = np.flatnonzero(sequence.trained[:limit])
    if not len(targets):
        return None
    end = targets[-1] + 1
    return TokenSequence(sequence.tokens[:end], sequence.trained[:end])


def row_hash(row: dict[str, Any], method: Method) -> int:
    """Equal for duplicates. A GRPO row's other fields, such as a running number, do not make it a new row."""
    return _hash([row["prompt"], row.get("tools"), row.get("answer")] if method == "grpo" else row)


def prompt_hash(row: dict[str, Any]) -> int:
    """Equal for rows that ask the same before their first trained reply, whatever the letter case and spacing."""
    if "prompt" in row:
        messages = row["prompt"]
    elif "messages" in row:
        turns = row["messages"]
        messages = turns[: next((index for index in range(1, len(turns)) if is_trained(turns[index])), len(turns))]
    else:
        messages = [{"role": "text", "content": row["text"]}]
    return _hash([(turn["role"], " ".join((turn.get("content") or "").casefold().split())) for turn in messages])


def _hash(content: Any) -> int:
    digest = hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
