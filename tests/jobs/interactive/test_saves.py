"""A run's checkpoints: their names, their uses and their end."""

from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from tests.support.hosts import Loop, kinds, outcome_of
from tests.support.server import streamed
from tuneyard.common.errors import ConflictError, UserError
from tuneyard.jobs.cleanup import retention, trash
from tuneyard.jobs.interactive import maintenance, operations, runs, saves, weights
from tuneyard.jobs.models import Bucket, Checkpoint, Operation, Quota, TrashedFolder
from tuneyard.jobs.storage.storages import NewStorage, create_storage
from tuneyard.jobs.submit import validation
from tuneyard.spec.interactive import Adapter, Sampled
from tuneyard.spec.manifest import content_md5
from tuneyard.spec.worker import Assignment


def stored_folders(home, pattern, later=timedelta(0)):
    """After everything that is due by then has been cleaned up."""
    maintenance.clean_up(timezone.now() + later)
    for row in TrashedFolder.objects.all():
        trash.purge(row.id, timezone.now())
    return {path.name for path in home.rglob(pattern)}


def test_named_checkpoints_lie_under_the_job_and_are_kept(home, ada, loop, side):
    made = [loop.save(f"step-{number}", purpose) for number in range(3) for purpose in ("state", "sampler")]
    side.work()
    retention.tidy(loop.id)

    assert len(ada.call("GET", f"jobs/{loop.id}/checkpoints")["results"]) == 6
    kept = stored_folders(home, f"jobs/{loop.id}/saves/*", timedelta(days=999))
    assert kept == {save.weights_id for save in made}


def test_a_name_is_replaced_only_where_that_was_asked_for(home, loop, side):
    loop.save("best")
    for _ in ("while it is queued", "once it is stored"):
        with pytest.raises(UserError, match="named 'best' already"):
            loop.save("best", overwrite=False)
        side.work()

    newer = loop.save("best")
    side.work()

    assert loop.saved("best").checkpoint_id == newer.weights_id
    assert stored_folders(home, "saves/*") == {newer.weights_id}
    with pytest.raises(UserError, match="Did you mean 'best'"):
        loop.saved("bets")


@pytest.mark.parametrize("name", ["", "a/b", "..", "a\0", "a\n", "x" * 201])
def test_a_bad_name_is_refused(loop, name):
    with pytest.raises(UserError, match="printable characters with no slash"):
        loop.save(name)


def test_a_sample_waits_for_the_save_that_makes_its_weights(loop, side):
    save = loop.save("", "sampler")
    sample, other = loop.sample(weights.trained(loop.actor, save.weights_id)), loop.sample()
    saving, drawing = side.poll()
    assert drawing["id"] == other.id

    side.answer(saving)

    assert side.work()[0]["operation"]["folder"] == saving["operation"]["folder"]
    assert isinstance(outcome_of(sample), Sampled)
    assert loop.names() == []


def test_a_failed_save_fails_its_samples_and_leaves_no_files(home, loop, side):
    loop.save("s", "sampler")
    sample, [saving] = loop.sample(loop.saved("s", "sampler")), side.poll()
    side.upload(saving)

    side.answer(saving, {"type": "refused", "message": "The disk is full.", "blame": "server"})

    assert side.work() == []
    assert "could not be saved" in outcome_of(sample).message
    assert stored_folders(home, "saves/*") == set()


def test_a_host_can_write_only_the_saves_that_it_was_given(loop, side):
    done = loop.save("done")
    side.work()
    queued = loop.save("not delivered")

    for path in (f"saves/{done.weights_id}/a", f"saves/{queued.weights_id}/a", "result/a", "a"):
        side.attempt.refusal("POST", "start-upload", {"path": path, "size": 1}, 409)


