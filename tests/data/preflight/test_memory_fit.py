"""Which jobs the preflight lets through, the strategy and optimizer that it chooses, and the remedies that it names."""

import re
from dataclasses import replace

import pytest

from tests.data.model_folders import job_spec
from tests.data.real_shapes import real_size
from tuneyard.common.errors import UserError
from tuneyard.data.preflight.memory_fit import Hardware, check_memory
from tuneyard.spec.combinations import require_supported

# With the memory that their drivers report.
A40 = Hardware({}, "A40", 45, False, 1, 8, 256, {"H100": 80, "H200": 141, "L4": 24})
H100 = replace(A40, gpu_type="H100", memory_gib=79.6, other_types={})
L4 = replace(A40, gpu_type="L4", memory_gib=22.5, most_gpus=1, ram_gib=32, other_types={})
TWO_MACHINES = "set resources.machines to 2 (more than share a network here so far)"
FULL, QLORA = {"tuning": {"type": "full"}}, {"tuning": {"type": "qlora"}}


def check(hardware, tokens=2048, method="sft", model="Qwen2.5-14B", **sections):
    return check_memory(job_spec(method, **sections), real_size(model), hardware, tokens)


@pytest.mark.parametrize(
    ("model", "method", "sections", "tokens", "hardware"),
    [
        ("Llama-3.1-8B", "sft", QLORA, 32_000, L4),
        ("Qwen3-8B", "sft", QLORA, 32_000, L4),
        ("Qwen2.5-7B", "grpo", {}, 2048 + 1024, L4),
        ("Qwen2.5-14B", "grpo", {}, 256 + 1024, A40),
        ("Qwen2.5-14B", "grpo", QLORA, 256 + 1024, L4),
        ("Qwen3-8B", "grpo", QLORA, 512 + 1024, L4),
        ("Qwen2.5-7B", "grpo", {"grpo": {"engine": "vllm"}}, 512 + 1024, A40),
        ("Qwen2.5-14B", "sft", {"training": {"token_budget": 2**20, "batch_size": 4096}}, 2048, A40),
    ],
)
def test_a_job_is_held_only_to_its_smallest_passes_and_batches(model, method, sections, tokens, hardware):
    found = check(hardware, tokens, method, model, **sections)

    assert (found.problems, found.optimizer) == ([], "adamw")


def test_full_tuning_of_7b_on_one_h100_gets_the_8_bit_optimizer_with_a_notice():
    found = check(H100, model="Qwen2.5-7B", **FULL)

    [notice] = found.problems
    assert (found.optimizer, notice.level, found.gib < 55) == ("adamw_8bit", "notice", True)
    assert "uses adamw_8bit" in notice.message
    assert check(H100, model="Qwen2.5-7B", training={"optimizer": "adamw_8bit"}, **FULL).problems == []


@pytest.mark.parametrize(
    ("model", "sections", "strategy"),
    [
        ("Qwen2.5-14B", {}, "ddp"),
        ("Qwen2.5-14B", QLORA, "ddp"),
        ("Qwen2.5-14B", {"resources": {"offload": True}}, "zero2"),
        ("Qwen2.5-14B", FULL, "fsdp2"),
        ("Qwen2.5-7B", FULL, "zero2"),
    ],
)
def test_the_quickest_strategy_that_fits_with_plain_adamw_is_chosen(model, sections, strategy):
    found = check(replace(H100, gpus=8), model=model, **sections)

    assert (found.strategy, found.optimizer, found.gib < 80, found.problems) == (strategy, "adamw", True, [])


@pytest.mark.parametrize("resources", [{"strategy": "zero2"}, {"strategy": "fsdp2"}, {"offload": True}])
def test_the_8_bit_optimizer_runs_only_under_ddp(resources):
    with pytest.raises(UserError) as refusal:
        require_supported(job_spec(training={"optimizer": "adamw_8bit"}, resources=resources), 2, False)

    assert "Choose adamw, or train under ddp" in refusal.value.fields["training.optimizer"]


def test_weights_that_are_dequantised_as_they_load_can_be_sharded():
    size = real_size("gpt-oss-20b")
    size = replace(size, config=replace(size.config, quantisation="mxfp4"))

    found = check_memory(job_spec(), size, replace(L4, gpus=4, ram_gib=192), 2048)

    assert (found.strategy, found.problems) == ("fsdp2", [])


def test_what_is_offloaded_must_fit_the_machine():
    hardware, sections = replace(H100, gpus=8, memory_gib=141), FULL | {"resources": {"offload": True}}
    (error,) = check(replace(hardware, ram_gib=200), **sections).problems

    assert "220.1 GiB of RAM" in error.message
    assert check(hardware, **sections).problems == []


