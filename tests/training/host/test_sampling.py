from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.plain_loop import PlainLoop
from tests.training.exports.folders import base_model, load
from tests.training.host.hosts import STEP, Driver, backward, data, shared_model, watching
from tuneyard.spec.interactive import Abandon, Drawn, Sample, Save
from tuneyard.training.host import sampling
from tuneyard.training.logprobs import head
from tuneyard.training.sampling import drawing, next_token

PROMPT = [5, 9, 200, 31]


def sample(**settings):
    return Sample(**{"prompt": PROMPT, "max_tokens": 8, "seed": 1, "stop_tokens": []} | settings)


def tokens_of(sampled):
    return [sequence.tokens for sequence in sampled.sequences]


def every_log_prob(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)


def take_turns(host, count):
    for _ in range(count):
        host.host.take_turn()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 1e-9}])
def test_greedy_replies_and_their_log_probabilities_are_the_plain_models(host, tiny_model, settings):
    host.train()
    folder = host.save()
    plain = PlainLoop(tiny_model, host.root / folder).model

    sampled = host.do(sample(folder=folder, top_logprobs=3, prompt_logprobs=True, **settings))

    [reply] = sampled.sequences
    every = every_log_prob(plain, PROMPT + reply.tokens[:-1])
    top = every[len(PROMPT) - 1 :].topk(3)
    assert (reply.tokens, reply.stop_reason) == (top.indices[:, 0].tolist(), "length")
    assert reply.logprobs == pytest.approx(top.values[:, 0].tolist(), abs=1e-3)
    assert np.array(reply.top_logprobs) == pytest.approx(np.stack([top.indices, top.values], axis=-1), abs=1e-3)
    assert sampled.prompt_logprobs == pytest.approx([None, *every[range(3), PROMPT[1:]].tolist()], abs=1e-3)


