"""An evaluation's findings in plain words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuneyard.spec.api import ModelResult
from tuneyard.spec.evaluation import LOSSES, Findings
from tuneyard.spec.verdict import Verdict
from tuneyard.spec.verdict_text import figure_text, is_share, score_text, spoken

# A few replies run on in any evaluation.
_NOTABLE_CUT_OFF = 0.1


class Gap(NamedTuple):
    """How a model stands against the best one."""

    verdict: Verdict
    words: str
    bounds: str


def ranking(findings: Findings) -> list[int]:
    """The models' places, from the best. As they were given, if they are not ranked."""
    if not findings.is_ranked:
        return list(range(len(findings.models)))
    sign = 1 if findings.metric in LOSSES else -1
    return sorted(range(len(findings.models)), key=lambda place: sign * findings.models[place].scores[findings.metric])


def summary(findings: Findings, results: Sequence[ModelResult]) -> str:
    """One sentence."""
    metric, rows = findings.metric, f"{findings.rows:,} row{'' if findings.rows == 1 else 's'}"
    counts = findings.is_right_or_wrong and findings.kind != "json"

    def shown(result: ModelResult) -> str:
        return (
            f"{round(result.scores[metric] * findings.rows):,}" if counts else score_text(result.scores[metric], metric)
        )

    best, *others = (results[place] for place in ranking(findings))
    if counts:
        lead = f"{best.name} got {shown(best)} of {rows} right"
    elif findings.kind == "json":
        lead = f"On {rows}, {best.name} got {shown(best)} of the fields right"
    else:
        lead = f"On {rows}, {best.name} had a mean {spoken(metric)} of {shown(best)}"
    *firsts, last = [f"{shown(other)} for {other.name}" for other in others] or [""]
    against = f", against {', '.join(firsts)}{' and ' * bool(firsts)}{last}" if others else ""
    return f"{lead}{against}{'; lower is better' * (findings.is_ranked and metric in LOSSES)}."


def gap(findings: Findings, best: int, other: int) -> Gap:
    found = next(one for one in findings.differences if {one.first, one.second} == {best, other})
    if found.interval is None:
        return Gap("too_few_rows", "Too few rows", "")
    scale, unit = (100, " points") if is_share(findings.metric) else (1, "")
    low, high = sorted(scale * bound * (1 if found.second == other else -1) for bound in found.interval)
    if found.verdict == "no_clear_change":
        signed = [f"{'−' if bound < 0 else '+'}{figure_text(abs(bound))}" for bound in (low, high)]
        return Gap(found.verdict, "May be chance", f"from {signed[0]} to {signed[1]}{unit}")
    least, most = map(figure_text, sorted([abs(low), abs(high)]))
    return Gap("worse", "Worse", f"by between {least} and {most}{unit}")


def certainty(findings: Findings, results: Sequence[ModelResult]) -> str | None:
    """Of the lead over the runner-up. None for a model alone, and for models that are not ranked."""
    if not findings.differences:
        return None
    best, second = ranking(findings)[:2]
    found, name = gap(findings, best, second), results[second].name
    if found.verdict == "too_few_rows":
        return "That is too few different prompts to tell a difference from chance. Use a larger dataset."
    if found.verdict == "worse":
        return f"With 95% confidence, it is ahead of {name} {found.bounds}."
    is_tie = results[best].scores[findings.metric] == results[second].scores[findings.metric]
    return f"{name} did just as well." if is_tie else f"Its lead over {name} may be chance."


def notes(findings: Findings, results: Sequence[ModelResult], max_tokens: Sequence[int]) -> Iterator[str]:
    if findings.unscored:
        unscored = f"{findings.unscored:,} of the rows count for no model, since a metric gave no score."
        yield f"{unscored} {findings.error}".strip()
    if not findings.is_ranked:
        yield (
            "The models are not ranked. DPO and KTO teach a model to prefer one reply to another, and the loss on "
            "the preferred one often rises as they do. See the job's verdict for that preference, or set metrics."
        )
    elif findings.kind is None:
        yield (
            "The loss shows how likely a model finds the dataset's text, and not whether what it writes is right. "
            "To score that, set metrics."
        )
        if findings.metric != "loss":
            yield "The models split the text into different tokens, so they are compared by the loss per character."
        return
    for result, limit in zip(results, max_tokens, strict=True):
        if result.cut_off > _NOTABLE_CUT_OFF * findings.rows:
            cut = f"{result.cut_off:,} of the replies of {result.name} were cut off at {limit:,} tokens."
            yield f"{cut} If its answers come late, raise max_tokens."
