"""GRPO's loss variants, its KL term and its correction for another sampler, against one step of stock TRL."""

from dataclasses import replace

import pytest
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.training.jobs import Job, full_precision, problem, relative_error
from tests.training.methods.test_parity import (
    BUDGETS,
    REPLIES,
    ScriptedSampler,
    assert_same_step,
    one_step,
    stock_config,
    stock_model,
)
from tuneyard.spec.events import Rollouts
from tuneyard.training.methods.grpo import GrpoTrainer
from tuneyard.training.sampling.requests import Drawn

TEMPERATURE, LONGEST = 0.8, 20
# Every reply to the second prompt scores 0, so only the KL term has a gradient there.
REWARDS = [{"type": "regex", "pattern": "7$"}]


class OtherCopy(ScriptedSampler):
    """Like vLLM, it also says how likely it found each token, which is not quite what the trained model finds."""

    def sample(self, prompts, *settings):
        replies = super().sample(prompts)
        return replies, [[-6.0 + place / 8 for place in range(len(reply))] for reply in replies]

    def generate(self, model, requests, between_tokens):
        return list(map(Drawn, *self.sample([request.prompt for request in requests])))


def stock_step(folder, model, loss="dapo", kl_weight=0, other_copy=False, **more):
    settings = {"loss_type": loss, "beta": kl_weight, "temperature": TEMPERATURE, "max_completion_length": LONGEST}
    settings |= more
    settings["vllm_importance_sampling_mode"] = "token_truncate"
    stock = GRPOTrainer(
        stock_model(model),
        lambda completions, **_: [float(reply[0]["content"].endswith("7")) for reply in completions],
        stock_config(
            GRPOConfig, folder, per_device_train_batch_size=12, num_generations=4, logging_steps=1, **settings
        ),
        Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in REPLIES]),
    )
    sampler = OtherCopy(AutoTokenizer.from_pretrained(model))
    stock.use_vllm = other_copy
    stock._generate_single_turn = lambda prompts, *_: (*sampler.sample(prompts), None)
    return one_step(stock), stock.state.log_history[0]


def our_job(folder, model, **grpo):
    grpo |= {"group_size": 4, "temperature": TEMPERATURE, "max_completion_tokens": LONGEST, "rewards": REWARDS}
    rows = [problem(question, "7") for question in REPLIES]
    return Job.create(folder, model, rows, method="grpo", training={"batch_size": 3}, grpo=grpo)


def assert_same_at_every_budget(job, expected, **parts):
    for budget in BUDGETS:
        session = replace(job.session(full_precision()), **parts)
        with session.scorer:
            assert_same_step(GrpoTrainer, session, budget, expected)


@pytest.mark.parametrize(("loss", "kl_weight"), [("dr_grpo", 0), ("dapo", 0.3), ("grpo", 0.3)])
def test_loss_gradients_and_kl_equal_stock_trl(tmp_path, tiny_model, loss, kl_weight):
    expected, logged = stock_step(tmp_path, tiny_model, loss, kl_weight)
    job = our_job(tmp_path, tiny_model, loss=loss, kl_weight=kl_weight)

    assert_same_at_every_budget(job, expected, sampler=ScriptedSampler(AutoTokenizer.from_pretrained(tiny_model)))

    if kl_weight:
        assert job.metric("kl") == pytest.approx([logged["kl"]] * len(BUDGETS), rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "theirs"),
    [
        ("gspo", {"loss": "grpo", "importance_sampling_level": "sequence"}),
        ("luspo", {"importance_sampling_level": "sequence"}),
        ("cispo", {"epsilon_high": 5}),
        ("sapo", {}),
        ("vespo", {}),
    ],
)
def test_the_off_policy_losses_equal_stock_trl_on_another_copys_replies(
    tmp_path, tiny_model, loss, theirs, monkeypatch
):
    generate = GRPOTrainer._generate_and_score_completions

    def off_policy(trainer, rows):
        batch = generate(trainer, rows)
        return batch | {"old_per_token_logps": batch["sampling_per_token_logps"]}

    with monkeypatch.context() as stock_only:
        stock_only.setattr(GRPOTrainer, "_generate_and_score_completions", off_policy)
        expected, _ = stock_step(tmp_path, tiny_model, **{"loss": loss} | theirs)

    job = our_job(tmp_path, tiny_model, loss=loss)
    assert_same_at_every_budget(job, expected, vllm=OtherCopy(AutoTokenizer.from_pretrained(tiny_model)))


def test_leaving_out_replies_that_are_cut_off_equals_stock_trl(tmp_path, tiny_model, monkeypatch):
    whole = ScriptedSampler.sample
    monkeypatch.setattr(ScriptedSampler, "sample", lambda *given: [reply[:9] for reply in whole(*given)])
    expected, _ = stock_step(tmp_path, tiny_model, mask_truncated_completions=True)

    job = our_job(tmp_path, tiny_model, train_cut_off=False)
    assert_same_at_every_budget(job, expected, sampler=ScriptedSampler(AutoTokenizer.from_pretrained(tiny_model)))


def test_replies_from_another_copy_of_the_model_are_weighted_as_in_stock_trl(tmp_path, tiny_model):
    expected, logged = stock_step(tmp_path, tiny_model, kl_weight=0.01, other_copy=True)
    uncorrected, _ = stock_step(tmp_path, tiny_model, kl_weight=0.01)
    job = our_job(tmp_path, tiny_model, kl_weight=0.01)

    assert_same_at_every_budget(job, expected, vllm=OtherCopy(AutoTokenizer.from_pretrained(tiny_model)))

    assert relative_error(expected[1], uncorrected[1]) > 0.1
    gap = logged["sampling/sampling_logp_difference/mean"]
    assert job.metric("sampler_gap") == pytest.approx([gap] * len(BUDGETS), rel=1e-4)


@pytest.mark.slow
def test_two_ranks_match_one_with_a_kl_weight_uneven_passes_and_a_group_split_between_them(tmp_path, tiny_model):
    training = {"max_steps": 2, "batch_size": 3, "learning_rate": 1e-3, "token_budget": 40}
    rewards = [{"type": "regex", "pattern": "[a-m]"}]
    grpo = {"loss": "grpo", "kl_weight": 0.5, "group_size": 4, "max_completion_tokens": 12, "rewards": rewards}
    rows = [problem("Why?" * length, "7") for length in (1, 2, 9)]
    one, two = (
        Job.create(tmp_path / name, tiny_model, rows, method="grpo", cpu=True, training=training, grpo=grpo)
        for name in ("one", "two")
    )

    with two.start(ranks=2) as process:
        assert one.run().outcome == "succeeded"

    assert process.returncode == 0
    assert two.events(Rollouts) == one.events(Rollouts)
    assert one.metric("kl")[-1] > 1e-3
    for name in ("kl", "grad_norm", "reward/regex"):
        assert two.metric(name) == pytest.approx(one.metric(name), rel=1e-3, abs=1e-6)
    assert relative_error(two.weights(), one.weights()) < 1e-3
