import asyncio
import json

import hpcai
import pytest
from hpcai.cookbook import checkpoint_utils, renderers
from hpcai.cookbook.data import conversation_to_datum

from tests.clients.batches import data, loss_of, rows, train
from tests.clients.connections import WEIGHTS, archived_files
from tests.support.rest import chat_rows, loss_of_model, loss_of_reply


@pytest.fixture
def run(hpcai_service):
    return hpcai_service.create_lora_training_client("tiny", rank=4, seed=1)


def test_the_hpcai_tutorial_runs(hpcai_service, rest, tmp_path):
    run = hpcai_service.create_lora_training_client(base_model="tiny", rank=32)
    renderer = renderers.get_renderer("role_colon", run.get_tokenizer())
    conversations, steps, losses = [row["messages"] for row in chat_rows(48)], 12, []
    for step in range(steps):
        batch = [conversation_to_datum(each, renderer, 64) for each in conversations[4 * step : 4 * step + 4]]
        backward = run.forward_backward(batch, loss_fn="cross_entropy")
        stepped = run.optim_step(hpcai.AdamParams(learning_rate=1e-2 * (1 - step / steps)))
        losses.append(backward.result().metrics["loss:mean"])
        stepped.result()
    paths = asyncio.run(
        checkpoint_utils.save_checkpoint_async(run, "final", str(tmp_path), {"step": steps}, kind="both")
    )
    assert run.unload_model().result().model_id == run.model_id

    assert losses[-1] < 0.6 * losses[0], losses
    assert checkpoint_utils.get_last_checkpoint(str(tmp_path))["state_path"] == paths["state_path"]
    job = rest.succeeded(run.model_id)
    assert job["step"] == steps
    assert [entry["loss"] for entry in rest.all(f"jobs/{job['id']}/metrics")] == pytest.approx(losses, rel=1e-5)

    sampler = hpcai_service.create_sampling_client(paths["sampler_path"], "tiny")
    prompt = renderer.build_generation_prompt(conversations[0][:1])
    [reply] = sampler.sample(prompt, 1, hpcai.SamplingParams(max_tokens=3, temperature=0)).result().sequences
    assert renderer.tokenizer.decode(reply.tokens) == " bi"


def test_hpcai_lists_downloads_and_deletes(hpcai_service, run):
    catalog = hpcai_service.create_rest_client()
    state, sampler = run.save_state("same").result().path, run.save_weights_for_sampler("same").result().path

    def listed():
        return {each.checkpoint_path for each in catalog.list_checkpoints(run.model_id).result().checkpoints}

    assert "tiny" in [model.model_name for model in hpcai_service.get_server_capabilities().supported_models]
    assert listed() == {state, sampler}
    [newest] = catalog.list_training_runs(limit=1).result().training_runs
    assert (newest.training_run_id, newest.base_model, newest.lora_rank) == (run.model_id, "tiny", 4)
    assert (newest.last_checkpoint.checkpoint_path, newest.last_sampler_checkpoint.checkpoint_path) == (state, sampler)

    of_state = archived_files(catalog.download_checkpoint_archive_by_checkpoint_path(state).result())
    of_sampler = archived_files(catalog.download_checkpoint_archive_by_checkpoint_path(sampler).result())
    assert of_state[WEIGHTS] == of_sampler[WEIGHTS]
    assert json.loads(of_sampler["adapter_config.json"])["r"] == 4
    assert "optimizer.safetensors" in set(of_state) - set(of_sampler)

    with pytest.raises(hpcai.BadRequestError, match="sampler_weights/same or weights/same"):
        catalog.delete_checkpoint(run.model_id, "same").result()
    catalog.delete_checkpoint_by_checkpoint_path(sampler).result()
    assert listed() == {state}
    catalog.delete_checkpoint(run.model_id, "same").result()
    assert listed() == set()


def test_hpcai_resumes_with_the_optimizer_and_the_saved_layers(hpcai_service):
    run = hpcai_service.create_lora_training_client("tiny", rank=4, train_mlp=True)
    train(hpcai, run, 1)
    path = run.save_state("halfway").result().path
    expected = [train(hpcai, run, 2), loss_of(hpcai, run)]

    resumed = hpcai_service.create_training_client_from_state(path)
    run.load_state(path).result()

    for each in (resumed, run):
        assert [train(hpcai, each, 2), loss_of(hpcai, each)] == pytest.approx(expected, rel=1e-6)


