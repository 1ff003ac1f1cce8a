"""The likely cause of a weak result, and the settings to try next."""

import math

from tuneyard.spec.events import Evaluated
from tuneyard.spec.job import JobSpec
from tuneyard.spec.verdict import Advice

_GOOD = 0.9
_NOTHING_TO_GAIN = 0.95
_FEWEST_STEPS = 100
_MOST_EPOCHS = 20
# A training loss under this share of the held-out loss means that the rows are known by heart.
_MEMORISED = 0.3


def advise(spec: JobSpec, found: Evaluated, steps: int, trained_loss: float | None, cut_off: float) -> Advice | None:
    """`trained_loss` is the tuned model's on training rows, and `cut_off` the share of its replies that did not end."""
    if (task := found.task) is None or found.verdict == "too_few_rows":
        return None
    is_share = task.kind != "rewards" or task.is_right_or_wrong
    if found.verdict == "better" and (not is_share or task.tuned >= _GOOD):
        return None
    if is_share and task.baseline >= _NOTHING_TO_GAIN:
        return Advice(cause="The base model already does this task. Use it as it is, or evaluate on harder rows.")
    if is_share and task.tuned >= _NOTHING_TO_GAIN:
        return Advice(cause="The tuned model is nearly always right. More held-out rows would show if it is better.")
    if spec.grpo and cut_off > 0.2:
        tokens = min(2 * spec.grpo.max_completion_tokens, 131_072)
        cause = f"{cut_off:.0%} of the tuned model's replies were cut off. Allow {tokens:,} tokens."
        return Advice(cause=cause, settings={"grpo": {"max_completion_tokens": tokens}})
    if trained_loss is not None and trained_loss < _MEMORISED * found.tuned:
        losses = f"Its loss is {trained_loss:.2g} on rows that it trained on, and {found.tuned:.2g} on the others"
        fix = "More rows, more consistent replies or a larger model would help, and more steps would not."
        return Advice(cause=f"The model has learned its training rows by heart. {losses}. {fix}")
    rate = spec.training.learning_rate or 0
    if found.metric == "loss" and found.tuned > found.base and (trained_loss or 0) > found.base:
        lower = float(f"{rate / 5:.2g}")
        cause = f"The loss rose even on the training rows, so the learning rate is likely too high. Try {lower:g}."
        return Advice(cause=cause, settings={"training": {"learning_rate": lower}})
    if found.verdict == "worse" and task.tuned < task.base and steps >= _FEWEST_STEPS:
        fix = (
            "Check that the rows and any rewards teach what you want. A lower learning rate would also change it less."
        )
        return Advice(cause=f"Training has led the model away from what it did better before. {fix}")
    return _train_more(spec, steps, rate)


def _train_more(spec: JobSpec, steps: int, rate: float) -> Advice:
    training, factor = spec.training, max(3, _FEWEST_STEPS / max(steps, 1))
    if training.max_steps:
        changes: dict[str, float | None] = {"max_steps": math.ceil(factor * steps)}
        fix = f"{changes['max_steps']:,} steps"
    elif (epochs := math.ceil(min(factor * training.epochs, _MOST_EPOCHS))) >= 1.5 * training.epochs:
        changes, fix = {"epochs": epochs}, f"{epochs} epoch{'' if epochs == 1 else 's'}"
    else:
        return Advice(cause="The model has not learned the task in many passes. Check the rows, or try a larger model.")
    info = spec.method_info
    if rate < (info.adapter_learning_rate if spec.tuning.is_adapter else info.full_learning_rate) / 3:
        changes["learning_rate"] = None
        fix += " at the default learning rate"
    cause = f"The model has likely trained too little, with {steps:,} step{'' if steps == 1 else 's'}. Try {fix}."
    return Advice(cause=cause, settings={"training": changes})
