"""A running platform, with every interface signed in to it, and a dataset and a job of one size."""

import json
import random
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
from openai import OpenAI
from playwright.sync_api import Page, sync_playwright

from benchmarks.interfaces.feature import Size
from benchmarks.platform.server import (
    MODEL_NAME,
    Api,
    free_port,
    isolated_environment,
    running_platform,
    running_server,
)
from benchmarks.rows import TEAMS
from benchmarks.runner import in_fresh_process
from tests.support.pages import QUIET
from tests.support.processes import find_program
from tuneyard.client import Client
from tuneyard.training.check.inputs import WORDS, words, write_random_model

# For the interfaces that leave the waiting to their user.
POLL_SECONDS = 0.05
LONGEST_SECONDS = 300


@dataclass
class Site:
    size: Size
    folder: Path
    model: Path
    rest: Api
    client: Client
    openai: OpenAI
    page: Page
    http: httpx.Client
    plain_url: str
    _plain_files: dict[Callable[..., bytes], str] = field(default_factory=dict)

    def new_path(self, suffix: str = "") -> Path:
        return self.folder / f"{uuid.uuid4().hex}{suffix}"

    def new_file(self, lines: Any, suffix: str = ".jsonl") -> Path:
        path = self.new_path(suffix)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return path

    def new_rows(self, count: int | None = None) -> Path:
        """Other rows each time, since the platform remembers files and their tokens."""
        choose = random.Random()
        turns = ((words(choose, 60, 200), choose.choice(TEAMS)) for _ in range(count or self.size.rows))
        return self.new_file(
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": label}]}
            for question, label in turns
        )

    def new_dataset(self, count: int | None = None) -> str:
        return self.client.upload(self.new_rows(count)).id

    @cached_property
    def dataset(self) -> str:
        return self.new_dataset()

    @cached_property
    def job(self) -> str:
        """It has succeeded, and has a verdict."""
        training = {"max_steps": self.size.steps, "batch_size": 1}
        held_out = {"dataset": self.new_dataset(2 * self.size.answered_rows), "steps": self.size.steps // 2}
        job = self.client.submit(model=MODEL_NAME, datasets=[self.dataset], training=training, evaluation=held_out)
        return self.client.wait(job).id

    @cached_property
    def evaluation(self) -> str:
        rows = self.new_dataset(self.size.answered_rows)
        return self.client.wait_for_evaluation(self.client.submit_evaluation(models=[self.job], dataset=rows)).id

    def command(self, *arguments: Any) -> str:
        server = {"TUNEYARD_URL": self.client.url, "TUNEYARD_API_KEY": self.rest.key}
        ran = subprocess.run(
            [sys.executable, "-m", "tuneyard", *map(str, arguments)],
            env=isolated_environment() | server,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if ran.returncode:
            sys.exit(f"tuneyard {arguments} exited with {ran.returncode}:\n{ran.stderr[-2000:]}")
        return ran.stdout

    def see(self, path: str, selector: str) -> None:
        self.page.goto(path, wait_until="commit")
        self.shows(selector)

    def shows(self, selector: str, text: str = "") -> None:
        """Looks in every frame. Playwright's own waiting looks only twice a second after its first tries."""
        look = "([s, text]) => [...document.querySelectorAll(s)].some((found) => found.textContent.includes(text))"
        self.page.wait_for_function(look, arg=[selector, text])

    def until(self, status: str, ask: Callable[[], str]) -> None:
        deadline = time.monotonic() + LONGEST_SECONDS
        while (found := ask()) != status:
            if found in ("failed", "invalid", "error", "cancelled") or time.monotonic() > deadline:
                sys.exit(f"It is {found}, and should have become {status}.")
            time.sleep(POLL_SECONDS)

    def made(self, kind: str, status: str = "succeeded", **request: Any) -> str:
        """Through REST."""
        made = self.rest.call("POST", kind, **request)["id"]
        self.until(status, lambda: self.rest.call("GET", f"{kind}/{made}")["status"])
        return made

    def as_plain_file(self, content: Callable[["Site"], bytes]) -> str:
        if content not in self._plain_files:
            (path := self.new_path()).write_bytes(content(self))
            self._plain_files[content] = f"{self.plain_url}/{path.name}"
        return self._plain_files[content]


@contextmanager
def running_site(scratch: Path, model: Path | None) -> Iterator[Callable[[Size], Site]]:
    if model is None:
        in_fresh_process(write_random_model, model := scratch / "tiny", "tiny", [" ".join(WORDS + TEAMS)] * 9, True)
    (files := scratch / "files").mkdir()
    (files / "index.html").write_text("<title>Nothing</title>")
    plain_url = f"http://127.0.0.1:{(port := free_port())}"
    plain = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", files, str(port)]
    with (
        running_platform(scratch, model, cpu=True) as rest,
        running_server(plain, plain_url, scratch / "files.log"),
        httpx.Client(trust_env=False) as http,
        sync_playwright() as playwright,
    ):
        credentials = json.loads((scratch / "home/credentials.json").read_text())
        url = credentials["url"]
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=QUIET)
        page = browser.new_page(base_url=url)
        page.set_default_timeout(1000 * LONGEST_SECONDS)
        page.goto("/")
        page.get_by_label("Username").fill(credentials["username"])
        page.get_by_label("Password").fill(credentials["password"])
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url("/jobs")
        client, openai = Client(url, rest.key, progress=False), OpenAI(base_url=f"{url}/v1", api_key=rest.key)
        yield lambda size: Site(size, files, model, rest, client, openai, page, http, plain_url)
