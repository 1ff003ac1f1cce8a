from dataclasses import replace
from itertools import repeat

import numpy as np
import pytest
import torch

from tests.training.architectures import random_model
from tests.training.jobs import full_precision
from tuneyard.training.engines.base import Engine
from tuneyard.training.sampling.requests import Past, Request
from tuneyard.training.sampling.sampler import Sampler

PROMPTS = [[5, 9, 200, 31, 7, 88, 41, 3, 19], [17], [5, 9, 200], [17], [120, 64, 64, 2, 250]]
# One token in eight, so that replies end at different lengths.
STOP_TOKENS = list(range(0, 256, 8))


def sampler_of(kind="llama", **changes):
    return replace(Sampler(random_model(kind), Engine(full_precision(), 0), STOP_TOKENS, context_tokens=64), **changes)


def watch_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom", "lfm2"])
def test_greedy_replies_equal_generate(kind):
    sampler = sampler_of(kind, batch_size=4)

    replies = sampler.greedy(PROMPTS, max_tokens=12)

    for prompt, reply in zip(PROMPTS, replies, strict=True):
        tokens = torch.tensor([prompt], device=sampler.model.device)
        expected = sampler.model.generate(tokens, do_sample=False, max_new_tokens=12, eos_token_id=STOP_TOKENS)
        assert reply == expected[0, len(prompt) :].tolist()


def test_replies_behind_a_shared_beginning_equal_generate_past_the_caches_spare_room():
    prompts, sampler = [[*range(1, 18), *prompt] for prompt in PROMPTS], sampler_of(stop_token_ids=[])
    inputs = (torch.tensor([prompt], device=sampler.model.device) for prompt in prompts)
    whole = [
        sampler.model.generate(one, do_sample=False, max_new_tokens=36, eos_token_id=None)[0, -36:].tolist()
        for one in inputs
    ]

    assert sampler.greedy(prompts, max_tokens=36) == whole


def test_a_reply_follows_from_its_seed_whatever_its_batch_and_the_global_generator():
    sampler, seeds = sampler_of(), [(7, index) for index in range(len(PROMPTS))]
    together = sampler.sample(PROMPTS, seeds, max_tokens=10, temperature=1)

    torch.manual_seed(123)
    state = torch.get_rng_state()
    apart = replace(sampler, batch_size=2).sample(PROMPTS[::-1], seeds[::-1], max_tokens=10, temperature=1)

    assert apart[::-1] == together
    assert together[1] != together[3]
    assert torch.equal(torch.get_rng_state(), state)


def test_draws_follow_the_models_distribution_at_the_temperature():
    sampler, draws = sampler_of(batch_size=4000), 4000
    logits = sampler.model(input_ids=torch.tensor([[17]], device=sampler.model.device)).logits[0, 0]
    expected = (logits / 0.4).softmax(dim=0).detach().cpu().numpy()

    replies = sampler.sample([[17]] * draws, [(index,) for index in range(draws)], max_tokens=1, temperature=0.4)

    shares = np.bincount(np.concatenate(replies), minlength=len(expected)) / draws
    assert np.abs(shares - expected).max() < 0.025 < expected.max() / 2


def test_a_prompt_is_read_once_for_its_group_and_finished_replies_are_dropped():
    sampler = sampler_of()
    shapes = watch_shapes(sampler.model)

    replies = sampler.sample([PROMPTS[0]] * 6, [(index,) for index in range(6)], max_tokens=20, temperature=1)

    lengths = [len(reply) for reply in replies]
    assert len(set(lengths)) > 1
    assert shapes[0] == (1, len(PROMPTS[0]))
    assert shapes[1:] == [(sum(length > done for length in lengths), 1) for done in range(1, max(lengths))]


def test_no_more_than_the_batch_size_run_at_a_time():
    sampler = sampler_of(batch_size=2, stop_token_ids=[])
    shapes = watch_shapes(sampler.model)

    replies = sampler.greedy(PROMPTS, max_tokens=3)

    assert [len(reply) for reply in replies] == [3] * 5
    assert max(rows for rows, _ in shapes) == 2


def test_replies_end_at_the_models_context():
    replies = sampler_of(context_tokens=12, stop_token_ids=[]).greedy(PROMPTS, max_tokens=8)

    assert [len(reply) for reply in replies] == [3, 8, 8, 8, 7]


@pytest.mark.parametrize(
    ("kind", "shares"), [("llama", True), ("gpt2", True), ("gemma2", False), ("bloom", False), ("lfm2", False)]
)
def test_what_all_greedy_prompts_start_with_is_read_once_and_changes_no_reply(kind, shares):
    sampler, prompts = sampler_of(kind), [[*range(33, 53), *prompt] for prompt in PROMPTS]
    alone = [sampler.greedy([prompt], max_tokens=12)[0] for prompt in prompts]
    shapes = watch_shapes(sampler.model)

    assert sampler.greedy(prompts, max_tokens=12) == alone
    assert (shapes[:2] == [(1, 20), (4, 9)]) == shares


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom", "lfm2"])
def test_later_turns_go_on_from_the_cache_as_if_all_were_read_again(kind):
    sampler = sampler_of(kind, stop_token_ids=range(0, 256, 3))
    prompts, pasts, reused = [list(prompt) for prompt in PROMPTS], [Past() for _ in PROMPTS], 0

    with sampler.kept_ready(sampler.model):
        for _ in range(3):
            reused += all(pasts)
            kept, anew = (
                sampler.answer(
                    [Request(*one, 1, (place,), past=past) for place, (*one, past) in enumerate(each)],
                    int,
                    sampler.model,
                )
                for each in (zip(prompts, repeat(60), pasts), zip(prompts, repeat(60), repeat(None)))
            )
            assert kept == anew
            for place, (prompt, drawn) in enumerate(zip(prompts, kept, strict=True)):
                prompt += drawn.tokens + [7] * place

    assert reused == 2 or kind != "llama"


def test_the_heads_weights_are_not_copied_for_each_prompt():
    sampler, given = sampler_of("llama"), []
    sampler.model.get_output_embeddings().register_forward_hook(lambda _, inputs, output: given.append(inputs[0]))

    sampler.greedy(PROMPTS, 1)

    assert given
    assert all(inputs.is_contiguous() for inputs in given)
