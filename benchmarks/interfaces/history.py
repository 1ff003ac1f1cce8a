"""Reading what has been done: a job with its metrics, log, predictions and result, and an evaluation's rows."""

import json

from benchmarks.interfaces.feature import reading
from benchmarks.interfaces.site import Site


def _listed(site: Site, path: str) -> bytes:
    return json.dumps(site.rest.listing(path)).encode()


def _download_on_page(site: Site, _: object) -> None:
    site.page.goto(f"/jobs/{site.job}")
    with site.page.expect_download() as download:
        site.page.get_by_role("link", name="Download adapter").click()
    download.value.path()


FEATURES = {
    "jobs": reading(
        lambda site: site.job.encode() + _listed(site, "jobs"),
        page=lambda site, _: site.see("/jobs", f"a[href$='{site.job}']"),
        rest=lambda site, _: site.rest.listing("jobs"),
        client=lambda site, _: list(site.client.jobs()),
        command=lambda site, _: site.command("jobs", "list"),
        openai=lambda site, _: list(site.openai.fine_tuning.jobs.list()),
    ),
    "job": reading(
        lambda site: site.rest.content(f"jobs/{site.job}"),
        page=lambda site, _: site.see(f"/jobs/{site.job}", "#status"),
        rest=lambda site, _: site.rest.call("GET", f"jobs/{site.job}"),
        client=lambda site, _: site.client.job(site.job),
        command=lambda site, _: site.command("jobs", "show", site.job),
        openai=lambda site, _: site.openai.fine_tuning.jobs.retrieve(site.job),
    ),
    "metrics": reading(
        lambda site: _listed(site, f"jobs/{site.job}/metrics"),
        page=lambda site, _: site.see(f"/jobs/{site.job}", "#chart-loss path.line"),
        rest=lambda site, _: site.rest.listing(f"jobs/{site.job}/metrics"),
        client=lambda site, _: site.client.metrics(site.job),
        command=lambda site, _: site.command("jobs", "tensorboard", site.job, site.new_path()),
    ),
    "events": reading(
        lambda site: _listed(site, f"jobs/{site.job}/events"),
        rest=lambda site, _: site.rest.listing(f"jobs/{site.job}/events"),
        client=lambda site, _: list(site.client.events(site.job, follow=False)),
        command=lambda site, _: site.command("jobs", "logs", site.job),
        openai=lambda site, _: list(site.openai.fine_tuning.jobs.list_events(site.job, limit=100)),
    ),
    "predictions": reading(
        lambda site: _listed(site, f"jobs/{site.job}/predictions"),
        rest=lambda site, _: site.rest.listing(f"jobs/{site.job}/predictions"),
        client=lambda site, _: site.client.predictions(site.job),
        command=lambda site, _: site.command("jobs", "predictions", site.job),
    ),
    "result": reading(
        lambda site: site.rest.content(f"jobs/{site.job}/download"),
        page=_download_on_page,
        rest=lambda site, _: site.rest.content(f"jobs/{site.job}/download"),
        client=lambda site, _: site.client.download(site.job, site.new_path()),
        command=lambda site, _: site.command("jobs", "download", site.job, site.new_path()),
    ),
    "scored-rows": reading(
        lambda site: _listed(site, f"evaluations/{site.evaluation}/rows"),
        page=lambda site, _: site.see(f"/evaluations/{site.evaluation}", ".samples dl"),
        rest=lambda site, _: site.rest.listing(f"evaluations/{site.evaluation}/rows"),
        client=lambda site, _: list(site.client.evaluation_rows(site.evaluation)),
        command=lambda site, _: site.command("evaluations", "rows", site.evaluation),
    ),
}