def test_activations_are_offloaded_only_to_a_machine_that_can_hold_them():
    assert check(replace(L4, ram_gib=6), 32_000, model="Llama-3.1-8B", **QLORA).problems


@pytest.mark.parametrize(("sections", "larger"), [({}, "fp32"), (FULL, "bf16")])
def test_a_cpu_job_is_held_to_the_larger_of_the_precisions_that_it_may_get(sections, larger):
    def gib(precision):
        slot = replace(A40, cpu=True, memory_gib=0)
        return check(slot, model="Qwen2.5-7B", training={"precision": precision}, **sections).gib

    assert gib(None) == gib(larger) > min(gib("fp32"), gib("bf16"))


@pytest.mark.parametrize(
    ("method", "sections", "hardware", "remedies"),
    [
        ("sft", FULL, H100, "set resources.gpus to 4, or set tuning.type to lora"),
        ("sft", FULL, L4, "set tuning.type to qlora"),
        ("sft", FULL, replace(L4, memory_gib=8), "choose a smaller model"),
        (
            "sft",
            FULL | {"training": {"optimizer": "adamw"}},
            replace(H100, memory_gib=141, most_gpus=1),
            f"set training.optimizer to adamw_8bit, or {TWO_MACHINES}, or set tuning.type to lora",
        ),
        (
            "sft",
            FULL | {"resources": {"strategy": "zero1"}},
            replace(H100, gpus=8),
            "set resources.strategy to fsdp2, or set tuning.type to lora",
        ),
        (
            "sft",
            {"resources": {"strategy": "ddp"}},
            replace(A40, memory_gib=24, other_types={"T4": 16, "H100": 80}),
            "set resources.gpus to 2 and resources.strategy to fsdp2, or set tuning.type to qlora, "
            "or choose the GPU type H100 (80 GiB)",
        ),
        (
            "sft",
            {"training": {"precision": "fp32"}},
            replace(L4, memory_gib=45),
            f"set training.precision to bf16, or {TWO_MACHINES}, or set tuning.type to qlora",
        ),
        ("grpo", {"grpo": {"engine": "vllm"}}, replace(L4, memory_gib=45), "leave grpo.engine out"),
    ],
)
def test_a_refusal_names_what_would_fit(method, sections, hardware, remedies):
    (error,) = check(hardware, 512, method, **sections).problems

    assert error.level == "error"
    assert error.message.endswith(f"To make it fit, {remedies}.")


@pytest.mark.parametrize(
    ("method", "tokens", "sections", "setting", "prompt"),
    [
        ("sft", 65536, {}, "training.max_tokens", 0),
        ("dpo", 32768, {}, "training.max_tokens", 0),
        ("sft", 65536, {"training": {"pad_tokens": 65536}}, "training.pad_tokens", 0),
        ("grpo", 500 + 65536, {"grpo": {"max_completion_tokens": 65536}}, "grpo.max_completion_tokens", 500),
    ],
)
def test_the_length_that_a_refusal_suggests_is_the_longest_that_fits(method, tokens, sections, setting, prompt):
    (error,) = check(A40, tokens, method, **sections).problems
    length = int(re.search(rf"set {setting} to (\d+) or less", error.message)[1])

    levels = [
        {problem.level for problem in check(A40, prompt + length + more, method, **sections).problems}
        for more in (0, 64)
    ]
    assert ["error" in found for found in levels] == [False, True]


def test_each_rank_of_fsdp_converts_a_mixture_in_the_machines_memory():
    hardware, sections = replace(H100, gpus=8), {"resources": {"strategy": "fsdp2"}}

    # Its published files hold each expert apart, and `real_size` has the loaded model's tensors.
    published = replace(real_size("Qwen3-30B-A3B"), has_split_experts=True)

    (error,) = check_memory(job_spec(**sections), published, hardware, 2048).problems

    assert "about 455 GiB of RAM" in error.message
    assert (
        check_memory(job_spec(), published, hardware, 2048).problems
        == check(hardware, model="Qwen2.5-32B", **sections).problems
        == []
    )


def test_full_tuning_of_70b_fits_four_machines_of_eight_h100s_and_is_told_how_many_it_needs():
    whole = replace(H100, gpus=8, ram_gib=2000, most_machines=4)

    def on(machines):
        return check(whole, 4096, model="Llama-3.1-70B", resources={"machines": machines}, **FULL)

    assert (on(4).problems, on(4).strategy) == ([], "fsdp2")
    fewest = int(re.search(r"set resources.machines to (\d)", on(1).problems[0].message)[1])
    assert (on(fewest).problems, bool(on(fewest - 1).problems)) == ([], True)
    [error] = check(
        replace(whole, starts_from_adapter=True), model="Llama-3.1-70B", resources={"machines": 4}, **FULL
    ).problems
    assert "Merging the adapter" in error.message
