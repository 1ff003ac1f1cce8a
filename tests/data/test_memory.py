"""The estimate, the choice of a strategy, and the remedies that a refusal names."""

import re
from dataclasses import replace

import pytest

from tests.data.model_folders import job_spec
from tuneyard.data.layers import Layer, linear_layers
from tuneyard.data.memory import ModelSize, Placement, estimate_gib, resident_bytes
from tuneyard.data.model_config import ModelConfig
from tuneyard.data.preflight_memory import Hardware, check_memory
from tuneyard.spec.model import count_parameters, read_shapes

# Qwen2.5-14B.
CONFIG = ModelConfig("qwen2", [], [], 32768, 152064, 48, 5120, 13824, 40, 8, None, None, None)
SIDES = {"q": 5120, "o": 5120, "k": 1024, "v": 1024, "gate": 13824, "up": 13824, "down": 13824}
LAYERS = [Layer(f"layers.{n}.{name}_proj", side, 5120) for n in range(48) for name, side in SIDES.items()]
PARAMETERS = 14_770_033_664
A40 = Hardware(PARAMETERS, LAYERS, "A40", 48, False, 1, 8, 256, {"H100": 80, "H200": 141, "L4": 24})
H100 = replace(A40, gpu_type="H100", memory_gib=80, other_types={})
FULL = {"tuning": {"type": "full"}}


def size(spec):
    return ModelSize.of(CONFIG, PARAMETERS, LAYERS, spec.tuning)


def bytes_a_parameter(method="sft", gpus=1, strategy="ddp", cpu=False, **sections):
    spec = job_spec(method, **sections)
    return resident_bytes(spec, size(spec), Placement(cpu, gpus, strategy)) / PARAMETERS


def gib(method="sft", tokens=2048, **sections):
    spec = job_spec(method, **sections)
    return estimate_gib(spec, size(spec), Placement(False, 1, "ddp"), tokens)


@pytest.mark.parametrize(
    ("tuning", "pefts"),
    [
        ({"type": "full"}, None),
        ({"type": "lora"}, "all-linear"),
        ({"type": "lora", "rank": 64, "target_modules": "auto"}, None),
        ({"type": "qlora", "rank": 1, "target_modules": ["k_proj"]}, ["k_proj"]),
    ],
)
def test_weights_and_state_equal_what_a_real_model_holds_after_a_step(tiny_model, tuning, pefts):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    spec = job_spec(tuning=tuning)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": nf4, "device_map": "cpu"} if spec.tuning.type == "qlora" else {}
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32, **loading)
    if spec.tuning.is_adapter:
        model = get_peft_model(model, LoraConfig(r=spec.tuning.rank, target_modules=pefts))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    sum(weight.sum() for weight in trained).backward()
    optimizer.step()
    held = [*model.parameters(), *(weight.grad for weight in trained)]
    held += [state[moment] for state in optimizer.state.values() for moment in ("exp_avg", "exp_avg_sq")]
    for scales in filter(None, (getattr(weight, "quant_state", None) for weight in model.parameters())):
        held += [scales.absmax, scales.state2.absmax]

    layers = linear_layers(read_shapes(tiny_model))
    sized = ModelSize.of(ModelConfig.read(tiny_model), count_parameters(tiny_model), layers, spec.tuning)
    estimate = resident_bytes(spec, sized, Placement(True, 1, "ddp"))
    assert estimate == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.001)


@pytest.mark.parametrize(
    ("gpus", "strategy", "offload", "expected"),
    [
        (1, "ddp", False, 4 + 2 + 4 + 8),
        (8, "ddp", False, 4 + 2 + 4 + 8 + 4),
        (8, "zero0", False, 4 + 2 + 4 + 8),
        (8, "zero1", False, 4 + 2 + 4 + 16 / 8),
        (8, "zero2", False, 4 + 2 + 16 / 8),
        (8, "zero2", True, 4 + 2 + 4 / 8),
    ],
)
def test_each_strategy_shards_its_part(gpus, strategy, offload, expected):
    found = bytes_a_parameter(gpus=gpus, strategy=strategy, resources={"offload": offload}, **FULL)

    assert found == pytest.approx(expected, abs=0.02)


def test_fsdp2_shards_everything_but_what_is_in_use():
    def sharded(method="sft", **sections):
        return 4 * (
            bytes_a_parameter(method, 2, "fsdp2", **sections) - bytes_a_parameter(method, 4, "fsdp2", **sections)
        )

    assert sharded(**FULL) == pytest.approx(16)
    assert sharded("dpo", **FULL) == pytest.approx(16 + 2)
    assert sharded() == pytest.approx(2, abs=0.1)


def test_offloading_frees_nothing_on_the_cpu():
    on, off = (bytes_a_parameter("sft", 2, "zero2", True, resources={"offload": on}, **FULL) for on in (True, False))

    assert on == off


