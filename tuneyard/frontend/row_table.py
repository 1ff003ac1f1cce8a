"""Rows with each model's reply, a page at a time and with filters. For a job's verdict and an evaluation alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from django.core.paginator import Page, Paginator
from django.db.models import Count, Q, QuerySet
from django.http import QueryDict

from tuneyard.jobs.models import Prediction
from tuneyard.spec.verdict import PredictedReply

_PAGE_ROWS = 10


class Filter(NamedTuple):
    label: str
    condition: Q
    query: str
    """For the API, which gives the same rows as a CSV."""


@dataclass
class RowTable:
    stored: QuerySet[Prediction]
    read: Callable[[Any], tuple[Any, Iterable[tuple[str, PredictedReply]]]]
    """From a row's stored data, the row and each model's name with its reply."""
    filters: dict[str, Filter]
    metric: str
    is_right_or_wrong: bool
    url: str
    csv_url: str
    owner: str
    """Where the API has the rows' images, such as `jobs/ID`."""
    asked: QueryDict

    @property
    def show(self) -> str:
        return name if (name := self.asked.get("show", "")) in self.filters else "all"

    @property
    def query(self) -> str:
        return self.filters[self.show].query

    @property
    def buttons(self) -> list[tuple[str, str, int]]:
        counts = self.stored.aggregate(
            **{name: Count("pk", filter=one.condition) for name, one in self.filters.items()}
        )
        return [(name, one.label, counts[name]) for name, one in self.filters.items()]

    @cached_property
    def page(self) -> Page[Any]:
        shown = self.stored.filter(self.filters[self.show].condition)
        return Paginator(shown, _PAGE_ROWS).get_page(self.asked.get("page"))

    @property
    def rows(self) -> list[tuple[Any, Iterable[tuple[str, PredictedReply]]]]:
        return [self.read(row.data) for row in self.page]
