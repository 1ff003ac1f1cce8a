from dataclasses import replace

import pytest
from huggingface_hub import constants

from tests.support import hub as hub_names
from tests.support.http_server import serving
from tests.support.rest import answer_rows, chat_rows, jsonl
from tests.support.server import Machine, Member, add_region
from tuneyard.common.errors import UserError
from tuneyard.jobs.models import Job
from tuneyard.jobs.submit import model_templates
from tuneyard.jobs.submit.validation import validate_job
from tuneyard.platform.models import Secret
from tuneyard.spec.worker import ModelRef
from tuneyard.workers.models.hub_cache import ModelCache

pytestmark = pytest.mark.usefixtures("machine")

QUESTIONS = [{"question": f"{number} + 1?", "answer": f"Add one.\n#### {number + 1}"} for number in range(4)]


def test_a_model_and_data_are_enough_and_the_rest_is_frozen(ada):
    job = ada.call("POST", "jobs", ada.spec())

    chosen = {"gpu_type": "H100", "gpus": 1, "region": "local", "storage": ada.storage.id}
    chosen = {"gpu_type": "H100", "gpus": 1, "region": "local", "storage": ada.storage.id}
    assert chosen.items() <= job["spec"]["resources"].items()
    assert (job["name"], job["method"], job["spec"]["training"]["learning_rate"]) == ("tiny on rows.jsonl", "sft", 1e-3)
    assert len(job["data"][0]["rows_sha256"]) == 64


def test_the_method_follows_from_the_data_only_where_that_is_unambiguous(ada):
    answers, either, chat = ada.upload(answer_rows()), ada.upload(QUESTIONS), ada.upload()

    assert ada.call("POST", "jobs", ada.spec(datasets=[answers]))["method"] == "grpo"
    assert ada.call("POST", "jobs", ada.spec(datasets=[either, chat]))["method"] == "sft"
    assert "both SFT and GRPO" in ada.refusal("POST", "jobs", ada.spec(datasets=[either]))["fields"]["method"]
    assert "different methods" in ada.refusal("POST", "jobs", ada.spec(datasets=[answers, chat]))["fields"]["method"]


def test_a_bad_file_is_refused_by_line_and_nothing_is_queued(ada):
    dataset = ada.upload(jsonl(chat_rows(2)) + b"{not json\n")

    error = ada.refusal("POST", "jobs", ada.spec(datasets=[dataset]))

    assert "1 of 3 rows are unusable for SFT. Line 3:" in error["fields"]["datasets"]
    assert not Job.objects.exists()


@pytest.mark.parametrize(("tail", "status"), [(b"", "queued"), (b"{not json\n", "failed")])
def test_a_job_may_be_submitted_while_its_file_is_still_being_read(ada, tail, status):
    dataset = ada.post_file(jsonl(answer_rows()) + tail)
    job_id = ada.validated_job(datasets=[dataset], training={"epochs": 1, "batch_size": 2})
    assert ada.job(job_id)["status"] == "validating"

    ada.read(dataset)
    validate_job(job_id)

    job = ada.job(job_id)
    assert job["status"] == status
    assert "Line 9" in job["error"]["message"] if tail else (job["method"], job["total_steps"]) == ("grpo", 4)


def test_an_idempotency_key_starts_one_job(ada):
    spec, key = ada.spec(), {"headers": {"Idempotency-Key": "once"}}

    first, second = (ada.call("POST", "jobs", spec, **key) for _ in range(2))

    assert first["id"] == second["id"]
    assert ada.refusal("POST", "jobs", spec | {"name": "other"}, 409, **key)["code"] == "idempotency_key_reused"
    other = Member("grace")
    assert other.call("POST", "jobs", other.spec(), **key)["id"] != first["id"]