def test_only_full_tuning_keeps_a_reference_copy_and_vllm_keeps_its_own():
    assert bytes_a_parameter("dpo", **FULL) == bytes_a_parameter("grpo", grpo={"kl_weight": 0.1}, **FULL) == 18 + 2
    assert bytes_a_parameter("grpo", **FULL) == 18
    assert bytes_a_parameter("dpo", training={"precision": "fp32"}, **FULL) == 16 + 4
    assert bytes_a_parameter("dpo") == bytes_a_parameter()
    assert bytes_a_parameter("grpo", grpo={"engine": "vllm"}) == pytest.approx(bytes_a_parameter() + 2)


def test_sampling_on_the_cpu_keeps_a_second_copy_of_a_small_model():
    def resident(method, parameters):
        return resident_bytes(job_spec(method), ModelSize(CONFIG, parameters, 0, 0), Placement(True, 1, "ddp"))

    assert resident("grpo", 135_000_000) == 2 * resident("sft", 135_000_000)
    assert resident("grpo", PARAMETERS) == resident("sft", PARAMETERS)


def test_a_pass_holds_both_sides_of_a_pair_and_sampling_holds_its_cache():
    cache_gib = 64 * 4096 * 48 * 2 * 1024 * 2 / 2**30

    assert gib("dpo", 4096) == gib("sft", 8192) > gib("sft", 4096)
    assert gib("grpo", 4096) > PARAMETERS * 2 / 2**30 + cache_gib
    assert gib(training={"precision": "fp32"}) > gib() + PARAMETERS * 2 / 2**30


@pytest.mark.parametrize(
    ("sections", "strategy"),
    [({}, "ddp"), (FULL, "fsdp2"), ({"resources": {"offload": True}}, "zero2"), ({"tuning": {"type": "qlora"}}, "ddp")],
)
def test_the_quickest_supported_strategy_that_fits_is_chosen(sections, strategy):
    check = check_memory(job_spec(**sections), CONFIG, replace(H100, gpus=8), 2048)

    assert (check.strategy, check.gib < 80) == (strategy, True)
    assert check.problems == []


def test_what_is_offloaded_must_fit_the_machine():
    spec, hardware = job_spec(resources={"offload": True}, **FULL), replace(H100, gpus=8, memory_gib=141)
    (error,) = check_memory(spec, CONFIG, replace(hardware, ram_gib=200), 2048).problems

    assert "220.1 GiB of RAM" in error.message
    assert check_memory(spec, CONFIG, hardware, 2048).problems == []


def test_a_model_of_unknown_shape_or_size_is_still_held_to_its_weights():
    assert check_memory(job_spec(**FULL), CONFIG, replace(H100, parameters=0), 2048).problems
    assert check_memory(job_spec(**FULL), replace(CONFIG, layers=None), H100, 2048).problems


@pytest.mark.parametrize(
    ("sections", "hardware", "remedies"),
    [
        (FULL, H100, "set resources.gpus to 4, or set tuning.type to lora"),
        (FULL, replace(H100, most_gpus=2, memory_gib=24), "set tuning.type to qlora"),
        (FULL, replace(H100, most_gpus=1, memory_gib=8), "choose a smaller model"),
        (
            FULL | {"resources": {"strategy": "zero1"}},
            replace(H100, gpus=8),
            "set resources.strategy to fsdp2, or set tuning.type to lora",
        ),
        (
            {"resources": {"strategy": "ddp"}},
            replace(A40, memory_gib=24, other_types={"T4": 16, "H100": 80}),
            "set resources.gpus to 2 and resources.strategy to fsdp2, or set tuning.type to qlora, "
            "or choose the GPU type H100 (80 GiB)",
        ),
    ],
)
def test_a_refusal_names_what_would_fit(sections, hardware, remedies):
    (error,) = check_memory(job_spec(**sections), CONFIG, hardware, 512).problems

    assert error.level == "error"
    assert error.message.endswith(f"To make it fit, {remedies}.")


@pytest.mark.parametrize(
    ("method", "tokens", "sections", "setting", "prompt"),
    [
        ("sft", 32768, {}, "training.max_tokens", 0),
        ("dpo", 16384, {}, "training.max_tokens", 0),
        ("sft", 32768, {"training": {"pad_tokens": 32768}}, "training.pad_tokens", 0),
        ("grpo", 500 + 4096, {"grpo": {"max_completion_tokens": 4096}}, "grpo.max_completion_tokens", 500),
    ],
)
def test_the_length_that_a_refusal_suggests_is_the_longest_that_fits(method, tokens, sections, setting, prompt):
    def problems(tokens):
        return check_memory(job_spec(method, **sections), CONFIG, A40, tokens).problems

    (error,) = problems(tokens)
    length = int(re.search(rf"set {setting} to (\d+) or less", error.message)[1])

    assert problems(prompt + length) == []
    assert problems(prompt + length + 64) != []
