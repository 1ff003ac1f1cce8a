"""Which settings work together. A job that breaks a rule here is refused at submission."""

from collections.abc import Iterator

from tuneyard.common.errors import UserError
from tuneyard.spec.job import JobSpec, Strategy, Tuning
from tuneyard.spec.vllm import obstacle_to_vllm

_QUICKEST_FIRST: tuple[Strategy, ...] = ("ddp", "zero2", "fsdp2")
_SHORTEST_ROW = 8

Objections = Iterator[tuple[str, str]]
"""A setting's dotted path, and the cause and the fix."""


def require_supported(spec: JobSpec, gpus: int, cpu: bool) -> None:
    """`spec` is resolved, though its strategy may still be open. `gpus` counts those of all its machines."""
    if not supported_strategies(spec, gpus, cpu):
        raise why_unsupported(spec, gpus, cpu)


def why_unsupported(spec: JobSpec, gpus: int, cpu: bool) -> UserError:
    # An open strategy would have been one of these, so the refusal speaks of what stands in its way.
    likeliest = spec.resources.strategy or ("zero2" if spec.resources.offload else "ddp")
    fields = dict(_objections(spec, likeliest, gpus, cpu))
    message = " ".join(f"{field}: {text}" for field, text in fields.items())
    return UserError(message, code="unsupported_combination", fields=fields)


def supported_strategies(spec: JobSpec, gpus: int, cpu: bool) -> list[Strategy]:
    """Those that the job may run under, the quickest first. One GPU counts as DDP."""
    # Over several machines, ZeRO comes last: its checkpoints tie a job to one number of them.
    usual = sorted(_QUICKEST_FIRST, key=lambda name: name == "zero2" and spec.resources.machines > 1)
    candidates = [spec.resources.strategy] if spec.resources.strategy else usual
    return [strategy for strategy in candidates if not any(_objections(spec, strategy, gpus, cpu))]


def _objections(spec: JobSpec, strategy: Strategy, gpus: int, cpu: bool) -> Objections:
    yield from _to_strategy(spec, strategy, gpus)
    yield from _to_tuning(spec)
    yield from _to_evaluation(spec)
    if spec.training.batch_size < (smallest := spec.method_info.smallest_batch):
        cause = f"{str(spec.method).upper()} compares the rows of a step with each other."
        yield "training.batch_size", f"{cause} Make it at least {smallest}."
    yield from _to_grpo(spec, strategy, gpus, cpu)


def _to_strategy(spec: JobSpec, strategy: Strategy, gpus: int) -> Objections:
    if spec.resources.offload and strategy not in ("zero1", "zero2"):
        yield "resources.offload", f"Only zero1 and zero2 can offload, not {strategy}. Choose one, or turn offload off."
    if strategy == "ddp":
        return
    field, feature = ("strategy", strategy) if spec.resources.strategy else ("offload", "Offloading")
    if spec.training.optimizer == "adamw_8bit":
        yield "training.optimizer", f"{feature} does not work with 8-bit moments. Choose adamw, or train under ddp."
    if gpus < 2:
        yield f"resources.{field}", f"{feature} needs 2 or more GPUs. Raise resources.gpus, or leave this setting out."
    # Each rank runs the tower for its own images, and these need all ranks to go through the same layers.
    if spec.tuning.train_vision:
        yield "tuning.train_vision", f"{feature} cannot train the vision tower. Turn this off, or train under ddp."
    elif spec.training.image_size and strategy == "fsdp2":
        yield "resources.strategy", "fsdp2 does not train on images. Choose ddp or zero2."
    if spec.tuning.type == "qlora" and strategy != "fsdp2":
        cause = f"{feature} does not work with QLoRA's 4-bit weights."
        yield "tuning.type", f"{cause} Choose lora, or train under ddp or fsdp2."


def _to_tuning(spec: JobSpec) -> Objections:
    if not spec.tuning.is_adapter:
        for name in ("rank", "alpha", "dropout", "target_modules"):
            if getattr(spec.tuning, name) != Tuning.model_fields[name].default:
                yield f"tuning.{name}", "Full tuning has no adapter, so this has no effect. Remove it, or choose lora."
    elif spec.tuning.dropout and spec.method != "sft":
        cause = f"{str(spec.method).upper()} compares probabilities between passes, and dropout would blur them."
        yield "tuning.dropout", f"{cause} Set it to 0."


def _to_evaluation(spec: JobSpec) -> Objections:
    evaluation = spec.evaluation
    if evaluation.dataset and evaluation.fraction is not None:
        yield "evaluation.fraction", "Nothing is held out when there is an evaluation dataset. Remove one of the two."
    elif evaluation.steps and evaluation.fraction == 0:
        fix = "Raise evaluation.fraction, name an evaluation dataset, or remove this setting."
        yield "evaluation.steps", f"There are no rows to evaluate on. {fix}"
    if evaluation.metrics and not any(metric.weight for metric in evaluation.metrics):
        yield "evaluation.metrics", "Every metric has weight 0, so the verdict has none to follow. Give one a weight."
    if evaluation.patience and not evaluation.steps:
        yield "evaluation.patience", "Early stopping needs evaluations during training. Set evaluation.steps too."


def _to_grpo(spec: JobSpec, strategy: Strategy, gpus: int, cpu: bool) -> Objections:
    if (grpo := spec.grpo) is None:
        return
    if (replies := spec.training.batch_size * grpo.group_size) % gpus:
        cause = f"A step's {replies} replies (batch size × group size) cannot be shared equally by {gpus} GPUs."
        yield "training.batch_size", f"{cause} Make the batch size a multiple of {gpus}."
    if (padded := spec.training.pad_tokens) and padded - grpo.max_completion_tokens < _SHORTEST_ROW:
        cause = f"A row of {padded:,} tokens has no room for a prompt and a reply of {grpo.max_completion_tokens:,}."
        yield "training.pad_tokens", f"{cause} Raise it, or lower grpo.max_completion_tokens."
    if grpo.engine == "vllm":
        if cpu:
            yield "grpo.engine", "vLLM needs a GPU. Choose a GPU type, or leave grpo.engine out."
        elif obstacle := obstacle_to_vllm(spec, strategy):
            yield "grpo.engine", f"vLLM cannot be used: {obstacle}. Change that, or leave grpo.engine out."
