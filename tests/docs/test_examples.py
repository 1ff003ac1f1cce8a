"""The manual's job files and commands are still accepted. Nothing here trains."""

import re
import shlex

import pytest
import typer

from tests.docs.pages import PAGES, ROOT, blocks
from tuneyard.cli.files.flat_job import read_job_file
from tuneyard.cli.main import app
from tuneyard.data.reading.validate import validate

DOCS = ROOT / "docs"
COMMANDS = [
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in re.findall(r"^(?:\w+=\S+ )*tuneyard (.+)", block, re.MULTILINE)
]


@pytest.mark.parametrize("task", ["classify", "format", "grpo"])
def test_a_task_page_opens_with_its_job_file_whose_rows_are_all_usable(task, monkeypatch):
    monkeypatch.chdir(ROOT)
    page, file = DOCS / f"{task}.md", ROOT / f"examples/{task}.yaml"
    assert blocks(page, "sh")[0] == f"tuneyard train examples/{task}.yaml\n"
    assert blocks(page, "yaml")[0] == file.read_text()

    job = read_job_file(file)

    for data in filter(None, [*job.datasets, job.evaluation_data]):
        report = validate(data.path, data.options.model_copy(update={"method": job.method}))
        assert report.valid == report.rows > 0


def test_the_environments_page_shows_the_examples_class():
    assert blocks(DOCS / "environments.md", "python")[0] == (ROOT / "examples/shop/shop.py").read_text()


@pytest.mark.parametrize("page", ["grpo.md", "rewards.md", "environments.md", "cli.md"])
def test_the_other_job_settings_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name in ("tickets.jsonl", "old.csv"):
        (tmp_path / name).touch()
    examples = blocks(DOCS / page, "yaml")
    assert examples

    for text in examples:
        (tmp_path / "job.yaml").write_text(text if "datasets:" in text else f"model: tiny\ndatasets: [gsm8k]\n{text}")
        read_job_file(tmp_path / "job.yaml").check()


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_and_its_options_exist(line):
    command, words = typer.main.get_group(app), shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]

    assert command.make_context("tuneyard", words).args == []
