from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.training.jobs import CHECKPOINTED, ON_CPU, SEVENS, Job, problem, same_weights
from tuneyard.spec.events import CheckpointSaved, Ended, Evaluated, Log, Rollouts, Step
from tuneyard.spec.rewards import UNSANDBOXED_VARIABLE
from tuneyard.training.methods.grpo import GrpoTrainer
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling.requests import Drawn

# One in 25 of a random model's tokens is a digit, so most groups of 64 have signal whatever the seed.
DIGIT = {"type": "regex", "name": "digit", "pattern": "^[0-9]"}
NEVER = {"type": "contains", "name": "never", "reference": "No reply is this long"}


def grpo_job(root, model, steps=4, training=None, grpo=None, **settings):
    training = {"max_steps": steps, "batch_size": 2, "learning_rate": 0.01, "scheduler": "constant"} | (training or {})
    grpo = {"group_size": 64, "max_completion_tokens": 1, "rewards": [DIGIT]} | (grpo or {})
    return Job.create(root, model, SEVENS, method="grpo", training=training, grpo=grpo, **settings)


def finished(*arguments, **settings):
    job = grpo_job(*arguments, **settings)
    assert job.run().outcome == "succeeded"
    return job


def shown_replies(job):
    return [reply for shown in job.events(Rollouts) for group in shown.groups for reply in group.replies]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    return finished(
        tmp_path_factory.mktemp("grpo"),
        tiny_model,
        steps=6,
        grpo={"rewards": [DIGIT | {"weight": 2}, {"type": "length", "max_tokens": 4, "weight": 0.5}]},
        evaluation_rows=[problem("9-2?", "7"), problem("8-1?", "7")],
    )


def test_the_reward_rises(trained):
    rewards = trained.metric("reward/digit")

    assert rewards[0] < 0.1
    assert rewards[-1] > 0.4
    assert trained.warnings() == []


def test_steps_report_each_reward_and_their_weighted_sum(trained):
    first = trained.events(Step)[0].metrics

    assert first["reward"] == pytest.approx(2 * first["reward/digit"] + 0.5 * first["reward/length"])
    assert first["reward/length"] < 0
    assert (first["scorer_error_share/digit"], first["scorer_error_share/length"]) == (0, 0)
    assert not {"kl", "sampler_gap"} & first.keys()


def test_rollouts_show_prompts_replies_and_scores(trained):
    replies, shown = shown_replies(trained), trained.events(Rollouts)

    assert [item.step for item in shown] == list(range(1, 7))
    assert {group.prompt for item in shown for group in item.groups} == {row["messages"]["content"] for row in SEVENS}
    assert {group.expected for item in shown for group in item.groups} == {"7"}
    assert {(reply.text.isascii() and reply.text.isdigit(), reply.scores["digit"]) for reply in replies} == {
        (True, 1),
        (False, 0),
    }


def test_the_evaluation_scores_greedy_replies(trained):
    (evaluated,) = trained.events(Evaluated)

    assert (evaluated.metric, evaluated.rows, evaluated.tuned) == ("reward", 2, 2 - 0.5)
    assert evaluated.samples[0].tuned.isdigit()


def test_a_kl_weight_holds_the_model_near_its_start(tmp_path, tiny_model):
    free, held = (
        finished(tmp_path / str(weight), tiny_model, 6, {"learning_rate": 2e-3}, {"kl_weight": weight})
        for weight in (1e-6, 30)
    )

    assert free.metric("kl")[0] == pytest.approx(0, abs=1e-3)
    assert 0 < held.metric("kl")[-1] < free.metric("kl")[-1] / 2


def test_group_size_reply_length_and_temperature_shape_the_replies(tmp_path, tiny_model):
    def first_step(name, **grpo):
        job = finished(tmp_path / name, tiny_model, steps=1, grpo=grpo)
        groups = job.events(Rollouts)[0].groups
        return job.events(Step)[0].metrics, [[reply.text for reply in group.replies] for group in groups]

    cold, cold_groups = first_step("cold", group_size=3, max_completion_tokens=2, temperature=1e-4)
    hot, hot_groups = first_step("hot", group_size=5, max_completion_tokens=6, temperature=2)

    assert [(len(texts), len(set(texts))) for texts in cold_groups] == [(3, 1)] * 2
    assert [(len(texts), len(set(texts))) for texts in hot_groups] == [(5, 5)] * 2
    assert (cold["reply_tokens"], cold["cut_off_share"]) == (2, 1)
    assert 5 < hot["reply_tokens"] <= 6


def test_a_schema_holds_every_reply_and_the_model_learns_among_those(tmp_path, tiny_model):
    grpo = {"json_schema": {"enum": [7, "a"]}, "group_size": 16, "max_completion_tokens": 6}
    job = finished(tmp_path, tiny_model, grpo=grpo, evaluation_rows=[problem("9-2?", "7")])

    assert {reply.text.strip() for reply in shown_replies(job)} == {"7", '"a"'}
    assert job.metric("reward")[-1] > job.metric("reward")[0]
    assert job.events(Evaluated)[0].samples[0].tuned.strip() == "7"


@pytest.mark.usefixtures("sandbox")
def test_code_that_fails_its_tests_is_no_fault_of_the_reward(tmp_path, tiny_model):
    rows = [{"prompt": f"Set x to {number}", "tests": [f"assert x == {number}"]} for number in range(2)]
    grpo = {"group_size": 2, "max_completion_tokens": 2, "rewards": [{"type": "code"}]}
    job = Job.create(tmp_path, tiny_model, rows, method="grpo", training={"max_steps": 4, "batch_size": 2}, grpo=grpo)

    assert job.run().outcome == "succeeded"
    assert {(reply.reward, bool(reply.reasons), bool(reply.errors)) for reply in shown_replies(job)} == {
        (0, True, False)
    }


