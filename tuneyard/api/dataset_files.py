"""A dataset's file, as both APIs hand it out."""

from django.http import StreamingHttpResponse

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.storage.stores.base import read_chunks
from tuneyard.platform.web.streaming import download


def download_original(dataset: Dataset) -> StreamingHttpResponse:
    if dataset.size is None:
        raise ConflictError(dataset.failure or f"{dataset.name} has no file yet. Try again once it is ready.")
    chunks = read_chunks(open_store(dataset.storage.bucket), dataset.key("original"), 0, dataset.size)
    name = f"{dataset.name.removesuffix('.jsonl')}.jsonl" if hasattr(dataset, "distillation") else dataset.name
    return download(chunks, "application/octet-stream", name, dataset.size)
