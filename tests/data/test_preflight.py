import json
import re
from dataclasses import replace

import pytest

from tests.data.model_folders import (
    assistant,
    canonical_files,
    chat,
    family_folder,
    job_spec,
    model_folder,
    system,
    token_file,
    user,
)
from tuneyard.data.memory import estimate_gib
from tuneyard.data.model_config import ModelConfig
from tuneyard.data.preflight import Hardware, check_file, preflight, token_view
from tuneyard.data.preflight_settings import check_memory
from tuneyard.data.render import Renderer
from tuneyard.spec.errors import UserError

A40 = Hardware(14_770_000_000, "A40", 48, False, 1, {"H100": 80, "H200": 141, "L4": 24, "CPU": 512})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_folder(tmp_path_factory.mktemp("model"), "gemma")


@pytest.fixture
def check(tmp_path, model):
    def run(rows, method="sft", *, held_out=None, hardware=None, total_rows=None, model=model, **sections):
        spec = job_spec(method, **sections)

        def named(name, some):
            return name, token_file(tmp_path, model, some, method, spec.training.max_tokens, name)

        evaluation = None if held_out is None else named("test", held_out)
        return preflight(spec, model, [named("train", rows)], evaluation, hardware, total_rows=total_rows)

    return run


@pytest.fixture
def qwen_14b(tmp_path):
    shape = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48, "num_attention_heads": 40}
    config = shape | {"num_key_value_heads": 8, "vocab_size": 152064, "max_position_embeddings": 32768}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    return ModelConfig.read(tmp_path)


def numbered(count):
    return [chat(f"Q{n:03}", "Hello") for n in range(count)]


def messages(report, level):
    return [problem.message for problem in report.problems if problem.level == level]


def test_clean_data_has_its_figures_and_no_problem(check, model):
    report = check(numbered(100), hardware=replace(A40, parameters=100_000))
    (sequence,) = Renderer.load(model).render(numbered(1)[0])

    assert report.problems == []
    assert (report.rows, report.train_rows, report.evaluation_rows, report.steps) == (100, 98, 2, 13)
    assert (report.tokens, report.trained_tokens) == (98 * len(sequence), 98 * 2)
    assert report.longest_row == len(sequence)
    assert 1 <= report.memory_gib < 2
    assert not report.sampled


def test_cut_and_left_out_rows_are_counted_listed_by_line_and_in_the_histogram(check):
    report = check(
        [chat("Hi", "ok"), chat("word " * 300, "ok"), chat("Hi", "word " * 300)], training={"max_tokens": 64}
    )
    warnings = {problem.line: problem for problem in report.problems if problem.level == "warning"}

    assert (report.train_rows, report.left_out_rows, report.truncated_rows, report.longest_row) == (2, 1, 1, 64)
    assert re.match(r"Left out: .*nothing to learn.*limit is 64", warnings[20].message)
    assert (warnings[30].dataset, warnings[30].message[:14]) == ("train", "The row is cut")
    assert [length.rows for length in report.lengths if length.rows] == [1, 2]
    assert report.lengths[-1].up_to > 300
    assert report.errors == []


def test_a_job_with_no_row_left_is_refused_with_the_reason(check):
    report = check([chat("word " * 300, "ok")] * 30, training={"max_tokens": 64}, hardware=A40)

    assert re.match(r"No row is left.*line 10.*past the length limit", report.problems[0].message)
    assert report.errors == report.problems[:1]
    assert [problem.line for problem in report.problems[1:]] == [*range(10, 201, 10), None]
    assert report.problems[-1].message.startswith("30 rows are left out")


def test_a_change_to_many_rows_is_one_notice_with_their_count(check):
    rows = [{"messages": [system("Be brief"), *row["messages"]]} for row in numbered(30)]
    report = check([chat("a", "b"), *rows], evaluation={"fraction": 0})

    assert len(report.problems) == 1
    assert re.search(r"no system turn.* 30 rows, from line 20", messages(report, "notice")[0])


