"""The real vLLM, on the CPU. tests/training/sampling/test_vllm.py runs this in vLLM's own environment."""

import tests.vllm.on_cpu  # isort: skip

import shutil
from itertools import chain

import numpy as np
import pytest
import torch
import vllm
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vllm.distributed.parallel_state import destroy_model_parallel

from tests.training.evaluation.test_side_by_side import ROWS, Evaluation, answerer, write_adapters
from tests.training.exports.folders import adapter, export_job, load, result_of
from tests.training.families import family_folder
from tests.training.host.hosts import EVERYWHERE, Driver, shared_model
from tests.training.jobs import SEVENS, same_weights
from tests.training.methods.test_grpo import grpo_job, shown_replies
from tuneyard.data.generation import Generated, Prompt
from tuneyard.spec.events import Ended, Evaluated, Scored, Step
from tuneyard.spec.generation import REPLIES, BatchTask
from tuneyard.spec.interactive import Abandon, Adapter, Sample, Serve
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.weights import trained_weights
from tuneyard.training.host import serving
from tuneyard.training.host.lora_weights import LoraWeights
from tuneyard.training.methods.grpo import GrpoTrainer
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.sampling import vllm_choice, vllm_engine
from tuneyard.training.sampling.decoding import Decoding
from tuneyard.training.sampling.requests import Request
from tuneyard.training.sampling.sampler import Sampler
from tuneyard.training.sampling.vllm_engine import VllmEngine
from tuneyard.training.sampling.vllm_sampler import writing_turns
from tuneyard.training.sampling.vllm_serving import ServingEngine
from tuneyard.training.sampling.vllm_weights import adapted_layers, weights_below_adapter

VLLM = {
    "engine": "vllm",
    "group_size": 16,
    "max_completion_tokens": 2,
    "rewards": [{"type": "regex", "pattern": "^[a-z]"}],
}


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    destroy_model_parallel()


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    """In bf16, as models are published. vLLM's attention does not take the tiny model's small heads."""
    folder = tmp_path_factory.mktemp("wide")
    config = AutoConfig.from_pretrained(tiny_model, hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder)
    return folder


def succeeded(job):
    ended = job.run()
    assert ended.outcome == "succeeded", ended.failure
    return job


def never_builtin(monkeypatch):
    monkeypatch.delattr(Sampler, "_generate")


def merged_into_bf16(model):
    layers = adapted_layers(model)
    for name, weight in weights_below_adapter(model):
        layer = layers.get(name.removesuffix(".weight"))
        yield name, (weight + layer.get_delta_weight("default")).bfloat16() if layer else weight


@pytest.mark.parametrize("sync", ["ours", "merged", "none"])
def test_vllm_follows_one_step_at_the_default_learning_rate(tmp_path, model, monkeypatch, sync):
    """Both sides compute in fp32 here, since bf16's own rounding is larger than the step. Two faults show its power."""
    plain = vllm.LLM
    monkeypatch.setattr(vllm, "LLM", lambda **settings: plain(**settings | {"dtype": "float32"}))
    session = grpo_job(tmp_path, model, 1, {"learning_rate": None}, VLLM, tuning={"rank": 5, "alpha": 7}).session()
    assert session.spec.training.learning_rate == 1e-5
    with session.scorer:
        GrpoTrainer(session).train()
    if sync != "ours":
        monkeypatch.setattr(VllmEngine, "load_adapter", lambda *_: None)
    if sync == "merged":
        monkeypatch.setattr(vllm_engine, "weights_below_adapter", merged_into_bf16)

    _, sequences, theirs = session.vllm._draw(session.model)

    after = torch.cat(session.log_probs.each(session.model, sequences)).numpy()
    before = torch.cat(session.reference.log_probs(sequences)).numpy()
    lost = np.linalg.norm(theirs - after) / np.linalg.norm(after - before)
    assert lost < 0.02 if sync == "ours" else lost > 0.8


