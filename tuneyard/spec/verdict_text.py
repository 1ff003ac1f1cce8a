"""A verdict in plain words, the same on the page, in the terminal and on a model's card."""

from typing import NamedTuple

from tuneyard.spec.events import Evaluated
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.spec.verdict import WIN_RATE, TaskScore

_HEADLINES = {
    "better": "Better than {}",
    "worse": "Worse than {}",
    "no_clear_change": "No clear change from {}",
    "too_few_rows": "Too few rows for a verdict",
}
_LOSS_CAVEAT = (
    "The loss shows how likely the model finds the held-out text, and not whether what it writes is right. "
    "To score that, add a judge or another reward to evaluation.metrics."
)


class Lead(NamedTuple):
    """The figures that the verdict follows: the task's, or else the method's own."""

    metric: str
    rows: int
    baseline: float
    tuned: float
    interval: tuple[float, float] | None


def lead(evaluated: Evaluated) -> Lead:
    if task := evaluated.task:
        return Lead(task.metric, task.rows, task.baseline, task.tuned, task.interval)
    return Lead(evaluated.metric, evaluated.rows, evaluated.base, evaluated.tuned, evaluated.interval)


def score_text(value: float, metric: str) -> str:
    return f"{value:.1%}" if is_share(metric) else figure_text(value)


def headline(evaluated: Evaluated) -> str:
    is_prompted = evaluated.task and evaluated.task.stronger == "prompted_base"
    words = _HEADLINES.get(evaluated.verdict, evaluated.verdict)
    return words.format("prompting the base model" if is_prompted else "the base model")


def summary(evaluated: Evaluated) -> str:
    """One sentence."""
    if evaluated.task:
        return _task_summary(evaluated.task)
    metric = evaluated.metric
    name = "preference accuracy" if metric == "accuracy" else metric
    scores = f"went from {score_text(evaluated.base, metric)} to {score_text(evaluated.tuned, metric)}"
    return f"On {_rows(evaluated.rows)}, the {name} {scores}; {'lower' if metric == 'loss' else 'higher'} is better."


def certainty(evaluated: Evaluated) -> str:
    found = lead(evaluated)
    if evaluated.verdict == "too_few_rows" or found.interval is None:
        return "That is too few to tell a change from chance. Hold out more, or add evaluation data."
    if found.metric == WIN_RATE:
        # The interval is of its lead over the other model, whose share is the rest.
        low, high = (score_text(min(1, max(0, (1 + ahead) / 2)), WIN_RATE) for ahead in found.interval)
        return f"With 95% confidence, its win rate is between {low} and {high}. Equal models would have 50%."
    subject = f"the {spoken(found.metric)}" if evaluated.task else "it"
    return f"With 95% confidence, {_change(subject, *found.interval, found.metric)}."


def caveat(evaluated: Evaluated) -> str:
    return _LOSS_CAVEAT if evaluated.metric == "loss" and not evaluated.task else ""


def explanation(evaluated: Evaluated) -> str:
    return f"{summary(evaluated)} {certainty(evaluated)}"


def _task_summary(task: TaskScore) -> str:
    counts = task.is_right_or_wrong and task.kind != "json"

    def shown(value: float) -> str:
        return f"{round(value * task.rows):,}" if counts else score_text(value, task.metric)

    if task.metric == WIN_RATE:
        other = "the base model" + " with a prompt" * (task.stronger == "prompted_base")
        won = score_text(task.tuned, WIN_RATE)
        return f"On {_rows(task.rows)}, the judge gave the tuned model {won} of its comparisons with {other}."
    if counts:
        tuned = f"The tuned model got {shown(task.tuned)} of {_rows(task.rows)} right"
    elif task.kind == "json":
        tuned = f"On {_rows(task.rows)}, the tuned model got {shown(task.tuned)} of the fields right"
    else:
        tuned = f"On {_rows(task.rows)}, the tuned model's mean {spoken(task.metric)} was {shown(task.tuned)}"
    if task.prompted_base is None:
        return f"{tuned}, against {shown(task.base)} for the base model."
    prompted = f"{shown(task.prompted_base)} for the base model with a prompt"
    return f"{tuned}, against {prompted} and {shown(task.base)} without one."


def quantizing_summary(score: QuantizedScore, quantization: str) -> str:
    def shown(value: float) -> str:
        return f"{round(value * score.rows):,}" if score.is_right_or_wrong else score_text(value, score.metric)

    if score.is_right_or_wrong:
        after = f"In llama.cpp, this file got {shown(score.after)} of {_rows(score.rows)} right"
    else:
        after = f"In llama.cpp, this file's mean {spoken(score.metric)} on {_rows(score.rows)} was {shown(score.after)}"
    if quantization == "f16":
        return f"{after}."
    replies = f"{score.changed or 'no'} {'replies' if score.changed > 1 else 'reply'}"
    return f"{after}, against {shown(score.before)} before quantising. Quantising changed {replies}."


def _change(subject: str, low: float, high: float, metric: str) -> str:
    def size(change: float) -> str:
        return figure_text(abs(change) * (100 if is_share(metric) else 1))

    unit = " percentage points" if is_share(metric) else ""
    if low > 0 or high < 0:
        least, most = map(size, sorted([low, high], key=abs))
        amount = least if least == most else f"between {least} and {most}"
        return f"{subject} {'rose' if low > 0 else 'fell'} by {amount}{unit}"
    if low == high:
        return f"{subject} did not move"
    return f"the change lies between a fall of {size(low)} and a rise of {size(high)}{unit}, so it may be chance"


def spoken(metric: str) -> str:
    is_a_noun = metric in ("reward", "loss", "loss_per_character") or is_share(metric)
    return metric.replace("_", " ") if is_a_noun else f"{metric} score"


def is_share(metric: str) -> bool:
    return metric.endswith("accuracy") or metric in ("macro_f1", "valid_json", WIN_RATE)


def _rows(count: int) -> str:
    return f"{count:,} held-out row{'' if count == 1 else 's'}"


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
