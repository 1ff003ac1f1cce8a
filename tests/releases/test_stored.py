"""Today's code on the home folder of each release."""

import json
import tarfile
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from tests.releases.answers import losses, read_all
from tests.support.own_loop import Trainer
from tests.support.platforms import Embedded, signed_in
from tests.support.processes import wait_for
from tests.support.receivers import receiving
from tuneyard import __version__

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def test_this_version_has_left_a_home_folder_for_later_ones():
    assert f"{__version__}.tar.xz" in [archive.name for archive in ARCHIVES], "Run `make release-fixture`."


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name.removesuffix(".tar.xz"))
def test_what_a_release_stored_opens_whole_and_its_work_goes_on(archive, tmp_path):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    then = json.loads((tmp_path / "then.json").read_text())
    with receiving() as receiver:
        platform = Embedded(tmp_path, tmp_path / "models", TUNEYARD_ALLOWED_ADDRESSES=f"127.0.0.1:{receiver.port}")
        try:
            platform.start()

            assert list(losses(then["answers"], read_all(platform))) == []
            check_files_and_pages(platform, then["answers"], tmp_path)
            check_secret(platform.rest, then["made"]["webhook"], receiver)
            check_work_goes_on(platform, then["made"])
        finally:
            platform.program.kill()


def check_files_and_pages(platform, answers, folder):
    rest = platform.rest
    for route in ("jobs", "exports"):
        for work in answers[route]:
            if work["status"] == "succeeded":
                assert list(rest.download(work["id"], folder / work["id"], route).glob("*.safetensors"))
    for dataset in answers["datasets"]:
        assert rest.http.get(f"datasets/{dataset['id']}/download", follow_redirects=True).raise_for_status().content
        if dataset["valid"]:  # A batch's files and an environment's prompts have no rows to show.
            assert rest.call("POST", f"datasets/{dataset['id']}/preview", json={})["rows"]
    with signed_in(platform.url, "admin", platform.credentials["password"]) as browser:
        for route in ("jobs", "datasets", "sweeps", "evaluations"):
            for item in answers.get(route, []):
                assert item["name"] in browser.get(f"/{route}/{item['id']}").raise_for_status().text


def check_secret(rest, webhook, receiver):
    rest.call("PATCH", f"webhooks/{webhook['id']}", json={"url": receiver.url, "enabled": True})
    rest.call("POST", f"webhooks/{webhook['id']}/test")
    [message] = wait_for(lambda: receiver.received, "the test message")
    assert Webhook(webhook["secret"]).verify(message.body, message.headers)["type"] == "webhook.test"


def check_work_goes_on(platform, made):
    rest = platform.rest
    step = rest.call("POST", f"jobs/{made['paused']}/resume")["step"]
    steps = rest.succeeded(made["paused"])["total_steps"]
    assert f"continue from step {step}" in rest.log(made["paused"])
    assert [entry["step"] for entry in rest.all(f"jobs/{made['paused']}/metrics")] == list(range(1, steps + 1))

    if "endpoint" in made:
        asked = {"model": made["endpoint"], "messages": [{"role": "user", "content": "Ticket 1"}], "max_tokens": 2}
        assert rest.call("POST", f"{platform.url}/v1/chat/completions", json=asked)["usage"]["completion_tokens"]
        rest.succeeded(rest.submit({"id": made["pictures"]}, "seeing", training={"max_steps": 1, "image_size": 64}))

    # Last, since a run keeps the one device for minutes after its last call.
    rest.call("POST", f"jobs/{made['run']}/resume")
    run = Trainer(platform, made["run"])
    # Another processor, or a later PyTorch, rounds differently.
    assert run.done(run.forward(20))["metrics"]["loss:sum"] == pytest.approx(made["run_loss"], rel=1e-3)