@pytest.mark.parametrize(("tuning", "rate"), [("lora", 5e-3), ("full", 2e-3)])
def test_vllm_draws_every_reply_of_training_evaluations_and_verdict(tmp_path, model, monkeypatch, tuning, rate):
    def job(name, engine):
        training = {"learning_rate": rate, "batch_size": 3, "save_steps": 6}
        grpo = VLLM | {"engine": engine, "temperature": 0.8, "kl_weight": 1e-3}
        held_out = {"evaluation_rows": SEVENS, "evaluation": {"steps": 3}}
        return grpo_job(tmp_path / name, model, 6, training, grpo, tuning={"type": tuning}, **held_out)

    with monkeypatch.context() as patch:
        never_builtin(patch)
        ours = succeeded(job("vllm", "vllm"))
        [verdict], warnings = ours.events(Evaluated), ours.warnings()
        assert ours.metric("reward")[0] < 0.3 < 0.6 < ours.metric("reward")[-1]
        # Stale weights, or log-probabilities from before the temperature, would leave a gap as large as the change.
        assert max(ours.metric("sampler_gap")) < 0.05 < 0.2 < ours.metric("kl")[-1]
        assert [scored.step for scored in ours.events(Scored)] == [0, 3, 6]
        # Straight into the verdict.
        assert succeeded(ours.resume_from(6)).events(Evaluated) == [verdict]

    plain = job("builtin", "builtin")
    shutil.copytree(ours.folder.checkpoint(6), plain.folder.checkpoint(6))
    [expected] = succeeded(plain.change(resume_step=6)).events(Evaluated)
    assert (verdict.base, verdict.tuned, warnings) == (expected.base, expected.tuned, [])
    assert verdict.base < verdict.tuned


