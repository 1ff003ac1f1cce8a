"""Exports on the server, from the request to the files. No export is really made here."""

import io
import zipfile
from dataclasses import replace
from datetime import timedelta

import pytest
from django.utils import timezone

from tests.data.real_shapes import real_size, sized_as
from tests.support.server import Machine, add_region, streamed
from tuneyard.data.memory.size import ModelSize
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.exports import submit as exports
from tuneyard.jobs.models import Checkpoint, Export, Job, ModelVersion
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.jobs.storage.sources import partners_of
from tuneyard.platform.models import Secret
from tuneyard.spec import gguf

FULL = {"type": "full"}


@pytest.fixture
def job_id(ada, machine):
    return machine.complete(ada.validated_job(), 5)


def body(*ids, **settings):
    return {"sources": [item if isinstance(item, dict) else {"id": item} for item in ids], **settings}


def submit(member, *ids, **settings):
    return member.call("POST", "exports", body(*ids, **settings))["id"]


def read(member, export_id):
    return member.call("GET", f"exports/{export_id}")


def test_an_export_goes_from_queued_to_its_files(ada, machine, job_id):
    export_id = submit(ada, job_id)
    assert read(ada, export_id)["status"] == "queued"
    run = machine.take(export_id)
    run.report({"type": "progress", "share": 0.5, "doing": "Merging"}, {"type": "log", "message": "Hello"})
    run.report({"type": "exported", "difference": 1e-6, "hub_url": "https://hub.example/a/b"})
    run.commit("result", 0)
    running = read(ada, export_id)
    ada.refusal("GET", f"exports/{export_id}/download", status=409)

    run.finish("succeeded")

    assert [running[key] for key in ("status", "progress", "doing", "files")] == ["running", 0.5, "Merging", []]
    export = read(ada, export_id)
    assert [export[key] for key in ("status", "progress", "doing", "difference")] == ["succeeded", 1, None, 1e-6]
    assert export["hub_url"] == "https://hub.example/a/b"
    retention.tidy(export_id)
    [file] = export["files"]
    assert (file["name"], file["size"], streamed(ada.client.get(file["url"]))) == (
        "adapter.safetensors",
        7,
        b"step 00",
    )
    archive = zipfile.ZipFile(io.BytesIO(streamed(ada.send("GET", f"exports/{export_id}/download"))))
    assert [archive.read(name) for name in archive.namelist()] == [b"step 00"]
    assert "Hello" in str(ada.call("GET", f"exports/{export_id}/events"))
    assert "Hello" not in str(ada.call("GET", f"jobs/{job_id}/events"))


def test_the_worker_gets_each_sources_weights_and_facts_and_no_device(ada, machine):
    job_id = ada.validated_job()
    run = machine.take(job_id)
    run.commit("checkpoint", 4)
    run.commit("checkpoint", 5)
    run.report({"type": "evaluation", "metric": "loss", "step": 4, "rows": 3, "base": 2, "tuned": 1})
    run.commit("result", 6)
    run.finish("succeeded")
    ids = ada.checkpoints(job_id)
    ada.user.save_secret(Secret.Kind.HUB, "hf_secret")

    run = machine.take(submit(ada, job_id, ids[4], {"id": ids[5], "weight": -0.5}))

    assert (run.assignment["kind"], run.assignment["devices"], run.assignment["secrets"]) == ("export", [], {})
    assert run.weights() == {f"sources/{n}/adapter.safetensors": f"step 0{step}" for n, step in enumerate([6, 4, 5])}
    inputs = run.assignment["task"]["inputs"]
    assert [(item["step"], bool(item["evaluation"])) for item in inputs] == [(4, True), (4, True), (5, False)]
    [data] = inputs[0]["data"]
    assert (data["name"], data["rows"], data["sha256"]) == ("rows.jsonl", 24, ada.job(job_id)["data"][0]["rows_sha256"])


def test_a_push_needs_a_saved_token_which_only_the_worker_sees(ada, machine, job_id):
    push = body(job_id, hub={"repo": "team/model"})
    assert "account page" in ada.refusal("POST", "exports", push)["fields"]["hub"]
    ada.user.save_secret(Secret.Kind.HUB, "hf_secret")
    export = ada.call("POST", "exports", push)

    assignment = machine.take(export["id"]).assignment

    assert assignment["secrets"] == {"HF_TOKEN": "hf_secret"}
    assert "hf_secret" not in str([export, assignment["task"], list(Export.objects.values())])


