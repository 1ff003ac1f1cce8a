"""Choosing vLLM runs anywhere. Sampling with it needs vLLM installed, and is left to `make test-gpu`."""

import json
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl.import_utils import is_vllm_available

from tests.training.jobs import SEVENS, Job
from tests.training.test_grpo import grpo_job, shown_replies
from tuneyard.spec.errors import UserError
from tuneyard.spec.events import Ended, Evaluated, Log
from tuneyard.training import vllm_choice
from tuneyard.training.hardware import Hardware
from tuneyard.training.outputs import RUN_STATE_NAME
from tuneyard.training.vllm_choice import GIB, Needs, start_vllm

needs_vllm = pytest.mark.skipif(not is_vllm_available(), reason="vLLM is not installed")
SEVEN_BILLION = Needs(weights=14 * GIB, reply=GIB // 8, replies=64)


@pytest.mark.parametrize(
    ("free_gib", "reserved_gib"),
    [(64, 14 + 2 + 8.25), (24, 14 + 2 + 4), (21, None), (0, None)],
    ids=["every reply at once", "half of the rest", "no room to train", "nothing free"],
)
def test_vllm_gets_what_it_can_use_and_leaves_room_for_training(free_gib, reserved_gib):
    assert SEVEN_BILLION.reservation(free_gib * GIB) == (reserved_gib and reserved_gib * GIB)


def test_vllm_is_not_worth_a_cache_for_only_a_few_replies():
    assert replace(SEVEN_BILLION, reply=4 * GIB).reservation(64 * GIB) is None


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, tiny_model):
    job = Job.create(tmp_path_factory.mktemp("vllm"), tiny_model, SEVENS, method="grpo", cpu=True)
    return job, job.session()


def start_as_on_two_gpus(loaded, engine, longest_prompt=30, **sections):
    _, session = loaded
    task = session.task.model_copy(deep=True)
    task.spec.grpo.engine = engine
    for section, values in sections.items():
        setattr(task.spec, section, getattr(task.spec, section).model_copy(update=values))
    log_probs = replace(session.log_probs, hardware=replace(session.hardware, device=torch.device("meta"), ranks=2))
    return start_vllm(
        task, session.model, session.renderer, log_probs, session.engine, 40, longest_prompt, session.events
    )


@pytest.mark.parametrize(
    ("settings", "installed", "reason"),
    [
        ({"tuning": {"type": "qlora"}}, True, "qlora"),
        ({"tuning": {"target_modules": ["mlp", "head"]}}, True, "an adapter on the output head"),
        ({"resources": {"strategy": "fsdp2"}}, True, "the strategy is fsdp2"),
        ({"training": {"precision": "fp32"}}, True, "training.precision is fp32"),
        ({"grpo": {"temperature": 2.5}}, True, "grpo.temperature from 0.01 to 2"),
        ({"longest_prompt": 40}, True, "fills the model's whole context"),
        ({}, False, "this worker lacks it"),
        ({}, True, "4.0 GiB that are free cannot hold"),
    ],
)
def test_where_vllm_cannot_be_used_the_default_says_why_and_asking_for_it_fails(
    loaded, monkeypatch, settings, installed, reason
):
    monkeypatch.setattr(vllm_choice, "is_vllm_available", lambda: installed)
    monkeypatch.setattr(vllm_choice, "spare_bytes", lambda model, engine: 4 * GIB)
    monkeypatch.setattr(Hardware, "gather", lambda hardware, value: [value] * hardware.ranks)

    assert start_as_on_two_gpus(loaded, None, **settings) is None
    assert reason in loaded[0].events(Log)[-1].message
    with pytest.raises(UserError, match=reason):
        start_as_on_two_gpus(loaded, "vllm", **settings)


class Unsynced:
    """Stands for a vLLM whose weights are not the trained model's."""

    closed = False

    def __init__(self, *arguments, **settings):
        pass

    def sample(self, prompts, *settings):
        return [[1, 2]] * len(prompts), [[-0.1, -0.1]] * len(prompts)

    def close(self):
        Unsynced.closed = True


def unsupported(*arguments, **settings):
    raise ValueError("Model architectures ['Acme'] are not supported.\nMany more lines")


