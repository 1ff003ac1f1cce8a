"""Work that takes a worker, from asking for it to its end. The peer is a script that a user would write and run."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.interfaces.data import Uploaded, job_settings
from benchmarks.interfaces.feature import Feature
from benchmarks.interfaces.site import Site
from benchmarks.platform.server import MODEL_NAME
from benchmarks.rows import read_jsonl
from benchmarks.runner import REPOSITORY

STEPS, BATCH_SIZE, REPLY_TOKENS = 10, 8, 16
SHORT_JOB = {"training": {"max_steps": STEPS, "batch_size": BATCH_SIZE}, "evaluation": {"fraction": 0}}


def _script(site: Site, task: str, *arguments: Any) -> None:
    command = [sys.executable, "-m", "benchmarks.sides.scripts", task, site.model, site.new_path(), *arguments]
    subprocess.run(list(map(str, command)), cwd=REPOSITORY, check=True, capture_output=True)


def _fill_in(site: Site, form: str, values: dict[str, Any], button: str) -> None:
    site.page.goto(form)
    site.page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    for name, value in values.items():
        control = site.page.locator(f"[name='{name}']")
        control.select_option(value) if name.endswith("model") else control.fill(str(value))
    site.page.get_by_role("button", name=button).click()
    site.page.wait_for_url(lambda url: "/new" not in url, wait_until="commit")
    site.shows("#status", "Succeeded")


def _train_on_page(site: Site, data: Uploaded) -> None:
    values = {f"{section}.{name}": value for section, some in SHORT_JOB.items() for name, value in some.items()}
    _fill_in(site, f"/jobs/new?datasets={data.id}&model={MODEL_NAME}", values, "Start the job")


def _train_by_command(site: Site, data: Uploaded) -> None:
    site.command("train", site.new_file([job_settings(data.id, **SHORT_JOB)], ".yaml"))


def _export_on_page(site: Site, _: Path) -> None:
    site.page.goto(f"/jobs/{site.job}")
    before = site.page.locator("li[id^=exp]").count()
    site.page.locator("#job-heading").get_by_role("button", name="Export").click()
    site.page.get_by_role("button", name="Start the export").click()
    site.page.wait_for_function(f"() => document.querySelectorAll('li[id^=exp] a[href$=download]').length > {before}")


def _export(site: Site) -> dict[str, Any]:
    return {"sources": [{"id": site.job}]}


def _questions(site: Site) -> Uploaded:
    return Uploaded(file := site.new_rows(site.size.answered_rows), site.client.upload(file).id)


def _evaluation(data: Uploaded) -> dict[str, Any]:
    return {"models": [MODEL_NAME], "dataset": data.id, "max_tokens": REPLY_TOKENS}


def _batch(site: Site, file: Path) -> None:
    route = "/v1/chat/completions"
    options = {"model": MODEL_NAME, "max_tokens": REPLY_TOKENS, "temperature": 0}
    requests = site.new_file(
        {"custom_id": str(number), "method": "POST", "url": route, "body": options | {"messages": row["messages"][:1]}}
        for number, row in enumerate(read_jsonl(file))
    )
    sent = site.openai.files.create(file=requests, purpose="batch")
    batch = site.openai.batches.create(input_file_id=sent.id, endpoint=route, completion_window="24h")
    site.until("completed", lambda: site.openai.batches.retrieve(batch.id).status)


def _sweep(data: Uploaded) -> dict[str, Any]:
    return {"job": job_settings(data.id, training=SHORT_JOB["training"]), "trials": 2}


def _train_twice(site: Site, data: Uploaded) -> None:
    for _ in range(2):
        _script(site, "train", data.file, STEPS, BATCH_SIZE)


FEATURES = {
    "train": Feature(
        {
            "page": _train_on_page,
            "rest": lambda site, data: site.made("jobs", json=job_settings(data.id, **SHORT_JOB)),
            "client": lambda site, data: site.client.wait(site.client.submit(job_settings(data.id, **SHORT_JOB))),
            "command": _train_by_command,
        },
        f"a TRL script of {STEPS} steps",
        lambda site, data: _script(site, "train", data.file, STEPS, BATCH_SIZE),
        Uploaded.new,
    ),
    "export": Feature(
        {
            "page": _export_on_page,
            "rest": lambda site, _: site.made("exports", json=_export(site)),
            "client": lambda site, _: site.client.wait_for_export(site.client.submit_export(_export(site))),
            "command": lambda site, _: site.command("export", site.new_file([_export(site)], ".yaml")),
        },
        "a PEFT script that merges and saves",
        lambda site, adapter: _script(site, "merge", adapter),
        lambda site: site.client.download(site.job, site.new_path()),
    ),
    "evaluate": Feature(
        {
            "page": lambda site, data: _fill_in(
                site,
                f"/evaluations/new?dataset={data.id}",
                {"models.0.model": MODEL_NAME, "max_tokens": REPLY_TOKENS},
                "Start the evaluation",
            ),
            "rest": lambda site, data: site.made("evaluations", json=_evaluation(data)),
            "client": lambda site, data: site.client.wait_for_evaluation(
                site.client.submit_evaluation(_evaluation(data))
            ),
            "command": lambda site, data: site.command(
                "eval", MODEL_NAME, "--dataset", data.id, "--max-tokens", REPLY_TOKENS
            ),
        },
        "a script that calls generate",
        lambda site, data: _script(site, "generate", data.file, REPLY_TOKENS),
        _questions,
    ),
    "batch": Feature(
        {"openai": _batch},
        "a script that calls generate",
        lambda site, file: _script(site, "generate", file, REPLY_TOKENS),
        lambda site: site.new_rows(site.size.answered_rows),
    ),
    "sweep": Feature(
        {
            "rest": lambda site, data: site.made("sweeps", json=_sweep(data)),
            "client": lambda site, data: site.client.wait_for_sweep(site.client.submit_sweep(_sweep(data))),
        },
        "the TRL script, once for each of two trials",
        _train_twice,
        Uploaded.new,
    ),
}
