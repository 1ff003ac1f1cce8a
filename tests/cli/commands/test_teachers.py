import json
from contextlib import chdir
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.in_process import connect_in_process
from tests.support.rest import jsonl
from tests.support.teachers import KEY, teaching
from tuneyard.cli.files.teacher_file import KEY_VARIABLE
from tuneyard.cli.main import app
from tuneyard.jobs.models import Distillation

PROMPTS = [{"prompt": "one", "answer": "ONE"}, {"prompt": "two", "answer": "TWO"}, {"prompt": "three", "answer": "3"}]


def run(*arguments, typed=None):
    return CliRunner().invoke(app, ["datasets", *arguments], input=typed)


@pytest.fixture
def teacher(ada, settings, monkeypatch, tmp_path):
    """`flags` name it, and the prompts."""
    connect_in_process(monkeypatch, ada)
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    (tmp_path / "prompts.jsonl").write_bytes(jsonl(PROMPTS))
    with teaching(settings) as teacher, chdir(tmp_path):
        teacher.flags = ["prompts.jsonl", "--model", "big", "--url", teacher.spec["url"]]
        yield teacher


def test_nothing_starts_until_the_cost_is_agreed_to(teacher):
    declined = run("generate", *teacher.flags, "max_tokens=1000", "output_price=1000", typed="n\n")
    dry = run("generate", *teacher.flags, "--samples", "2", "--dry-run", "--json")

    assert declined.exit_code == 1
    assert declined.stderr.index("at most about 3.00") < declined.stderr.index("Go on?")
    assert json.loads(dry.stdout)["replies"] == 6
    assert not Distillation.objects.exists()


def test_it_says_what_was_kept_and_why_the_rest_was_not_and_the_file_is_downloaded(teacher):
    Path("teacher.yaml").write_text("system_prompt: Shout.\nmax_tokens: 5\nname: From the file\n")

    options = "-f", "teacher.yaml", "--max-tokens", "9", "--reward", "exact_match", "name=Shouted"
    done = run("generate", *teacher.flags, *options, typed="y\n")

    assert done.exit_code == 0, done.output
    made = Distillation.objects.get()
    assert (made.spec.system_prompt, made.spec.max_tokens, made.dataset.name) == ("Shout.", 9, "Shouted")
    assert "Prompts answered: 3 of 3. Rows kept: 2.\nLeft out: 1, since no reply reached min_score." in done.stdout
    assert KEY not in done.output

    assert run("download", made.pk, "out.jsonl").exit_code == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 2
    assert "--overwrite" in run("download", made.pk, "out.jsonl").exception.message
    assert run("download", made.pk, "out.jsonl", "--overwrite").exit_code == 0


def test_bare_prompts_will_do_and_resuming_is_not_advised_where_it_cannot_help(teacher):
    Path("prompts.jsonl").write_bytes(jsonl([{"prompt": "one"}]))
    teacher.answer = lambda question: ""

    failed = run("generate", *teacher.flags, "--yes")

    assert "a teacher needs only their prompts" in failed.stderr
    assert "Every prompt was left out" in failed.stdout
    assert "datasets resume" not in failed.stdout


def test_a_failure_exits_with_1_and_takes_a_new_key_only_when_asked_to(teacher):
    Path("key").write_text("stale\n")
    failed = run("generate", *teacher.flags, "--api-key-file", "key", "--yes")
    made = Distillation.objects.get().pk

    assert failed.exit_code == 1
    assert f"tuneyard datasets resume {made}" in failed.stdout
    assert run("resume", made).exit_code == 1
    assert run("resume", made, "--new-key").exit_code == 0


def test_ctrl_c_leaves_it_going_and_says_how_to_stop_it(teacher, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tuneyard.client.Client.wait_for_dataset", interrupt)
        left = run("generate", *teacher.flags, "--yes")
    made = Distillation.objects.get().pk

    assert left.exit_code == 130
    assert f"tuneyard datasets stop {made}" in left.stderr
    assert "was stopped" in run("stop", made).stdout
    assert teacher.received == []


def test_the_key_in_the_environment_is_not_sent_for_a_teacher_here(teacher, machine):
    started = run("generate", "prompts.jsonl", "--model", "tiny", "--yes", "--detach", "--json")

    assert json.loads(started.stdout)["status"] == "validating"
    assert Distillation.objects.get().encrypted_api_key == ""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Give --model"),
        (["--model", "big", "api_key=hush"], KEY_VARIABLE),
        (["--model", "big", "--api-key-file", "hush"], "Cannot read the --api-key-file"),
        (["--model", "big", "sample=2"], "Did you mean 'samples'?"),
        (["--model", "big", "--reward", "{"], "--reward is not valid JSON"),
        (["--model", "big", "dataset=other"], "first argument"),
    ],
)
def test_a_mistake_is_named_before_any_server_is_needed(arguments, said):
    message = run("generate", "prompts.jsonl", *arguments).exception.message

    assert said in message
    assert "hush" not in message
