from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.training.jobs import CHECKPOINTED, SEVENS, SEVENS_GRPO, SEVENS_TRAINING, Job, problem, same_weights
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.events import Evaluated, Sample, Step
from tuneyard.training.grpo import GrpoTrainer
from tuneyard.training.hardware import Hardware
from tuneyard.training.signal_check import SignalCheck, rollout_metrics


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    job = Job.create(
        tmp_path_factory.mktemp("grpo"),
        tiny_model,
        SEVENS,
        method="grpo",
        evaluation_rows=[problem("9-2?", "7"), problem("8-1?", "7")],
        training=SEVENS_TRAINING,
        grpo=SEVENS_GRPO,
    )
    assert job.run().outcome == "succeeded"
    return job


def test_the_math_reward_rises(trained):
    rewards = trained.metric("reward")

    assert rewards[0] < 0.05
    assert rewards[-1] > 0.2
    assert trained.warnings() == []


def test_steps_report_the_rollouts(trained):
    last = trained.events(Step)[-1].metrics

    assert (last["reply_tokens"], last["signal_share"], last["scorer_error_share"]) == (1, 1, 0)
    assert last["cut_off_share"] > 0.9
    assert last["reward_std"] == pytest.approx((last["reward"] * (1 - last["reward"])) ** 0.5, rel=1e-4)
    assert last["tokens"] == 2 * 128 * (len(trained.session().split.train[0].sequences[0]) + 1)


def test_the_evaluation_scores_greedy_replies(trained):
    (evaluated,) = trained.events(Evaluated)

    assert (evaluated.metric, evaluated.rows, evaluated.base, evaluated.tuned) == ("reward", 2, 0, 1)
    assert evaluated.samples[0] == Sample(prompt="9-2?", expected="7", base=evaluated.samples[0].base, tuned="7")


def score_with(monkeypatch, reward):
    monkeypatch.setattr(Scorer, "__enter__", lambda scorer: scorer)
    monkeypatch.setattr(Scorer, "score", lambda _, rows, replies: [[reward(reply)] for reply in replies])


def checksum(reply):
    """A reward that differs within every group from the first step."""
    return sum(reply.encode()) % 10


def small_job(root, model, steps=4, **settings):
    training = {"max_steps": steps, "batch_size": 2, "learning_rate": 0.01, "save_steps": 2}
    grpo = {"group_size": 4, "max_completion_tokens": 5}
    return Job.create(root, model, SEVENS[:3], method="grpo", training=training, grpo=grpo, **settings)


def test_a_resumed_job_is_bit_identical(tmp_path, tiny_model, monkeypatch):
    score_with(monkeypatch, checksum)
    job = small_job(tmp_path, tiny_model, cpu=True)
    job.run()
    adapter, rewards, norms = job.adapter(), job.metric("reward"), job.metric("grad_norm")

    assert job.resume_from(2).run().outcome == "succeeded"

    assert min(norms) > 0
    assert (job.metric("reward"), job.metric("grad_norm")) == (rewards[2:], norms[2:])
    assert same_weights(job.adapter(), adapter)


def test_in_bf16_with_checkpointed_activations_only_the_adapter_moves(tmp_path, tiny_model, monkeypatch):
    score_with(monkeypatch, checksum)
    hardware = replace(Hardware.detect(cpu=False), dtype=torch.bfloat16)
    session = small_job(tmp_path, tiny_model, steps=2).session(hardware).with_layout(CHECKPOINTED)
    before = {name: weight.detach().clone() for name, weight in session.model.named_parameters()}

    GrpoTrainer(session).train()

    moved = {name for name, weight in session.model.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if "lora_" in name}


def test_scorer_errors_are_counted_and_teach_nothing(tmp_path, tiny_model, monkeypatch):
    score_with(monkeypatch, lambda reply: None)
    job = small_job(tmp_path, tiny_model, evaluation_rows=SEVENS[3:5])

    assert job.run().outcome == "succeeded"

    assert job.metric("scorer_error_share") == [1] * 4
    assert job.metric("grad_norm") == [0] * 4
    no_signal, no_evaluation = job.warnings()
    assert "The scorer failed on 100% of the replies" in no_signal
    assert "failed on every evaluation row" in no_evaluation


def test_rewards_are_weighted_and_summed(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(Scorer, "score", lambda _, rows, replies: [[len(reply) or None, 1] for reply in replies])
    grpo = {"rewards": [{"type": "math", "weight": 2}, {"type": "math", "weight": -0.5}]}
    session = Job.create(tmp_path, tiny_model, SEVENS, method="grpo", grpo=grpo).session()

    assert session.rewards([{"answer": "7"}] * 4, ["a", "abc", "", "a"]) == [1.5, 5.5, None, 1.5]


def test_a_group_has_signal_only_if_two_scored_replies_differ():
    metrics = rollout_metrics(np.array([[1, 0, np.nan], [1, 1, np.nan], [np.nan] * 3, [0, 0, 0]]))

    assert metrics["signal_share"] == 1 / 4
    assert metrics["scorer_error_share"] == 5 / 12
    assert metrics["reward"] == 3 / 7


@pytest.mark.parametrize(
    ("reward", "cut_off_share", "cause"),
    [
        (0, 0.9, "Raise grpo.max_completion_tokens from 5"),
        (0, 0.1, "No reply was right"),
        (1, 0.9, "already answers"),
        (0.25, 0, "always right or always wrong"),
    ],
)
def test_first_steps_without_signal_get_one_warning_with_the_cause(tmp_path, tiny_model, reward, cut_off_share, cause):
    job = small_job(tmp_path, tiny_model)
    check = SignalCheck(job.session())

    for step in range(1, 5):
        check.observe(
            step, {"signal_share": 0, "scorer_error_share": 0, "reward": reward, "cut_off_share": cut_off_share}
        )

    (warning,) = job.warnings()
    assert cause in warning