def test_a_token_that_was_removed_meanwhile_fails_the_export_with_the_fix(ada, machine, job_id):
    ada.user.save_secret(Secret.Kind.HUB, "hf_secret")
    export_id = submit(ada, job_id, hub={"repo": "team/model"})
    ada.user.secrets.all().delete()
    schedule(timezone.now())

    machine.refusal("POST", f"workers/{machine.id}/attempts/{machine.beat()['assignments'][0]}/accept")

    assert "Save one on your account page" in read(ada, export_id)["error"]["message"]


def test_an_export_runs_beside_jobs_on_every_gpu_and_the_next_waits_for_it(ada, machine, job_id):
    machine.take(ada.validated_job(resources={"gpus": 2}))
    first, second = submit(ada, job_id), submit(ada, job_id, format="adapter")

    run = machine.take(first)
    schedule(timezone.now())

    assert "one at a time" in read(ada, second)["waiting_reason"]
    run.finish("failed")
    assert machine.take(second).assignment["task"]["spec"]["format"] == "adapter"


def test_a_lost_attempt_is_fenced_and_retried_and_its_files_are_swept(ada, machine, job_id, settings, home):
    settings.MAX_FAILURES = 2
    export_id = submit(ada, job_id)
    old = machine.take(export_id)
    old.report({"type": "progress", "share": 0.5, "doing": "Merging"})
    late = old.store("result", 0)

    lifecycle.expire_leases(timezone.now() + timedelta(seconds=settings.LEASE_SECONDS + 1))

    assert [read(ada, export_id)[key] for key in ("status", "progress")] == ["queued", 0]
    assert old.refusal("POST", "commit", late, 409)["code"] == "attempt_stale"
    new = machine.take(export_id)
    assert "committed its result" in new.refusal("POST", "finish", {"outcome": "succeeded"}, 409)["message"]
    new.finish("failed", retry=True)
    assert read(ada, export_id)["error"]["message"].startswith("2 attempts in a row failed")
    retention.tidy(export_id)
    assert not list(home.glob("**/exports/**/*.safetensors"))


def test_a_cancelled_export_is_told_to_stop_and_keeps_no_files(ada, machine, job_id, home):
    export_id = submit(ada, job_id)
    run = machine.take(export_id)

    assert ada.call("POST", f"exports/{export_id}/cancel")["status"] == "cancelled"

    assert run.report()["order"] == "cancel"
    run.commit("result", 0)
    run.finish("succeeded")
    retention.tidy(export_id)
    assert [read(ada, export_id)[key] for key in ("status", "files")] == ["cancelled", []]
    assert not list(home.glob("**/exports/**/*.safetensors"))


def test_an_idempotency_key_starts_one_export_and_the_list_filters_by_job(ada, machine, job_id):
    key, both = {"headers": {"Idempotency-Key": "once"}}, body(job_id, ada.checkpoints(job_id)[5])
    submit(ada, machine.complete(ada.validated_job()))

    first, second = (ada.call("POST", "exports", both, **key)["id"] for _ in range(2))

    assert [item["id"] for item in ada.call("GET", f"exports?job={job_id}")["results"]] == [first] == [second]
    assert ada.refusal("POST", "exports", body(job_id), 409, **key)["code"] == "idempotency_key_reused"


def test_what_no_worker_could_do_is_refused_with_the_fix(ada, machine, job_id):
    full = machine.complete(ada.validated_job(tuning=FULL))
    on_full = machine.complete(ada.validated_job(start_from=full))
    unfinished = ada.validated_job()

    for request, field, words in [
        (body("ckpt_nothing"), "sources.0.id", "no job or checkpoint with the id"),
        (body(job_id, unfinished), "sources.1.id", "status is queued: wait for it to finish."),
        (body(full, format="adapter"), "format", "fully tuned model. Choose merged"),
        (body(on_full, format="adapter"), "format", "wrong on the original one. Choose merged"),
        (body({"id": full, "weight": 2}), "sources.0.weight", "Leave the weight out"),
        (body({"id": job_id, "weight": 0}), "sources.0.weight", "every weight 0"),
        (body(full, job_id), "sources.0.id", "Export it alone"),
        (body(job_id, job_id), "sources.1.id", "twice"),
        (body(job_id, on_full), "sources.1.id", "different weights"),
    ]:
        assert words in ada.refusal("POST", "exports", request)["fields"][field]
    assert not Export.objects.exists()


def test_only_an_adapter_needs_the_fully_tuned_weights_that_its_job_began_with(ada, machine):
    full = machine.complete(ada.validated_job(tuning=FULL))
    for tuning, base_weights in [({}, "base"), (FULL, None)]:
        run = machine.take(submit(ada, machine.complete(ada.validated_job(start_from=full, tuning=tuning))))

        assert run.assignment["task"]["base_weights"] == base_weights
        assert ("base/adapter.safetensors" in run.weights()) == bool(base_weights)
        run.finish("failed")


