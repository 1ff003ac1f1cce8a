"""A grammar must allow what the model was trained to write, and whatever it allows must read back as asked."""

import json
import random
from functools import cache

import jsonschema
import pytest

from tests.data.model_folders import FAMILIES, assistant, user
from tuneyard.common.errors import FieldError
from tuneyard.data.chat.grammar import Constraint, grammar_for, require_enforceable
from tuneyard.data.chat.reader import ReplyReader
from tuneyard.data.chat.reply_format import reply_format
from tuneyard.training.sampling.constraints import Matcher, Vocabulary

MODELS = [*FAMILIES, "glm4moe", "padded", "no_template"]
PROPERTIES = {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"], "additionalProperties": False}
NAMES = ("rain", "rain_today")
TOOLS = [{"type": "function", "function": {"name": name, "description": "", "parameters": SCHEMA}} for name in NAMES]
GOOD, BAD = {"city": "Århus", "days": 3}, {"city": "Århus", "days": 30}
JSON = Constraint(answer=SCHEMA)
FORCED = Constraint(arguments=dict.fromkeys(NAMES, SCHEMA), must_call=True)
STRICT = Constraint(arguments=dict.fromkeys(NAMES, SCHEMA))


@cache
def vocabulary(renderer):
    return Vocabulary(renderer, len(renderer.tokenizer))


def grammar_after(renderer, prompt, constraint):
    return grammar_for(constraint, reply_format(renderer), reply_format(renderer).state_after(prompt))


def allows(renderer, constraint, reply):
    (row,) = renderer.render({"messages": [user("Hi"), reply], "tools": TOOLS})
    prompt, tokens = row.tokens[: row.trained.argmax()].tolist(), row.tokens[row.trained].tolist()
    matcher = Matcher(vocabulary(renderer), grammar_after(renderer, prompt, constraint).text)
    return not any(matcher.forbidden_after(tokens[:place])[token] for place, token in enumerate(tokens))


def calling(arguments, times=1):
    return assistant(
        "", tool_calls=[{"type": "function", "function": {"name": "rain", "arguments": arguments}}] * times
    )


def scribbled(renderer, constraint, seed):
    """By a model that takes any allowed token, but that does end its reasoning and its reply."""
    form, draw = reply_format(renderer), random.Random(seed)
    prompt = renderer.prompt([user("Hi")], TOOLS)
    grammar = grammar_after(renderer, prompt, constraint)
    matcher, tokens = Matcher(vocabulary(renderer), grammar.text), []
    closing = renderer.encode(form.reasoning.closing.strip())
    while not tokens or tokens[-1] not in renderer.stop_token_ids:
        allowed = (~matcher.forbidden_after(tokens)).nonzero()[:, 0].tolist()
        said = form.decode(prompt[-8:] + tokens)
        is_thinking = said.rfind(form.reasoning.opening.strip()) > said.rfind(form.reasoning.closing.strip())
        stops = [token for token in allowed if token in renderer.stop_token_ids]
        tokens += closing if is_thinking and form.reasoning.is_native else [draw.choice(stops or allowed)]
        assert len(tokens) < 2000
    return ReplyReader(form, prompt, tools=TOOLS, calls=grammar.calls).read(tokens)


@pytest.mark.parametrize("name", MODELS)
def test_whatever_is_allowed_reads_back_as_the_json_or_the_call_that_was_asked_for(renderer_of, name):
    for seed in range(3):
        jsonschema.validate(json.loads(scribbled(renderer_of(name), JSON, seed).answer), SCHEMA)
        [call] = scribbled(renderer_of(name), FORCED, seed).calls
        assert call.name in NAMES
        jsonschema.validate(call.arguments, SCHEMA)


@pytest.mark.parametrize("name", MODELS)
def test_a_trained_reply_is_allowed_only_if_it_fits(renderer_of, name):
    renderer = renderer_of(name)
    form = reply_format(renderer)
    thought = {"reasoning_content": "Look {it} up."} if form.reasoning.is_written else {}

    assert allows(renderer, JSON, assistant(json.dumps(GOOD, ensure_ascii=False), **thought))
    assert allows(renderer, JSON, assistant(json.dumps(GOOD, ensure_ascii=False, indent=2)))
    assert not allows(renderer, JSON, assistant(json.dumps(BAD)))
    assert not allows(renderer, JSON, assistant("{" + " \t\r" * 100 + json.dumps(GOOD, ensure_ascii=False)[1:]))
    assert not allows(renderer, FORCED, assistant("No need."))
    if form.call_layout is None:
        assert grammar_after(renderer, [], STRICT) is None
        return
    for constraint in (FORCED, STRICT):
        assert allows(renderer, constraint, calling(GOOD, 2 if form.call_layout.between else 1) | thought)
        assert not allows(renderer, constraint, calling(BAD))
    assert allows(renderer, STRICT, assistant("No <b>need</b>.", **thought))


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "cannot be enforced"),
        ({"type": "thing"}, "thing"),
        ({"description": "x" * 100_000}, "100,000 characters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, said):
    with pytest.raises(FieldError, match=said):
        require_enforceable(schema, "response_format")
