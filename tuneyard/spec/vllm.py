"""Which settings rule vLLM out. Submission refuses them with `grpo.engine: vllm`, and the default does without it."""

from tuneyard.spec.job import JobSpec, Strategy

COLDEST, HOTTEST = 0.01, 2


def obstacle_to_vllm(spec: JobSpec, strategy: Strategy) -> str | None:
    """A clause that starts with "it"."""
    if spec.tuning.type == "qlora":
        return "it would hold the whole model in 16 bits, which qlora is there to avoid"
    if spec.tuning.is_adapter and "head" in spec.tuning.target_modules:
        return "it cannot take an adapter on the output head, which many models tie to their embeddings"
    if strategy != "ddp":
        return f"it runs only beside ddp, and the strategy is {strategy}"
    if spec.training.precision == "fp32":
        return "it computes in 16 bits, and training.precision is fp32"
    if spec.grpo and not COLDEST <= spec.grpo.temperature <= HOTTEST:
        return f"it takes only a grpo.temperature from {COLDEST} to {HOTTEST}"
    return None
