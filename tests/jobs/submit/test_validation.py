"""The `validating` state of jobs."""

import pytest

from tests.data.real_shapes import sized_as
from tests.support.pictures import data_url, picture
from tests.support.rest import answer_rows, chat_rows, jsonl
from tests.support.server import Caller
from tuneyard.data.memory.job import JobMemory
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Event, Job, Tokenization, Worker
from tuneyard.jobs.submit import previews, validation

pytestmark = pytest.mark.usefixtures("machine")

ALPACA = [{"instruction": f"Say {number}", "input": "", "output": str(number)} for number in range(6)]


def messages(report):
    return " ".join(problem["message"] for problem in report["problems"])


def test_datasets_of_different_shapes_mix_beside_an_evaluation_file(ada, machine):
    job_id = ada.validated_job(
        datasets=[ada.upload(), ada.upload(ALPACA)],
        training={"epochs": 1, "batch_size": 8},
        evaluation={"dataset": ada.upload([*ALPACA[:2], *({"prompt": text, "completion": "?"} for text in "ab")])},
    )

    report = ada.job(job_id)["preflight"]
    assert (report["train_rows"], report["evaluation_rows"], report["overlapping_rows"], report["steps"]) == (
        30,
        2,
        2,
        4,
    )
    task = machine.take(job_id).assignment["task"]
    assert len({*task["train_files"], task["evaluation_file"]}) == 3


def test_data_is_tokenised_once_for_each_length_and_again_when_its_file_is_damaged(ada, home):
    datasets = [ada.upload()]
    for settings in ({}, {"training": {"learning_rate": 0.01}}, {"training": {"max_tokens": 512}}):
        ada.validated_job(datasets=datasets, **settings)
    assert Tokenization.objects.count() == 2

    for path in home.glob("storage/**/*.arrow"):
        path.write_bytes(path.read_bytes()[::-1])

    assert ada.job(ada.validated_job(datasets=datasets))["status"] == "queued"
    assert Tokenization.objects.count() == 3


def test_rows_are_read_again_for_the_jobs_own_method(ada):
    questions = ada.upload([{"question": f"{number} + 1?", "answer": f"So.\n#### {number + 1}"} for number in range(4)])

    job = ada.job(ada.validated_job(datasets=[questions], method="grpo"))

    assert job["status"] == "queued"
    view = ada.call("GET", f"datasets/{questions}/tokens?model=tiny&method=grpo")
    assert "So." not in "".join(span["text"] for span in view["sequences"][0])


def test_labelled_replies_make_a_kto_job_that_every_door_can_show(ada):
    rows = [{"prompt": f"Say {number}", "completion": str(number), "label": number % 2 == 0} for number in range(16)]
    spec = ada.spec(datasets=[ada.upload(rows)], method="kto", evaluation={"fraction": 0})

    job = ada.job(ada.validated_job(**spec))

    assert (job["status"], job["spec"]["kto"]["beta"], job["total_steps"]) == ("queued", 0.1, 8)
    assert [found["id"] for found in ada.call("GET", "jobs?method=kto")["results"]] == [job["id"]]
    assert Caller(ada.token, "/v1").call("GET", f"fine_tuning/jobs/{job['id']}")["method"] is None
    assert 'value="kto" checked' in ada.browser().get(f"/jobs/new?clone={job['id']}").text
    assert "Labelled bad" in ada.browser().get(f"/datasets/{spec['datasets'][0]}/tokens?model=tiny&row=2").text
    assert "Make it at least 2" in ada.refusal("POST", "jobs", spec | {"training": {"batch_size": 1}})["message"]


def test_preference_pairs_make_a_dpo_job(ada):
    pairs = [{"prompt": f"Say {number}", "chosen": str(number), "rejected": "0"} for number in range(17)]
    dataset = ada.upload(pairs)
    spec = ada.spec(datasets=[dataset], evaluation={"fraction": 0})

    job = ada.job(ada.validated_job(**spec))

    assert (job["status"], job["method"], job["spec"]["dpo"]["beta"], job["total_steps"]) == ("queued", "dpo", 0.1, 8)
    for report in (job["preflight"], ada.call("POST", "jobs/preflight", spec)):
        assert (report["train_rows"], report["left_out_rows"]) == (16, 1)
        assert [problem["line"] for problem in report["problems"]] == [1]
    sides = ada.call("GET", f"datasets/{dataset}/tokens?model=tiny&row=8")["sequences"]
    assert ["".join(span["text"] for span in side if span["trained"]) for side in sides] == [
        "7<|im_end|>",
        "0<|im_end|>",
    ]