@pytest.mark.parametrize(
    ("given", "field", "words"),
    [
        ({"resources": {"gpu_type": "H10O"}}, "resources.gpu_type", "Did you mean 'H100'?"),
        ({"resources": {"region": "locl"}}, "resources.region", "Did you mean 'local'?"),
        ({"resources": {"storage": "default"}}, "resources.storage", "(default, local)"),
        ({"resources": {"gpu_type": "A40", "gpus": "all"}}, "resources.gpus", "Give a number"),
        ({"model": "tny"}, "model", "Did you mean 'tiny'?"),
        ({"model": "/etc/ssl"}, "model", "is not a template"),
        ({"datasets": ["gsm8"]}, "datasets", "Did you mean 'gsm8k'?"),
        ({"tuning": {"target_modules": ["q_proj", "vproj"]}}, "tuning.target_modules", "Did you mean 'v_proj'?"),
        ({"resources": {"strategy": "zero2"}}, "resources.strategy", "2 or more GPUs"),
        ({"grpo": {"rewards": [{"type": "regex", "pattern": "("}]}}, "grpo.rewards.0.pattern", "missing )"),
    ],
)
def test_a_wrong_name_is_refused_with_the_fix(ada, given, field, words):
    assert words in ada.refusal("POST", "jobs", ada.spec(**given))["fields"][field]


def test_a_combination_is_refused_while_the_file_is_still_being_read(ada):
    spec = ada.spec(datasets=[ada.post_file(jsonl(chat_rows()))], method="dpo", tuning={"dropout": 0.1})

    assert list(ada.refusal("POST", "jobs", spec)["fields"]) == ["tuning.dropout"]


def test_the_longest_row_defaults_down_to_the_padding(ada):
    def max_tokens(rows, training, **settings):
        spec = ada.spec(datasets=[ada.upload(rows)], training=training, **settings)
        return ada.call("POST", "jobs", spec)["spec"]["training"]["max_tokens"]

    assert max_tokens(chat_rows(), {"pad_tokens": 512}) == 512
    assert max_tokens(chat_rows(), {"pad_tokens": 512, "max_tokens": 600}) == 600
    assert max_tokens(answer_rows(), {"pad_tokens": 512}, grpo={"max_completion_tokens": 112}) == 400


def test_grpos_replies_must_divide_among_the_gpus(ada):
    spec = ada.spec(datasets=[ada.upload(answer_rows())], training={"batch_size": 3}, grpo={"group_size": 3})

    error = ada.refusal("POST", "jobs", spec | {"resources": {"gpus": "all"}})

    assert "9 replies" in error["fields"]["training.batch_size"]


def test_storage_and_data_must_be_in_the_jobs_region(ada, tiny_model):
    add_region("lima")
    Machine(tiny_model.parent, name="andes", region="lima")
    spec = ada.spec(resources={"region": "lima"})
    assert "no storage in lima" in ada.refusal("POST", "jobs", spec)["message"]
    mixed = spec | {"resources": {"region": "lima", "storage": ada.storage.id}}
    assert "is in local" in ada.refusal("POST", "jobs", mixed)["message"]
    storage = ada.call("POST", "storages", {"name": "near", "region": "lima"})
    assert "Copy it there first" in ada.refusal("POST", "jobs", spec)["message"]

    copy = ada.read(ada.call("POST", f"datasets/{spec['datasets'][0]}/copy", {"storage": storage["id"]})["id"])

    assert (copy["region"], copy["rows"]) == ("lima", 24)
    assert ada.call("POST", "jobs", spec | {"datasets": [copy["id"]]})["spec"]["resources"]["storage"] == storage["id"]


@pytest.fixture
def hub(tiny_model, monkeypatch, tmp_path):
    hub = hub_names.Hub(tiny_model)
    with serving(hub) as port:
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        # The operator's own token, which must never stand in for a user's.
        monkeypatch.setenv("HF_TOKEN", hub_names.TOKEN)
        yield hub


def test_a_hub_model_is_pinned_and_only_its_tokenizer_comes_to_the_server(ada, hub):
    job = ada.job(ada.validated_job(model=hub_names.PUBLIC))

    assert (job["status"], job["model_revision"]) == ("queued", hub_names.REVISION)
    assert all(name.endswith((".json", ".jinja")) for name in hub.downloads)


def test_a_hub_models_layers_are_known_from_its_headers(ada, hub):
    spec = ada.spec(model=hub_names.PUBLIC, tuning={"target_modules": ["c_attn"]})

    assert "down_proj, gate_proj, k_proj" in ada.refusal("POST", "jobs", spec)["fields"]["tuning.target_modules"]