def test_duplicates_are_found_across_datasets(tmp_path, model):
    first = token_file(tmp_path, model, [chat("a", "b"), chat("a", "other"), chat("a", "b")], name="first")
    second = token_file(tmp_path, model, [chat("a", "other")], name="second")
    report = preflight(job_spec(evaluation={"fraction": 0}), model, [("first", first), ("second", second)], None, None)

    assert (report.duplicate_rows, report.train_rows) == (2, 4)
    assert [(problem.dataset, problem.line, problem.message.partition(".")[0]) for problem in report.problems] == [
        ("first", 30, "A duplicate of line 10"),
        ("second", 10, "A duplicate of line 20 of first"),
    ]


def test_evaluation_prompts_that_are_also_trained_on_are_listed(check):
    report = check(numbered(5), held_out=[chat("New", "a"), chat("Q003", "Another reply")])

    assert (report.rows, report.train_rows, report.evaluation_rows, report.overlapping_rows) == (7, 5, 2, 1)
    assert [(problem.dataset, problem.line) for problem in report.problems] == [("test", 20)]


def test_evaluation_data_without_a_usable_row_is_refused(check):
    (error,) = check(numbered(5), held_out=[chat("word " * 3000, "a")]).errors

    assert (error.dataset, error.message[:30]) == ("test", "No row of the evaluation data ")


def test_too_few_rows_to_hold_any_out_is_said(check):
    assert "too few rows" in messages(check(numbered(5)), "notice")[0]


