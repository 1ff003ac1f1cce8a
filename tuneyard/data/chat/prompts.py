"""A chat's messages take a training row's way through the reader and the renderer, so that both give the same ids."""

import json
from typing import Any

import orjson

from tuneyard.common.errors import FieldError
from tuneyard.data.files.json_values import EXACT
from tuneyard.data.reading.problems import RowError
from tuneyard.data.rendering.chat_template import Messages, Options, Tools
from tuneyard.data.rendering.findings import NO_VISION, UnusableRowError
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.shapes.content import Notes, is_blank
from tuneyard.data.shapes.image_marks import sources_in, split_into_parts
from tuneyard.data.shapes.messages import read_turn
from tuneyard.data.shapes.tools import read_tools

_REFUSALS = {
    "template_refused": "The model's chat template refuses these messages ({}). Change them.",
    "text_lost": "The model's chat template would drop or change {}. Give it another role or place.",
    "parallel_calls": "The model's chat template writes one tool call in a reply. Give each call a reply of its own.",
    "unknown_token": "The messages spell the token {}, which the model has no embedding for. Remove that text.",
    "no_vision": f"The messages have an image, and {NO_VISION}",
    "image_shape": "An image of {} is too narrow for this model. Crop it, or give it a margin.",
    "image_token": "The messages spell {}, which this model takes for one more image. Remove that text.",
}


def read_chat(messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
    """Converts a chat in OpenAI's form to that of a canonical row."""
    messages, tools = EXACT.decode(json.dumps([messages, tools]))
    try:
        turns = _plain([turn for index, message in enumerate(messages) for turn in _read_message(message, index)])
    except RowError as error:
        raise FieldError("messages", error.message) from None
    except orjson.JSONEncodeError:
        raise FieldError("messages", "The messages hold half of a surrogate pair. Remove it.") from None
    try:
        return turns, _plain(read_tools(tools)) or None
    except RowError as error:
        raise FieldError("tools", error.message) from None
    except orjson.JSONEncodeError:
        raise FieldError("tools", "The tools hold half of a surrogate pair. Remove it.") from None


def _read_message(message: dict[str, Any], index: int) -> Messages:
    # No dataset may have an empty turn, but a model may well have written one earlier in this chat.
    says_nothing = all(is_blank(message.get(key)) for key in ("content", "refusal"))
    if message["role"] in ("user", "assistant") and says_nothing and not message.get("tool_calls"):
        return [{"role": message["role"], "content": message.get("content") or ""}]
    notes: Notes = []
    turns = read_turn(message, f"messages[{index}]", notes)
    if hashes := sources_in(notes):
        parts = {part["image"]: part for part in message["content"] if part["type"] == "image"}
        split_into_parts(turns, hashes, parts.__getitem__)
    return turns


def _plain(value: Any) -> Any:
    """The value as it would come back from a file of canonical rows."""
    return json.loads(orjson.dumps(value))


def prompt_tokens(renderer: Renderer, messages: Messages, tools: Tools, options: Options = None) -> list[int]:
    """Renders canonical messages. The prompt must leave room in the context for at least one token of reply."""
    try:
        (prompt,) = renderer.render({"prompt": messages, "tools": tools, "chat_template_kwargs": options})
    except UnusableRowError as error:
        kind, detail = error.finding
        raise FieldError("messages", _REFUSALS[kind].format(detail)) from None
    if renderer.context_tokens and len(prompt) >= renderer.context_tokens:
        cause = f"The messages take {len(prompt)}, which leaves none for a reply. Shorten them."
        raise _too_long(renderer, "messages", cause)
    return prompt.tokens.tolist()


def plain_prompt_tokens(renderer: Renderer, prompt: str | list[int], name: str, *, needs_reply: bool) -> list[int]:
    """With no chat template. Token ids are taken as they are. `name` is what an error calls this prompt."""
    tokens = renderer.text_prompt(prompt) if isinstance(prompt, str) else prompt
    if not tokens:
        raise FieldError("prompt", f"{name} has no tokens. Give it at least one.")
    if renderer.context_tokens and len(tokens) + needs_reply > renderer.context_tokens:
        cause = f"{name} takes {len(tokens)}{', which leaves none for a reply' * needs_reply}. Shorten it."
        raise _too_long(renderer, "prompt", cause)
    if (wrong := next((token for token in tokens if not 0 <= token < renderer.vocabulary), None)) is not None:
        cause = f"{name} has the token id {wrong}, and this model's ids are 0 to {renderer.vocabulary - 1}."
        fix = "Remove the text that spells it." if isinstance(prompt, str) else "Use this model's tokenizer."
        raise FieldError("prompt", f"{cause} {fix}")
    return tokens


def _too_long(renderer: Renderer, field: str, cause: str) -> FieldError:
    # Clients look for the first words, to know that they should shorten the prompt.
    limit = f"This model's maximum context length is {renderer.context_tokens} tokens."
    return FieldError(field, f"{limit} {cause}", code="context_length_exceeded")