def test_a_resumed_job_is_bit_identical(tmp_path, tiny_model):
    job = finished(tmp_path, tiny_model, 4, {"save_steps": 2}, {"kl_weight": 0.1, "max_completion_tokens": 3}, cpu=True)
    adapter, before = job.weights(), {name: job.metric(name) for name in ("reward", "grad_norm", "kl")}

    assert job.resume_from(2).run().outcome == "succeeded"

    assert min(before["grad_norm"]) > 0
    assert {name: job.metric(name) for name in before} == {name: values[2:] for name, values in before.items()}
    assert same_weights(job.weights(), adapter)


def test_in_bf16_with_checkpointed_activations_only_the_adapter_moves(tmp_path, tiny_model):
    hardware = replace(Hardware.detect(ON_CPU), dtype=torch.bfloat16)
    session = grpo_job(tmp_path, tiny_model, 2, grpo={"kl_weight": 0.1}).session(hardware).with_layout(CHECKPOINTED)
    before = {name: weight.detach().clone() for name, weight in session.model.named_parameters()}

    with session.scorer:
        GrpoTrainer(session).train()

    moved = {name for name, weight in session.model.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if "lora_" in name}


class Waits(TorchDispatchMode):
    """What would make the host wait for a GPU: reading a tensor, or a copy to it that is not `Hardware.upload`."""

    def __init__(self):
        super().__init__()
        self.found, self.operations, self._on_host = [], 0, {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result, name = operation(*arguments, **(keywords or {})), operation.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        self.operations += 1
        if (name, arguments) == ("ones", ([2],)) or (tensors and all(id(part) in self._on_host for part in tensors)):
            # What TRL's loss is given in place of its metrics.
            self._on_host[id(result)] = result
        elif name in ("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter", "is_nonzero") or (
            name.startswith("index") and any(part.dtype == torch.bool for part in tensors)
        ):
            self.found.append(name)
        return result


def test_a_pass_never_waits_for_the_device(tmp_path, tiny_model, monkeypatch):
    job = grpo_job(tmp_path, tiny_model, 1, {"token_budget": 40}, {"group_size": 4, "kl_weight": 0.1}, cpu=True)
    other_copy = SimpleNamespace(generate=lambda model, requests, _: [Drawn([7, 8], [-5.0, -6.0])] * len(requests))
    session, waits, run_passes = replace(job.session(), vllm=other_copy), Waits(), GrpoTrainer._run_passes

    def watched(trainer, model):
        with waits, monkeypatch.context() as patch:
            # On a CPU these dispatch nothing to count.
            for name in ("tolist", "cpu", "numpy", "new_tensor"):
                patch.setattr(torch.Tensor, name, None)
            patch.setattr(torch, "tensor", None)
            return run_passes(trainer, model)

    monkeypatch.setattr(GrpoTrainer, "_run_passes", watched)
    with session.scorer:
        GrpoTrainer(session).train()

    assert (waits.found, waits.operations > 500) == ([], True)
    assert job.metric("sampler_gap")[0] > 0


def test_equal_rewards_whose_mean_rounds_give_no_gradient(tmp_path, tiny_model):
    always = {"type": "regex", "pattern": "^", "weight": 999.9}

    job = finished(tmp_path, tiny_model, steps=1, grpo={"group_size": 7, "rewards": [always]})

    assert (job.metric("grad_norm"), job.metric("saved_share")) == ([0], [1])


def test_scorer_errors_are_counted_logged_and_teach_nothing(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv(UNSANDBOXED_VARIABLE, "1")
    broken = {"type": "python", "name": "broken", "source": "def reward(reply, row): return row['absent']"}

    job = grpo_job(tmp_path, tiny_model, 1000, {}, {"rewards": [DIGIT, broken]})

    ended = job.run()

    assert job.metric("scorer_error_share") == job.metric("scorer_error_share/broken") == [1] * 2
    assert job.metric("grad_norm") == job.metric("scorer_error_share/digit") == [0] * 2
    for message in (*job.warnings(), ended.failure.message):
        assert "broken" in message
        assert "absent" in message
    assert all(reply.reward is None and reply.errors.keys() == {"broken"} for reply in shown_replies(job))


def test_a_job_that_never_had_signal_fails_at_the_same_step_after_a_resume(tmp_path, tiny_model):
    job = grpo_job(tmp_path, tiny_model, 1000, {"save_steps": 4}, {"silent_steps": 7, "rewards": [NEVER]})

    ended = job.run()
    again = job.resume_from(4).run()

    assert (ended.outcome, ended.failure.code, ended.failure.retry) == ("failed", "no_signal", False)
    assert "In the first 7 steps" in ended.failure.message
    assert (again.step, again.failure.message) == (ended.step, ended.failure.message)
    assert job.events(Rollouts)[-1].step == 7
    assert not job.folder.result.exists()


def test_a_model_that_has_mastered_the_data_ends_early_with_its_result_and_verdict(tmp_path, tiny_model):
    # An adapter cannot make this model quite sure of anything, but a low temperature can.
    grpo = {"silent_steps": 2, "group_size": 16, "temperature": 0.3, "rewards": [DIGIT | {"pattern": "^[ -~]"}]}

    job = finished(tmp_path, tiny_model, 60, grpo=grpo, evaluation_rows=SEVENS[:2])

    last = job.events(Step)[-1].step
    assert last < 60
    assert job.metric("signal_share")[-2:] == [0, 0]
    assert job.events(CheckpointSaved)[-1].step == job.events(Ended)[0].step == last
    assert any("full marks" in log.message for log in job.events(Log))
    assert job.events(Evaluated)[0].tuned == 1
    assert job.weights()
