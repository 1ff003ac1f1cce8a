import json
import runpy
import secrets
import subprocess
import sys

import pytest
from django.test import Client

from tests.support.processes import clean_environment
from tuneyard.platform import settings
from tuneyard.spec.errors import UserError

BEHIND_A_PROXY = """
import django, json, logging
django.setup()
from django.core.management import call_command
from django.http import HttpRequest
from django.test import Client
call_command("check", "--deploy", "--fail-level", "WARNING")
inside = Client(HTTP_HOST="localhost")
secure = inside.get("/examples/arithmetic.jsonl", headers={"X-Forwarded-Proto": "https"})
worker = inside.post("/api/worker/v1/workers")
print(json.dumps([inside.get("/jobs")["Location"], secure["Strict-Transport-Security"], worker.status_code]))
for path in ("/storage/a-signature", "/invitations/tyi_1", "/healthz"):
    logging.getLogger("django.request").error("Failed: %s", path, extra={"request": HttpRequest()})
"""


def test_a_server_behind_https_passes_djangos_checks_and_logs_no_credential(tmp_path):
    environment = clean_environment(
        DJANGO_SETTINGS_MODULE="tuneyard.platform.settings",
        TUNEYARD_HOME=tmp_path,
        TUNEYARD_SECRET_KEY=secrets.token_hex(32),
        TUNEYARD_PUBLIC_URL="https://tuneyard.example.com",
        TUNEYARD_LOG_FORMAT="json",
    )

    done = subprocess.run([sys.executable, "-c", BEHIND_A_PROXY], env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    checked, answers = done.stdout.splitlines()
    assert checked == "System check identified no issues (0 silenced)."
    location, transport_security, worker_status = json.loads(answers)
    assert (location, worker_status) == ("https://tuneyard.example.com/jobs", 401)
    assert transport_security.startswith("max-age=2592000")
    logged = [json.loads(line)["message"] for line in done.stderr.splitlines()]
    assert logged == ["Failed: /storage/[hidden]", "Failed: /invitations/[hidden]"]


def test_a_form_from_another_site_is_refused_with_a_reason(db):
    response = Client(enforce_csrf_checks=True).post("/sign-in", {"username": "ada", "password": "any"})

    assert (response.status_code, "reload the page" in response.text) == (403, True)


@pytest.mark.parametrize("value", ["five", "-1", "inf", "nan"])
def test_a_setting_that_is_no_usable_number_is_named(monkeypatch, value):
    monkeypatch.setenv("TUNEYARD_MAX_FAILURES", value)

    with pytest.raises(UserError, match=f"TUNEYARD_MAX_FAILURES is '{value}'.* such as 5"):
        runpy.run_path(settings.__file__)
