import openai
import pytest

from tests.support.fine_tuning import GRADER, create_job, method, preference_rows, prompt_rows, read_file, validated
from tests.support.rest import chat_rows
from tuneyard.jobs.models import Job
from tuneyard.jobs.submit.trackers import environment

pytestmark = pytest.mark.usefixtures("machine")

WANDB = {"project": "tickets", "name": "first", "entity": "acme", "tags": ["a", "b"]}


def test_a_supervised_job_gets_what_was_asked_and_reports_it(ada, sdk):
    asked = {"n_epochs": 2, "batch_size": 6, "learning_rate_multiplier": 0.3}
    validation_file = read_file(sdk, chat_rows(40)[24:])

    job = create_job(sdk, method=method("supervised", **asked), validation_file=validation_file, seed=7, suffix="v_2")

    assert job.hyperparameters.model_dump() == job.method.supervised.hyperparameters.model_dump() == asked
    assert (job.status, job.seed, job.validation_file) == ("validating_files", 7, validation_file)
    native = ada.job(validated(sdk, job).id)
    training = native["spec"]["training"]
    assert [training[name] for name in ("epochs", "batch_size", "learning_rate", "seed")] == [2, 6, 6e-5, 7]
    assert (native["name"], native["total_steps"], native["preflight"]["evaluation_rows"]) == ("v_2", 8, 16)


def test_auto_is_reported_until_the_file_is_read_and_then_its_value_and_every_row_is_trained_on(ada, sdk):
    job = create_job(sdk, chat_rows(100), hyperparameters={"n_epochs": "auto"}, metadata=None, seed=None)
    assert job.hyperparameters.model_dump() == {"n_epochs": "auto", "batch_size": "auto", "learning_rate_multiplier": 5}

    job = validated(sdk, job)

    assert job.hyperparameters.model_dump() == {"n_epochs": 2, "batch_size": 4, "learning_rate_multiplier": 5}
    assert (ada.job(job.id)["preflight"]["train_rows"], ada.job(job.id)["total_steps"]) == (100, 50)


def test_a_validation_file_of_one_prompt_is_not_split(ada, sdk):
    job = validated(sdk, create_job(sdk, validation_file=read_file(sdk, chat_rows(30)[-1:] * 3)))

    assert (job.status, ada.job(job.id)["spec"]["evaluation"]["steps"]) == ("queued", None)


def test_one_file_may_serve_for_both_with_a_warning(sdk):
    file_id = read_file(sdk)

    job = validated(sdk, create_job(sdk, training_file=file_id, validation_file=file_id))

    assert job.status == "queued"
    assert "warn" in {event.level for event in sdk.fine_tuning.jobs.list_events(job.id)}


def test_dpo_takes_beta(ada, sdk):
    job = validated(
        sdk, create_job(sdk, preference_rows(), method=method("dpo", beta=0.4), hyperparameters={"n_epochs": 2})
    )

    assert (job.status, job.method.dpo.hyperparameters.beta, job.hyperparameters.n_epochs) == ("queued", 0.4, 2)
    assert ada.job(job.id)["spec"]["dpo"] == {"beta": 0.4}


def test_reinforcement_makes_its_grader_the_reward_and_gives_it_back(ada, sdk):
    asked = method("reinforcement", GRADER, compute_multiplier=0.5, eval_interval=3, reasoning_effort="default")

    job = create_job(sdk, prompt_rows(), method=asked, validation_file=read_file(sdk, prompt_rows(12)[8:]))

    job, spec = validated(sdk, job), ada.job(job.id)["spec"]
    reported = job.method.reinforcement
    assert (job.status, reported.grader.model_dump()) == ("queued", GRADER)
    assert (reported.hyperparameters.compute_multiplier, reported.hyperparameters.eval_interval) == (0.5, 3)
    assert (spec["grpo"]["group_size"], spec["evaluation"]["steps"]) == (4, 3)
    assert [reward["name"] for reward in spec["grpo"]["rewards"]] == [GRADER["name"]]


def test_reinforcement_options_that_have_no_effect_are_each_warned_of(sdk):
    asked = method("reinforcement", GRADER, eval_samples=3, reasoning_effort="medium")
    asked["reinforcement"]["response_format"] = {"type": "json_object"}

    job = create_job(sdk, prompt_rows(), method=asked)

    warned = [event.message.split()[0] for event in sdk.fine_tuning.jobs.list_events(job.id) if event.level == "warn"]
    assert warned == ["response_format", "reasoning_effort", "eval_samples"]


