"""Batches on the server of `support.server`, with a worker's part played here."""

import json

from django.core.files.uploadedfile import SimpleUploadedFile
from tokenizers import Tokenizer

from tests.support.rest import jsonl
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset
from tuneyard.spec.generation import REPLIES

CHAT = "/v1/chat/completions"


def request(id, question, model="tiny", **more):
    body = {"model": model, "messages": [{"role": "user", "content": question}]} | more
    return {"custom_id": id, "method": "POST", "url": CHAT, "body": body}


def batch_file(member, requests, name="requests.jsonl"):
    file = SimpleUploadedFile(name, requests if isinstance(requests, bytes) else jsonl(requests))
    return member.client.post("/v1/files", {"file": file, "purpose": "batch"}).json()["id"]


class Answering:
    """An attempt of a batch. `prompts` has the text of each, and `samples` how each is to be drawn."""

    def __init__(self, machine, work_id, model):
        self.run, self._tokenizer = machine.take(work_id), Tokenizer.from_file(str(model / "tokenizer.json"))
        lines = self.run.weights()[self.run.assignment["task"]["prompts"]].splitlines()
        self.samples = [json.loads(line)["sample"] for line in lines]
        self.prompts = [self._tokenizer.decode(sample["prompt"]) for sample in self.samples]

    def save(self, kind, texts):
        """`texts` has a list of replies by the prompt's index."""
        replies = [
            {"model": 0, "prompt": index, "sequences": list(map(self._drawn, some))} for index, some in texts.items()
        ]
        self.run.commit(kind, len(texts), contents={REPLIES: jsonl(replies)})

    def finish(self, answer):
        self.save("result", {index: answer(prompt) for index, prompt in enumerate(self.prompts)})
        self.run.finish("succeeded")

    def _drawn(self, text):
        return {"tokens": self._tokenizer.encode(text).ids, "logprobs": [], "stop_reason": "stop"}


def settle(work_id):
    """The server's tasks that follow a batch's end."""
    retention.tidy(work_id)
    for dataset in Dataset.objects.filter(made_by=work_id):
        validate_dataset(dataset.id)
    retention.tidy(work_id)
