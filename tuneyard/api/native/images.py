"""The images of rows, which name them by their hashes."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from django.http import HttpResponse
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.native.base import TeamView
from tuneyard.api.native.datasets import DatasetView
from tuneyard.api.native.evaluations import EvaluationView
from tuneyard.api.native.jobs import JobView
from tuneyard.api.native.openapi import IMAGE, route
from tuneyard.common.schema import Message
from tuneyard.data.images.decoding import thumbnail
from tuneyard.data.images.embedded import kind_of
from tuneyard.jobs.datasets.images import read_image
from tuneyard.jobs.models import Dataset, Reading
from tuneyard.platform.web.streaming import DeferredResponse, in_thread

# A page asks for dozens at once, of up to 32 MiB each. Beyond a few, they queue without a request's thread.
_on_request_threads = threading.Semaphore(2)
_threads = ThreadPoolExecutor(4, "image")


class ImageQuery(Message):
    size: int | None = Field(None, ge=16, le=2048)
    """Gives an upright JPEG with no side longer than this. Default: the file as it came."""


class ImageView(TeamView):
    def image(self, readings: Iterable[Reading]) -> HttpResponse:
        respond = partial(_image, list(readings), self.kwargs["image"], self.query(ImageQuery).size)
        if not _on_request_threads.acquire(blocking=False):
            return DeferredResponse(lambda: in_thread(respond, _threads), self.handle_exception)
        try:
            return respond()
        finally:
            _on_request_threads.release()


def _image(readings: list[Reading], image: str, size: int | None) -> HttpResponse:
    data = read_image(readings, image)
    data = thumbnail(data, size) if size else data
    # The type is that of the bytes, and never one that a browser would run.
    media_type = f"image/{kind}" if (kind := kind_of(data)) else "application/octet-stream"
    return HttpResponse(data, media_type, headers={"Cache-Control": "private, max-age=600"})


class OfDataset(ImageView, DatasetView):
    @route("get_dataset_image", IMAGE, query=ImageQuery)
    def get(self, request: Request, id: str, image: str) -> HttpResponse:
        """An image of the dataset's rows, by its hash."""
        return self.image(_readings_of(self.dataset))


class OfJob(ImageView, JobView):
    @route("get_job_image", IMAGE, query=ImageQuery)
    def get(self, request: Request, id: str, image: str) -> HttpResponse:
        """An image of a prediction or a rollout, by its hash. It is deleted with its dataset."""
        inputs = self.job.inputs.select_related("reading__dataset__storage__bucket")
        return self.image(item.reading for item in inputs if item.reading)


class OfEvaluation(ImageView, EvaluationView):
    @route("get_evaluation_image", IMAGE, query=ImageQuery)
    def get(self, request: Request, id: str, image: str) -> HttpResponse:
        """An image of an evaluated row, by its hash. It is deleted with its dataset."""
        return self.image(_readings_of(self.evaluation.dataset))


def _readings_of(dataset: Dataset | None) -> Iterable[Reading]:
    return dataset.readings.order_by("-created_at") if dataset else []