def test_our_own_settings_travel_in_extra_body(ada, sdk):
    own = {"tuning": {"type": "full"}, "training": {"max_steps": 7}, "resources": {"gpus": 2}}

    job = validated(sdk, create_job(sdk, hyperparameters={"learning_rate_multiplier": 2}, extra_body=own))

    spec = ada.job(job.id)["spec"]
    assert (spec["tuning"]["type"], spec["resources"]["gpus"], spec["training"]["learning_rate"]) == ("full", 2, 4e-5)
    assert job.hyperparameters.model_dump() == {"n_epochs": 3, "batch_size": 8, "learning_rate_multiplier": 2}


def test_the_wandb_integration_becomes_the_jobs_tracking_and_its_key_is_never_given_back(ada, sdk):
    key = {"tracking": {"wandb": {"api_key": "wandb-secret"}}}

    job = create_job(sdk, integrations=[{"type": "wandb", "wandb": WANDB}], extra_body=key)

    assert job.integrations[0].wandb.model_dump() == ada.job(job.id)["spec"]["tracking"]["wandb"] == WANDB
    assert environment(Job.objects.get()) == {"WANDB_API_KEY": "wandb-secret"}
    assert "wandb-secret" not in str(Job.objects.values().get())


def test_a_tuned_model_is_trained_further(ada, sdk, machine):
    first = machine.complete(ada.validated_job(tuning={"rank": 4}))
    name = sdk.fine_tuning.jobs.retrieve(first).fine_tuned_model

    job = create_job(sdk, model=name)

    spec = ada.job(job.id)["spec"]
    assert (job.model, spec["model"], spec["start_from"], spec["tuning"]["rank"]) == (name, "tiny", first, 4)


def test_what_cannot_be_honoured_is_refused_under_the_name_that_the_request_gave_it(sdk):
    file_id, rft = read_file(sdk), "method.reinforcement"
    cases = [
        ({"model": "gpt-4o-mini-2024-07-18"}, "model", "is not a template"),
        ({"model": "ft:gpt-4o:acme::abc"}, "model", "no job or checkpoint"),
        ({"training_file": "file-abc"}, "training_file", "file-abc"),
        ({"validation_file": "file-abc"}, "validation_file", "file-abc"),
        ({"seed": -1}, "seed", "seed (which sets training.seed)"),
        ({"suffix": "x" * 65}, "suffix", "64"),
        ({"metadata": {"a": "\0"}}, "metadata.a", "characters"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata", "16"),
        ({"hyperparameters": {"n_epochs": 0}}, "hyperparameters.n_epochs", "or 'auto'"),
        ({"hyperparameters": {"batch_size": 10**6}}, "hyperparameters.batch_size", "65536"),
        ({"method": method("supervised", beta=1)}, "method.supervised.hyperparameters.beta", "Unknown"),
        ({"method": {"type": "supervised", "dpo": {}}}, "method.dpo", "no effect"),
        ({"method": {"type": "reinforcement"}}, f"{rft}.grader", "needs a grader"),
        ({"method": method("reinforcement", {"type": "human"})}, f"{rft}.grader", "human"),
        ({"integrations": [{"type": "mlflow", "wandb": WANDB}]}, "integrations.0.type", "wandb"),
        ({"integrations": [{"type": "wandb", "wandb": {"project": "a/b"}}]}, "integrations.0.wandb.project", "allowed"),
        ({"integrations": [{"type": "wandb", "wandb": WANDB}]}, "tracking.wandb.api_key", "account page"),
        ({"extra_body": {"tunning": {}}}, "tunning", "Did you mean 'tuning'"),
        ({"extra_body": {"tuning": {"rnak": 4}}}, "tuning.rnak", "Did you mean 'rank'"),
        ({"extra_body": {"dpo": {"beta": 1}}}, "dpo", "method.type"),
        ({"extra_body": {"training": {"seed": 1}}, "seed": 2}, "seed", "training.seed"),
        (
            {"extra_body": {"training": {"max_steps": 1}}, "hyperparameters": {"n_epochs": 2}},
            "hyperparameters.n_epochs",
            "max_steps",
        ),
    ]

    for settings, param, said in cases:
        with pytest.raises(openai.BadRequestError) as refusal:
            create_job(sdk, **{"training_file": file_id} | settings)
        assert (refusal.value.param, said in refusal.value.body["message"]) == (param, True), refusal.value
    assert not Job.objects.exists()