@pytest.mark.parametrize("chunked_head", [True, False])
def test_prompts_that_are_scored_together_each_get_the_plain_models_likeliest_tokens(
    host, tiny_model, monkeypatch, chunked_head
):
    monkeypatch.setattr(host.base, "scoring", replace(host.base.scoring, chunked_head=chunked_head))
    monkeypatch.setattr(head, "_LOGITS_AT_A_TIME", 1)
    host.train()
    folder = host.save()
    plain = PlainLoop(tiny_model, host.root / folder).model
    greedy = [*PROMPT, every_log_prob(plain, PROMPT)[-1].argmax().item()]
    asked = [(greedy, 1), ([*PROMPT, *range(80)], 3), ([7], 2), (PROMPT, 0)]

    ids = [
        host.send(sample(folder=folder, prompt=prompt, prompt_logprobs=True, top_prompt_logprobs=count))
        for prompt, count in asked
    ]

    found = [host.wait(id) for id in ids]
    for (prompt, count), sampled in zip(asked, found, strict=True):
        every = every_log_prob(plain, prompt)[:-1]
        assert sampled.prompt_logprobs == pytest.approx(
            [None, *every[range(len(every)), prompt[1:]].tolist()], abs=1e-3
        )
        assert list(map(len, sampled.top_prompt_logprobs)) == ([0] + [count] * len(every) if count else [])
        for pairs, row in zip(sampled.top_prompt_logprobs[1:], every, strict=False):
            assert [value for _, value in pairs] == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
            assert [value for _, value in pairs] == pytest.approx([row[token].item() for token, _ in pairs], abs=1e-3)
    # lm-evaluation-harness calls a token greedy only if the two numbers are equal.
    assert found[0].top_prompt_logprobs[-1] == [(greedy[-1], found[0].prompt_logprobs[-1])]


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "top_p", "nucleus"), [(None, 1, 1024), (5, 1, 1024), (9, 0.7, 1024), (None, 0.5, 2)])
def test_draws_follow_the_distribution_that_transformers_makes(host, tiny_model, monkeypatch, top_k, top_p, nucleus):
    monkeypatch.setattr(next_token, "_USUAL_NUCLEUS", nucleus)
    every = scores = every_log_prob(load(tiny_model), PROMPT)[-1:]
    for warp in (TemperatureLogitsWarper(0.4), TopKLogitsWarper(top_k or 259), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    sampled = host.do(sample(count=1024, max_tokens=1, temperature=0.4, top_k=top_k, top_p=top_p))

    drawn = np.concatenate(tokens_of(sampled))
    shares = np.bincount(drawn, minlength=len(expected)) / len(drawn)
    assert np.abs(shares - expected).max() < 0.05 < expected.max() / 2
    assert not shares[expected == 0].any()
    assert shares[expected > 0.01].all()
    assert [reply.logprobs[0] for reply in sampled.sequences] == pytest.approx(every[0, drawn].tolist(), abs=1e-3)


def test_a_seed_repeats_and_no_seed_does_not(host):
    seeded, again, negative, *unseeded = (
        tokens_of(host.do(sample(count=2, seed=seed))) for seed in (7, 7, -7, None, None)
    )

    assert seeded == again != negative
    assert seeded[0] != seeded[1]
    assert unseeded[0] != unseeded[1]


def test_bias_and_penalties_move_the_logits_as_openai_defines(host, tiny_model):
    bias = {65: 6, 66: 5}
    sampled = host.do(sample(temperature=0, max_tokens=12, logit_bias=bias, presence_penalty=1, frequency_penalty=0.7))

    [tokens] = tokens_of(sampled)
    every = every_log_prob(load(tiny_model), PROMPT + tokens[:-1])[len(PROMPT) - 1 :]
    every[:, list(bias)] += torch.tensor(list(bias.values()))
    for place, token in enumerate(tokens):
        counts = torch.bincount(torch.tensor(tokens[:place], dtype=torch.long), minlength=every.shape[1])
        assert token == (every[place] - 0.7 * counts - 1.0 * (counts > 0)).argmax()
    assert tokens.count(65) > 1
    assert set(tokens) - set(bias)


def test_a_reply_ends_with_its_stop_token_or_its_stop_text(host):
    tokenizer = host.base.renderer.tokenizer
    # "é" takes two tokens, and the stop token is a special one.
    likely = dict.fromkeys(tokenizer.encode("aé<|im_end|>"), 30)

    def reply(**settings):
        [sequence] = host.do(sample(logit_bias=likely, max_tokens=300, temperature=3, **settings)).sequences
        assert sequence.stop_reason == "stop"
        return tokenizer.decode(sequence.tokens)

    for stop, settings in [
        ("<|im_end|>", {"stop_tokens": None}),
        ("a", {"stop_tokens": tokenizer.encode("a")}),
        ("aé", {"stop_texts": ["", "never", "aé"]}),
        ("a<|im_end|>", {"stop_texts": ["a<|im_end|>"]}),
    ]:
        text = reply(**settings)
        assert text.index(stop) == len(text) - len(stop)

    only_b = {"prompt": tokenizer.encode("a"), "logit_bias": {tokenizer.encode("b")[0]: 100}}
    assert host.do(sample(stop_texts=["ab"], **only_b)).sequences[0].stop_reason == "length"


def test_replies_end_at_the_context_and_a_full_or_single_prompt_is_scored(host, monkeypatch):
    monkeypatch.setattr(host.base, "context_tokens", 12)

    for length, drawn in ((1, 11), (12, 1)):
        sampled = host.do(sample(prompt=[7] * length, max_tokens=None, prompt_logprobs=True))
        assert (len(sampled.sequences[0].tokens), len(sampled.prompt_logprobs)) == (drawn, length)


@pytest.mark.parametrize(
    ("kind", "joins"),
    [
        ("qwen2", True),
        ("gemma2", True),
        ("lfm2", False),
        *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in ("gpt2", "bloom")),
    ],
)
def test_samples_that_come_one_by_one_share_a_batch_and_draw_what_they_would_alone(tmp_path, kind, joins):
    host = Driver(shared_model(base_model(tmp_path / "model", kind)), tmp_path)
    asked = [
        sample(prompt=list(range(1, length)), seed=length, max_tokens=most, temperature=temperature)
        for length, most, temperature in [(3, 12, 1), (16, 3, 0), (2, 9, 0.5), (4, 8, 1), (9, 7, 1)]
    ]
    alone = [host.do(one).sequences[0] for one in asked]

    with watching(host) as shapes:
        ids = []
        for one in asked:
            ids.append(host.send(one))
            take_turns(host, 1)
        together = [host.wait(id).sequences[0] for id in ids]

    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]
    for first, second in zip(together, alone, strict=True):
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)
    assert max(rows for rows, _ in shapes) == (4 if joins else 1)


