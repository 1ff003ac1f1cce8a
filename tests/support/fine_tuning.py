"""Rows and graders as OpenAI's fine-tuning takes them, and the server's background steps for a job made that way."""

from tests.support.rest import chat_rows, jsonl
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.submit.validation import validate_job

GRADER = {
    "type": "string_check",
    "name": "names the team",
    "input": "{{sample.output_text}}",
    "reference": "{{item.team}}",
    "operation": "like",
}


def preference_rows(count=8):
    return [
        {
            "input": {"messages": row["messages"][:1]},
            "preferred_output": row["messages"][1:],
            "non_preferred_output": [{"role": "assistant", "content": "No idea."}],
        }
        for row in chat_rows(count)
    ]


def prompt_rows(count=8):
    return [{"messages": row["messages"][:1], "team": "billing"} for row in chat_rows(count)]


def send_file(sdk, rows=None, name="rows.jsonl", **options):
    return sdk.files.create(file=(name, jsonl(rows or chat_rows())), purpose="fine-tune", **options).id


def read_file(sdk, rows=None, **options):
    validate_dataset(file_id := send_file(sdk, rows, **options))
    return file_id


def create_job(sdk, rows=None, **settings):
    settings = {"model": "tiny"} | settings
    return sdk.fine_tuning.jobs.create(
        training_file=settings.pop("training_file", None) or read_file(sdk, rows), **settings
    )


def validated(sdk, job):
    validate_job(job.id)
    return sdk.fine_tuning.jobs.retrieve(job.id)


def method(kind, grader=None, **hyperparameters):
    return {"type": kind, kind: {"hyperparameters": hyperparameters} | ({"grader": grader} if grader else {})}
