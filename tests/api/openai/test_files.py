from datetime import timedelta

import openai
import pytest
from django.utils import timezone

from tests.support.fine_tuning import create_job, prompt_rows, read_file, send_file, validated
from tests.support.rest import chat_rows, jsonl
from tests.support.server import Machine, add_region
from tuneyard.jobs.cleanup.periodic import clean_up
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.storage.storages import NewStorage, create_storage


def test_a_file_is_a_dataset_and_comes_back_byte_for_byte(ada, sdk):
    content = b"\xef\xbb\xbf" + jsonl(chat_rows()).replace(b"\n", b" \r\n")

    file = sdk.files.create(file=("tickets é.jsonl", content), purpose="fine-tune")

    assert (file.status, file.bytes, file.filename, file.expires_at) == (
        "uploaded",
        len(content),
        "tickets é.jsonl",
        None,
    )
    assert ada.read(file.id)["rows"] == 24
    assert sdk.files.wait_for_processing(file.id).status == "processed"
    assert sdk.files.content(file.id).content == content
    assert sdk.files.delete(file.id).deleted
    assert ada.call("GET", "datasets")["results"] == []
    with pytest.raises(openai.NotFoundError):
        sdk.files.delete(file.id)


def test_files_from_either_door_are_listed_in_pages_in_either_order(ada, sdk):
    ids = [send_file(sdk), ada.upload(), send_file(sdk)]

    assert [file.id for file in sdk.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in sdk.files.list(limit=1, order="asc", purpose="fine-tune")] == ids
    assert list(sdk.files.list(purpose="batch")) == []


def test_a_bad_row_is_named_and_can_be_skipped_through_extra_body(sdk):
    rows = [*chat_rows(2), {"messages": [{"role": "wizard", "content": "Hi"}]}]

    refused = sdk.files.retrieve(read_file(sdk, rows))
    skipping = sdk.files.retrieve(read_file(sdk, rows, extra_body={"skip_bad_rows": True}))

    assert (refused.status, skipping.status) == ("error", "processed")
    assert "Line 3" in refused.status_details


def test_read_options_travel_in_extra_body(ada, sdk):
    options = {"columns": {"prompt": "a", "completion": "b"}}

    file_id = read_file(sdk, [{"a": "Hi", "b": "Ho"}], extra_body={"options": options})

    assert (sdk.files.retrieve(file_id).status, Dataset.objects.get().options) == ("processed", options)


def test_a_file_for_reinforcement_is_not_faulted_for_having_no_replies(sdk):
    rows = [row | {"ground_truth": "a", "correct_answer": "b"} for row in prompt_rows()]

    assert sdk.files.retrieve(read_file(sdk, rows)).status == "processed"
    assert sdk.files.retrieve(read_file(sdk, prompt_rows(1) + chat_rows())).status == "error"


@pytest.mark.parametrize("content", [b"", b"\x00\xff" * 50, b"PK\x03\x04 not a workbook", b"[1, 2"])
def test_a_file_that_holds_no_rows_is_taken_and_then_explained(sdk, content):
    validate_dataset(file_id := sdk.files.create(file=content, purpose="fine-tune").id)

    file = sdk.files.retrieve(file_id)

    assert (file.status, bool(file.status_details)) == ("error", True)
    assert sdk.files.content(file_id).content == content


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"purpose": "vision"}, "purpose"),
        ({"expires_after": {"anchor": "created_at", "seconds": 5}}, "expires_after.seconds"),
        ({"extra_body": {"storge": "x"}}, "storge"),
        ({"extra_body": {"storage": "x"}}, "storage"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sdk, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.files.create(**{"file": b"{}", "purpose": "fine-tune"} | options)

    assert refusal.value.param == param
    assert not Dataset.objects.exists()


def test_a_file_expires_once_no_job_needs_it(sdk, machine):
    hour = {"expires_after": {"anchor": "created_at", "seconds": 3600}}
    idle, used, lasting = read_file(sdk, **hour), read_file(sdk, **hour), read_file(sdk)
    job, file = create_job(sdk, training_file=used), sdk.files.retrieve(idle)
    assert file.expires_at - file.created_at == pytest.approx(3600, abs=1)

    def left_after(minutes):
        clean_up(timezone.now() + timedelta(minutes=minutes))
        return {file.id for file in sdk.files.list()}

    assert left_after(30) == {idle, used, lasting}
    assert left_after(61) == {used, lasting}
    with pytest.raises(openai.BadRequestError, match=job.id):
        sdk.files.delete(used)
    sdk.fine_tuning.jobs.cancel(job.id)
    assert left_after(61) == {lasting}
    assert sdk.fine_tuning.jobs.retrieve(job.id).training_file == used


def test_a_file_goes_where_the_gpus_are_so_that_its_job_need_name_none(ada, sdk, tiny_model):
    add_region("far")
    create_storage(ada.team, NewStorage(name="second", region="far"))
    Machine(tiny_model.parent, "near", product="CPU")
    Machine(tiny_model.parent, "far", region="far")

    resources = ada.job(validated(sdk, create_job(sdk)).id)["spec"]["resources"]

    assert (resources["region"], resources["gpu_type"]) == ("far", "H100")
