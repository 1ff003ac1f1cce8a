"""An environment and a judge, from the form to the verdict, against `tuneyard up` with a single device."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tests.support.environments import COUNTER, call, goals
from tests.support.platforms import TUNEYARD, Embedded
from tests.support.processes import clean_environment, wait_for
from tests.support.rest import ENDED, answer_rows, jsonl
from tests.support.teachers import KEY, teaching

pytestmark = pytest.mark.slow
browser, page = pages.browser, pages.page


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, tiny_model, calling_model):
    models = tmp_path_factory.mktemp("episode_models")
    for model in (tiny_model, calling_model):
        shutil.copytree(model, models / model.name)
    platform = Embedded(tmp_path_factory.mktemp("episodes"), models, TUNEYARD_ALLOWED_ADDRESSES="127.0.0.1")
    try:
        yield platform.start()
    finally:
        platform.program.kill()


def evaluated(rest, **spec):
    path = f"evaluations/{rest.call('POST', 'evaluations', json=spec)['id']}"
    work = wait_for(lambda: (work := rest.call("GET", path))["status"] in ENDED and work, "the evaluation", 300, 0.5)
    assert work["status"] == "succeeded", work["error"]
    return work


def test_a_class_pasted_into_the_form_is_tried_trained_with_and_evaluated_in(page, embedded, tmp_path):
    page.goto("/jobs/new")
    page.locator("#file").set_input_files({"name": "goals.jsonl", "mimeType": "text/plain", "buffer": jsonl(goals(24))})
    page.get_by_role("radio", name="GRPO").check()
    page.locator("#model").select_option("caller")
    page.get_by_text("Tools that the model may call").click()
    page.locator("[name='grpo.environment.source']").fill(COUNTER)
    expect(page.get_by_role("group", name="math reward")).to_have_count(0)
    page.get_by_label("Calls to try").fill('add {"amount": -1}\nadd {"amount": 2}')
    expect(page.locator("#check")).to_contain_text("Training rows")
    page.get_by_role("button", name="Try an episode").click()
    expect(page.locator("#trial-episode")).to_contain_text("Only upwards")
    expect(page.locator("#trial-episode")).to_contain_text("Reward: 1")
    assert pages.flaws(page) == []

    page.get_by_text("Hyperparameters").click()
    settings = {"Steps": 8, "Batch size": 1, "Group size": 6, "Learning rate": 2e-3, "Share held out": 0.5}
    for label, value in (settings | {"Longest reply, in tokens": 160}).items():
        page.get_by_label(label, exact=True).fill(str(value))
    page.get_by_role("button", name="Start the job").click()

    expect(page.locator("#status")).to_have_text("Succeeded")
    expect(page.locator("#verdict")).to_contain_text("got 12 of 12 held-out rows right, against 0")
    page.locator("#job-rollouts").scroll_into_view_if_needed()
    expect(page.locator("#rollouts .turns").first).to_contain_text(call(amount=2))
    assert pages.flaws(page) == []

    (tmp_path / "goals.jsonl").write_bytes(jsonl(goals(30)))
    (tmp_path / "counter.py").write_text(COUNTER)
    command = [TUNEYARD, "eval", "caller", page.url.rpartition("/")[2], "--dataset", "goals.jsonl", "--json"]
    command += ["--environment", "counter.py", "--max-tokens", "160"]
    signed_in = clean_environment(TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])
    work = json.loads(subprocess.check_output(command, cwd=tmp_path, env=signed_in))
    assert ([one["scores"] for one in work["results"]], work["rows"]) == ([{"environment": 0}, {"environment": 1}], 18)


def test_judges_here_and_elsewhere_score_a_job_an_evaluation_and_a_trial(embedded):
    rest = embedded.rest
    data = rest.upload(answer_rows())
    here = {"type": "judge", "name": "here", "rubric": "Be kind.", "model": "caller", "labels": {"a": 2, "b": 3}}
    with teaching(answer=lambda question: '{"reason": "Why not.", "score": 0.5}') as server:
        there = {"type": "judge", "name": "there", "rubric": "Be kind."} | server.spec
        grpo = {"group_size": 2, "max_completion_tokens": 3, "redraws": 0, "rewards": [here, there]}
        job = rest.succeeded(rest.submit(data, grpo=grpo, training={"max_steps": 1, "batch_size": 1}))
        # The job's result is the judge here now, and the key is the one that was given before.
        metrics = [here | {"model": job["id"]}, there | {"api_key": None}]
        work = evaluated(rest, models=["tiny"], dataset=data["id"], metrics=metrics, max_tokens=3, max_rows=2)

    [reply, _] = rest.all(f"jobs/{job['id']}/rollouts")[0]["groups"][0]["replies"]
    assert (reply["reward"] in (2.5, 3.5), reply["reasons"]["there"]) == (True, "Why not.")
    assert 2.5 <= work["results"][0]["scores"]["reward"] <= 3.5
    assert KEY not in rest.log(job["id"])
    assert rest.call("POST", "rewards/test", json={"reward": here, "completion": "Hi"})["score"] in (2, 3)
