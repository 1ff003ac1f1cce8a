from django.core.management import call_command
from django.test import Client

from tests.api.contract.schema import current_schema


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