def test_a_save_has_the_address_policy_of_its_runs_bucket_and_not_of_its_hosts(ada, loop, side):
    loop.save("own")
    [errand] = side.poll()
    storage = create_storage(ada.team, NewStorage(name="other", region="local"))
    storage.bucket = Bucket.objects.create(kind="folder", name="own", team=ada.team, endpoint="http://127.0.0.1")
    storage.save()
    loop.run.job.row.update(storage=storage)
    start = {"path": f"{errand['upload']}/a", "size": 1}
    part = start | side.attempt.call("POST", "start-upload", start) | {"number": 1, "md5": content_md5(b"a")}

    assert side.attempt.call("POST", "sign-part", part)["policy"] is not None


def test_over_its_quota_a_run_can_keep_one_state_and_go_on_sampling(ada, loop, side):
    Quota.objects.create(team=ada.team, storage_gib=0)

    loop.save("latest"), loop.save("", "sampler")
    for _ in ("while it is queued", "once it is stored"):
        for purpose in ("state", "sampler"):
            with pytest.raises(UserError, match="under a quota"):
                loop.save("more", purpose)
        loop.save("latest")
        side.work()

    assert loop.names() == ["latest"]


def test_temporary_and_expiring_checkpoints_go_but_not_a_live_runs_newest(home, loop, side):
    _, newest, _ = loop.save("", "sampler"), loop.save("", "sampler"), loop.save("brief", "sampler", ttl_seconds=60)
    side.work()
    assert len(stored_folders(home, "saves/*")) == 3

    assert stored_folders(home, "saves/*", timedelta(hours=2)) == {newest.weights_id}
    runs.cancel(loop.id)
    assert stored_folders(home, "saves/*", timedelta(hours=2)) == set()


def test_a_deleted_state_is_unlisted_at_once_and_kept_while_a_run_rests_on_it(home, ada, loop, side):
    loop.train()
    save = loop.save("only")
    side.work()
    second = Loop(ada, loop.saved("only"), with_optimizer=True)
    side.work()

    saves.delete(Checkpoint.objects.get(), ada.membership)
    runs.cancel(loop.id)

    assert (loop.names(), stored_folders(home, "saves/*")) == ([], {save.weights_id})
    with pytest.raises(UserError, match="no job or checkpoint"):
        weights.trained(ada.membership, save.weights_id)
    ada.refusal("DELETE", f"jobs/{loop.id}", status=409)
    newer = second.save("own")
    side.work()
    assert stored_folders(home, "saves/*") == {newer.weights_id}


def test_a_result_outlives_the_state_whose_files_it_shares_and_goes_with_its_job(home, ada, loop, side):
    loop.train()
    save = loop.save("last")
    side.work()
    runs.pause(loop.id)
    side.work()
    runs.close(loop.run)

    saves.delete(Checkpoint.objects.get(name="last"))
    retention.tidy(loop.id)

    assert stored_folders(home, "saves/*") == {save.weights_id}
    assert saves.untidy_jobs(timezone.now()) == set(), "Every sweep would come back to it"
    [file] = ada.call("GET", f"jobs/{loop.id}/artifacts")["results"]
    assert streamed(Client().get(file["url"])) == save.id.encode()
    ada.call("DELETE", f"jobs/{loop.id}")
    assert stored_folders(home, "saves/*") == set()


def test_a_parked_run_that_only_loaded_anothers_state_says_that_it_has_no_result(ada, loop, side):
    loop.save("theirs")
    side.work()
    second = Loop(ada, loop.saved("theirs"))
    side.work()
    runs.pause(second.id)
    side.work()

    runs.close(second.run)

    assert second.job["status"] == "succeeded"
    assert not Checkpoint.objects.filter(job=second.id).exists()
    assert "The run has no result" in str(ada.call("GET", f"jobs/{second.id}/events")["results"])


def test_a_refusal_that_comes_after_a_saves_commit_leaves_its_files(home, loop, side):
    save = loop.save("kept")
    [errand] = side.poll()
    stale = Operation.objects.get(pk=save.pk)
    side.answer(errand)

    operations.refuse([stale], "Its host was lost.")

    assert stored_folders(home, "saves/*") == {save.weights_id}