def test_hpcai_samples_with_the_log_probabilities_that_training_sees(run):
    train(hpcai, run, 1)
    sampler, prompt = run.save_weights_and_get_sampling_client("now"), [5, 6, 7]

    settings = hpcai.SamplingParams(max_tokens=6, seed=3, stop=[])
    first, second = sampler.sample(hpcai.ModelInput.from_ints(prompt), 2, settings).result().sequences
    tokens = prompt + first.tokens
    computed = sampler.compute_logprobs(hpcai.ModelInput.from_ints(tokens)).result()
    batch = data(hpcai, [(tokens[:-1], {"target_tokens": tokens[1:], "weights": [1.0] * 8})])
    [output] = run.forward(batch, "cross_entropy").result().loss_fn_outputs

    assert (first.stop_reason, len(first.tokens)) == ("length", 6)
    assert first.tokens != second.tokens
    assert computed[0] is None
    assert computed[1:] == pytest.approx(output["logprobs"].data, abs=1e-4)
    assert computed[3:] == pytest.approx(first.logprobs, abs=1e-4)


def test_hpcai_errors_leave_the_run_usable(hpcai_service, run):
    before = loss_of(hpcai, run)

    for tokens, targets, message in [([1, 99_999], [2, 3], "99,?999"), ([1, 2], [2], "target_tokens")]:
        bad = data(hpcai, [*rows(1), (tokens, {"target_tokens": targets, "weights": [1.0] * len(targets)})])
        backward, stepped = run.forward_backward(bad, "cross_entropy"), run.optim_step(hpcai.AdamParams())
        with pytest.raises(ValueError, match=message):
            backward.result()
        stepped.result()
    with pytest.raises(hpcai.BadRequestError, match="no slash"):
        run.save_state("a/b").result()
    with pytest.raises(hpcai.APIStatusError, match="never"):
        run.load_state(f"hpcai://{run.model_id}/training/never").result()
    with pytest.raises(hpcai.BadRequestError, match="Did you mean 'tiny'"):
        hpcai_service.create_lora_training_client("tini")

    assert loss_of(hpcai, run) == before
    train(hpcai, run, 0)
    assert loss_of(hpcai, run) < before


def test_a_checkpoint_is_exported_and_continued_as_a_job(hpcai_service, rest, model_folder, tmp_path):
    run = hpcai_service.create_lora_training_client("tiny", rank=8, seed=0, train_mlp=True, train_unembed=True)
    tokenizer = run.get_tokenizer()
    prompt = tokenizer.apply_chat_template(chat_rows()[0]["messages"][:1], add_generation_prompt=True)["input_ids"]
    tokens = [*prompt, *tokenizer.encode("billing"), tokenizer.eos_token_id]
    weights = [0.0] * (len(prompt) - 1) + [1.0] * (len(tokens) - len(prompt))
    batch = data(hpcai, [(tokens[:-1], {"target_tokens": tokens[1:], "weights": weights})])
    for _ in range(3):
        run.forward_backward(batch, "cross_entropy")
        run.optim_step(hpcai.AdamParams(learning_rate=3e-3)).result()
    loss = run.forward(batch, "cross_entropy").result().metrics["loss:mean"]
    run.save_state("tuned").result()
    [checkpoint] = rest.all(f"jobs/{run.model_id}/checkpoints")

    training = {"max_steps": 2, "batch_size": 2, "shuffle": False, "learning_rate": 3e-3}
    dataset = rest.upload(chat_rows(1) * 4)
    job = rest.submit(dataset, start_from=checkpoint["id"], training=training, evaluation={"fraction": 0})
    export = rest.exported(sources=[{"id": checkpoint["id"]}], format="merged", precision="fp32")
    rest.succeeded(job)

    assert loss < 0.9 * loss_of_model(model_folder)
    assert loss_of_model(rest.download(export["id"], tmp_path / "merged", "exports")) == pytest.approx(loss, abs=1e-3)
    assert rest.all(f"jobs/{job}/metrics")[0]["loss"] == pytest.approx(loss, abs=1e-3)
    # And back again: a run goes on from the job's result.
    run.load_state(f"hpcai://{job}").result()
    _, of_result = loss_of_reply(model_folder, rest.download(job, tmp_path / "result"))
    assert of_result < loss
    assert run.forward(batch, "cross_entropy").result().metrics["loss:mean"] == pytest.approx(of_result, abs=1e-3)