def test_the_quick_preflight_remembers_the_hubs_answer_for_that_token_alone(ada, hub):
    ada.user.save_secret(Secret.Kind.HUB, hub_names.TOKEN)
    spec, grace = ada.spec(model=hub_names.GATED), Member("grace")
    first = ada.call("POST", "jobs/preflight", spec)
    assert grace.refusal("POST", "jobs/preflight", grace.spec(model=hub_names.GATED))["code"] == "model_refused"

    hub.is_down = True

    assert ada.call("POST", "jobs/preflight", spec) == first
    assert ada.refusal("POST", "jobs", spec, 503)["code"] == "unavailable"


def test_a_templates_batch_grows_with_the_gpus_and_its_rate_is_for_adapters(ada, hub, monkeypatch):
    monkeypatch.setattr(model_templates, "TEMPLATES", [replace(model_templates.TEMPLATES[-1], hub_id=hub_names.PUBLIC)])

    def batch_and_rate(**settings):
        training = ada.call("POST", "jobs", ada.spec(model=hub_names.PUBLIC, **settings))["spec"]["training"]
        return training["batch_size"], training["learning_rate"]

    assert batch_and_rate(resources={"gpus": "all"}) == (8, 1e-3)
    assert batch_and_rate(resources={"gpus": 2}, training={"batch_size": 3}) == (3, 1e-3)
    assert batch_and_rate(tuning={"type": "full"}) == (4, 1e-4)
    assert batch_and_rate() == (4, 1e-3)


def test_a_gated_model_needs_the_users_own_token(ada, hub):
    spec = ada.spec(model=hub_names.GATED)
    assert "save a Hugging Face token" in ada.refusal("POST", "jobs", spec)["fields"]["model"]

    ada.user.save_secret(Secret.Kind.HUB, hub_names.TOKEN)

    assert ada.call("POST", "jobs", spec)["model"] == hub_names.GATED


@pytest.mark.parametrize(("model", "token"), [(hub_names.PUBLIC, None), (hub_names.GATED, hub_names.TOKEN)])
def test_a_worker_gets_the_users_token_only_for_a_gated_model(ada, machine, hub, model, token):
    ada.user.save_secret(Secret.Kind.HUB, hub_names.TOKEN)

    assert machine.take(ada.validated_job(model=model)).assignment["hub_token"] == token


def test_a_teammate_needs_their_own_right_to_the_gated_model_under_a_result(ada, machine, hub):
    ada.user.save_secret(Secret.Kind.HUB, hub_names.TOKEN)
    machine.beat(models=[{"source": "hub", "name": hub_names.GATED, "revision": hub_names.REVISION}])
    job_id = machine.complete(ada.validated_job(model=hub_names.GATED))

    ada.user.secrets.all().delete()

    for route, body in [
        ("exports", {"sources": [{"id": job_id}]}),
        ("jobs", ada.spec(model=hub_names.GATED, start_from=job_id)),
    ]:
        assert ada.refusal("POST", route, body)["code"] == "model_refused"


def test_a_workers_cache_gives_no_right_to_a_gated_model(hub, tmp_path):
    cache, model = ModelCache(tmp_path), ModelRef(source="hub", name=hub_names.GATED, revision=hub_names.REVISION)
    path = cache.download(model, True, hub_names.TOKEN)
    assert (cache.find(model, True, hub_names.TOKEN), cache.models()) == (path, [model])

    hub.tokens.clear()

    with pytest.raises(UserError, match="refused acme/gated"):
        cache.find(model, True, hub_names.TOKEN)


@pytest.mark.parametrize(("model", "words"), [(hub_names.PICKLED, "no safetensors"), ("acme/typo", "spelling")])
def test_a_model_that_cannot_be_used_is_refused_at_submission(ada, hub, model, words):
    assert words in ada.refusal("POST", "jobs", ada.spec(model=model))["fields"]["model"]


def test_with_the_hub_down_only_a_known_public_model_is_taken(ada, hub):
    ada.call("POST", "jobs", ada.spec(model=hub_names.PUBLIC))
    hub.is_down = True

    assert ada.call("POST", "jobs", ada.spec(model=hub_names.PUBLIC))["model_revision"] == hub_names.REVISION
    assert ada.refusal("POST", "jobs", ada.spec(model=hub_names.GATED), 503)["code"] == "unavailable"
