"""What a constrained reply may spell, as a grammar for llguidance. The model's reasoning stays free."""

import json
from dataclasses import dataclass
from typing import Any

from tuneyard.common.errors import FieldError
from tuneyard.data.chat.reply_format import ReplyFormat
from tuneyard.data.chat.tool_calls import COMMON_FORMAT, COMMON_LAYOUT, CallFormat, CallLayout
from tuneyard.spec.json_schema import MOST_SCHEMA_CHARACTERS

Schema = dict[str, Any]

# Forcing would allow only the tokenizer's own split of a fixed text, and SentencePiece starts that with a space.
_COMMON = ['%llguidance {"no_forcing": true}', "TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,8}/"]


@dataclass(frozen=True)
class Constraint:
    answer: Schema | None = None
    """None for any text."""
    arguments: dict[str, Schema] | None = None
    """By name, the tools that may be called."""
    must_call: bool = False
    several_calls: bool = True


@dataclass(frozen=True)
class Grammar:
    text: str
    calls: CallFormat | None
    """How its calls are read."""


def require_enforceable(schema: Schema, field: str) -> None:
    from llguidance import LLMatcher

    if len(text := _json(schema)) > MOST_SCHEMA_CHARACTERS:
        raise FieldError(field, f"The schema has over {MOST_SCHEMA_CHARACTERS:,} characters. Shorten it.")
    if error := LLMatcher.validate_grammar(f"start: {text}"):
        cause = error.partition("\n")[0].rpartition("schema: ")[2][:300]
        raise FieldError(field, f"This JSON schema cannot be enforced: {cause}. Change or remove that part.")


def grammar_for(constraint: Constraint, form: ReplyFormat, state: str | None) -> Grammar | None:
    """`state` is that of the reasoning after the prompt. None where nothing can be enforced."""
    rules, choices, calls = list(_COMMON), [], form.calls
    is_free = constraint.answer is None and not constraint.must_call
    if constraint.answer is not None and not constraint.must_call:
        choices.append(f"{_literal(form.opening.strip())} SPACE? {_json(constraint.answer)} {_ending(form)}")
    elif is_free:
        choices.append(f"{_literal(form.opening.strip())} TEXT")
    if constraint.arguments:
        # A model whose arguments are not JSON would make its calls in its own way, as part of a free answer.
        if (layout := form.call_layout) is None and is_free:
            return None
        if layout is None:
            layout, calls = COMMON_LAYOUT, COMMON_FORMAT
        assert calls is not None
        # Text may come before a call, where nothing marks an answer's start.
        lead = calls.opening if is_free and not form.opening.strip() else ""
        rules += [_until("lead", lead)] if lead else []
        rules += _call_rules(constraint, layout, lead)
        choices.append(f"{'lead' if lead else ''} calls {_ending(form)}")
    rules.append("answer: " + " | ".join(f"({choice})" for choice in choices))
    reasoning = form.reasoning
    # Where the answer is any text and nothing marks its start, reasoning is such text too.
    if (is_free and not form.opening.strip()) or not (state == "open" or (state is None and reasoning.is_native)):
        return Grammar("\n".join([f"start: {'' if is_free else 'SPACE?'} answer", *rules]), calls)
    start = "thought SPACE?" if state == "open" else f"SPACE? ({_literal(reasoning.opening.strip())} thought SPACE?)?"
    return Grammar("\n".join([f"start: {start} answer", _until("thought", reasoning.closing.strip()), *rules]), calls)


def _call_rules(constraint: Constraint, layout: CallLayout, lead: str) -> list[str]:
    tools = list((constraint.arguments or {}).items())

    def one_of(text: str) -> str:
        named = (text.replace(layout.NAME, name) for name, _ in tools)
        return " | ".join(f"{_literal(head)} arguments_{place}" for place, head in enumerate(named))

    more = f"({one_of(layout.between)})*" if layout.between and constraint.several_calls else ""
    return [
        f"calls: ({one_of(layout.before.lstrip().removeprefix(lead))}) {more} {_literal(layout.after)}",
        *(f"arguments_{place}: {_json(schema)}" for place, (_, schema) in enumerate(tools)),
    ]


def _until(name: str, mark: str) -> str:
    return f"{name}[lazy]: TEXT {_literal(mark)}"


def _ending(form: ReplyFormat) -> str:
    return f"{_literal(form.closing)}?" if form.closing else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json(schema: Schema) -> str:
    # Its own options could make it ignore part of the schema, or write something other than JSON.
    return "%json " + json.dumps(schema | {"x-guidance": {}})
