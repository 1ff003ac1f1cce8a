"""The two ways to run Tuneyard, as real processes."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx

from tests.support.processes import Program, clean_environment, free_ports
from tests.support.rest import Rest
from tests.support.services import answers

TUNEYARD = Path(sys.executable).with_name("tuneyard")


class Embedded:
    def __init__(self, folder, models, devices="cpu", **environment):
        [port] = free_ports(1)
        self.url, self.home = f"http://127.0.0.1:{port}", folder / "home"
        self.command = [TUNEYARD, "up", "--home", self.home, "--port", port, "--models", models, "--devices", devices]
        self._environment = clean_environment(HF_HOME=folder / "hf", WANDB_MODE="offline", **environment)
        self._log = folder / "up.log"

    def start(self):
        self.program = Program(self.command, self._log, self._environment)
        self.program.wait_until(lambda: answers(f"{self.url}/healthz"), "tuneyard up")
        self.credentials = json.loads((self.home / "credentials.json").read_text())
        self.rest = Rest(self.url, self.credentials["api_key"])
        return self


class Production:
    """Each Tuneyard service of docker-compose.yml as a process, with its own command and environment.

    Only addresses and paths are replaced, since there are no containers to give each its own.
    """

    def __init__(self, folder, services, addresses, settings):
        [self.port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.programs = {}
        self._folder, self._services, self._settings = folder, services, settings
        self._addresses = addresses | {"web:8000": f"127.0.0.1:{self.port}", "localhost:8000": f"localhost:{self.port}"}

    def environment(self, name):
        paths = {"/var/": f"{self._folder}/{name}-var/", "/tmp/alive": f"{self._folder}/{name}.alive"}
        replacements = self._addresses | paths
        pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))))
        given = self._services[name]["environment"]
        local = {key: pattern.sub(lambda found: replacements[found[0]], value) for key, value in given.items()}
        return clean_environment(**local | self._settings.get(name, {}))

    def command(self, name):
        local = {"tuneyard": str(TUNEYARD), "0.0.0.0": "127.0.0.1", "8000": str(self.port)}
        return [local.get(word, word) for word in self._services[name]["command"]]

    def start_service(self, name):
        self.programs[name] = Program(self.command(name), self._folder / f"{name}.log", self.environment(name))

    def start(self):
        migrated = subprocess.run(self.command("migrate"), env=self.environment("migrate"), capture_output=True)
        assert migrated.returncode == 0, migrated.stderr.decode()
        for name in ("web", "tasks", "scheduler", "worker-cpu"):
            self.start_service(name)
        self.programs["web"].wait_until(lambda: answers(f"{self.url}/healthz"), "the web process")
        password = self._services["migrate"]["environment"]["TUNEYARD_ADMIN_PASSWORD"]
        with signed_in(self.url, "admin", password) as browser:
            page = browser.post("/account/keys", data={"name": "tests", "access": "full"})
        self.rest = Rest(self.url, re.search(r"ty_[0-9a-f]{48}", page.text)[0])
        self.programs["worker-cpu"].wait_until(self.alive_file("worker-cpu").exists, "the worker")

    def alive_file(self, name):
        return self._folder / f"{name}.alive"


def signed_in(url, username, password):
    """For a `with` block: an httpx client with a session, which sends the CSRF token as the pages do."""
    browser = httpx.Client(base_url=url, trust_env=False, timeout=60)
    browser.get("/sign-in")
    form = {"username": username, "password": password, "csrfmiddlewaretoken": browser.cookies["tuneyard_csrf"]}
    assert browser.post("/sign-in", data=form).status_code == 302
    browser.headers["X-CSRFToken"] = browser.cookies["tuneyard_csrf"]
    return closing(browser)
