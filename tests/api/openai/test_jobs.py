import openai
import pytest

from tests.support.fine_tuning import create_job, read_file, send_file, validated
from tests.support.rest import answer_rows, chat_rows
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.interactive import runs, weights

pytestmark = pytest.mark.usefixtures("machine")


def test_a_job_may_be_created_while_its_file_is_still_being_checked(sdk):
    job = create_job(sdk, training_file=send_file(sdk))
    assert validated(sdk, job).status == "validating_files"

    validate_dataset(job.training_file)

    assert validated(sdk, job).status == "queued"


@pytest.mark.parametrize("param", ["training_file", "validation_file"])
def test_a_file_that_turns_out_bad_fails_the_job_by_name_and_line(sdk, param):
    bad = send_file(sdk, [*chat_rows(2), {"messages": []}])
    job = create_job(sdk, **{param: bad})
    validate_dataset(bad)

    job = validated(sdk, job)

    assert (job.status, job.error.code, job.error.param) == ("failed", f"invalid_{param}", param)
    assert "Line 3" in job.error.message
    assert job.finished_at >= job.created_at


def test_a_kto_job_has_no_method_since_the_sdk_would_refuse_its_name(ada, sdk):
    rows = [{"prompt": "Help?", "completion": f"Reply {number}", "label": number % 2 == 0} for number in range(8)]

    job = sdk.fine_tuning.jobs.retrieve(ada.validated_job(method="kto", datasets=[ada.upload(rows)]))

    assert (job.status, job.method, job.hyperparameters.n_epochs) == ("queued", None, 3)


def test_jobs_from_the_other_doors_are_listed_too_but_for_interactive_runs(ada, sdk):
    unread = ada.call("POST", "jobs", ada.spec(datasets=[send_file(sdk)]))["id"]
    partly = ada.validated_job(training={"epochs": 1.5, "learning_rate": 1e-4})
    rewarded = ada.validated_job(datasets=[ada.upload(answer_rows())])
    runs.create(ada.membership, weights.base_model(ada.membership, "tiny"), key="", alias="s:train:0")

    jobs = list(sdk.fine_tuning.jobs.list(limit=2))

    assert [job.id for job in jobs] == [rewarded, partly, unread]
    assert [job.method and job.method.type for job in jobs] == ["reinforcement", "supervised", None]
    assert jobs[1].hyperparameters.model_dump() == {"n_epochs": 2, "batch_size": 4, "learning_rate_multiplier": 0.5}


def test_the_list_is_filtered_by_every_pair_of_metadata_through_its_pages(sdk):
    file_id = read_file(sdk)
    labels = [{"0": "a", "a.b__c": ""}, {"0": "a"}, None, {"0": "A", "x": "a"}, {"0": "a", "a.b__c": "1"}]
    jobs = [create_job(sdk, training_file=file_id, metadata=metadata) for metadata in labels]
    assert [job.metadata for job in jobs] == labels

    def places(**options):
        return [jobs.index(job) for job in sdk.fine_tuning.jobs.list(limit=1, **options)]

    assert places(metadata={"0": "a"}) == [4, 1, 0]
    assert places(metadata={"0": "a", "a.b__c": "1"}) == [4]
    assert places(metadata={"a.b__c": ""}) == [0]
    assert places(extra_query={"metadata": "null"}) == [2]
    assert places(metadata={}) == [4, 3, 2, 1, 0]


def test_a_job_is_paused_resumed_and_cancelled_and_an_end_is_final(ada, sdk, v1, machine):
    jobs, job_id = sdk.fine_tuning.jobs, validated(sdk, create_job(sdk)).id
    machine.take(job_id).train(1, 4)
    running = jobs.retrieve(job_id)
    assert (running.status, running.fine_tuned_model, running.result_files) == ("running", None, [])
    assert running.estimated_finish >= running.created_at + 12

    # The SDK's type lacks this status, and passes it on unless it is told to be strict.
    assert v1.call("POST", f"fine_tuning/jobs/{job_id}/pause")["status"] == ada.job(job_id)["status"] == "paused"
    assert [jobs.resume(job_id).status, jobs.cancel(job_id).status] == ["queued", "cancelled"]

    with pytest.raises(openai.BadRequestError, match="cancelled"):
        jobs.resume(job_id)
    actions = ada.team.audit_entries.filter(subject_id=job_id).order_by("pk").values_list("action", flat=True)
    assert list(actions) == ["job.submit", "job.pause", "job.resume", "job.cancel"]