def test_a_sample_keeps_no_gpu_waiting_for_the_save_of_a_paused_run(loop, side):
    save = loop.save("", "sampler")
    sample = loop.sample(weights.trained(loop.actor, save.weights_id))

    runs.pause(loop.id)

    assert side.work() == []
    assert "their run is paused" in outcome_of(sample).message


def test_a_large_request_is_deleted_when_a_poll_refuses_it(home, loop, side):
    gone = weights.Weights(loop.run.job.model, loop.run.job, "ckpt_gone")
    sample = loop.sample(gone, stop_texts=["x" * 40_000])
    assert len(stored_folders(home, "operations/*")) == 1

    side.work()

    assert "were deleted" in outcome_of(sample).message
    assert stored_folders(home, "operations/*") == set()


def test_only_the_newest_automatic_state_is_kept(ada, loop, side):
    for _ in range(2):
        loop.train()
        side.work()
        runs.pause(loop.id)
        side.work()
        runs.resume(loop.id)

    [name] = loop.names()
    assert name.startswith("automatic-2-")


def test_old_results_are_swept_with_their_payloads(home, loop, side):
    loop.forward(length=20_000)
    side.work()
    waiting = loop.forward(length=20_000)
    assert len(stored_folders(home, "operations/*")) == 2

    assert len(stored_folders(home, "operations/*", timedelta(hours=2))) == 1

    assert Operation.objects.get() == waiting
    assert kinds(side.work()) == ["forward"]


def test_a_run_keeps_one_shape_once_it_has_checkpoints(ada, loop, side):
    narrow = Loop(ada, adapter=Adapter(rank=2))
    narrow.save("narrow"), loop.save("wide")
    fresh = Loop(ada)
    fresh.load(narrow.saved("narrow"))
    side.work()

    assert fresh.run.adapter.rank == fresh.job["spec"]["tuning"]["rank"] == 2
    with pytest.raises(UserError, match="another rank"):
        loop.load(narrow.saved("narrow"))


def test_a_checkpoint_can_be_exported_and_continued_as_a_job(ada, machine, loop, side):
    save = loop.save("good")
    side.work()

    export = ada.call("POST", "exports", {"sources": [{"id": save.weights_id}]})
    task = Assignment.model_validate(machine.take(export["id"]).assignment).task
    job_id = ada.call("POST", "jobs", ada.spec(start_from=save.weights_id))["id"]
    validation.validate_job(job_id)

    assert (task.inputs[0].spec.method, task.inputs[0].data) == ("interactive", [])
    assert ada.job(job_id)["spec"]["tuning"] == loop.job["spec"]["tuning"]
    assert machine.take(job_id).weights() == {"start/adapter_model.safetensors": save.id}


def test_a_save_in_an_endpoints_history_outlives_a_save_under_its_name(ada, loop, side):
    first = loop.save("best", "sampler").weights_id
    side.work()
    ada.call("POST", "endpoints", {"name": "support", "model": first})
    second = loop.save("best", "sampler").weights_id
    side.work()
    ada.call("PATCH", "endpoints/support", {"model": second})

    saves.tidy(loop.id)

    assert ada.call("POST", "endpoints/support/rollback")["model"] == first
    assert loop.names() == ["best", f"best-{first[-8:]}"]
    with pytest.raises(ConflictError, match="The endpoint 'support' serves"):
        saves.set_ttl(Checkpoint.objects.get(pk=first), 60)


def test_an_automatic_save_in_an_endpoints_history_outlives_the_next_state(ada, loop, side):
    first = loop.save("first").weights_id
    side.work()
    Checkpoint.objects.filter(pk=first).update(is_automatic=True)
    ada.call("POST", "endpoints", {"name": "support", "model": first})

    loop.save("second")
    side.work()

    assert loop.names() == ["first", "second"]
