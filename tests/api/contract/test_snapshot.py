import json
from copy import deepcopy

import pytest

from tests.api.contract.breaks import breaking_changes
from tests.api.contract.schema import SNAPSHOT, current_schema, refresh

GONE = object()
TEXT, NULL, NUMBER = {"type": "string"}, {"type": "null"}, {"type": "number"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def content(name):
    return {"content": {"application/json": {"schema": ref(name)}}}


def thing(required, **properties):
    return {"type": "object", "properties": properties, "required": required}


def reward(kind):
    return thing(["type"], type=TEXT | {"const": kind}, weight=NUMBER)


BEFORE = {
    "paths": {
        "/jobs": {
            "post": {
                "operationId": "create_job",
                "security": [{"apiKey": []}],
                "parameters": [{"in": "query", "name": "limit", "schema": {"type": "integer", "maximum": 100}}],
                "requestBody": content("Spec"),
                "responses": {"201": content("Job"), "409": {}},
            }
        }
    },
    "components": {
        "schemas": {
            "Spec": thing(
                ["model"],
                model=TEXT | {"maxLength": 200},
                method={"anyOf": [TEXT | {"enum": ["sft", "dpo"]}, NULL]},
                steps={"type": "integer", "minimum": 1},
                rate=NUMBER | {"exclusiveMinimum": 0, "maximum": 1},
                rewards={"type": "array", "items": {"oneOf": [reward("math"), reward("regex")]}},
            ),
            "Job": thing(
                ["id", "status"],
                id=TEXT,
                status=TEXT | {"enum": ["queued", "running"]},
                step={"type": "integer"},
                ended_at={"anyOf": [TEXT | {"format": "date-time"}, NULL]},
                metrics={"type": "object", "additionalProperties": NUMBER},
                parent=ref("Job"),
            ),
        }
    },
}
POST, SPEC, JOB = "paths /jobs post", "components schemas Spec", "components schemas Job"
QUERY = {"in": "query", "name": "q", "schema": TEXT}


def changed(place, value):
    part = after = json.loads(json.dumps(BEFORE))
    *parents, last = [int(key) if key.isdecimal() and len(key) == 1 else key for key in place.split()]
    for key in parents:
        part = part[key]
    if value is GONE:
        del part[last]
    elif last == "+":
        part.append(value)
    else:
        part[last] = value
    return after


def in_any_order(part):
    """Python caches `list[Literal["a", "b"]]` and `list[Literal["b", "a"]]` as one, so imports can change the order."""
    if isinstance(part, dict):
        return {key: in_any_order(value) for key, value in part.items()}
    if isinstance(part, list):
        return sorted(map(in_any_order, part), key=lambda item: json.dumps(item, sort_keys=True))
    return part


def test_the_api_breaks_no_client_of_the_snapshot():
    found = breaking_changes(json.loads(SNAPSHOT.read_text()), current_schema())

    assert not found, "\n".join([*found, "If that is meant, run `make api-snapshot FORCE=1`."])


def test_the_snapshot_has_every_addition():
    """Or one could be taken away again unnoticed."""
    is_current = in_any_order(json.loads(SNAPSHOT.read_text())) == in_any_order(current_schema())

    assert is_current, "Run `make api-snapshot`."


def test_a_change_deep_in_the_real_schema_is_found():
    before = json.loads(SNAPSHOT.read_text())
    after = deepcopy(before)
    after["components"]["schemas"]["RegexReward"]["properties"]["pattern"]["maxLength"] = 10

    assert "POST /api/v1/jobs: body.grpo.rewards[].pattern has a narrower maxLength" in breaking_changes(before, after)


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ("paths /jobs", GONE, "the route was removed"),
        (POST, GONE, "the route was removed"),
        (f"{POST} operationId", "submit", "its operationId changed"),
        (f"{POST} security", [{"session": []}], "a way to authenticate was removed"),
        (f"{POST} responses 409", GONE, "the status 409 was removed"),
        (f"{POST} responses 201 content", {"text/csv": {}}, "reply 201 is no longer application/json"),
        (f"{POST} parameters 0", GONE, "parameters.query.limit was removed"),
        (f"{POST} parameters 0 required", True, "parameters.query.limit is now required"),
        (f"{POST} parameters +", QUERY | {"required": True}, "parameters.query.q is now required"),
        (f"{POST} parameters 0 schema maximum", 99, "parameters.query.limit has a narrower maximum"),
        (f"{POST} requestBody required", True, "a body is now required"),
        (f"{POST} requestBody", GONE, "body is no longer application/json"),
        (f"{SPEC} properties steps", GONE, "body.steps was removed"),
        (f"{SPEC} required +", "steps", "body.steps is now required"),
        (f"{SPEC} additionalProperties", False, "body.* no longer takes any value"),
        (f"{SPEC} properties method anyOf 0 enum", ["sft"], "body.method lost the value 'dpo'"),
        (f"{SPEC} properties method anyOf 1", GONE, "body.method no longer takes null"),
        (f"{SPEC} properties model enum", ["tiny"], "body.model now takes only ['tiny']"),
        (f"{SPEC} properties model maxLength", 199, "body.model has a narrower maxLength"),
        (f"{SPEC} properties model pattern", "^a", "body.model has a narrower pattern"),
        (f"{SPEC} properties steps minimum", 2, "body.steps has a narrower minimum"),
        (f"{SPEC} properties steps maximum", 9, "body.steps has a narrower maximum"),
        (f"{SPEC} properties rate exclusiveMaximum", 1, "body.rate has a narrower maximum"),
        (f"{SPEC} properties rate type", "integer", "body.rate no longer takes number"),
        (f"{SPEC} properties rewards minItems", 1, "body.rewards has a narrower minItems"),
        (f"{SPEC} properties rewards items oneOf 1", GONE, "body.rewards[].type lost the value 'regex'"),
        (f"{SPEC} properties rewards items oneOf 1 properties weight", GONE, "body.rewards[]."),
        (f"{JOB} properties step", GONE, "reply 201.step was removed"),
        (f"{JOB} required", ["id"], "reply 201.status may now be missing"),
        (f"{JOB} properties id", {"anyOf": [TEXT, NULL]}, "reply 201.id may now be null"),
        (f"{JOB} properties id type", ["string", "null"], "reply 201.id may now be null"),
        (f"{JOB} properties step", NUMBER, "reply 201.step may now be number"),
        (f"{JOB} properties status enum", ["queued"], "reply 201.status lost the value 'running'"),
        (f"{JOB} properties ended_at anyOf 0", TEXT, "reply 201.ended_at is no longer in the format date-time"),
        (f"{JOB} properties metrics additionalProperties", True, "reply 201.metrics.* may now be any value"),
    ],
)
def test_a_breaking_change_is_named(place, value, words):
    assert breaking_changes(BEFORE, changed(place, value))[0].startswith(f"POST /jobs: {words}")


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("paths /exports", {"get": {"responses": {}}}),
        (f"{POST} description", "Submit a job."),
        (f"{POST} security +", {"session": []}),
        (f"{POST} responses 429", {}),
        (f"{POST} parameters +", QUERY),
        (f"{POST} parameters 0 schema maximum", GONE),
        (f"{SPEC} properties name", TEXT),
        (f"{SPEC} required", []),
        (f"{SPEC} properties method anyOf 0 enum +", "grpo"),
        (f"{SPEC} properties model", {"anyOf": [TEXT, NULL]}),
        (f"{SPEC} properties steps type", "number"),
        (f"{SPEC} properties rate", NUMBER | {"minimum": 0, "maximum": 2}),
        (f"{SPEC} properties rewards items oneOf +", reward("python")),
        (f"{JOB} properties name", TEXT),
        (f"{JOB} required +", "step"),
        (f"{JOB} properties status enum +", "paused"),
        (f"{JOB} properties ended_at anyOf 1", GONE),
    ],
)
def test_an_addition_passes(place, value):
    assert breaking_changes(BEFORE, changed(place, value)) == []


def test_only_force_writes_a_breaking_snapshot(tmp_path):
    snapshot, added, broken = tmp_path / "openapi.json", changed(f"{JOB} properties name", TEXT), changed(POST, GONE)
    refresh(snapshot, BEFORE, force=False)

    assert not refresh(snapshot, added, force=False)
    assert refresh(snapshot, broken, force=False)
    assert json.loads(snapshot.read_text()) == added
    assert refresh(snapshot, broken, force=True)
    assert json.loads(snapshot.read_text()) == broken