@pytest.mark.parametrize(
    ("sampler", "reason"),
    [
        (Unsynced, "log-probabilities differ"),
        (unsupported, "(ValueError: Model architectures ['Acme'] are not supported)"),
    ],
)
def test_a_vllm_that_fails_or_disagrees_with_the_model_is_not_used(loaded, monkeypatch, sampler, reason):
    _, session = loaded
    monkeypatch.setattr(vllm_choice, "is_vllm_available", lambda: True)
    monkeypatch.setattr(vllm_choice, "spare_bytes", lambda model, engine: 64 * GIB)
    monkeypatch.setattr(vllm_choice, "VllmSampler", sampler)
    monkeypatch.setattr(Unsynced, "closed", False)
    task = session.task.model_copy(deep=True)
    task.spec.grpo.engine = "vllm"

    with pytest.raises(UserError, match=re.escape(reason)):
        start_vllm(task, session.model, session.renderer, session.log_probs, session.engine, 40, 30, session.events)

    assert Unsynced.closed == (sampler is Unsynced)


def test_the_builtin_engine_never_tries_vllm(loaded):
    before = loaded[0].events(Log)

    assert start_as_on_two_gpus(loaded, "builtin") is None
    assert loaded[0].events(Log) == before


@pytest.mark.parametrize(("step", "early_stop_reason", "starts"), [(1, None, 1), (2, None, 0), (1, "No gain.", 0)])
def test_a_resume_starts_vllm_only_if_steps_are_left(
    tmp_path, tiny_model, monkeypatch, step, early_stop_reason, starts
):
    job = grpo_job(tmp_path, tiny_model, 2, {"save_steps": 1}, {"engine": "builtin"})
    assert job.run().outcome == "succeeded"
    path = job.folder.checkpoint(step) / RUN_STATE_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {"early_stop_reason": early_stop_reason}))
    started = []
    monkeypatch.setattr("tuneyard.training.session.start_vllm", lambda *arguments: started.append(arguments))

    job.resume_from(step).session()

    assert len(started) == starts


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory, tiny_model):
    """vLLM's attention kernels do not take the tiny model's small heads."""
    folder = tmp_path_factory.mktemp("wide")
    config = AutoConfig.from_pretrained(tiny_model, hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder


def run_apart(job, ranks=1):
    """vLLM leaves a process group and other global state behind."""
    with job.start(ranks) as process:
        process.wait()
    [ended] = job.events(Ended)
    assert ended.outcome == "succeeded", ended.failure
    return job


@needs_vllm
@pytest.mark.parametrize(("tuning", "rate", "ranks"), [("lora", 5e-3, 1), ("full", 2e-3, 1), ("lora", 5e-3, 2)])
def test_vllm_samples_from_the_weights_as_they_are_trained(tmp_path, wide_model, tuning, rate, ranks):
    if 0 < torch.accelerator.device_count() < ranks:
        pytest.skip("needs two devices")
    grpo = {"engine": "vllm", "temperature": 0.8, "max_completion_tokens": 4, "kl_weight": 1e-3}
    training = {"learning_rate": rate, "batch_size": 3}

    job = run_apart(
        grpo_job(tmp_path, wide_model, 8, training, grpo, tuning={"type": tuning}, evaluation_rows=SEVENS[:2]), ranks
    )

    assert job.metric("reward")[0] < 0.15 < 0.4 < job.metric("reward")[-1]
    # Stale weights, or log-probabilities from before the temperature, would leave a gap as large as the change.
    assert max(job.metric("sampler_gap")) < 0.1 < job.metric("kl")[-1]
    assert len(job.events(Evaluated)) == 1


@needs_vllm
def test_vllm_stops_on_the_templates_token_and_follows_the_seeds(tmp_path, wide_model):
    grpo = {"engine": "vllm", "group_size": 8, "max_completion_tokens": 200, "temperature": 2}
    job = run_apart(grpo_job(tmp_path, wide_model, 2, {"save_steps": 1}, grpo))
    replies = shown_replies(job)

    resumed = shown_replies(run_apart(job.resume_from(1)))

    assert {(reply.cut_off, reply.tokens == 200) for reply in replies} == {(True, True), (False, False)}
    assert len({reply.text for reply in replies}) == len(replies)
    # Another batch may round differently on a GPU, and a long reply then goes its own way.
    assert len({reply.text[:5] for reply in resumed} & {reply.text[:5] for reply in replies[16:]}) > 8
