"""The command as a process, against real services that work and that are broken."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest

from tests.support import services
from tests.support.platforms import TUNEYARD, production_stack
from tests.support.processes import ROOT, clean_environment, require_sandbox

pytestmark = pytest.mark.slow


def doctor(environment, *arguments):
    """By check, its findings as `status: message fix`."""
    command = [TUNEYARD, "doctor", "--json", "--timeout-seconds", "500", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.stderr
    report, found = json.loads(done.stdout), {}
    for item in report["findings"]:
        found.setdefault(item["check"], []).append(f"{item['status']}: {item['message']} {item['fix'] or ''}")
    has_failed = any(item["status"] == "failed" for item in report["findings"])
    assert (done.returncode, report["ok"]) == (has_failed, not has_failed)
    return found


def statuses(findings):
    return [finding.partition(":")[0] for finding in findings]


def migrate(environment):
    subprocess.run([TUNEYARD, "server", "--role", "migrate"], env=environment, check=True)


@pytest.fixture
def alone(tmp_path):
    return clean_environment(TUNEYARD_HOME=tmp_path / "home", XDG_CONFIG_HOME=tmp_path)


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    folder = tmp_path_factory.mktemp("production")
    with production_stack(folder, services.compose_services(folder)) as platform:
        platform.settings = {"web": {"XDG_CONFIG_HOME": folder}}
        platform.before_migrating = doctor(platform.environment("web"), "database")["database"]
        migrate(platform.environment("migrate"))
        yield platform


def test_an_embedded_home_that_is_sound_and_then_damaged(alone, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "secret_key").write_text("0" * 64)
    (home / "broker.sqlite3").touch()
    migrate(alone | {"TUNEYARD_ADMIN_PASSWORD": "a password for the tests"})
    require_sandbox()

    found = doctor(alone, "--devices", "cpu:2")

    assert {name: statuses(each) for name, each in found.items()} == {
        **{name: ["ok"] for name in ("database", "brokers", "gpus", "sandbox")},
        **{
            "storage": ["ok", "ok"],
            "server": ["skipped"],
            "exports": ["ok" if shutil.which("llama-server") else "skipped"],
        },
    }, found
    assert "across 2 ranks gave the right sum, with gloo" in found["gpus"][0]
    assert not any((home / "storage/doctor").iterdir())

    shutil.rmtree(home / "storage")
    (home / "storage").touch()
    assert doctor(alone, "storage")["storage"][0].startswith("failed: The server's storage folder failed")

    with closing(sqlite3.connect(home / "tuneyard.sqlite3")) as database, database:
        assert not database.execute("SELECT * FROM django_migrations WHERE app = 'doctor'").fetchall()
        database.execute("INSERT INTO django_migrations VALUES (999, 'jobs', '9999_later', '2030-01-01')")
    assert "a migration that this release lacks: jobs.9999_later" in doctor(alone, "database")["database"][0]


def test_a_production_server_before_and_after_its_migration(production):
    web = production.environment("web")

    assert "of this release's migrations. Back it up. Then run" in production.before_migrating[0]
    assert statuses(doctor(web, "brokers")["brokers"]) == ["ok", "ok"]
    # This check is skipped unless the database's passes.
    assert statuses(doctor(web, "storage")["storage"]) == ["ok", "ok", "ok"]


def test_wrong_passwords_are_named_and_not_shown(production):
    web = production.environment("web")
    wrong = {name: web[name].replace("@", "x@") for name in ("DATABASE_URL", "REDIS_URL")}

    found = doctor(web | wrong, "database") | doctor(web | wrong, "brokers")

    assert "password authentication failed" in found["database"][0]
    assert statuses(found["brokers"]) == ["failed", "ok"]
    assert "invalid username-password pair" in found["brokers"][0]
    assert production.compose["postgres"]["environment"]["POSTGRES_PASSWORD"] not in str(found)
    assert production.compose["redis"]["command"][-1] not in str(found)


def test_a_proxy_that_is_not_trusted_is_named(production):
    environment = production.environment("web")
    entry = "action='user.sign_in', address='10.0.0.7', details={'untrusted_proxy': True}"
    command = [sys.executable, ROOT / "manage.py", "shell", "-c", f"AuditEntry.objects.create({entry})"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    try:
        found = doctor(environment, "database")["database"]
    finally:
        with psycopg.connect(environment["DATABASE_URL"]) as connection:
            connection.execute("DELETE FROM platform_auditentry WHERE address = '10.0.0.7'")

    assert statuses(found) == ["ok", "warning"]
    assert "Add 10.0.0.7 to TUNEYARD_TRUSTED_PROXIES" in found[1]


def storage_with(production, **columns):
    """The findings while the bucket has these values."""
    web, names = production.environment("web"), ", ".join(columns)
    update = f"UPDATE jobs_bucket SET ({names}) = ROW({', '.join(['%s'] * len(columns))})"
    with psycopg.connect(web["DATABASE_URL"], autocommit=True) as database:
        before = database.execute(f"SELECT {names} FROM jobs_bucket").fetchone()
        database.execute(update, list(columns.values()))
        try:
            return doctor(web, "storage")["storage"]
        finally:
            database.execute(update, before)


def test_a_store_whose_endpoints_or_keys_are_wrong(production):
    mistaken = f"http://127.0.0.1:{production.backing['seaweedfs'].port}/files"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        found = storage_with(production, worker_endpoint=nowhere, browser_endpoint=mistaken)

    assert statuses(found) == ["ok", "warning", "failed"]
    assert "TUNEYARD_S3_BROWSER_ENDPOINT" in found[2]
    assert "Signature" not in str(found)
    assert "Check the access key" in storage_with(production, access_key_id="other")[0]


def test_a_worker_learns_whether_the_server_takes_its_token(production):
    worker = production.environment("worker-cpu")
    assert "did not answer" in doctor(worker, "server")["server"][0]
    production.start_service("web")
    production.programs["web"].wait_until(lambda: services.answers(f"{production.url}/healthz"), "the web process")

    assert statuses(doctor(worker, "server")["server"]) == ["ok"]
    assert "unknown or revoked" in doctor(worker | {"TUNEYARD_WORKER_TOKEN": "tyw_other"}, "server")["server"][0]
    assert statuses(doctor(worker, "storage")["storage"]) == ["skipped"]


def test_a_pytorch_that_cannot_load(alone, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")

    [finding] = doctor(alone | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}, "gpus", "--devices", "cpu")["gpus"]

    assert finding.startswith("failed")
    assert "libcudart.so is missing" in finding


@pytest.mark.parametrize(("consent", "status"), [("", "failed"), ("1", "warning")])
def test_a_machine_without_bubblewrap(alone, tmp_path, consent, status):
    environment = alone | {"PATH": str(tmp_path), "TUNEYARD_UNSANDBOXED_REWARDS": consent}

    [finding] = doctor(environment, "sandbox")["sandbox"]

    assert finding.startswith(f"{status}: It does not work: bubblewrap is not installed.")
    assert "apt-get install" in finding


def test_a_machine_without_llama_cpp_is_told_how_to_get_it_and_one_with_it_its_version(llama_cpp, alone, tmp_path):
    [without] = doctor(alone | {"PATH": str(tmp_path)}, "exports")["exports"]
    [found] = doctor(alone, "exports")["exports"]

    assert without.startswith("skipped: This machine takes no GGUF exports")
    assert "micromamba create" in without
    assert found.startswith("ok: llama.cpp ")
