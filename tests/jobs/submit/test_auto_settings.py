import json

import pytest

from tuneyard.jobs.submit.auto_settings import batch_size_for, epochs_for
from tuneyard.jobs.submit.model_templates import model_defaults
from tuneyard.spec.job import JobSpec


def spec_with(method="sft", **training):
    return JobSpec(model="any", datasets=["any"], training=training).resolved(method)


@pytest.mark.parametrize(
    ("rows", "labels", "free_text", "grpo"),
    [(1, 20, 4, 12), (100, 16, 2, 4), (900, 5, 2, 2), (10_000, 2, 1, 1), (1_000_000, 1, 1, 1)],
)
def test_small_data_gets_more_epochs(rows, labels, free_text, grpo):
    assert epochs_for(rows, spec_with(), is_a_task=True) == labels
    assert epochs_for(rows, spec_with(), is_a_task=False) == free_text
    assert epochs_for(rows, spec_with("grpo"), is_a_task=False) == grpo


def test_small_data_gets_a_smaller_batch_that_the_gpus_share_equally():
    sizes = (5, 500, 10_000)

    assert [batch_size_for(rows, spec_with(epochs=3, batch_size=16), gpus=1) for rows in sizes] == [4, 7, 16]
    assert [batch_size_for(rows, spec_with(epochs=3, batch_size=48), gpus=3) for rows in sizes] == [6, 9, 48]
    assert [batch_size_for(rows, spec_with("grpo", batch_size=8), gpus=1) for rows in sizes] == [8, 8, 8]


@pytest.mark.parametrize(
    ("parameters", "adapter", "full"), [(1e6, 1e-3, 1e-4), (3.6e8, 6e-4, 6e-5), (7e10, 2e-4, 2e-5), (0, 2e-4, 2e-5)]
)
def test_a_small_model_gets_a_higher_learning_rate(parameters, adapter, full):
    rates = [model_defaults("acme/any", parameters, "sft", is_adapter=kind)["training"] for kind in (True, False)]

    assert rates == [{"learning_rate": adapter}, {"learning_rate": full}]


REPLIES = {
    "labels": (lambda number: ["late", "lost", "broken"][number % 3], 16),
    "json": (lambda number: json.dumps({"parcel": number}), 16),
    "maths": (lambda number: f"Add one.\n#### {number + 1}", 16),
    "free text": (lambda number: f"Parcel {number} is on its way to you now", 2),
}


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("reply", "epochs"), REPLIES.values(), ids=REPLIES)
def test_a_job_runs_with_what_its_quick_preflight_chose(ada, reply, epochs):
    rows = [{"prompt": f"Parcel {number}", "completion": reply(number)} for number in range(100)]
    spec = ada.spec(datasets=[ada.upload(rows)])

    quick, job = ada.call("POST", "jobs/preflight", spec), ada.job(ada.validated_job(**spec))

    assert job["spec"]["training"]["epochs"] == quick["chosen"]["training.epochs"] == epochs
    assert (job["preflight"]["chosen"], job["total_steps"]) == (quick["chosen"], quick["steps"])


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("training", "chosen"),
    [
        ({"epochs": 1}, ["training.batch_size"]),
        ({"batch_size": 8}, ["training.epochs"]),
        ({"max_steps": 5}, []),
        ({"max_steps": None}, ["training.epochs", "training.batch_size"]),
    ],
)
def test_what_the_user_set_stands_even_where_it_is_the_usual_value(ada, training, chosen):
    job = ada.job(ada.validated_job(training=training))

    assert set(job["preflight"]["chosen"]) == set(chosen)
    assert training.items() <= job["spec"]["training"].items()


@pytest.mark.usefixtures("machine")
def test_many_labels_are_a_task_here_as_they_are_for_the_verdict(ada):
    rows = [{"prompt": f"Parcel {number}", "completion": f"kind_{number % 400}"} for number in range(1200)]

    job = ada.job(ada.validated_job(datasets=[ada.upload(rows)]))

    assert job["spec"]["training"]["epochs"] == epochs_for(1200, spec_with(), is_a_task=True) != 1
