"""Cloning. A browser's own handling of the same form is in end_to_end/test_pages."""

from html.parser import HTMLParser

import pytest
from django.http import QueryDict

from tests.data.real_shapes import sized_as
from tests.support.rest import answer_rows, chat_rows
from tests.support.server import Caller, Member
from tuneyard.jobs.models import Job, Worker


class Form(HTMLParser):
    """What the job form would post as it was drawn."""

    def __init__(self, page):
        super().__init__()
        self.posted, self._open, self._in_template = QueryDict(mutable=True), None, False
        self.feed(page.partition('id="job-form"')[2].partition("</form>")[0])

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self._in_template |= tag == "template"
        if self._in_template:
            return
        if tag in ("select", "textarea"):
            self._open = tag, given.get("name", "")
        elif tag == "option" and "selected" in given and "value" in given:
            self.posted[self._open[1]] = given["value"]
        elif (
            tag == "input"
            and "name" in given
            and (given.get("type") not in ("radio", "checkbox") or "checked" in given)
        ):
            self.posted.appendlist(given["name"], given.get("value", "").replace("\n", ""))

    def handle_data(self, text):
        if self._open and self._open[0] == "textarea":
            self.posted[self._open[1]] = text.removeprefix("\n")

    def handle_endtag(self, tag):
        self._in_template &= tag != "template"
        self._open = None if tag in ("select", "textarea") else self._open


def clone_page(member, job_id):
    return member.browser().get("/jobs/new", {"clone": job_id}).text


def clone(member, job_id):
    posted = Form(clone_page(member, job_id)).posted
    hidden = "grpo." if posted["method"] != "grpo" else "dpo."
    response = member.browser().post("/jobs/new", {key: value for key, value in posted.lists() if hidden not in key})
    assert "HX-Redirect" in response, response.text
    return Job.objects.get(pk=response["HX-Redirect"].rpartition("/")[2])


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"tuning": {"type": "full"}, "resources": {"gpus": 2, "strategy": "fsdp2", "preemptible": True}},
        {"tuning": {"rank": 8, "alpha": 32, "dropout": 0.1}, "training": {"pad_tokens": 64, "max_tokens": 48}},
        {"training": {"shuffle": False, "max_grad_norm": 0, "seed": 7}, "evaluation": {"fraction": 0, "samples": 0}},
        {"evaluation": {"metrics": [{"type": "contains", "reference": " a "}], "baseline_prompt": "One\nTwo"}},
        {"evaluation": {"metrics": []}},
        {"tracking": {"wandb": {"project": "p", "tags": ["a, b", 'the "best"', "c"]}, "swanlab": {}}},
        {"grpo": {"rewards": [{"type": "contains", "reference": " one\ntwo ", "weight": 0}, {"type": "math"}]}},
    ],
)
def test_a_clone_has_the_originals_spec(ada, machine, given):
    for kind in ("wandb", "swanlab"):
        ada.user.save_secret(kind, "a-key")
    datasets = [ada.upload(answer_rows() if "grpo" in given else chat_rows())]
    original = Job.objects.get(pk=ada.call("POST", "jobs", ada.spec(name="First", datasets=datasets, **given))["id"])

    assert clone(ada, original.id).stored_spec == original.stored_spec | {"name": "First (clone)"}


def test_a_clone_keeps_its_start_its_evaluation_data_and_its_metadata_and_leaves_defaults_empty(ada, machine):
    datasets, held_out = [ada.upload(), ada.upload(chat_rows(5))], ada.upload(chat_rows(3))
    first = machine.complete(ada.validated_job(datasets=datasets, tuning={"rank": 4}))
    original = Job.objects.get(
        pk=ada.validated_job(datasets=datasets, start_from=first, evaluation={"dataset": held_out})
    )
    original.metadata.create(key="sweep", value="7")

    copy = clone(ada, original.id)

    assert (copy.start, copy.spec.datasets, copy.spec.evaluation.dataset) == (original.start, datasets, held_out)
    assert (copy.spec.tuning, copy.metadata.get().value) == (original.spec.tuning, "7")
    posted = Form(clone_page(ada, original.id)).posted
    assert (posted["training.learning_rate"], posted["tuning.alpha"], posted["tuning.rank"]) == ("", "", "4")


@pytest.mark.parametrize(
    ("training", "offered"), [({}, ("", "")), ({"epochs": 1}, ("1", "")), ({"batch_size": 8}, ("", "8"))]
)
def test_a_clone_leaves_open_what_was_chosen_for_the_data(ada, machine, training, offered):
    posted = Form(clone_page(ada, ada.validated_job(training=training))).posted

    assert (posted["training.epochs"], posted["training.batch_size"]) == offered


@pytest.mark.parametrize(
    ("given", "used", "offered"),
    [({}, "ddp", None), ({"offload": True}, "zero2", None), ({"strategy": "zero2"}, "zero2", "zero2")],
)
def test_a_clone_leaves_open_a_strategy_that_the_preflight_chose(ada, machine, given, used, offered):
    original = Job.objects.get(pk=ada.validated_job(resources={"gpus": 2, **given}))
    assert original.spec.resources.strategy == used

    page = clone_page(ada, original.id)

    assert Form(page).posted.get("resources.strategy") == offered
    assert 'class="note warning" role="status"' not in page


@pytest.mark.parametrize(("model", "given"), [("Qwen2.5-7B", None), ("Llama-3.2-1B", "adamw_8bit")])
def test_a_clone_leaves_open_an_optimizer_that_the_preflight_chose(ada, machine, monkeypatch, model, given):
    sized_as(monkeypatch, model)
    original = Job.objects.get(pk=ada.validated_job(tuning={"type": "full"}, training={"optimizer": given}))
    assert original.spec.training.optimizer == "adamw_8bit"

    assert (Form(clone_page(ada, original.id)).posted.get("training.optimizer") or None) == given


def test_what_has_gone_since_is_said(ada, machine):
    kept, doomed = ada.upload(), ada.upload(chat_rows(5), name="old.jsonl")
    first = machine.complete(ada.validated_job(datasets=[kept]))
    settings = {"tracking": {"wandb": {"api_key": "for-this-job"}}}
    job_id = machine.complete(ada.validated_job(datasets=[kept, doomed], start_from=first, **settings))
    ada.call("DELETE", f"datasets/{doomed}")
    ada.call("DELETE", f"jobs/{first}")
    ada.call("PATCH", f"datasets/{kept}", {"options": {"templates": {"system": "Be brief."}}})
    Worker.objects.update(forgotten=True)

    page = clone_page(ada, job_id)

    for said in ("old.jsonl has been deleted", "has H100 any more", "tiny is on no worker", "started from are gone"):
        assert said in page
    assert "is now read with other options" in page
    assert "key is not copied" in page
    assert "for-this-job" not in page
    assert Form(page).posted.getlist("datasets") == [kept]
    assert Form(page).posted["resources.gpu_type"] == "H100"
    assert "no such job to clone" in clone_page(Member("bo"), job_id)


def test_an_interactive_run_lends_its_model_and_its_adapters_shape(ada, machine):
    client = Caller(f"tml-{ada.token}", "/finetunesdk/api/v1")
    session = client.call("POST", "create_session", {})["session_id"]
    client.call("POST", "create_model", {"session_id": session, "base_model": "tiny", "lora_config": {"rank": 4}})

    page = clone_page(ada, Job.objects.get().id)

    assert "Add data to train on" in page
    assert [Form(page).posted[name] for name in ("model", "method", "tuning.rank")] == ["tiny", "sft", "4"]
