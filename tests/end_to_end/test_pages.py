"""The pages in Chromium, on the showroom's data. What needs training or a server task is in test_browser."""

import re
import subprocess
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tests.support.platforms import TUNEYARD
from tests.support.processes import clean_environment, find_program
from tests.support.routes import all_routes
from tuneyard.frontend.urls import urlpatterns

pytestmark = pytest.mark.slow

browser, showroom = pages.browser, pages.showroom

# By who looks. Between braces is a key of the showroom's ids.
VISITS = {
    "ada": [
        *("/jobs", "/jobs/new?clone={running}", "/jobs/compare?job={succeeded}&job={worse}"),
        *("/jobs/{running}", "/jobs/{worse}", "/jobs/{unchanged}", "/jobs/{failed}"),
        *("/datasets", "/datasets/{dpo_dataset}", "/datasets/{invalid_dataset}", "/models", "/storages", "/fleet"),
        *("/datasets/{grpo_dataset}/teacher", "/datasets/{taught_dataset}", "/datasets/{failed_taught_dataset}"),
        *("/datasets/{unwritten_dataset}", "/datasets/{batch_file}", "/batches"),
        *("/evaluations", "/evaluations/{evaluation}", "/evaluations/new?job={succeeded}"),
        *("/endpoints", "/endpoints/{endpoint}"),
        *("/usage", "/usage/teams", "/usage/teams/{empty_team}", "/team", "/team/audit?action=job", "/account"),
        *("/team/webhooks", "/team/webhooks/{webhook}", "/jobs/nothing", "/sweeps", "/sweeps/{sweep}"),
    ],
    "vera": ["/jobs/new", "/jobs/{queued}", "/evaluations/{validating_evaluation}"],
    "bo": ["/jobs", "/models"],
    None: ["/sign-in", "/invitations/{invitation}"],
}
# So that axe sees every part, and none of them is replaced under it.
HOLD_STILL = """() => {
    document.addEventListener("htmx:beforeSwap", (event) => event.preventDefault());
    for (const details of document.querySelectorAll("details:not([name])")) details.open = true;
}"""


@pytest.fixture
def page(browser, showroom):
    where = {"timezone_id": "Asia/Kathmandu", "locale": "en-GB"}
    with pages.visit(browser, showroom, "ada", refused="/api/v1/storages", **where) as page:
        yield page


@pytest.mark.parametrize("username", VISITS)
def test_no_page_has_an_axe_finding_a_console_error_or_a_sideways_overflow(browser, showroom, username):
    flaws = []
    with pages.visit(browser, showroom, username) as page:
        for path in VISITS[username]:
            response = page.goto(path.format(**showroom.ids))
            assert response.status == {"/jobs/nothing": 404, "/jobs/new": 403}.get(path, 200)
            if "clone" in path:
                expect(page.locator("#check")).to_contain_text("Training rows")
            if path.startswith(("/jobs/{running}", "/jobs/compare")):
                expect(page.locator("[id^=chart-] .line").first).to_be_attached()
            page.evaluate(HOLD_STILL)
            flaws += pages.flaws(page)

    assert not flaws, "\n".join(flaws)


def test_every_page_is_visited(page, showroom):
    ids = showroom.ids
    samples = {"jobs": ids["succeeded"], "datasets": ids["sft_dataset"], "exports": ids["export"], "teams": ids["team"]}
    samples["evaluations"] = ids["evaluation"]
    names = {"exports": "adapter.safetensors", "examples": "arithmetic.jsonl", "endpoints": ids["endpoint"]}
    visited = {re.sub(r"{\w+}", "{}", path.partition("?")[0]) for paths in VISITS.values() for path in paths}
    for route in all_routes(urlpatterns):
        if re.sub(r"{\w+}", "{}", route.text) not in visited:
            values = dict.fromkeys(route.parameters, samples.get(route.noun, 1)) | {"name": names.get(route.noun)}
            response = page.request.get(route.path_with(values), max_redirects=0)
            # An error page counts too: it means that `samples` lacks what this route needs.
            assert not response.body().startswith(b"<!doctype"), f"Add {route.text} to VISITS"


