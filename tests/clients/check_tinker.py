import os
import pickle

import httpx
import pytest
import tinker
import torch

from tests.clients.batches import data, loss_of, rows, train
from tests.clients.connections import connect_tinker

PROMPT = tinker.ModelInput.from_ints([5, 6, 7])


@pytest.fixture
def run(tinker_service):
    return tinker_service.create_lora_training_client("tiny", seed=1).result()


def test_every_tinker_client_finds_the_tokenizer_that_the_folder_names(tinker_service, run):
    path = run.save_weights_for_sampler("first").result().path
    samplers = [run.save_weights_and_get_sampling_client(), tinker_service.create_sampling_client(model_path=path)]

    for client in [run, *(sampler.result() for sampler in samplers)]:
        assert client.get_tokenizer().name_or_path == os.environ["TOKENIZER_FOLDER"]
    handed_back = tinker_service.create_sampling_client(path, run.get_info().model_data.model_name).result()
    assert len(handed_back.compute_logprobs(PROMPT).result()) == 3


def test_a_tinker_sampler_keeps_the_weights_that_it_was_made_with(tinker_service, run):
    base = tinker_service.create_sampling_client(base_model="tiny").result()
    untrained = run.save_weights_and_get_sampling_client().result()
    train(tinker, run, 1)
    trained = pickle.loads(pickle.dumps(run.save_weights_and_get_sampling_client().result()))

    of_base, before, after = [each.compute_logprobs(PROMPT).result()[1:] for each in (base, untrained, trained)]
    batch = data(tinker, [([5, 6], {"target_tokens": [6, 7], "weights": [1.0, 1.0]})])
    [output] = run.forward(batch, "cross_entropy").result().loss_fn_outputs

    assert before == pytest.approx(of_base, abs=1e-5)
    assert after == pytest.approx(output["logprobs"].tolist(), abs=1e-4)
    assert after != pytest.approx(before, abs=1e-2)
    assert base.compute_logprobs(PROMPT, prompt_logprobs_last_n=1).result() == [None, None, pytest.approx(of_base[1])]


def test_tinker_sampling_settings_apply(tinker_service, run):
    sampler, tokenizer = tinker_service.create_sampling_client(base_model="tiny").result(), run.get_tokenizer()

    def sample(count=1, alternatives=0, **settings):
        settings = tinker.SamplingParams(**{"max_tokens": 24, "stop": []} | settings)
        return sampler.sample(PROMPT, count, settings, topk_sample_logprobs=alternatives).result().sequences

    [greedy] = sample(temperature=0, alternatives=3)
    assert [row[0] for row in greedy.topk_logprobs] == [
        (token, pytest.approx(logprob)) for token, logprob in zip(greedy.tokens, greedy.logprobs, strict=True)
    ]
    assert {len(row) for row in greedy.topk_logprobs} == {3}
    assert sample(top_k=1)[0].tokens == sample(top_p=1e-6)[0].tokens == greedy.tokens

    seeded = [each.tokens for each in sample(3, seed=7)]
    assert seeded == [each.tokens for each in sample(3, seed=7)] != [each.tokens for each in sample(3, seed=8)]

    letter = next(token for token in greedy.tokens if tokenizer.decode([token]).isascii())
    for stop in ([letter], tokenizer.decode([letter])):
        [stopped] = sample(temperature=0, stop=stop)
        assert (stopped.stop_reason, stopped.tokens) == ("stop", greedy.tokens[: greedy.tokens.index(letter) + 1])


def test_tinker_resumes_with_or_without_the_optimizer(tinker_service, run):
    train(tinker, run, 1)
    path = run.save_state("halfway").result().path
    first, second = train(tinker, run, 2), loss_of(tinker, run)

    whole = tinker_service.create_training_client_from_state_with_optimizer(path).result()
    weights_only = tinker_service.create_training_client_from_state(path).result()

    assert [train(tinker, whole, 2), loss_of(tinker, whole)] == pytest.approx([first, second], rel=1e-6)
    assert train(tinker, weights_only, 2) == pytest.approx(first, rel=1e-6)
    assert loss_of(tinker, weights_only) != pytest.approx(second, rel=1e-3)


def test_several_targets_a_position_come_back_in_their_shape(run):
    targets = torch.tensor([[6, 9, 11], [7, 9, 12], [8, 1, 2], [3, 4, 5]])
    # Mostly zeros, which the client sends as a sparse tensor.
    weights = torch.zeros(4, 3)
    weights[1, 2] = 0.5
    wide = ([5, 6, 7, 8], {"target_tokens": targets, "weights": weights})
    narrow = ([5, 6, 7, 8], {"target_tokens": targets[:, 2].tolist(), "weights": [0.0] * 4})
    batch = data(tinker, [wide, narrow])

    result = run.forward_backward(batch, "cross_entropy").result()

    assert batch[0].loss_fn_inputs["weights"].sparse_crow_indices
    of_wide, of_narrow = [output["logprobs"].to_torch() for output in result.loss_fn_outputs]
    torch.testing.assert_close(of_wide[:, 2], of_narrow)
    assert result.metrics["loss:sum"] == pytest.approx(-0.5 * of_narrow[1].item())


