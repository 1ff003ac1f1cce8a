import pytest

from tuneyard.jobs.models import Job
from tuneyard.platform.models import Secret
from tuneyard.spec.tracking import NO_MLFLOW_KEY

each_tracker = pytest.mark.parametrize(
    ("tracker", "variable"), [("wandb", "WANDB_API_KEY"), ("swanlab", "SWANLAB_API_KEY")]
)


@each_tracker
def test_a_jobs_own_key_reaches_the_worker_and_nobody_else(ada, machine, tracker, variable):
    ada.user.save_secret(Secret.Kind(tracker), "saved-key")
    job_id = ada.validated_job(tracking={tracker: {"api_key": "key-of-this-job"}})
    assert "key-of-this-job" not in str(Job.objects.values()) + str(ada.job(job_id))

    run = machine.take(job_id)

    assert run.assignment["secrets"] == {variable: "key-of-this-job"}
    assert "key-of-this-job" not in str(run.assignment["task"])
    run.finish("failed")
    assert Job.objects.get().encrypted_tracker_keys == {}


@each_tracker
def test_a_saved_key_is_needed_and_is_sent_only_for_its_own_tracker(ada, machine, tracker, variable):
    refusal = ada.refusal("POST", "jobs", ada.spec(tracking={tracker: {}}))
    assert "account page" in refusal["fields"][f"tracking.{tracker}.api_key"]

    for kind in Secret.Kind:
        ada.user.save_secret(kind, f"saved-{kind}")

    assert machine.take(ada.validated_job(tracking={tracker: {}})).assignment["secrets"] == {
        variable: f"saved-{tracker}"
    }
    assert machine.take(ada.validated_job()).assignment["secrets"] == {}


def test_a_saved_mlflow_key_goes_only_to_the_server_that_it_was_saved_for(ada, machine):
    """Nothing is sent."""
    browser, ours = ada.browser(), "https://mlflow.invalid"
    assert "Give both" in browser.post("/account/secrets/mlflow", {"value": "ada:a password"}).text
    browser.post("/account/secrets/mlflow", {"url": f"{ours}/", "value": "ada:a password"})

    def key_for(**settings):
        run = machine.take(ada.validated_job(tracking={"mlflow": settings}))
        run.finish("failed")
        return run.assignment["secrets"]["MLFLOW_KEY"]

    assert key_for(url=f"{ours}/#/experiments/1") == "ada:a password"
    assert key_for(url=f"{ours}.invalid") == NO_MLFLOW_KEY
    assert key_for(url=ours, api_key="own") == "own"


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:1", "https://me:hush@mlflow.invalid", "mlflow.invalid", "file:///runs"]
)
def test_an_mlflow_server_must_be_at_an_allowed_address_with_no_secret_in_it(ada, machine, url):
    assert "tracking.mlflow.url" in ada.refusal("POST", "jobs", ada.spec(tracking={"mlflow": {"url": url}}))["fields"]


def test_keys_that_a_new_secret_key_cannot_read_are_left_out(ada, machine, settings):
    ada.user.save_secret(Secret.Kind.SWANLAB, "saved-key")
    ada.user.save_secret(Secret.Kind.HUB, "not-needed-for-this-model")
    job_id = ada.validated_job(tracking={"wandb": {"api_key": "own-key"}, "swanlab": {}})
    settings.SECRET_KEY = "another-secret-key"

    assert machine.take(job_id).assignment["secrets"] == {}
    assert ada.job(job_id)["status"] == "running"