def test_the_list_keeps_its_search_and_page_in_the_address_and_its_ticks_across_both(page, showroom):
    rows = page.locator("#list tbody tr")
    page.get_by_label("Compare Route tickets, rank 4").check()
    page.keyboard.press("/")
    page.keyboard.type("sweep")
    expect(rows.first).to_contain_text("sweep-0060")
    page.get_by_role("link", name="Older").click()
    expect(rows).to_have_count(10)
    page.reload()
    expect(rows).to_have_count(10)
    expect(page.get_by_role("searchbox")).to_have_value("sweep")
    page.get_by_label("Compare sweep-0001").check()
    expect(page.locator("#ticked")).to_contain_text("2 ticked, 1 not on this page")
    ticked = page.get_by_label("Compare sweep-0001").get_attribute("value")

    page.get_by_label("Status").select_option("failed")
    expect(rows).to_have_count(12)
    expect(page).to_have_url("/jobs?q=sweep&status=failed")
    compare = page.get_by_role("link", name="Compare")
    expect(compare).to_have_attribute(
        "href", re.compile(rf"/jobs/compare\?job={showroom.ids['unchanged']}&job={ticked}$")
    )


def test_a_verdicts_rows_are_filtered_and_paged_and_its_advice_leads_to_the_form(page, showroom):
    page.goto(f"/jobs/{showroom.ids['unchanged']}")
    rows = page.locator("#job-predictions dl")

    page.get_by_role("button", name="Broken 18").click()
    expect(rows.first).to_contain_text("Ticket 23")
    page.get_by_role("button", name="Next").click()
    expect(rows).to_have_count(8)
    expect(page.get_by_role("button", name="Broken 18")).to_have_attribute("aria-pressed", "true")

    page.get_by_role("link", name="or see its settings first").click()
    expect(page.get_by_label("Epochs", exact=True)).to_have_value("3")
    page.get_by_role("button", name="similarity metric").click()
    page.get_by_role("group", name="similarity reward").get_by_label("Name").fill("alike")
    page.reload()
    expect(page.locator("[name='evaluation.metrics.0.name']")).to_have_value("alike")


def test_times_are_in_the_viewers_zone(page):
    page.goto("/team/audit")
    time = page.locator("time").first

    there = datetime.fromisoformat(time.get_attribute("datetime")).astimezone(ZoneInfo("Asia/Kathmandu"))
    expect(time).to_contain_text(f"{there:%H:%M}")


def test_a_storage_is_added_tested_and_removed(page):
    page.goto("/storages")
    page.get_by_role("button", name="New storage").click()
    page.get_by_label("Storage name").fill("spare")
    page.get_by_role("radio", name="Our own S3 bucket").check()
    page.get_by_role("textbox", name="Bucket").fill("no such name")
    page.get_by_role("button", name="Create storage").click()
    expect(page.get_by_role("textbox", name="Bucket")).to_be_focused()
    expect(page.get_by_label("Access key id")).to_have_accessible_description("This is required.")
    assert not pages.flaws(page)

    page.get_by_role("radio", name="The region's store").check()
    page.get_by_role("button", name="Create storage").click()
    spare = page.get_by_role("region", name="spare in local")
    spare.get_by_role("button", name="Test").click()
    expect(spare).to_contain_text("It works")
    spare.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("The storage spare is removed.")).to_be_visible()
    expect(spare).to_have_count(0)


def test_a_teacher_is_started_only_once_the_cost_of_its_settings_is_shown_and_then_stopped(page, showroom):
    page.goto(f"/datasets/{showroom.ids['grpo_dataset']}")
    page.get_by_role("link", name="Have a teacher answer").click()
    start, cost = page.get_by_role("button", name="Start"), page.locator("#cost")
    page.get_by_role("radio", name="Another server").check()
    page.get_by_label("API key").fill("left behind")
    start.click()
    expect(page.get_by_label("Server's URL")).to_have_accessible_description("Give the server's URL.")
    assert not pages.flaws(page)

    page.get_by_role("radio", name="A model here").check()
    page.get_by_label("Model", exact=True).select_option("tiny")
    page.get_by_role("button", name="exact_match").click()
    page.get_by_label("Replies to each prompt").fill("3")
    expect(start).to_be_enabled()
    assert "Up to 120 replies to 40 prompts" in cost.text_content()
    start.click()

    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("heading", name="Making it from the replies so far")).to_be_visible()
    spec = showroom.rest.call("GET", f"datasets/{page.url.rpartition('/')[2]}")["origin"]["spec"]
    assert (spec["model"], spec["samples"], spec["rewards"][0]["type"]) == ("tiny", 3, "exact_match")


