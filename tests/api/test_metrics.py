from django.test import Client
from prometheus_client.parser import text_string_to_metric_families


def scrape(token="scraper"):
    return Client().get("/metrics", headers={"Authorization": f"Bearer {token}"})


def values():
    families = text_string_to_metric_families(scrape().text)
    return {(item.name, *sorted(item.labels.values())): item.value for family in families for item in family.samples}


def test_metrics_are_off_until_they_have_a_token(db, settings):
    assert scrape("").status_code == 404

    settings.METRICS_TOKEN = "scraper"

    assert [scrape(token).status_code for token in ("", "scrape", "scraper")] == [401, 401, 200]


def test_metrics_count_the_queue_the_fleet_and_requests_and_name_nobody(ada, machine, settings):
    settings.METRICS_TOKEN = "scraper"
    settings.HEARTBEAT_SECONDS = 600
    datasets = [ada.upload()]
    machine.complete(ada.validated_job(datasets=datasets))
    machine.take(running := ada.validated_job(datasets=datasets, name="private plans"))
    ada.validated_job(datasets=datasets)
    requests = "tuneyard_http_requests_total", "/api/v1/jobs/<str:id>", "200", "GET"
    before = values().get(requests, 0)

    ada.job(running)

    found = values()
    expected = {
        requests: before + 1,
        ("tuneyard_work", "job", "queued"): 1,
        ("tuneyard_work", "job", "running"): 1,
        ("tuneyard_work", "export", "queued"): 0,
        ("tuneyard_queued_jobs", "H100", "local"): 1,
        ("tuneyard_live_attempts", "train"): 1,
        ("tuneyard_ended_attempts", "succeeded", "train"): 1,
        ("tuneyard_workers", "local", "online"): 1,
        ("tuneyard_devices", "H100", "busy", "local"): 1,
        ("tuneyard_devices", "H100", "free", "local"): 1,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["tuneyard_oldest_queued_job_seconds", "H100", "local"] > 0
    assert found["tuneyard_http_request_seconds_sum", "/api/v1/jobs/<str:id>", "GET"] > 0
    assert not [text for text in (running, "private plans", ada.team.id, ada.team.name) if text in scrape().text]