def test_adapters_of_another_region_revision_or_model_are_no_partners(ada, machine, job_id, tiny_model):
    other = machine.complete(ada.validated_job())
    machine.complete(ada.validated_job(tuning=FULL))
    job = Job.objects.get(pk=job_id)
    assert [item.id for item in partners_of(job)] == [other]
    add_region("lima")
    Machine(tiny_model.parent, name="andes", region="lima")
    versions = [
        ModelVersion.objects.create(source="folder", name=name, revision="b", parameters=1) for name in ("tiny", "b")
    ]

    for changes, words in [
        ({"model": versions[0]}, "different revisions of tiny"),
        ({"model": versions[1]}, "different models, tiny and b"),
        ({"model": job.model, "region": "lima"}, "different regions, local and lima"),
    ]:
        Job.objects.filter(pk=other).update(**changes)
        assert words in ada.refusal("POST", "exports", body(job_id, other))["fields"]["sources.1.id"]
        assert not partners_of(job)


@pytest.mark.parametrize(("ram_gib", "field", "words"), [(11, "shard_gib", "Lower"), (4, "sources", "larger worker")])
def test_an_export_too_large_for_every_worker_is_refused(ada, machine, job_id, monkeypatch, ram_gib, field, words):
    sized_as(monkeypatch, "Llama-3.1-70B")
    machine.beat(ram_gib=ram_gib)

    assert words in ada.refusal("POST", "exports", body(job_id))["fields"][field]


def test_a_model_that_is_converted_as_it_loads_needs_ram_for_a_copy_of_its_weights(ada, job_id, monkeypatch):
    def ram_gib(size):
        monkeypatch.setattr(ModelSize, "described", lambda _: size)
        return Export.objects.get(pk=ada.call("POST", "exports", body(job_id))["id"]).ram_gib

    mapped = real_size("Qwen3-30B-A3B")
    in_fp8 = replace(mapped, config=replace(mapped.config, quantisation="fp8"))

    assert ram_gib(mapped) + 57 < ram_gib(in_fp8) == ram_gib(replace(mapped, has_split_experts=True)) < 90


def test_a_checkpoint_that_is_tidied_during_the_request_is_refused(ada, job_id, monkeypatch):
    checkpoint = ada.checkpoints(job_id)[5]
    monkeypatch.setattr(exports, "require_model", lambda *_: Checkpoint.objects.filter(pk=checkpoint).delete())

    assert "just been replaced" in ada.refusal("POST", "exports", body(checkpoint))["message"]


def test_a_gguf_export_says_what_to_install_until_a_worker_has_llama_cpp(ada, machine, job_id, tiny_model):
    export_id = submit(ada, job_id, format="gguf", quantization="q4_k_m")
    assert (
        "format to gguf" in ada.refusal("POST", "exports", body(job_id, quantization="f16"))["fields"]["quantization"]
    )
    schedule(timezone.now())
    assert "has llama.cpp, which a GGUF export needs. Install it" in read(ada, export_id)["waiting_reason"]
    other = Machine(tiny_model.parent, name="other")
    other.beat(has_llama_cpp=True)

    run = other.take(export_id)

    assert Export.objects.get().attempts.get().worker_id == other.id
    assert run.assignment["task"]["spec"]["quantization"] == "q4_k_m"
    assert read(ada, export_id)["name"].endswith("(gguf q4_k_m)")


def test_a_model_that_cannot_be_written_as_gguf_is_refused_before_it_is_queued(ada, job_id, monkeypatch):
    monkeypatch.delitem(gguf.ARCHITECTURES, "qwen2")

    refusal = ada.refusal("POST", "exports", body(job_id, format="gguf"))["fields"]["format"]

    assert "'qwen2' cannot be exported as GGUF" in refusal
    assert "Export it merged" in refusal


def test_a_gguf_export_gets_its_jobs_rows_for_as_long_as_they_are_kept(ada, machine):
    machine.beat(has_llama_cpp=True)
    run = machine.take(job_id := ada.validated_job())
    run.commit("result", 10)
    run.finish("succeeded")

    scored = machine.take(submit(ada, job_id, format="gguf"))
    scored.finish("failed")
    ada.call("DELETE", f"datasets/{Job.objects.get().inputs.get().dataset_id}")
    unscored = machine.take(submit(ada, job_id, format="gguf"))

    [rows] = scored.assignment["task"]["job"]["train_files"]
    assert [rows] == run.assignment["task"]["train_files"]
    assert rows in [file["name"] for file in scored.assignment["files"]]
    assert unscored.assignment["task"]["job"] is None
