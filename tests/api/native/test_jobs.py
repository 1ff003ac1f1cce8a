from django.utils import timezone

from tests.support.crowds import copies
from tests.support.hosts import Loop
from tuneyard.jobs.scheduling.passes import schedule


def test_the_list_has_every_queue_place_from_the_same_few_queries(ada, machine, django_assert_num_queries):
    machine.take(ada.validated_job(resources={"gpus": 2}))
    first = ada.validated_job()
    jobs = [first, *(job.id for job in copies(first, 4))]
    runs = [Loop(ada).id for _ in range(3)]
    schedule(timezone.now())

    # The key, the jobs, their inputs, the inputs' readings, the runs' hosts and the queue.
    with django_assert_num_queries(6):
        listed = ada.call("GET", "jobs?status=queued")["results"]

    places = {job["id"]: job["queue_place"] for job in listed}
    assert places == {id: ada.job(id)["queue_place"] for id in jobs + runs}
    assert sorted(places[id] for id in [*jobs, runs[0]]) == [1, 2, 3, 4, 5, 6]
    assert len({places[id] for id in runs}) == 1