def test_prompts_need_no_answer_where_no_reward_does(ada):
    datasets = [ada.upload([{"prompt": f"Think of {number}"} for number in range(8)])]

    def spec(reward):
        return ada.spec(datasets=datasets, grpo={"rewards": [{"type": reward}]}, evaluation={"fraction": 0})

    assert ada.call("POST", "jobs/preflight", spec("format"))["train_rows"] == 8
    assert ada.job(ada.validated_job(**spec("format")))["status"] == "queued"
    assert "no answer" in ada.refusal("POST", "jobs/preflight", spec("math"))["message"]
    assert "no answer" in ada.job(ada.validated_job(**spec("math")))["error"]["message"]


@pytest.mark.parametrize(
    ("model", "asked", "frozen"),
    [("Llama-3.2-1B", None, "ddp"), ("gemma-3-4b", None, "zero2"), ("Llama-3.2-1B", "zero1", "zero1")],
)
def test_the_quickest_strategy_that_fits_is_frozen_and_reaches_the_worker(
    ada, machine, monkeypatch, model, asked, frozen
):
    sized_as(monkeypatch, model)

    job_id = ada.validated_job(resources={"gpus": 2, "strategy": asked}, tuning={"type": "full"})

    assert ada.job(job_id)["preflight"]["strategy"] == frozen
    assert machine.take(job_id).assignment["task"]["spec"]["resources"]["strategy"] == frozen


@pytest.mark.parametrize(("model", "frozen"), [("Llama-3.2-1B", None), ("Qwen2.5-7B", "adamw_8bit")])
def test_the_8_bit_optimizer_reaches_the_worker_only_where_adamw_does_not_fit(ada, machine, monkeypatch, model, frozen):
    sized_as(monkeypatch, model)

    job_id = ada.validated_job(tuning={"type": "full"})

    report = ada.job(job_id)["preflight"]
    assert (report["optimizer"], "uses adamw_8bit" in messages(report)) == (frozen or "adamw", bool(frozen))
    assert machine.take(job_id).assignment["task"]["spec"]["training"].get("optimizer") == frozen


