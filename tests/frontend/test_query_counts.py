"""What a page asks of the database is the same however much is stored, and never counts or skips rows."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.crowds import copies

QUERIES = {
    "/jobs": 6,
    "/jobs?q=tiny&status=succeeded&user=ada": 8,
    "/jobs/{id}": 11,
    "/api/v1/jobs?status=succeeded": 7,
    "/api/v1/jobs/{id}/log": 6,
}
_SCAN = re.compile(r'COUNT\(.*FROM "jobs_(job|event)"|OFFSET|FROM "jobs_event"(?!.*LIMIT)')


@pytest.fixture
def counts(ada):
    browser = ada.browser()

    def count(job_id):
        found = {}
        for path in QUERIES:
            with CaptureQueriesContext(connection) as queries:
                assert browser.get(path.format(id=job_id)).status_code == 200
            assert [query["sql"] for query in queries if _SCAN.search(query["sql"])] == []
            found[path] = len(queries)
        return found

    return count


def test_neither_more_jobs_nor_more_events_make_more_queries(ada, machine, counts):
    short, long = machine.complete(ada.validated_job()), ada.validated_job()
    few = counts(short)
    run = machine.take(long)
    run.train(1, 300)
    run.report(*({"type": "log", "message": "line"} for _ in range(300)))
    run.commit("result", 300)
    run.finish("succeeded")
    copies(short, 60)

    assert few == counts(long) == QUERIES
