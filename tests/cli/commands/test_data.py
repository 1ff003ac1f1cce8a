import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.data.reading.helpers import assistant, chat, jsonl, user
from tests.support.pictures import data_url, picture
from tuneyard.cli.main import app
from tuneyard.common.errors import UserError

HELLO = chat(user("Hi"), assistant("Héllo"))


@pytest.fixture
def run(tmp_path):
    def invoke(command, text, *flags):
        (tmp_path / "data").write_text(text, encoding="utf-8")
        return CliRunner().invoke(app, ["data", command, str(tmp_path / "data"), *flags], catch_exceptions=False)

    return invoke


def test_check_passes_a_file_with_only_warnings(run):
    result = run("check", jsonl([HELLO, HELLO]))
    assert result.exit_code == 0
    assert "line 2: warning:" in result.stdout
    assert "2 of 2 rows are usable for SFT" in result.stdout


def test_check_reports_a_bad_row_as_json(run):
    result = run("check", jsonl([HELLO, chat(user("Hi"))]), "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (report["format"], report["rows"], report["valid"]) == ("chat", 2, 1)
    assert [(problem["line"], problem["level"]) for problem in report["problems"]] == [(2, "error")]


def test_check_with_a_model_adds_the_preflight(run, tiny_model):
    result = run("check", jsonl([HELLO]), "--json", "--model", str(tiny_model))
    preflight = json.loads(result.stdout)["preflight"]
    assert result.exit_code == 0
    assert 0 < preflight["trained_tokens"] < preflight["tokens"]


def test_check_with_a_model_fails_on_a_row_that_is_left_out(run, tiny_model):
    text = "\n" + jsonl([HELLO, chat(user("word " * 300), assistant("ok"))])
    result = run("check", text, "--json", "--model", str(tiny_model), "--max-tokens", "128")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["preflight"]["left_out_rows"]) == (1, 1)
    assert 3 in [problem["line"] for problem in report["problems"]]


def test_a_row_that_is_left_out_is_not_called_usable(run, tiny_model):
    text = jsonl([HELLO, chat(user("word " * 300), assistant("ok"))])
    assert "1 of 2 rows are usable" in run("check", text, "--model", str(tiny_model), "--max-tokens", "128").stdout


def test_check_with_a_model_keeps_rows_whose_answers_are_optional(run, tiny_model):
    flags = ["--method", "grpo", "--answers", "optional", "--model", str(tiny_model)]
    result = run("check", jsonl([{"prompt": "Write a poem"}]), *flags)
    assert result.exit_code == 0
    assert "1 of 1 rows are usable" in result.stdout


def test_convert_prints_only_rows(run):
    result = run("convert", "question,answer\n2+2?,So #### 4\n", "--method", "GRPO")
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"prompt": [user("2+2?")], "answer": "4"})


def test_convert_names_what_it_drops_and_fails(run):
    result = run("convert", jsonl([HELLO]) + "{oops\n")
    assert (result.exit_code, json.loads(result.stdout)) == (1, HELLO)
    assert "line 2: error:" in result.stderr
    assert "Dropped: 1" in result.stderr


def test_the_full_report_lists_every_problem(run, tmp_path):
    run("check", jsonl([HELLO]) + "{oops\n" * 200, "--report", str(tmp_path / "report"))
    assert [json.loads(line)["line"] for line in (tmp_path / "report").read_text().splitlines()] == list(range(2, 202))


def test_the_full_report_never_overwrites_the_data(run, tmp_path):
    with pytest.raises(UserError, match="overwrite"):
        run("check", jsonl([HELLO]), "--report", str(tmp_path / "data"))
    assert json.loads((tmp_path / "data").read_bytes()) == HELLO


def test_read_options_have_flags(run):
    flags = ["--no-header", "--delimiter", "!", "--skip-lines", "1", "--encoding", "utf-8"]
    flags += ["--template", "prompt=H{column1}", "--column", "completion=column2"]
    assert json.loads(run("convert", "Title\ni!Héllo\n", *flags).stdout) == HELLO


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--column", "q"], "PART=VALUE"), (["--method", "ppo"], "'grpo'"), (["--max-tokens", "64"], "Add --model")],
)
def test_a_wrong_flag_says_how_to_write_it(run, flags, words):
    with pytest.raises(UserError, match=words):
        run("check", jsonl([HELLO]), *flags)


def test_a_missing_file_is_named(tmp_path):
    result = CliRunner().invoke(app, ["data", "check", str(tmp_path / "nowhere.jsonl")])
    assert isinstance(result.exception, UserError)
    assert "nowhere.jsonl" in result.exception.message


def test_template_options_reach_the_check(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text(jsonl([HELLO]))
    command = ["data", "check", str(tmp_path / "rows.jsonl"), "--template-options", '{"mood": "calm"}']

    assert "Add --model" in CliRunner().invoke(app, command).exception.message
    assert "does not read 'mood'" in CliRunner().invoke(app, [*command, "--model", str(tiny_model)]).stdout


def test_check_with_a_model_does_not_say_that_pytorch_is_missing(tiny_model, monkeypatch):
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    command = [sys.executable, "-m", "tuneyard", "data", "check", "-", "--model", tiny_model]
    assert subprocess.run(command, input=jsonl([HELLO]).encode(), capture_output=True, check=True).stderr == b""


def test_convert_reads_a_pipe():
    command = [sys.executable, "-m", "tuneyard", "data", "convert", "-"]
    assert json.loads(subprocess.check_output(command, input=jsonl([HELLO]).encode())) == HELLO


def test_convert_ends_quietly_when_its_reader_leaves(tmp_path):
    (tmp_path / "data").write_text(jsonl([{"text": f"Row {number}"} for number in range(20_000)]))
    command = [sys.executable, "-m", "tuneyard", "data", "convert", tmp_path / "data"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_mapped_input_is_added_to_the_prompt_where_a_row_has_one(tmp_path):
    file = tmp_path / "rows.jsonl"
    given = [{"q": "Sum", "extra": "1 2", "a": "3"}, {"q": "Hi", "extra": None, "a": "Hello"}, {"q": "Bye", "a": "Bye"}]
    file.write_text("\n".join(map(json.dumps, given)))
    columns = [f"--column={pair}" for pair in ("prompt=q", "input=extra", "completion=a")]

    rows = CliRunner().invoke(app, ["data", "convert", str(file), *columns]).stdout.splitlines()

    assert [json.loads(row)["messages"][0]["content"] for row in rows] == ["Sum\n\n1 2", "Hi", "Bye"]


def test_convert_writes_a_zip_that_reads_as_its_source(run, tmp_path):
    text = jsonl({"image": data_url(picture(colour)), "label": colour} for colour in ("red", "blue", "red"))
    printed, target = run("convert", text), str(tmp_path / "rows.zip")

    assert run("convert", text, "--zip", target).stdout == ""

    assert "--zip" in printed.stderr
    assert CliRunner().invoke(app, ["data", "convert", target]).stdout == printed.stdout
    assert "3 of 3 rows are usable for SFT (classification, jsonl), with 2 images." in run("check", text).stdout
    with pytest.raises(UserError, match="already exists"):
        run("convert", text, "--zip", target)
