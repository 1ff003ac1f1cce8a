"""The pages in Chromium, against `tuneyard up`."""

import json
import re
import subprocess
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tests.support.platforms import TUNEYARD
from tests.support.processes import clean_environment, wait_for
from tests.support.rest import Rest, chat_rows, jsonl, loss_of_reply

pytestmark = pytest.mark.slow
browser, page = pages.browser, pages.page


def choose_file(page, name, content):
    page.locator("#file").set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def test_from_signing_in_to_a_downloaded_adapter(page, embedded, tiny_model, tmp_path):
    page.get_by_role("link", name="Account").click()
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Create key").click()
    key = page.locator("#shown-once").inner_text()
    page.get_by_role("link", name="Account").click()
    assert key not in page.content()

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Job name").fill("Route <b>tickets</b>")
    choose_file(page, "tickets.jsonl", jsonl(chat_rows()))
    expect(page.locator("#data")).to_contain_text("24 of 24 rows usable")
    expect(page.locator("#check")).to_contain_text("Training rows")
    page.get_by_text("Hyperparameters").click()
    page.get_by_label("Steps", exact=True).fill("150")
    page.get_by_label("Learning rate").fill("fast")
    page.get_by_role("button", name="Start the job").click()
    expect(page.get_by_label("Learning rate")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Learning rate")).to_have_accessible_description("Give a number, such as 0.5 or 1e-4.")
    page.get_by_label("Learning rate").fill("2e-3")
    page.get_by_role("button", name="Start the job").click()

    page.wait_for_url(re.compile("/jobs/job_"))
    page.evaluate("window.neverReloaded = true")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Route <b>tickets</b>")
    # Holding the trainer still makes sure that the chart is seen half drawn, however fast the machine.
    rest, job_id = Rest(embedded.url, key), page.url.rpartition("/")[2]
    rest.wait(job_id, lambda job: job["step"] > 0)
    trainer = embedded.program.descendant("tuneyard.training")
    trainer.suspend()
    chart = page.locator("#chart-loss")
    expect(chart).to_have_attribute("aria-label", re.compile("steps 1 to (?!150:)"))
    expect(page.locator("#status")).to_have_text("Running")
    trainer.resume()
    expect(page.locator("#status")).to_have_text("Succeeded")
    expect(chart).to_have_attribute("aria-label", re.compile("steps 1 to 150:"))
    page.locator("#machine").scroll_into_view_if_needed()
    expect(page.get_by_role("img", name="RAM, GiB").locator(".line")).to_be_attached()
    expect(page.locator("#checkpoints")).to_contain_text("Adapter and tokenizer")
    expect(page.get_by_role("log")).to_contain_text("Stored the result.")
    assert page.evaluate("window.neverReloaded")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download adapter").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    [adapter] = tmp_path.iterdir()
    base, tuned = loss_of_reply(tiny_model, adapter)
    assert tuned < 0.5 * base


def test_only_the_settings_that_apply_are_shown_and_sent(page):
    page.goto("/jobs/new")
    page.get_by_role("radio", name="DPO").check()
    page.get_by_role("button", name="Use the DPO example").click()
    expect(page.locator("#data")).to_contain_text("Ready")
    page.get_by_text("Hyperparameters").click()
    expect(page.get_by_role("textbox", name="Beta")).to_be_visible()
    expect(page.get_by_label("LoRA dropout")).to_be_hidden()
    expect(page.get_by_label("Strategy")).to_be_hidden()
    page.get_by_label("LoRA rank").fill("4")
    page.get_by_label("GPUs").fill("2")
    page.keyboard.press("Tab")
    expect(page.get_by_label("LoRA alpha")).to_have_attribute("placeholder", "8")
    page.get_by_label("Strategy").select_option("zero2")
    page.get_by_label("Offload the optimizer").select_option("true")

    # The rank, the strategy and the offload would each be refused now.
    page.get_by_label("GPUs").fill("1")
    with page.expect_response(lambda got: got.url.endswith("preflight") and "=full" in got.request.post_data) as check:
        page.get_by_role("radio", name="Full").check()

    assert "Training rows" in check.value.text()
    for label in ("LoRA rank", "Strategy", "Offload the optimizer"):
        expect(page.get_by_label(label)).to_be_hidden()


def test_from_editing_rewards_to_rollouts_a_verdict_and_an_export(page):
    page.goto("/jobs/new")
    rows = [{"prompt": f"Say <i>{number}</i>", "answer": str(number)} for number in range(40)]
    choose_file(page, "numbers.jsonl", jsonl(rows))
    page.get_by_role("radio", name="GRPO").check()
    expect(page.locator("#data")).to_contain_text("Ready")
    for kind in ("contains", "regex"):
        page.get_by_role("button", name=kind, exact=True).click()
    regex = page.get_by_role("group", name="regex reward")
    regex.get_by_label("Name").fill("vowel")
    regex.get_by_label("Weight").fill("0.5")
    regex.get_by_label("Pattern").fill("[aeiou")
    page.get_by_role("group", name="math reward").get_by_role("button", name="Remove").click()
    page.get_by_text("Try them on a reply").click()
    page.get_by_label("Row of the data").fill("8")
    expect(page.locator("#trial-row")).to_contain_text("Say <i>7</i>")
    page.get_by_label("Reply", exact=True).fill("7!")
    page.get_by_role("button", name="Try it").click()
    expect(regex.get_by_label("Pattern")).to_have_accessible_description(re.compile("not a regular expression"))
    regex.get_by_label("Pattern").fill("[aeiou]")
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#trial-scores tbody tr")).to_have_text(
        [re.compile(r"contains\s+1\s"), re.compile(r"vowel\s+0\s")]
    )

    page.get_by_text("Hyperparameters").click()
    settings = {"Steps": 3, "Batch size": 2, "Group size": 4, "Longest reply, in tokens": 6, "Share held out": 0.1}
    for label, value in settings.items():
        page.get_by_label(label, exact=True).fill(str(value))
    page.get_by_role("button", name="Start the job").click()

    expect(page.locator("#status")).to_have_text("Succeeded")
    expect(page.locator("#verdict")).to_contain_text("Too few rows for a verdict")
    expect(page.locator("#verdict")).to_contain_text("4 held-out rows")
    for title in ("Reward: contains", "Reward: vowel", "Groups with signal", "Scorer errors"):
        expect(page.get_by_role("img", name=title).locator(".line").first).to_be_attached()
    rollouts = page.locator("#rollouts")
    page.locator("#job-rollouts").scroll_into_view_if_needed()
    rollouts.get_by_role("button", name="First").click()
    expect(rollouts.get_by_label("Step", exact=True)).to_have_value("1")
    expect(rollouts).to_contain_text("Say <i>")
    expect(rollouts.locator("article").first.locator(".scores")).to_contain_text(["vowel"] * 4)
    rollouts.get_by_role("button", name="Later").click()
    expect(rollouts.get_by_label("Step", exact=True)).not_to_have_value("1")
    expect(rollouts.get_by_role("button", name="Later")).to_be_focused()

    page.locator("#checkpoints").get_by_role("button", name="Export").first.click()
    expect(page.get_by_role("radio", name="Adapter")).to_be_checked()
    page.get_by_role("radio", name="Merged model").check()
    page.get_by_label("Largest file").fill("big")
    page.get_by_role("button", name="Start the export").click()
    expect(page.get_by_label("Largest file")).to_be_focused()
    expect(page.get_by_label("Largest file")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Largest file").fill("1")
    page.get_by_role("button", name="Start the export").click()
    page.get_by_text("loaded again and checked").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="config.json", exact=True).click()
    assert "model_type" in json.loads(download.value.path().read_text())

    page.get_by_role("link", name="Continue from here").first.click()
    expect(regex.get_by_label("Pattern")).to_have_value("[aeiou]")
    expect(page.locator("#start_from :checked")).to_contain_text("Result of tiny on numbers.jsonl")
    expect(page.locator("#check")).to_contain_text("Training rows")


