"""A reply as OpenAI's graders know it: the `sample` of their templates and functions."""

from contextlib import suppress
from typing import Any

from tuneyard.rewards.reply import Reply, read_json


def sample_of(reply: Reply) -> dict[str, Any]:
    calls = [
        {"id": f"call_{place}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for place, (name, arguments) in enumerate(reply.calls)
    ]
    text = reply.content.partition(reply.calls_opening)[0].rstrip() if calls else reply.content
    message = {"role": "assistant", "content": text or (None if calls else ""), "tool_calls": calls or None}
    ending = "length" if reply.cut_off else "tool_calls" if calls else "stop"
    sample = {
        "output_text": text,
        "output_tools": calls,
        "choices": [{"index": 0, "message": message, "finish_reason": ending}],
    }
    with suppress(ValueError):
        sample["output_json"] = read_json(text, code_fence=False)
    return sample
