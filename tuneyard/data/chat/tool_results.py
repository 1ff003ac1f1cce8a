"""The tokens that follow a turn with tool calls. The turn is never rendered again, so it stays as it was drawn."""

from collections.abc import Sequence

from tuneyard.data.rendering.chat_template import Messages, Options, Tools
from tuneyard.data.rendering.findings import UnusableRowError
from tuneyard.data.rendering.render import Renderer

_MARK = "Zq7mark"


def after_calls(renderer: Renderer, results: Sequence[tuple[str, str]], tools: Tools, options: Options) -> list[int]:
    """From behind the turn's stop token to where the next one begins. `results` has each tool's name and its text."""
    ids = [f"call{place:05}" for place in range(len(results))]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": {"key": _MARK}}}
        for id, (name, _) in zip(ids, results, strict=True)
    ]
    # A template that writes one call in a turn may still write several results.
    calls = calls if renderer.template.shows_parallel_calls else calls[:1]
    messages: Messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": id, "name": name, "content": renderer.as_text(text)}
            for id, (name, text) in zip(ids, results, strict=True)
        ),
    ]
    rest = renderer.template.write(messages, tools, options, as_prompt=True).split(_MARK, len(calls))[-1]
    spellings = (renderer.tokenizer.backend_tokenizer.id_to_token(token) for token in renderer.stop_token_ids)
    if not (stops := [rest.index(stop) for stop in spellings if stop and stop in rest]):
        raise UnusableRowError("template_refused", "it writes no stop token after a tool call")
    # With the stop token in front, since some tokenizers put a space before a text's first word.
    tokens = renderer.encode(rest[min(stops) :])
    return tokens[next(place for place, token in enumerate(tokens) if token in renderer.stop_token_ids) + 1 :]