def test_a_full_batch_takes_a_watched_sample_at_once_and_the_rest_later(host, monkeypatch):
    monkeypatch.setattr(host.host._sampling, "_most_in_a_lane", 16)
    with watching(host) as shapes:
        ids = [host.send(sample(prompt=[number, 1], seed=number, max_tokens=4)) for number in range(40)]
        take_turns(host, 1)
        host.wait(host.send(sample(max_tokens=2, watched=True)))
        assert len(host.replies) == 1
        for id in ids:
            host.wait(id)

    assert [rows for rows, tokens in shapes if tokens > 1] == [16, 1, 16, 8]


def test_streams_on_different_weights_advance_together_and_add_up(host, monkeypatch):
    monkeypatch.setattr(drawing, "SECONDS_BETWEEN_DRAWN", 0)
    host.train()
    folder = host.save()
    host.replies.clear()
    ids = [host.send(sample(folder=weights, count=2, streamed=True, top_logprobs=1)) for weights in (None, folder)]

    base, tuned = (host.wait(id) for id in ids)

    assert [reply.id for reply in host.replies[:14]] == ids * 7
    assert tokens_of(base) != tokens_of(tuned)
    for id, sampled in zip(ids, (base, tuned), strict=True):
        for index, whole in enumerate(sampled.sequences):
            parts = [drawn.sequences[index] for drawn in host.outcomes[id][:-1]]
            for name in ("tokens", "logprobs", "top_logprobs"):
                assert [item for part in parts for item in getattr(part, name)] == getattr(whole, name)


def test_drawn_replies_are_coalesced_after_the_first_token(host, monkeypatch):
    monkeypatch.setattr(drawing, "SECONDS_BETWEEN_DRAWN", 3600)
    streamed, plain = host.send(sample(streamed=True)), host.send(sample())

    host.wait(streamed)

    assert [len(outcome.sequences[0].tokens) for outcome in host.outcomes[streamed]] == [1, 7, 8]
    assert not any(isinstance(outcome, Drawn) for outcome in host.outcomes[plain])


def test_weights_that_wait_for_a_lane_get_one_though_samples_keep_coming(host, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_LANES", 1)
    host.train()
    folder = host.save()
    host.send(sample(max_tokens=3))
    waiting = host.send(sample(folder=folder, max_tokens=3))

    for _ in range(6):
        host.send(sample(max_tokens=3))
        take_turns(host, 1)

    assert host.is_answered(waiting)


def test_training_goes_on_beside_a_long_sample_until_that_is_abandoned(host):
    host.train()
    long = host.send(sample(max_tokens=2000))
    take_turns(host, 3)

    host.do(backward(data(1)))
    host.do(STEP)
    assert not host.is_answered(long)
    host.send(Abandon(), id=long)

    [reply] = host.wait(long).sequences
    assert (len(reply.tokens) >= 3, reply.stop_reason, host.host.is_busy) == (True, None, False)
    host.send(Abandon(), id=long)
    assert len(host.outcomes[long]) == 1


def test_a_runs_sample_waits_for_its_save_and_can_be_abandoned_meanwhile(host):
    host.train()
    host.send(Save(folder="weights/new", with_optimizer=False), "a")
    kept, dropped = (host.send(sample(folder="weights/new"), "a") for _ in range(2))
    host.send(Abandon(), id=dropped)

    assert [len(host.wait(id).sequences[0].tokens) for id in (kept, dropped)] == [8, 0]


def test_out_of_memory_means_fewer_at_a_time_and_refuses_only_what_never_fits(host):
    asked = [sample(count=6, seed=1), sample(prompt=[3] * 50), sample(prompt=[8, 8], count=3, seed=2)]
    expected = [tokens_of(host.do(one)) for one in asked]

    with watching(host, fits=lambda rows, tokens: rows <= 2 and tokens < 50):
        first, long, last = map(host.wait, [host.send(one) for one in asked])

    assert [tokens_of(first), tokens_of(last)] == expected[::2]
    assert "ran out of memory for a sample of 50 tokens" in long.message


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.5, "top_logprobs": 2},
        {"prompt_logprobs": True, "streamed": True},
        {"prompt_logprobs": True, "top_prompt_logprobs": 2},
    ],
)
def test_weights_that_overflow_are_refused_and_other_samples_go_on(host, settings):
    host.train()
    folder = host.save()
    path = host.root / folder / "adapter_model.safetensors"
    save_file({name: weight * 1e30 for name, weight in load_file(path).items()}, path)
    other = host.send(sample())

    assert "not numbers" in host.refused(sample(folder=folder, **settings)).message

    assert len(host.wait(other).sequences[0].tokens) == 8