def test_a_bad_file_shows_its_lines_and_can_go_on_without_them(page, embedded):
    jobs_before = embedded.rest.all("jobs")
    page.goto("/jobs/new")
    choose_file(page, "broken.jsonl", jsonl(chat_rows(5)) + b'{"messages": [\n' + jsonl(chat_rows(1)))
    expect(page.locator("#data")).to_contain_text("Error, line 6:")

    page.get_by_role("button", name="Start the job").click()
    expect(page.locator("#check")).to_contain_text("1 of 7 rows are unusable")
    assert embedded.rest.all("jobs") == jobs_before

    page.get_by_role("button", name="Go on with the 6 good rows").click()
    expect(page.locator("#check")).to_contain_text("skipped")


def test_prompts_with_no_answers_can_be_read_for_a_reward_that_needs_none(page):
    page.goto("/jobs/new")
    page.get_by_role("radio", name="GRPO").check()
    page.get_by_role("button", name="format", exact=True).click()
    page.get_by_role("group", name="math reward").get_by_role("button", name="Remove").click()
    rows = [{"messages": [{"role": "user", "content": f"Think of {number}."}]} for number in range(9)]
    choose_file(page, "prompts.jsonl", jsonl(rows))

    page.get_by_role("button", name="Read it as prompts with no answers").click()

    expect(page.locator("#data")).to_contain_text("9 of 9 rows usable")
    expect(page.locator("#check")).to_contain_text("Training rows")


