"""The rows behind a verdict, as the job page shows them: a page at a time, and for labels as a confusion matrix."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.http import QueryDict
from django.urls import reverse

from tuneyard.frontend.row_table import Filter, RowTable
from tuneyard.jobs.history import predictions
from tuneyard.jobs.models import Job
from tuneyard.spec.verdict import SIDE_NAMES, PredictedReply, Prediction, TaskScore

_MOST_LABELS_IN_A_MATRIX = 20
_MOST_MISTAKES = 15


@dataclass
class PredictionsView:
    job: Job
    task: TaskScore
    asked: QueryDict

    @cached_property
    def table(self) -> RowTable:
        task, id = self.task, self.job.id
        # A score below 1 is wrong only where 1 is the most.
        has_wrong = task.is_right_or_wrong or task.kind == "json"
        filters: dict[str, Filter] = {
            name: Filter(name.capitalize(), condition, f"show={name}")
            for name, condition in predictions.FILTERS.items()
            if has_wrong or name != "wrong"
        }
        urls = reverse("job-predictions", args=[id]), f"/api/v1/jobs/{id}/predictions/csv"
        rows = self.job.predictions.all()
        return RowTable(rows, _read, filters, task.metric, task.is_right_or_wrong, *urls, f"jobs/{id}", self.asked)

    @cached_property
    def _confusion(self) -> Counter[tuple[str, str | None]]:
        return predictions.confusion(self.job) if self.task.kind == "labels" else Counter()

    @cached_property
    def matrix(self) -> list[tuple[str, list[int]]]:
        """Each label with how often each was given for it, and last how often none was. Empty with too many labels."""
        labels = sorted({label for pair in self._confusion for label in pair if label is not None})
        if len(labels) > _MOST_LABELS_IN_A_MATRIX:
            return []
        return [(expected, [self._confusion[expected, given] for given in (*labels, None)]) for expected in labels]

    @property
    def mistakes(self) -> list[tuple[tuple[str, str | None], int]]:
        return [item for item in self._confusion.most_common() if item[0][0] != item[0][1]][:_MOST_MISTAKES]


def _read(data: Any) -> tuple[Prediction, list[tuple[str, PredictedReply]]]:
    row = Prediction.model_validate(data)
    return row, [(SIDE_NAMES[side], reply) for side, reply in row.replies.items()]
