"""Losses and updated weights, against a plain local PyTorch and PEFT loop."""

import hpcai
import pytest
import tinker
import torch

from tests.clients.batches import data, rows
from tests.clients.connections import connect_hpcai, connect_tinker, hpcai_weights, sending_twice, tinker_weights
from tests.support.plain_loop import PlainLoop
from tuneyard.spec.interactive import Adapter

# With the clients' eps of 1e-12, a gradient that is only rounding noise would move its weight by a whole step.
ADAM = {"learning_rate": 3e-3, "beta1": 0.8, "beta2": 0.9, "eps": 1e-5}


def plain_data(plain_rows):
    return [
        {"tokens": tokens, "inputs": {name: {"data": values} for name, values in inputs.items()}}
        for tokens, inputs in plain_rows
    ]


class Pair:
    """A run with its client's default layers, and the plain loop that it must equal."""

    def __init__(self, client, service, model_folder, seed, rank=4):
        self.client, self.service = client, service
        made = service.create_lora_training_client("tiny", rank=rank, seed=seed)
        self.run = made.result() if client is tinker else made
        everything = client is tinker
        self.plain = PlainLoop(model_folder, Adapter(rank=rank, seed=seed, train_mlp=everything, train_head=everything))
        self._first = self.plain.weights()
        self._awaited = []

    def backward(self, plain_rows, loss="cross_entropy", settings=None):
        future = self.run.forward_backward(data(self.client, plain_rows), loss, *([settings] if settings else []))
        self._awaited.append((future, self.plain.forward(plain_data(plain_rows), loss, settings)))

    def step(self, weight_decay=0, grad_clip_norm=0):
        more = {"weight_decay": weight_decay, "grad_clip_norm": grad_clip_norm} if self.client is tinker else {}
        future = self.run.optim_step(self.client.AdamParams(**ADAM, **more))
        norm = self.plain.step(ADAM | {"weight_decay": weight_decay, "max_grad_norm": grad_clip_norm})
        self._awaited.append((future, norm))

    def compare(self, tinker_rest=None):
        """Nothing was awaited before this, so everything was queued at once."""
        for future, expected in self._awaited:
            result = future.result()
            if isinstance(expected, float):
                assert result.metrics["grad_norm"] == pytest.approx(expected, rel=1e-3)
                continue
            assert result.metrics["loss:sum"] == pytest.approx(expected[0], rel=1e-4, abs=1e-4)
            for output, logprobs in zip(result.loss_fn_outputs, expected[1], strict=True):
                assert output["logprobs"].tolist() == pytest.approx(logprobs, abs=2e-4)
        weights = (
            tinker_weights(tinker_rest, self.run) if self.client is tinker else hpcai_weights(self.service, self.run)
        )
        expected = self.plain.weights()
        torch.testing.assert_close(weights, expected, atol=ADAM["learning_rate"] / 50, rtol=0)
        assert max((expected[name] - self._first[name]).abs().max() for name in expected) > ADAM["learning_rate"] / 2


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("cross_entropy", None),
        ("importance_sampling", None),
        ("ppo", None),
        ("ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 1.05}),
        ("cispo", None),
        ("cispo", {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}),
        ("dro", None),
        ("dro", {"beta": 0.5}),
    ],
)
def test_each_loss_equals_the_plain_loop(tinker_service, tinker_rest, model_folder, loss, settings):
    pair = Pair(tinker, tinker_service, model_folder, seed=1)

    for seed in range(2):
        pair.backward(rows(seed, loss=loss), loss, settings)
        pair.step(weight_decay=0.5, grad_clip_norm=1.0)

    pair.compare(tinker_rest)


def interleave(hpcai_service, tinker_service, tinker_rest, model_folder):
    """Each run has gradients pending while the others step."""
    pairs = [
        Pair(hpcai, hpcai_service, model_folder, seed=2),
        Pair(tinker, tinker_service, model_folder, seed=3, rank=8),
        Pair(tinker, tinker_service, model_folder, seed=4, rank=8),
    ]
    for step, loss in enumerate(["cross_entropy", "importance_sampling", "ppo"]):
        for number, pair in enumerate(pairs):
            pair.backward(rows(10 * step + number, loss=loss), loss)
        for number, pair in enumerate(pairs):
            pair.backward(rows(100 + 10 * step + number))
            pair.step()
    for pair in pairs:
        pair.compare(tinker_rest)


def test_interleaved_runs_equal_the_plain_loop(hpcai_service, tinker_service, tinker_rest, model_folder):
    interleave(hpcai_service, tinker_service, tinker_rest, model_folder)


def test_with_every_request_sent_twice_runs_equal_the_plain_loop(rest, tinker_rest, model_folder):
    def run_count():
        return tinker_rest.list_training_runs().result().cursor.total_count

    before = run_count()

    with sending_twice(rest.url) as (url, routes), connect_tinker(url) as tinker_service:
        interleave(connect_hpcai(url), tinker_service, tinker_rest, model_folder)

    assert (routes["forward_backward"], routes["optim_step"]) == (18, 9)
    assert run_count() == before + 3


def test_a_batch_that_the_client_splits_equals_the_plain_loop(hpcai_service, model_folder):
    pair = Pair(hpcai, hpcai_service, model_folder, seed=5)

    pair.backward(rows(0, count=130))
    pair.step()

    pair.compare()


def preference_loss(_, logprobs):
    """Not linear, and with gradients of both signs."""
    margin = logprobs[0].mean() - logprobs[1].mean()
    loss = -torch.nn.functional.logsigmoid(margin) + logprobs[2].exp().sum()
    return loss, {"margin": margin.item()}


@pytest.mark.parametrize("client", [hpcai, tinker], ids=["hpcai", "tinker"])
def test_a_custom_loss_equals_the_plain_loop(client, request, tinker_rest, model_folder):
    pair = Pair(client, request.getfixturevalue(f"{client.__name__}_service"), model_folder, seed=6)

    for seed in range(2):
        result = pair.run.forward_backward_custom(data(client, rows(seed)), preference_loss).result()
        logprobs = []
        for tokens, inputs in rows(seed):
            every = pair.plain.model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
            logprobs.append(every[range(len(tokens)), inputs["target_tokens"]])
        loss, metrics = preference_loss(None, logprobs)
        loss.backward()
        pair.step()
        assert result.metrics["margin"] == pytest.approx(metrics["margin"], abs=1e-4)

    pair.compare(tinker_rest)