def test_a_sample_is_scaled_up_and_marked(check):
    rows = [*numbered(9), chat("word " * 3000, "ok")]
    whole, scaled = check(rows), check(rows, total_rows=1000)

    assert scaled.sampled
    assert (scaled.rows, scaled.left_out_rows, scaled.evaluation_rows, scaled.train_rows) == (1000, 100, 18, 882)
    assert (scaled.tokens, scaled.steps) == (whole.tokens // 9 * 882, 111)
    assert sum(length.rows for length in scaled.lengths) == 1000


def test_a_sample_without_a_usable_row_refuses_the_job_only_if_it_is_the_whole_file(check):
    rows = [chat("word " * 3000, "ok")]

    assert check(rows, total_rows=50).errors == []
    assert len(check(rows, total_rows=1).errors) == 1


def test_the_models_context_caps_the_length(check, tmp_path):
    short = model_folder(tmp_path / "short", None, ["</s>"], max_position_embeddings=48)
    report = check([chat("Hi", "word " * 100)], model=short)
    grpo = check([{"prompt": [user("Hi")], "answer": "1"}], "grpo", model=short)

    assert report.longest_row == 48
    assert any("context is 48 tokens" in message for message in messages(report, "notice"))
    assert "fewer than grpo.max_completion_tokens" in messages(grpo, "warning")[0]


def test_grpo_without_any_answer_is_refused(check):
    (error,) = check([{"prompt": [user("Hi")]}], "grpo").errors

    assert "no answer for the math reward" in error.message


def test_settings_that_cannot_be_meant_are_reported(check):
    report = check(numbered(5), tuning={"target_modules": ["self_attn.q_proj", "vproj"]}, training={"warmup_steps": 9})

    assert [message[-22:] for message in messages(report, "error")] == ["Did you mean 'v_proj'?"]
    assert "before its learning rate has warmed up" in messages(report, "warning")[0]


def test_a_model_too_large_for_the_gpu_is_refused(check):
    (error,) = check(numbered(5), hardware=replace(A40, parameters=32_000_000_000)).errors

    assert "To make it fit, choose the GPU type H100 (80 GiB) or H200 (141 GiB). More GPUs" in error.message


@pytest.mark.parametrize(
    ("method", "longest_row", "setting"),
    [("sft", 32768, "training.max_tokens"), ("grpo", 500, "grpo.max_completion_tokens")],
)
def test_the_length_that_a_refusal_suggests_does_fit(qwen_14b, method, longest_row, setting):
    def problems(longest_row, reply):
        sections = {"grpo": {"max_completion_tokens": reply}} if method == "grpo" else {}
        return check_memory(job_spec(method, **sections), qwen_14b, A40, longest_row)[1]

    (error,) = problems(longest_row, 4096)
    length = int(re.search(rf"set {setting} to (\d+) or less", error.message)[1])

    assert problems(longest_row if method == "grpo" else length, length) == []
    assert problems(longest_row if method == "grpo" else length + 64, length + 64) != []


def test_the_estimate_follows_what_the_trainer_holds(qwen_14b):
    weights_gib = A40.parameters * 2 / 2**30
    usual = estimate_gib(job_spec(), qwen_14b, A40, 2048)
    cache_gib = 64 * 4096 * 48 * 2 * 1024 * 2 / 2**30

    assert weights_gib < usual < 48
    assert estimate_gib(job_spec(), qwen_14b, replace(A40, gpus=8), 2048) >= usual
    assert estimate_gib(job_spec(), qwen_14b, replace(A40, cpu=True), 2048) > 2 * weights_gib
    assert estimate_gib(job_spec(tuning={"rank": 256}), qwen_14b, A40, 2048) > usual + 10
    assert estimate_gib(job_spec("grpo"), qwen_14b, A40, 4096) > weights_gib + cache_gib
    assert estimate_gib(job_spec(), replace(qwen_14b, layers=None), A40, 2048) is None


def test_check_file_counts_both_sides_of_a_preference(tmp_path, model):
    pair = {"prompt": [user("Q")], "chosen": [assistant("Hello")], "rejected": [assistant("Hello Hello")]}
    report = check_file(*canonical_files(tmp_path, [pair]), "dpo", str(model), None)

    assert (report.train_rows, report.trained_tokens) == (1, 2 + 3)


@pytest.mark.parametrize(
    ("name", "max_tokens", "cause"), [("./no/such/folder", None, "neither a folder"), (".", 0, "max_tokens")]
)
def test_check_file_refuses_bad_arguments(tmp_path, name, max_tokens, cause):
    with pytest.raises(UserError, match=cause):
        check_file(*canonical_files(tmp_path, numbered(1)), "sft", name, max_tokens)


@pytest.mark.parametrize("family", ["qwen2_5", "mistral"])
def test_the_token_view_reads_as_the_text_with_split_characters_whole(tmp_path, family):
    renderer, row = Renderer.load(family_folder(tmp_path, family)), chat("Hi 你好", "Hello 🙂 é word")
    (spans,) = token_view(renderer, row, "sft", 2048).sequences
    stop = renderer.tokenizer.eos_token

    assert "".join(span.text for span in spans) == renderer.tokenizer.decode(renderer.render(row)[0].tokens)
    assert "".join(span.text for span in spans if span.trained).lstrip() == f"Hello 🙂 é word{stop}"
    assert {"你", "好", "🙂"} <= {span.text for span in spans}
    assert (spans[-1].text, spans[-1].special) == (stop, True)


def test_the_token_view_marks_the_cut_and_says_why(model):
    view = token_view(Renderer.load(model), chat("Hi", "word " * 2000), "sft", 32)
    (spans,) = view.sequences

    assert [span.cut for span in spans] == [False] * 32 + [True] * 1001
    assert spans[31].trained
    assert not any(span.trained for span in spans[32:])
    assert spans[-1].text.endswith("more tokens")
    assert view.problems[0].message.startswith("The row is cut")


def test_the_token_view_of_an_unusable_row_gives_the_reason(model):
    renderer = Renderer.load(model)
    refused = token_view(renderer, {"messages": [user("a"), assistant("b"), assistant("c")]}, "sft", 64)
    unanswered = token_view(renderer, {"prompt": [user("a")]}, "grpo", 64)

    assert refused.sequences == []
    assert "roles must alternate" in refused.problems[0].message
    assert "no answer" in unanswered.problems[0].message
