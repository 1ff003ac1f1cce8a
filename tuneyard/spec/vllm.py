"""Which settings rule vLLM out. Submission refuses them with `grpo.engine: vllm`, and the default does without it."""

from tuneyard.spec.job import JobSpec, Strategy, Tuning

COLDEST, HOTTEST = 0.01, 2
NO_SCHEMAS = "it cannot hold replies to a JSON schema here"
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes of vLLM's room for an adapter. One of a lower rank is padded."""


def obstacle_to_vllm(spec: JobSpec, strategy: Strategy) -> str | None:
    """A clause that starts with "it"."""
    if spec.tuning.type == "qlora":
        return "it would hold the whole model in 16 bits, which qlora is there to avoid"
    if spec.tuning.is_adapter and (obstacle := obstacle_to_adapter(spec.tuning)):
        return obstacle
    if spec.training.image_size:
        return "it is not shown images here"
    if strategy != "ddp":
        return f"it runs only beside ddp, and the strategy is {strategy}"
    if spec.training.precision == "fp32":
        return "it computes in 16 bits, and training.precision is fp32"
    if spec.grpo and spec.grpo.json_schema:
        return NO_SCHEMAS
    if spec.grpo and not COLDEST <= spec.grpo.temperature <= HOTTEST:
        return f"it takes only a grpo.temperature from {COLDEST} to {HOTTEST}"
    return None


def obstacle_to_adapter(tuning: Tuning) -> str | None:
    if "head" in tuning.target_modules:
        return "it cannot take an adapter on the output head, which many models tie to their embeddings"
    if tuning.rank > LORA_RANKS[-1]:
        return f"it takes only a tuning.rank up to {LORA_RANKS[-1]}"
    return None
