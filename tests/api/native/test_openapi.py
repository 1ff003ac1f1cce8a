import json

import pytest
from django.core.management import call_command
from django.test import Client

from tests.api.contract.schema import current_schema
from tests.support.rest import chat_rows


def test_the_schema_is_valid_and_has_no_gaps(db, tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yml")

    assert "/api/v1/jobs/{id}/artifacts" in (tmp_path / "schema.yml").read_text()


def test_the_schema_needs_no_key_and_says_that_every_route_does(db):
    paths = Client().get("/api/schema").json()["paths"]

    ways = [operation["security"] for operations in paths.values() for operation in operations.values()]
    assert ways == [[{"apiKey": []}, {"session": []}]] * len(ways)


def test_a_body_has_its_models_name_though_a_patch_shares_it():
    names = current_schema()["components"]["schemas"].keys()

    assert {"ReadSettings", "DatasetCopy", "WebhookChange"} <= names


@pytest.mark.usefixtures("sandbox")
def test_every_json_body_has_an_example_that_runs(ada, machine):
    dataset_id, storage = ada.upload(), ada.call("POST", "storages", {"name": "second", "region": "local"})["id"]
    upload = ada.call("POST", "uploads", {"name": "rows.jsonl", "size": 1})["id"]
    ada.call("PUT", f"uploads/{upload}/parts/1", b"x")
    hook = ada.call("POST", "webhooks", {"url": "https://receiver.invalid"})["id"]
    ids = {"datasets": ada.upload(chat_rows(3)), "storages": storage, "uploads": upload, "webhooks": hook}
    # The Hub is out of reach.
    own = {"SmolLM2-135M-Instruct": "tiny", "DATASET_ID": dataset_id, "STORAGE_ID": storage}
    own["JOB_ID"] = machine.complete(ada.validated_job())
    refused = {}

    for path, operations in current_schema()["paths"].items():
        for method, operation in operations.items():
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                text, route = json.dumps(body["example"]), path.removeprefix("/api/v1/")
                route = route.format(id=ids.get(route.split("/")[0]), name="support")
                for word, value in own.items():
                    text = text.replace(word, value)
                response = ada.send(method.upper(), route, text.encode())
                if response.status_code >= 300:
                    refused[operation["operationId"]] = response.status_code

    # This storage is on the region's store, which has no keys of the team's.
    # No teacher has failed, and the endpoint has had one model.
    assert refused == dict.fromkeys(["replace_storage_keys", "resume_dataset", "roll_back_endpoint"], 409)


def test_no_text_is_left_to_be_made_up_from_its_pattern():
    patterned = []
    json.loads(json.dumps(current_schema()["components"]), object_hook=lambda part: patterned.append(part) or part)
    patterned = [part for part in patterned if isinstance(part.get("pattern"), str)]

    assert patterned
    assert [part for part in patterned if not part["examples"]] == []
