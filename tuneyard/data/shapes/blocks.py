"""Anthropic's content blocks, which keep tool calls, tool results and reasoning among the parts of a message."""

from typing import Any

Fields = dict[str, Any]

_BLOCKS = {"assistant": ("tool_use", "thinking"), "user": ("tool_result",)}


def split_blocks(turn: Fields) -> list[Fields]:
    """The same turn as OpenAI writes it, which may take several. Empty if it has no such block."""
    blocks: dict[str, list[Fields]] = {kind: [] for kind in _BLOCKS.get(turn["role"], ())}
    others = []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind in blocks and (kind != "thinking" or isinstance(part.get(kind), str)):
            blocks[kind].append(part)
        else:
            others.append(part)
    # A turn that also has these in OpenAI's form is left for the refusal of unknown parts.
    if not any(blocks.values()) or turn.get("tool_calls") or turn.get("reasoning_content"):
        return []
    rest = turn | {"content": others}
    if turn["role"] == "assistant":
        reasoning = "\n\n".join(block["thinking"] for block in blocks["thinking"])
        return [rest | {"tool_calls": blocks["tool_use"], "reasoning_content": reasoning}]
    results = [
        {"role": "tool", "content": block.get("content", ""), "tool_call_id": block.get("tool_use_id")}
        for block in blocks["tool_result"]
    ]
    return [*results, rest] if others else results