def test_a_job_with_nothing_to_learn_fails_before_it_is_queued(ada):
    job = ada.job(ada.validated_job(training={"max_tokens": 8}))

    assert (job["status"], job["error"]["code"]) == ("failed", "preflight_failed")
    assert job["preflight"]["left_out_rows"] == 24


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a b " * 2000, "tokens"),
        ([{"type": "image_url", "image_url": {"url": data_url(picture((9, 0, 0)))}}], "image"),
    ],
    ids=["past the context", "images for a text model"],
)
def test_a_model_that_can_use_no_row_says_why(ada, content, words):
    rows = [{"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "yes"}]}]
    datasets = [ada.upload(rows)]

    quick = ada.call("POST", "jobs/preflight", ada.spec(datasets=datasets))
    job = ada.job(ada.validated_job(datasets=datasets))

    assert (job["status"], job["error"]["code"]) == ("failed", "preflight_failed")
    assert words in messages(quick)
    assert words in messages(job["preflight"])


def test_rows_too_long_for_the_memory_are_left_out_unless_that_is_nearly_all(ada, monkeypatch):
    def rows(short, long):
        texts = [f"{number}" for number in range(short)] + [f"{number}" + "x" * 1500 for number in range(long)]
        return [ada.upload([{"prompt": text, "completion": "ok"} for text in texts])]

    # As if each token took a GiB of an H100's memory in passes of more than 700.
    real = JobMemory.least_bytes
    monkeypatch.setattr(JobMemory, "least_bytes", lambda self, n, ram: real(self, n, ram) + max(0, n - 700) * 2**30)

    quick = ada.call("POST", "jobs/preflight", ada.spec(datasets=rows(8, 2)))
    kept, refused = (ada.job(ada.validated_job(datasets=rows(*counts))) for counts in ((8, 2), (1, 9)))

    assert (kept["status"], kept["preflight"]["left_out_rows"], quick["left_out_rows"]) == ("queued", 2, 2)
    assert 640 <= kept["preflight"]["max_tokens"] < 800
    assert "which is what fits in memory" in messages(kept["preflight"])
    assert refused["status"] == "failed"
    assert "To make it fit" in refused["error"]["message"]
    assert "training.max_tokens" not in refused["error"]["message"]


def test_a_datasets_warnings_reach_the_preflight_and_the_events_once(ada):
    rows = [*ALPACA, ALPACA[0], {"instruction": "Greet", "input": "", "output": "Dear {{name}}"}]
    datasets = [ada.upload(rows)]

    job_id = ada.validated_job(datasets=datasets)

    logged = " ".join(str(event.data) for event in Event.objects.filter(job_id=job_id))
    quick = ada.call("POST", "jobs/preflight", ada.spec(datasets=datasets))
    for text in (messages(ada.job(job_id)["preflight"]), messages(quick), logged):
        assert (text.count("placeholder"), text.count("duplicate of")) == (1, 1)


def test_a_job_that_cannot_fit_names_the_gpus_that_would_do(ada, monkeypatch):
    sized_as(monkeypatch, "Llama-3.1-70B")

    job = ada.job(ada.validated_job())

    assert job["status"] == "failed"
    assert "H200" in job["error"]["message"]


def test_offloading_is_held_to_the_ram_that_the_workers_report(ada, monkeypatch):
    sized_as(monkeypatch, "gemma-3-4b")
    Worker.objects.update(ram_gib=32)

    job = ada.job(ada.validated_job(resources={"gpus": 2, "offload": True}, tuning={"type": "full"}))

    assert "the largest H100 machine has 32 GiB" in job["error"]["message"]


def test_time_is_estimated_once_a_job_has_run_on_that_gpu_type(ada, machine):
    first = ada.validated_job(training={"epochs": 1, "batch_size": 8})
    assert ada.job(first)["preflight"]["seconds"] is None
    run = machine.take(first)
    run.train(1, 3)
    run.commit("result", 3)
    run.finish("succeeded")

    def seconds(**settings):
        return ada.job(ada.validated_job(training={"max_steps": 10, "batch_size": 16}, **settings))["preflight"][
            "seconds"
        ]

    assert seconds() == pytest.approx(10 * 2 * 2)
    assert seconds(tuning={"type": "full"}) == pytest.approx(1.5 * seconds())
    assert seconds(resources={"gpu_type": "A100"}) is None


def test_the_quick_preflight_scales_a_sample_and_saves_nothing(ada):
    spec = ada.spec(datasets=[ada.upload(chat_rows(1000))], evaluation={"fraction": 0})

    quick = ada.call("POST", "jobs/preflight", spec)

    assert not Job.objects.exists()
    whole = ada.job(ada.validated_job(**spec))["preflight"]
    assert (quick["sampled"], whole["sampled"]) == (True, False)
    assert quick["steps"] == whole["steps"] == 250
    assert quick["chosen"] == whole["chosen"] == {"training.epochs": 2, "training.batch_size": 8}
    assert quick["tokens"] == pytest.approx(whole["tokens"], rel=0.01)


def test_the_quick_preflight_tokenises_again_only_for_a_change_to_the_tokens(ada, monkeypatch):
    written, write = [], previews.write_token_file
    monkeypatch.setattr(previews, "write_token_file", lambda *arguments: written.append(write(*arguments)))
    spec = ada.spec(evaluation={"fraction": 0})

    reports = [
        ada.call("POST", "jobs/preflight", spec | {"training": {"epochs": 1} | training})
        for training in ({"batch_size": 8}, {"batch_size": 2}, {"max_tokens": 8})
    ]

    assert [report["steps"] for report in reports] == [3, 12, 0]
    assert len(written) == 2


def test_the_quick_preflight_explains_a_method_that_the_data_does_not_suit(ada):
    spec = ada.spec(datasets=[ada.upload(answer_rows())], method="sft")

    assert "unusable for SFT" in ada.refusal("POST", "jobs/preflight", spec)["message"]


def test_a_job_keeps_the_rows_that_it_was_submitted_with(ada):
    dataset = ada.upload(ALPACA)
    job = ada.call("POST", "jobs", ada.spec(datasets=[dataset]))
    ada.call("PATCH", f"datasets/{dataset}", {"options": {"columns": {"text": "output"}}})
    assert ada.read(dataset)["format"] != "alpaca"

    validation.validate_job(job["id"])

    assert ada.job(job["id"])["data"] == job["data"]


def test_skipped_rows_are_counted_in_the_preflight(ada):
    dataset = ada.upload(jsonl(ALPACA) + b"[\n", skip_bad_rows="true")

    assert "1 bad row" in messages(ada.job(ada.validated_job(datasets=[dataset]))["preflight"])


def test_a_job_cancelled_during_its_preflight_is_not_queued(ada, monkeypatch):
    job_id = ada.call("POST", "jobs", ada.spec())["id"]
    monkeypatch.setattr(validation, "estimate_seconds", lambda job, report: states.cancel(job_id))

    validation.validate_job(job_id)

    assert ada.job(job_id)["status"] == "cancelled"
