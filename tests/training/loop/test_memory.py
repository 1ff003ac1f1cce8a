"""The model of memory against the tensors that the real code makes: never under, and at most 15% over.

Most cases have a few layers of a real model's width and long rows, so that the weights hide no error in the rest.
"""

import gc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.data.model_folders import job_spec
from tests.data.real_shapes import real_config, real_size
from tests.support.tiny_model import tiny_tokenizer
from tests.training.counting import Count, FakeJob, count_sampling, fake_model, faking
from tests.training.exports.folders import adapter
from tests.training.host.hosts import Driver, backward, datum, shared_model
from tuneyard.common.model_files import read_shapes
from tuneyard.data.memory import GIB, LONGEST_WRITTEN_OUT, RUNTIME_BYTES
from tuneyard.data.memory.host import HostMemory, least_host_bytes
from tuneyard.data.memory.job import JobMemory
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.rendering.render import TokenSequence
from tuneyard.spec.events import PassLayout
from tuneyard.spec.interactive import Adapter, Open
from tuneyard.training.exports import capacity
from tuneyard.training.exports.build import build
from tuneyard.training.exports.request import Request, Source
from tuneyard.training.logprobs.primitive import Packing
from tuneyard.training.loop.sizing import size_of
from tuneyard.training.runtime.hardware import Hardware

pytestmark = pytest.mark.slow

LORA, QLORA, FULL = ({"tuning": {"type": kind}} for kind in ("lora", "qlora", "full"))
LOW_BIT = FULL | {"training": {"optimizer": "adamw_8bit"}}
FP32 = {"training": {"precision": "fp32"}}


def layout(tokens, every=0, offload=False):
    checkpointing = {"checkpoint_activations": True, "checkpoint_every": every} if every else {}
    return PassLayout(token_budget=tokens, offload_activations=offload, **checkpointing)


# A layout and the longest row. In this order, since a model's checkpointing is never turned off.
SHORT, SELECTIVE, LONG = (layout(512), 512), (layout(8192, every=2), 3000), (layout(20_000, every=1), 20_000)


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def hold(record_property):
    def check(estimate, counted):
        record_property("ratio", round(estimate / counted, 3))
        assert 1 <= estimate / counted <= 1.15

    return check


@contextmanager
def job(name, layers, sections, method="sft", cpu=False):
    """The counted one, with the attention that it would get, and the estimate."""
    spec = job_spec(method, **sections)
    precision = spec.training.precision or "bf16"
    needs_flex = precision == "fp32" or name.startswith(("gpt-oss", "gemma-4"))
    packing = Packing.TREE_BY_BRANCH if cpu else Packing.TREE_BY_BLOCK if needs_flex else Packing.TREE_BY_VARLEN
    memory, config = JobMemory(spec, real_size(name, layers), precision, cpu), real_config(name, layers)
    with faking(cpu):
        yield FakeJob(spec, config, packing), memory


@pytest.mark.parametrize(
    ("name", "sections", "method", "cpu"),
    [
        ("Qwen3-8B", LORA, "sft", False),
        ("Qwen3-8B", FULL, "sft", False),
        ("Qwen2.5-7B", QLORA, "dpo", False),
        ("Qwen2.5-7B", {"tuning": {"target_modules": ["attention", "head"]}}, "sft", False),
        ("Llama-3.1-8B", {"tuning": {"rank": 128, "dropout": 0.1}}, "sft", False),
        ("Llama-3.2-1B", LOW_BIT, "dpo", False),
        ("Qwen3-30B-A3B", FULL, "dpo", False),
        ("Qwen3-0.6B", FULL | FP32, "sft", False),
        ("SmolLM2-135M", LORA, "sft", True),
        ("SmolLM2-135M", LORA | FP32, "sft", True),
        ("SmolLM2-135M", LOW_BIT, "sft", True),
    ],
)
def test_a_step(hold, name, sections, method, cpu):
    with job(name, 2, sections, method, cpu) as (counted, memory):
        for case in (SHORT, SELECTIVE) if cpu else (SHORT, SELECTIVE, LONG):
            # On the CPU, short rows keep their attention's probabilities, so a pass of them may be the fullest.
            lengths = {case[1], LONGEST_WRITTEN_OUT} if cpu else {case[1]}
            hold(memory.step_bytes(*case), max(counted.step_bytes(case[0], length) for length in lengths))


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        *((name, LORA) for name in ("gemma-4-E4B", "Qwen3-30B-A3B", "gpt-oss-20b", "Llama-4-Scout", "Ministral-3-8B")),
        ("gemma-3-4b", FULL),
    ],
)
def test_todays_families_train_and_sample(hold, name, sections):
    with job(name, 4 if name == "gemma-4-E4B" else 2, sections, "grpo") as (counted, memory):
        for case in ((layout(8192), 3000), LONG):
            hold(memory.step_bytes(*case), counted.step_bytes(*case))
        hold(memory.sampling_bytes(64, 1536), counted.sampling_bytes(64, 512, 1536))