def test_a_failed_teacher_is_resumed_a_file_downloaded_and_a_batch_cancelled(page, showroom):
    ids = showroom.ids
    page.goto(f"/datasets/{ids['failed_taught_dataset']}")
    page.get_by_role("button", name="Resume").click()
    page.get_by_label("Lowest score to keep").fill("0.5")
    page.get_by_role("dialog").get_by_role("button", name="Resume").click()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert showroom.rest.call("GET", f"datasets/{ids['failed_taught_dataset']}")["origin"]["spec"]["min_score"] == 0.5

    page.goto(f"/datasets/{ids['batch_file']}")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert '"custom_id": "good"' in download.value.path().read_text()

    page.get_by_role("link", name="a batch").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("row").filter(has_text=ids["validating_batch"])).to_contain_text("Cancelled")


def test_a_job_that_is_started_early_waits_for_its_data(page, showroom):
    page.goto(f"/jobs/new?datasets={showroom.ids['validating_dataset']}")
    page.get_by_role("button", name="Start the job").click()
    expect(page.get_by_text("It starts as soon as the data has been read")).to_be_visible()

    # No task runs here, so data that has been read takes the place of the other.
    page.get_by_label("Add one of your datasets").select_option(showroom.ids["dpo_dataset"])
    expect(page.locator("#data li")).to_have_count(2)
    page.locator("#data [data-remove]").first.dispatch_event("click")

    page.wait_for_url(re.compile("/jobs/job_"))
    assert showroom.rest.call("GET", f"jobs/{page.url.rpartition('/')[2]}")["method"] == "dpo"


def test_a_clone_and_its_curl_python_and_yaml_all_submit_the_originals_spec(page, showroom, tmp_path):
    ids, rest = showroom.ids, showroom.rest
    rewards = [
        {"type": "regex", "pattern": "  $HOME `id` 'é' \"\\d+\"\nJSON\n", "weight": 0.25, "name": "no"},
        {"type": "contains", "reference": "yes", "ignore_case": True},
        {"type": "json_schema", "schema": {"type": "object", "properties": {"items": {"const": None}}}},
    ]
    settings = {
        "name": "1e3: it's #1 (clone)",
        "resources": {"gpus": 2, "strategy": "zero1", "offload": True, "priority": "low", "preemptible": True},
        "tuning": {"rank": 4, "alpha": 32, "target_modules": ["q_proj", "v_proj"]},
        "training": {"learning_rate": 1e-7, "shuffle": False, "scheduler": "cosine", "max_steps": 7},
        "evaluation": {"fraction": 0},
        "grpo": {"group_size": 4, "max_completion_tokens": 9, "rewards": rewards},
    }
    original = rest.call("POST", "jobs", json={"model": "tiny", "datasets": [ids["grpo_dataset"]], **settings})
    page.goto(f"/jobs/new?clone={original['id']}")
    page.get_by_role("button", name="Copy as curl").click()
    for language, file in (("curl", "job.sh"), ("Python", "job.py"), ("YAML", "job.yaml")):
        page.get_by_role("radio", name=language).check()
        (tmp_path / file).write_text(page.locator("#code pre:visible").text_content())
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Start the job").click()
    page.wait_for_url(re.compile("/jobs/job_"))

    find_program("curl")
    environment = clean_environment(TUNEYARD_URL=showroom.url, TUNEYARD_API_KEY=ids["api_key"], no_proxy="127.0.0.1")
    for command in (["sh", "job.sh"], [sys.executable, "job.py"], [TUNEYARD, "train", "job.yaml", "--detach"]):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr

    made = rest.call("GET", "jobs")["results"][:5]
    assert [job["spec"] for job in made] == [original["spec"]] * 5


def test_a_row_follows_its_job_and_the_focus_the_ticks_and_the_search_stay(page, showroom):
    page.goto("/jobs?q=Maths")
    row = page.locator(f"[data-job={showroom.ids['running']}]")
    row.get_by_role("checkbox").check()

    showroom.report({"type": "step", "step": 131, "metrics": {"loss": 0.1, "seconds": 12}})
    expect(row).to_contain_text("131 / 200")
    verdict = {"verdict": "better", "metric": "reward", "rows": 40, "base": 0.2, "tuned": 0.8}
    showroom.report({"type": "evaluation", **verdict})
    showroom.as_supervisor("finish", {"outcome": "failed", "failure": {"code": "broke", "message": "It broke."}})

    expect(row).to_contain_text(re.compile("Failed.*It broke.*Better", re.DOTALL))
    expect(row.get_by_role("checkbox")).to_be_checked()
    expect(row.get_by_role("checkbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("Maths")
