"""The preflight checks of a job's settings against its model and its hardware."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from tuneyard.data.memory import Hardware, estimate_gib
from tuneyard.data.model_config import ModelConfig
from tuneyard.spec.base import suggest
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import PreflightProblem

# Other families name their layers in code that needs torch, so there the trainer checks the names.
_LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2", "smollm3"}
_LLAMA_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_SHORTEST_USEFUL_ROW = 128


def check_settings(spec: JobSpec, config: ModelConfig, longest_row: int, steps: int) -> Iterator[PreflightProblem]:
    context = config.context_tokens
    if context and context < spec.training.max_tokens:
        yield PreflightProblem(
            level="notice",
            message=f"The model's context is {context:,} tokens, so that is the length limit in place of "
            f"training.max_tokens ({spec.training.max_tokens:,}).",
        )
    if context and spec.grpo and longest_row + spec.grpo.max_completion_tokens > context:
        yield PreflightProblem(
            level="warning",
            message=f"The longest prompt leaves {context - longest_row:,} tokens of the model's context for a reply, "
            f"fewer than grpo.max_completion_tokens ({spec.grpo.max_completion_tokens:,}). "
            "Replies to long prompts may be cut off before their answer; lower training.max_tokens to leave those out.",
        )
    if 0 < steps <= spec.training.warmup_steps:
        yield PreflightProblem(
            level="warning",
            message=f"The job ends at step {steps:,}, before its learning rate has warmed up. "
            f"Lower training.warmup_steps ({spec.training.warmup_steps:,}), or train for longer.",
        )
    if config.model_type in _LLAMA_LIKE and spec.tuning.target_modules != "all":
        for name in spec.tuning.target_modules:
            if name.rpartition(".")[2] not in _LLAMA_LAYERS:
                yield PreflightProblem(
                    level="error",
                    message=f"tuning.target_modules names '{name}', which is not a layer of this model that can take "
                    f"an adapter. {suggest(name, _LLAMA_LAYERS)}",
                )


def check_memory(
    spec: JobSpec, config: ModelConfig, hardware: Hardware, longest_row: int
) -> tuple[float | None, list[PreflightProblem]]:
    """The estimate for each device, and a refusal that names what would fit."""
    reply = spec.grpo.max_completion_tokens if spec.grpo else 0
    length = min(longest_row + reply, config.context_tokens or longest_row + reply)

    def need(tokens: int, device: Hardware = hardware) -> float:
        return estimate_gib(spec, config, device, tokens) or 0

    needed = need(length)
    if not needed or not 0 < hardware.memory_gib < needed:
        return round(needed, 1) or None, []

    remedies = []
    longest_that_fits = bisect_right(range(1, length), hardware.memory_gib, key=need)
    setting, room = "training.max_tokens", longest_that_fits
    if spec.grpo and longest_that_fits - longest_row >= _SHORTEST_USEFUL_ROW:
        setting, room = "grpo.max_completion_tokens", longest_that_fits - longest_row
    elif spec.grpo:
        room -= reply
    if room >= _SHORTEST_USEFUL_ROW:
        remedies.append(f"set {setting} to {room // 64 * 64} or less")
    on_a_gpu = need(length, replace(hardware, cpu=False))
    by_memory = sorted(hardware.other_types.items(), key=lambda item: item[1])
    if larger := [f"{name} ({gib:g} GiB)" for name, gib in by_memory if gib >= on_a_gpu and name.upper() != "CPU"]:
        remedies.append(f"choose the GPU type {' or '.join(larger)}")
    remedy = ", or ".join(remedies) or "choose a smaller model"
    message = (
        f"The job needs about {needed:.1f} GiB for rows of up to {length:,} tokens, and the {hardware.gpu_type} has "
        f"{hardware.memory_gib:g} GiB. To make it fit, {remedy}."
    )
    if not hardware.cpu:
        message += " More GPUs would not help, since each holds the whole model."
    return round(needed, 1), [PreflightProblem(level="error", message=message)]