def test_recurrent_layers_train_and_sample(hold):
    """On short rows, since plain torch takes them 64 tokens at a time. The last row is short, and so padded."""
    with job("Qwen3.5-4B", 2, LORA | {"grpo": {"max_completion_tokens": 8}}, "grpo") as (counted, memory):
        for case in ((layout(930), 400), (layout(930, every=1), 400)):
            hold(memory.step_bytes(*case), counted.step_bytes(*case))
        hold(memory.sampling_bytes(64, 136), counted.sampling_bytes(64, 128, 136))


@pytest.mark.parametrize(("name", "sections"), [("Qwen3-8B", QLORA), ("Llama-3.2-1B", FULL)])
def test_sampling(hold, name, sections):
    with job(name, 2, sections, "grpo") as (counted, memory):
        for replies, prompt in ((1, 8000), (64, 64), (64, 512)):
            hold(memory.sampling_bytes(replies, prompt + 1024), counted.sampling_bytes(replies, prompt, prompt + 1024))


@pytest.mark.parametrize(
    ("name", "sections", "method", "case", "card_gib"),
    [
        ("Qwen2.5-7B", LOW_BIT, "sft", (layout(8192, every=1), 2048), 79.6),
        ("Llama-3.1-8B", QLORA, "sft", (layout(32_000, every=1, offload=True), 32_000), 22.5),
        ("Qwen2.5-7B", LORA, "grpo", (layout(3072, every=1), 3072), 22.5),
    ],
)
def test_at_full_depth_it_fits_the_card(hold, record_property, name, sections, method, case, card_gib):
    with job(name, None, sections, method) as (counted, memory):
        pairs = [(memory.step_bytes(*case), counted.step_bytes(*case))]
        if method == "grpo":
            pairs.append((memory.sampling_bytes(8, 3072), counted.sampling_bytes(8, 2048, 3072)))
        # The trainer reads the loaded model, and must come to the same as the server.
        assert replace(memory, model=size_of(counted.model)).step_bytes(*case) == pairs[0][0]

    for estimate, found in pairs:
        hold(estimate, found)
        record_property("gib", (round(found / GIB, 1), round(estimate / GIB, 1)))
        assert found + RUNTIME_BYTES < card_gib * GIB


def test_a_host_is_placed_where_it_can_hold_a_chat(hold):
    config, size = real_config("Llama-3.2-1B"), real_size("Llama-3.2-1B")
    with faking(cpu=False), torch.no_grad():
        model, count = fake_model(config, torch.bfloat16), Count()
        count.add_model(model)
        with count:
            count_sampling(count, model, 1, 512, 1024)

    hold(least_host_bytes(size.parameters, cpu=False) - RUNTIME_BYTES, count.peak)


# Hosts and exports read numbers and files, so these run on real tensors, in a model of Llama's proportions.


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("small"), tiny_tokenizer()
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        "llama", vocab_size=8192, num_hidden_layers=3, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("checkpointing", [0, 1])
def test_a_hosts_pass(hold, small, tmp_path, monkeypatch, checkpointing):
    host = Driver(shared_model(small, Hardware(torch.device("cpu"))), tmp_path)
    host.do(Open(adapter=Adapter(rank=32, train_head=True)))
    chosen = layout(512, checkpointing)
    monkeypatch.setattr(host.base.room, "layout", lambda longest: chosen)
    memory = HostMemory(ModelSize.of(ModelConfig.read(small), read_shapes(small)), 4, True, False)
    request = backward([datum([1] * 512, target_tokens=[1] * 512, weights=[1] * 512)])

    with Count() as count:
        host.do(request)

    hold(memory.pass_bytes(chosen, 512), count.peak)


@pytest.mark.parametrize(
    ("settings", "dtype", "targets"),
    [
        ({"precision": "bf16"}, torch.bfloat16, "all-linear"),
        ({"precision": "fp32"}, torch.float32, "all-linear"),
        ({"precision": "fp32", "shard_gib": 0.01}, torch.float32, "all-linear"),
        ({"precision": "bf16", "shard_gib": 0.01}, torch.bfloat16, ["q_proj", "lm_head"]),
        ({"format": "adapter"}, torch.float32, "all-linear"),
    ],
)
def test_an_export(hold, small, tmp_path, settings, dtype, targets):
    request = Request(
        [Source("run", adapter(tmp_path / "adapter", small, target_modules=targets))], small, "acme/small", **settings
    )
    (tmp_path / "out").mkdir()

    with Count() as count:
        build(request, tmp_path / "out", lambda *_: None)

    hold(capacity.needed_bytes(request, dtype)[0] - capacity._SPARE_MEMORY, count.peak)


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3-0.6B"])
def test_the_copies_of_a_shared_prefix_stay_within_the_estimate(name):
    config = real_config(name, 4)
    rows = [
        TokenSequence(np.r_[np.zeros(1500, int), np.full(100, row)], np.arange(1600) >= 1500) for row in range(1, 200)
    ]
    with job(name, 4, LORA) as (counted, memory):
        counted.log_probs = replace(
            counted.log_probs, key_share=config.num_key_value_heads / config.num_attention_heads
        )
        for way in (layout(8192), layout(8192, every=1)):
            assert counted.step_bytes(way, 1600, rows) <= memory.step_bytes(way, 1600)