def test_tinker_errors_leave_the_run_usable(tinker_service, tinker_rest, run):
    before, batch = loss_of(tinker, run), data(tinker, rows(1))
    path = run.save_state("taken").result().path
    sampler = run.save_weights_and_get_sampling_client().result()
    image = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"png", format="png", expected_tokens=2)])
    pair = {"target_tokens": [1, 2], "weights": [1.0, 1.0]}
    muon = tinker.types.DimuonOptimizerConfig()

    def backward(tokens, inputs):
        return run.forward_backward(data(tinker, [(tokens, inputs)]), "cross_entropy")

    for call, message in [
        (lambda: backward([1, 99_999], pair), "99,?999"),
        (lambda: backward([1, 2, 3], pair), "target_tokens"),
        (lambda: backward([1, 2], pair | {"weights": [1.0, float("nan")]}), "NaN"),
        (lambda: run.forward_backward(batch, "stable_reinforce"), "'stable_reinforce' is not offered. Choose from"),
        (lambda: run.forward_backward(batch, "ppo"), "logprobs|advantages"),
        (lambda: run.forward_backward(batch, "cross_entropy", {"gamma": 1.0}), "gamma"),
        (lambda: run.forward([tinker.Datum(model_input=image, loss_fn_inputs=pair)], "cross_entropy"), "image"),
        (lambda: run.optim_step(tinker.types.DimuonParams(learning_rate=1)), "Step with AdamParams"),
        (lambda: run.save_state("taken"), "taken"),
        (lambda: run.save_weights_external("secret", age_encryption_recipients=["age1"]), "encrypted"),
        (lambda: tinker_service.create_lora_training_client("tiny", optimizer=muon), "dimuon is not offered"),
        (lambda: sampler.sample(PROMPT, 1, tinker.SamplingParams(), True, topk_prompt_logprobs=2), "not offered"),
        (lambda: sampler.compute_logprobs(tinker.ModelInput.from_ints([99_999])), "99,?999"),
        (lambda: tinker_rest.publish_checkpoint_from_tinker_path(path), "Publishing is not offered"),
    ]:
        with pytest.raises((tinker.BadRequestError, tinker.RequestFailedError), match=message):
            call().result()
    run.optim_step(tinker.AdamParams()).result()

    assert loss_of(tinker, run) == before
    train(tinker, run, 0)
    assert loss_of(tinker, run) < before


def test_tinker_lists_and_deletes(rest, tinker_rest):
    with connect_tinker(rest.url) as service:
        run = service.create_lora_training_client("tiny", 4, train_mlp=False, user_metadata={"by": "ada"}).result()
        state = run.save_state("archive", ttl_seconds=3600, user_metadata={"epoch": "1"}).result().path
        external = run.save_weights_external("archive").result().path
        run.save_weights_and_get_sampling_client().result()
        service.create_sampling_client(model_path=state).result()

        def listed():
            return {each.tinker_path: each for each in tinker_rest.list_checkpoints(run.model_id).result().checkpoints}

        assert (
            set(listed())
            == {state, external}
            == {f"tinker://{run.model_id}/{each}weights/archive" for each in ("", "external_")}
        )
        saved = listed()[state]
        assert (saved.checkpoint_type, saved.user_metadata) == ("training", {"epoch": "1"})
        assert (saved.expires_at - saved.time).total_seconds() == pytest.approx(3600, abs=120)
        assert saved.size_bytes > listed()[external].size_bytes > 0
        assert saved in tinker_rest.list_user_checkpoints(limit=2).result().checkpoints
        info = tinker_rest.get_weights_info_by_tinker_path(state).result()
        assert (info.base_model, info.lora_rank, info.train_mlp, info.train_unembed) == ("tiny", 4, False, True)
        shown = tinker_rest.get_training_run_by_tinker_path(state).result()
        assert (shown.user_metadata, shown.last_checkpoint) == ({"by": "ada"}, saved)
        assert tinker_rest.list_training_runs(limit=1).result().training_runs == [shown]

        [session_id] = tinker_rest.list_sessions(limit=1).result().sessions
        session = tinker_rest.get_session(session_id).result()
        assert session.training_run_ids == [run.model_id]
        assert [tinker_rest.get_sampler(each).result().model_path for each in session.sampler_ids] == [state]

        tinker_rest.set_checkpoint_ttl_from_tinker_path(state, None).result()
        assert listed()[state].expires_at is None
        tinker_rest.delete_checkpoint_from_tinker_path(external).result()
        assert set(listed()) == {state}

    rest.succeeded(rest.call("GET", "jobs")["results"][0]["id"])
    address = f"{rest.url}/finetunesdk/api/v1/training_runs/{run.model_id}"
    httpx.delete(address, headers=rest.http.headers, trust_env=False).raise_for_status()
    with pytest.raises(tinker.NotFoundError, match="has no run"):
        tinker_rest.get_training_run(run.model_id).result()


def test_a_script_that_raises_fails_its_run_and_keeps_its_weights(rest, tinker_service, tinker_rest):
    service = connect_tinker(rest.url)
    run = service.create_lora_training_client("tiny", 4).result()
    train(tinker, run, 1)
    trained = loss_of(tinker, run)

    service.close("errored", "Division by zero.").result()

    job = rest.wait(rest.call("GET", "jobs")["results"][0]["id"], lambda job: job["status"] == "failed")
    assert "Division by zero." in job["error"]["message"]
    path = tinker_rest.get_training_run(run.model_id).result().last_checkpoint.tinker_path
    resumed = tinker_service.create_training_client_from_state_with_optimizer(path).result()
    assert loss_of(tinker, resumed) == pytest.approx(trained, rel=1e-6)
