"""Datasets: adding one, looking at it, fetching it, and a job's preflight on it."""

import json
import shutil
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.interfaces.feature import Feature, reading
from benchmarks.interfaces.site import Site
from benchmarks.platform.server import MODEL_NAME
from benchmarks.rows import read_jsonl

# As many as a preflight reads.
SAMPLE_SIZE = 200


class Uploaded(NamedTuple):
    file: Path
    id: str

    @classmethod
    def new(cls, site: Site) -> "Uploaded":
        return cls(file := site.new_rows(), site.client.upload(file).id)


def _upload_on_page(site: Site, file: Path) -> None:
    site.page.goto("/datasets")
    site.page.locator("#file").set_input_files(file)
    site.shows(f"#list tr:has([title='{file.name}']) .badge, #status", "Ready")


def _upload_to_openai(site: Site, file: Path) -> None:
    made = site.openai.files.create(file=file, purpose="fine-tune")
    site.until("processed", lambda: site.openai.files.retrieve(made.id).status)


def _copy_and_parse(site: Site, file: Path) -> None:
    read_jsonl(Path(shutil.copy(file, site.new_path())))


def _preflight_on_page(site: Site, data: Uploaded) -> None:
    site.page.goto(f"/jobs/new?datasets={data.id}&model={MODEL_NAME}", wait_until="commit")
    site.shows("#check", "From a sample of the rows")


def job_settings(dataset: str, **settings: Any) -> dict[str, Any]:
    return {"model": MODEL_NAME, "datasets": [dataset]} | settings


@cache
def tokenizer_of(model: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def _loaded_and_uploaded(site: Site) -> Uploaded:
    tokenizer_of(site.model)
    return Uploaded.new(site)


def _tokenize_sample(site: Site, data: Uploaded) -> None:
    with data.file.open() as lines:
        chats = [json.loads(line)["messages"] for line in islice(lines, SAMPLE_SIZE)]
    tokenizer_of(site.model).apply_chat_template(chats)


FEATURES = {
    "upload": Feature(
        {
            "page": _upload_on_page,
            "rest": lambda site, file: site.made("datasets", "ready", files={"file": (file.name, file.read_bytes())}),
            "client": lambda site, file: site.client.upload(file),
            "command": lambda site, file: site.command("datasets", "upload", file),
            "openai": _upload_to_openai,
        },
        "copying the file and parsing each line",
        _copy_and_parse,
        Site.new_rows,
    ),
    "dataset": reading(
        lambda site: site.rest.content(f"datasets/{site.dataset}"),
        page=lambda site, _: site.see(f"/datasets/{site.dataset}", "#preview *"),
        rest=lambda site, _: site.rest.call("GET", f"datasets/{site.dataset}"),
        client=lambda site, _: site.client.dataset(site.dataset),
        command=lambda site, _: site.command("datasets", "show", site.dataset),
        openai=lambda site, _: site.openai.files.retrieve(site.dataset),
    ),
    "file": reading(
        lambda site: site.rest.content(f"datasets/{site.dataset}/download"),
        rest=lambda site, _: site.rest.content(f"datasets/{site.dataset}/download"),
        client=lambda site, _: site.client.download_dataset(site.dataset, site.new_path()),
        command=lambda site, _: site.command("datasets", "download", site.dataset, site.new_path()),
        openai=lambda site, _: site.openai.files.content(site.dataset).content,
    ),
    "preflight": Feature(
        {
            "page": _preflight_on_page,
            "rest": lambda site, data: site.rest.call("POST", "jobs/preflight", json=job_settings(data.id)),
            "client": lambda site, data: site.client.preflight(job_settings(data.id)),
            "command": lambda site, data: site.command(
                "train", site.new_file([job_settings(data.id)], ".yaml"), "--dry-run"
            ),
        },
        "a loaded tokenizer's apply_chat_template on as many rows",
        _tokenize_sample,
        _loaded_and_uploaded,
    ),
}