def test_a_new_storage_an_example_and_a_gpu_type_that_is_offline(page):
    page.goto("/jobs/new")
    page.get_by_label("Job name").fill("Waits for an H100")
    page.get_by_role("button", name="New storage").click()
    page.get_by_label("Storage name").fill("experiments")
    page.get_by_role("button", name="Create storage").click()
    expect(page.locator("[name='resources.storage'] :checked")).to_have_text("experiments")
    page.get_by_role("radio", name="GRPO").check()
    page.get_by_role("button", name="Use the GRPO example").click()
    expect(page.locator("#data")).to_contain_text("Ready")
    page.get_by_role("radio", name="H100").check()
    expect(page.get_by_text("The job will wait until one is")).to_be_visible()

    page.get_by_role("button", name="Start the job").click()

    expect(page.locator("#detail")).to_contain_text("No H100 worker is online in local")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Waits for an H100")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled")


def test_an_unknown_table_is_mapped_over_a_preview_and_shown_as_tokens(page):
    page.goto("/datasets")
    choose_file(page, "capitals.csv", b"land,city\nPeru,Lima\nChad,N'Djamena\n")
    expect(page.get_by_role("row", name="capitals.csv")).to_contain_text("Invalid")
    page.get_by_role("link", name="capitals.csv").click()

    page.get_by_label("Prompt template").fill("Capital of {land}?")
    page.get_by_label("Completion column").fill("city")
    expect(page.locator("#preview")).to_contain_text("Capital of Chad?")
    page.get_by_role("button", name="Read the whole file this way").click()
    expect(page.locator("#status")).to_have_text("Ready")

    page.get_by_label("Model").fill("tiny")
    page.get_by_role("button", name="Show tokens").click()
    expect(page.locator("pre.tokens")).to_contain_text("Capital of Peru?")
    assert "".join(page.locator("pre.tokens .trained").all_inner_texts()) == "Lima<|im_end|>"
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#token-view")).to_contain_text("Row 2 of 2, from line 3")


def test_an_upload_goes_on_after_a_dropped_connection(page):
    page.goto("/datasets")
    page.route("**/parts/1", lambda route: route.abort(), times=2)

    choose_file(page, "dropped.jsonl", jsonl(chat_rows(3)))

    expect(page.get_by_role("row", name="dropped.jsonl")).to_contain_text("Ready")


def test_the_api_docs_load_from_this_server_alone(page):
    page.get_by_role("link", name="API").click()

    expect(page.get_by_text("/api/v1/jobs/{id}/cancel").first).to_be_visible()


def test_a_job_and_then_its_dataset_are_deleted_from_their_pages(page, embedded):
    rest = embedded.rest
    dataset = rest.upload(chat_rows(13))
    job_id = rest.submit(dataset, training={"max_steps": 2}, evaluation={"fraction": 0})
    rest.succeeded(job_id)
    rest.exported(sources=[{"id": job_id}], format="adapter")

    for path, listing in ((f"/jobs/{job_id}", "/jobs"), (f"/datasets/{dataset['id']}", "/datasets")):
        page.goto(path)
        page.locator(".heading").get_by_role("button", name="Delete").click()
        page.wait_for_url(listing)
        expect(page.locator(f"a[href='{path}']")).to_have_count(0)

    stored = embedded.home / "storage"
    wait_for(lambda: not [*stored.rglob(job_id), *stored.rglob(dataset["id"])], "the storage to be freed")


def test_a_sweep_from_a_file_is_followed_on_its_page_until_the_better_trial_has_a_verdict(page, embedded, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(jsonl(chat_rows(60)))
    (tmp_path / "sweep.yaml").write_text(
        "job: {model: tiny, datasets: [rows.jsonl], training: {max_steps: 6, learning_rate: 1e-6}}\n"
        "search: {training.learning_rate: [1e-6, 1e-2]}\n"
    )
    environment = clean_environment(TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])

    def tuneyard(*arguments):
        return subprocess.check_output([TUNEYARD, *arguments], env=environment, text=True)

    sweep = json.loads(tuneyard("sweep", tmp_path / "sweep.yaml", "--detach", "--json"))["id"]
    page.goto(f"/sweeps/{sweep}")

    expect(page.locator("#status")).to_have_text("Succeeded", timeout=500_000)
    expect(page.locator("#finding .summary")).to_have_text("Trial 2 did best of 2 trials.")
    expect(page.locator("#chart-rounds .line")).to_have_count(2)
    page.get_by_label("Show the curves of trial 1").uncheck()
    expect(page.locator("#chart-loss .line")).to_have_count(1)
    stopped, best = (line.split("\t") for line in tuneyard("sweeps", "watch", sweep).splitlines()[1:3])
    assert (stopped[2], stopped[-1], best[2], best[-1]) == ("1e-06", "stopped", "0.01", "succeeded")
    assert [step["step"] for step in embedded.rest.all(f"jobs/{best[0]}/metrics")] == [1, 2, 3, 4, 5, 6]
    assert embedded.rest.call("GET", f"jobs/{stopped[0]}")["step"] == 2

    page.get_by_role("link", name="Open the best job").click()
    expect(page.locator("#verdict")).to_contain_text("On 10 held-out rows")
    page.get_by_role("button", name="Find better settings").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#status")).to_have_text("Cancelled")