def test_vllm_holds_the_weights_and_the_adapter_that_a_job_starts_from(tmp_path, model, monkeypatch):
    training = {"learning_rate": 5e-3}
    full = succeeded(grpo_job(tmp_path / "full", model, 2, training, VLLM | {"engine": None}, tuning={"type": "full"}))
    adapter = grpo_job(tmp_path / "adapter", model, 2, training, VLLM | {"engine": None})
    succeeded(adapter.change(base_weights=str(full.folder.result)))
    job = grpo_job(tmp_path / "next", model, 1, training, VLLM)
    session = job.change(base_weights=str(full.folder.result), start_adapter=str(adapter.folder.result)).session()
    with session.scorer:
        GrpoTrainer(session).train()

    with session.reference.model() as start:
        _, sequences, theirs = session.vllm._draw(start)

    held = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(full.folder.result), adapter.folder.result)
    expected = []
    for sequence in sequences:
        tokens = torch.tensor(sequence.tokens)
        log_probs = held(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        expected += log_probs[sequence.trained[1:], 0].tolist()
    trained = torch.cat(session.log_probs.each(session.model, sequences)).numpy()
    assert np.abs(theirs - expected).mean() < 0.03 < 0.1 < np.abs(theirs - trained).mean()


def stop_syncing(monkeypatch, what, after):
    """As if vLLM kept what it had through its sleep, and took no more."""
    owner = vllm.v1.engine.llm_engine.LLMEngine if what == "add_lora" else VllmEngine
    sync, calls = getattr(owner, what), iter(range(after))
    monkeypatch.setattr(owner, what, lambda *arguments: next(calls, None) is not None and sync(*arguments))
    monkeypatch.setattr(vllm.v1.worker.cpu_worker.CPUWorker, "sleep", lambda worker, level: None)


@pytest.mark.parametrize(
    ("tuning", "what", "after", "reason"),
    [
        ("lora", "_load_weights", 0, "log-probabilities differ"),
        ("lora", "load_adapter", 1, "missed a trial change"),
        ("full", "_load_weights", 1, "missed a trial change"),
        # Two at the start and one for step 1. The next would bring an update of the default size.
        ("lora", "add_lora", 3, "not the one that it was sent"),
    ],
)
def test_a_sync_that_does_nothing_is_caught(tmp_path, model, monkeypatch, tuning, what, after, reason):
    stop_syncing(monkeypatch, what, after)
    if what == "load_adapter":
        monkeypatch.setattr(VllmEngine, what, lambda *_: None)
    job = grpo_job(tmp_path, model, 2, {"learning_rate": None}, VLLM, tuning={"type": tuning})

    failure = job.run().failure

    assert failure.code == "vllm_unusable"
    assert reason in failure.message
    assert len(job.metric("loss")) == (after == 3)


def test_by_default_the_builtin_sampler_takes_over_from_a_vllm_that_fails(tmp_path, model, monkeypatch):
    stop_syncing(monkeypatch, "add_lora", 3)
    job = grpo_job(tmp_path, model, 3, {"learning_rate": None}, VLLM | {"engine": None})
    # On a CPU, only asking for it would start it.
    monkeypatch.setattr(vllm_choice, "is_wanted", lambda *_: True)
    session = job.session()

    with session.scorer:
        GrpoTrainer(session).train()

    [warning] = job.warnings()
    assert "The built-in sampler takes its place" in warning
    assert ["sampler_gap" in step.metrics for step in job.events(Step)] == [True, False, False]


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_trial_change_is_undone_exactly_and_vllm_sleeps_between_draws(tmp_path, model, tuning):
    ours, plain = (
        grpo_job(tmp_path / engine, model, grpo=VLLM | {"engine": engine}, tuning={"type": tuning}).session()
        for engine in ("vllm", "builtin")
    )
    engine, awake = ours.vllm.engine._llm.llm_engine, []
    assert engine.is_sleeping()

    ours.vllm.generate(ours.model, [Request([1, 2], 2)], lambda: awake.append(not engine.is_sleeping()))

    assert (set(awake), engine.is_sleeping()) == ({True}, True)
    assert same_weights(trained_weights(ours.model), trained_weights(plain.model))


def test_vllm_stops_on_the_templates_token_and_follows_the_seeds(tmp_path, model):
    grpo = VLLM | {"group_size": 8, "max_completion_tokens": 40, "temperature": 2}
    job = succeeded(grpo_job(tmp_path, model, 2, {"save_steps": 1}, grpo))
    replies = shown_replies(job)

    resumed = shown_replies(succeeded(job.resume_from(1)))

    assert {(reply.cut_off, reply.tokens == 40) for reply in replies} == {(True, True), (False, False)}
    assert len({reply.text for reply in replies}) == len(replies)
    assert resumed == replies[16:]


def test_a_merged_export_is_prompted_and_answers_as_its_adapter_does(tmp_path, model, monkeypatch):
    base = shutil.copytree(model, tmp_path / "base")
    AutoConfig.from_pretrained(model, rope_parameters={"rope_type": "default", "rope_theta": 1e6}).save_pretrained(base)
    lora, chat = adapter(tmp_path / "lora", base), [{"role": "user", "content": "Which team takes ticket 12?"}]
    merged = result_of(export_job(tmp_path / "export", base, lora, precision="bf16"))

    # As the trainer starts it, so that it opens no port.
    for name, value in vllm_engine.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with vllm_engine._as_launched(Hardware.detect(True, "fp32")), vllm_engine._config_classes_kept():
        served = vllm.LLM(
            model=str(merged), max_model_len=128, distributed_executor_backend="external_launcher", seed=0
        )
    [answer] = served.chat(chat, vllm.SamplingParams(temperature=0, max_tokens=1, logprobs=3))

    prompt = AutoTokenizer.from_pretrained(base).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = PeftModel.from_pretrained(load(base), lora)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    assert answer.prompt_token_ids == prompt
    found = {token: one.logprob for token, one in answer.outputs[0].logprobs[0].items()}
    assert found == pytest.approx({token: expected[token].item() for token in found}, abs=0.1)


# Sizes that vLLM's kernels take.
SIZES = {
    "qwen3_5": {},
    "gemma3": {},
    "gemma4": {"global_head_dim": 64},
    "llama4": {"intermediate_size": 64, "attention_chunk_size": 128},
    "gpt_oss": {},
    "mistral3_fp8": {},
    "qwen3_moe_fp8": {"moe_intermediate_size": 32},
}


@pytest.mark.parametrize(("family", "tuning"), [*((family, "lora") for family in SIZES), ("qwen3_5", "full")])
def test_todays_families_sample_with_vllm_as_they_are_published(tmp_path, monkeypatch, family, tuning):
    never_builtin(monkeypatch)
    folder = family_folder(family, tmp_path / "model", head_dim=32, **SIZES[family])
    grpo = VLLM | {"group_size": 4, "rewards": [{"type": "regex", "pattern": "[ -~]$"}]}
    job = grpo_job(tmp_path / "job", folder, 2, grpo=grpo, tuning={"type": tuning}, evaluation_rows=SEVENS[:2])

    succeeded(job)

    assert job.metric("grad_norm")[0] > 0
    assert max(job.metric("sampler_gap")) < 0.1
    assert (len(job.events(Evaluated)), job.warnings()) == (1, [])


def test_each_of_two_ranks_samples_with_a_vllm_of_its_own(tmp_path, model):
    job = grpo_job(tmp_path, model, 3, {"learning_rate": 5e-3}, VLLM | {"kl_weight": 1e-3}, evaluation_rows=SEVENS[:3])

    with job.start(ranks=2, program=[tests.vllm.on_cpu.__name__, job.folder.root]) as process:
        process.wait()

    assert [ended.failure for ended in job.events(Ended)] == [None]
    assert max(job.metric("sampler_gap")) < 0.05 < job.metric("kl")[-1]
    assert [verdict.rows for verdict in job.events(Evaluated)] == [3]


def test_one_engine_answers_an_evaluation_with_adapters_of_different_shapes(tmp_path, model, monkeypatch):
    adapters, answerers = (
        write_adapters(tmp_path / "adapters", model),
        [answerer(0, "wide"), answerer(1), answerer(2, "narrow")],
    )
    # In fp32, so that no near tie is turned.
    plain = vllm.LLM
    monkeypatch.setattr(vllm, "LLM", lambda **settings: plain(**settings | {"dtype": "float32"}))

    def replies(engine):
        _, rows = Evaluation.of(tmp_path / engine, model, adapters, answerers, engine=engine, rows=ROWS[:4]).outcome()
        return [tuple(row.replies[place].text[:3] for row in rows) for place in range(3)]

    expected = replies("builtin")
    never_builtin(monkeypatch)

    assert len(set(expected)) == 3
    assert replies("vllm") == expected


def test_a_batch_has_vllm_draw_what_it_can_and_the_builtin_sampler_the_rest(tmp_path, model, monkeypatch):
    plain, asked = vllm.LLM, []
    monkeypatch.setattr(vllm, "LLM", lambda **settings: plain(**settings | {"dtype": "float32"}))
    outcomes = Sampler.outcomes
    monkeypatch.setattr(
        Sampler, "outcomes", lambda self, some, *rest: asked.append(len(some)) or outcomes(self, some, *rest)
    )
    samples = [
        Sample(prompt=[5, 6, 7], max_tokens=3, temperature=0),
        Sample(prompt=[8, 9], max_tokens=2, count=3, top_p=1e-6),
        Sample(prompt=[5, 6], max_tokens=2, temperature=0, logit_bias={9: 100}),
    ]

    def tokens(engine):
        (folder := WorkFolder(tmp_path / engine)).root.mkdir()
        (folder.root / "prompts").write_text("".join(f"{Prompt(sample=one).model_dump_json()}\n" for one in samples))
        task = BatchTask(
            model_path=model, prompts="prompts", answerers=[answerer(0)], model_count=1, cpu=True, engine=engine
        )
        folder.task.write_text(task.model_dump_json())
        assert Evaluation(folder).run().outcome == "succeeded"
        replies = map(Generated.model_validate_json, (folder.result / REPLIES).read_text().splitlines())
        return [[one.tokens for one in reply.sequences] for reply in replies]

    assert tokens("vllm") == tokens("builtin")
    assert asked == [1, 3]


@pytest.fixture
def host(tmp_path, model, monkeypatch):
    """With three saved adapters that differ. vLLM cannot take the last, which is on the head too."""
    plain = vllm.LLM
    monkeypatch.setattr(vllm, "LLM", lambda **settings: plain(**settings | {"dtype": "float32"}))
    driver = Driver(shared_model(model), tmp_path)
    driver.folders = []
    for adapter_shape in (Adapter(rank=4, seed=1), Adapter(rank=16, alpha=64, train_mlp=False), EVERYWHERE):
        driver.train(adapter_shape)
        driver.folders.append(driver.save())
    return driver


def chat(folder=None, **settings):
    return Sample(
        **{"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "watched": True, "folder": folder} | settings
    )


def drawn_together(host, samples):
    return [host.wait(id).sequences for id in [host.send(sample) for sample in samples]]


def log_of(host):
    return (host.root / "events.jsonl").read_text()


def test_a_serving_host_draws_chats_on_several_adapters_in_one_batch_of_vllm(host, monkeypatch):
    first, second, on_the_head = host.folders
    samples = [
        chat(),
        chat(first, top_logprobs=2, streamed=True),
        chat(second, count=2, temperature=1, top_k=1),
        chat(first, logit_bias={9: 100}, stop_tokens=[9]),
        chat(second, frequency_penalty=2, presence_penalty=2),
    ]
    others = [chat(on_the_head), chat(first, watched=False), chat(prompt_logprobs=True)]
    expected = drawn_together(host, samples + others)
    assert len({tuple(np.round(one[0].logprobs, 2)) for one in expected[:3]}) == 3

    host.send(Serve())
    found_by_builtin = drawn_together(host, others)
    monkeypatch.delattr(Decoding, "step")
    found = drawn_together(host, samples) + found_by_builtin

    assert "vLLM answers the chats" in log_of(host)
    assert "not used" not in log_of(host)
    for theirs, ours in zip(chain(*found), chain(*expected), strict=True):
        assert (theirs.tokens, theirs.stop_reason) == (ours.tokens, ours.stop_reason)
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=0.02)
        assert [[token for token, _ in top] for top in theirs.top_logprobs] == [
            [token for token, _ in top] for top in ours.top_logprobs
        ]
    host.send(Abandon(), id=host.send(chat(max_tokens=500)))
    assert not host.host.is_busy

    monkeypatch.setattr(serving, "MOST_ADAPTERS", 1)
    host.train(Adapter(rank=4, seed=1))
    assert drawn_together(host, [chat(host.save()), chat(second)])[1][0].tokens == expected[2][0].tokens


def test_replies_go_on_in_the_builtin_sampler_past_vllms_length_and_after_its_fault(host, monkeypatch):
    samples = [chat(host.folders[0], max_tokens=40, stop_tokens=[])]
    [[expected]] = drawn_together(host, samples)
    monkeypatch.setattr(serving, "LONGEST", 32)
    host.send(Serve())
    assert drawn_together(host, samples)[0][0].tokens == expected.tokens
    assert "not used" not in log_of(host)

    id = host.send(samples[0])
    for _ in range(5):
        host.host.take_turn()
    monkeypatch.setattr(ServingEngine, "step", lambda self: 1 / 0)

    assert host.wait(id).sequences[0].tokens == expected.tokens
    assert "vLLM is not used, since it failed" in log_of(host)


def test_an_adapter_that_vllm_computes_otherwise_is_never_served_by_it(host, monkeypatch):
    expected = drawn_together(host, [chat(host.folders[1])])
    host.send(Serve())
    scaled = LoraWeights.scaled
    monkeypatch.setattr(LoraWeights, "scaled", lambda self: {at: (a, -9 * b) for at, (a, b) in scaled(self).items()})

    assert drawn_together(host, [chat(host.folders[1])]) == expected
    assert "its log-probabilities differ" in log_of(host)
    monkeypatch.delattr(Decoding, "step")
    assert drawn_together(host, [chat()])[0][0].stop_reason == "length"


def test_vllm_wakes_once_for_all_turns_and_draws_what_the_built_in_sampler_does(tmp_path, model, monkeypatch):
    plain, wakings, wake = vllm.LLM, [], VllmEngine.wake
    monkeypatch.setattr(vllm, "LLM", lambda **settings: plain(**settings | {"dtype": "float32"}))
    session = grpo_job(tmp_path, model, 1, grpo=VLLM | {"max_completion_tokens": 16}).session()
    monkeypatch.setattr(VllmEngine, "wake", lambda *given: wakings.append(wake(*given)))
    prompt = session.split.train[0].sequences[0].tokens.tolist()

    with writing_turns(session.sampler, session.vllm, session.model, int) as write:
        for _ in range(3):
            [drawn] = write([Request(prompt, 3)])
            assert [drawn.tokens] == session.sampler.greedy([prompt], 3)
            assert len(drawn.log_probs) == len(drawn.tokens)
            prompt = [*prompt, *drawn.tokens, 5]

    # The first is for the check of its weights.
    assert (len(wakings), session.vllm.engine is not None) == (2, True)
