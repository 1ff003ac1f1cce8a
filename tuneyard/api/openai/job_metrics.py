"""A job's metrics under OpenAI's names."""

from collections.abc import Iterable

from tuneyard.common.schema import Json
from tuneyard.jobs.models import Event

_TRAINING = ("loss", "accuracy", "reward")


def renamed(metrics: Json) -> Json:
    """Of a step. Those that OpenAI has no name for keep their own."""
    return {f"train_{name}" if name in _TRAINING else name: value for name, value in metrics.items()}


def scores_by_step(scores: Iterable[Event]) -> dict[int, Json]:
    return {score.data["step"]: {f"valid_{score.data['metric']}": score.data["value"]} for score in scores}


def of_verdict(verdict: Json) -> Json:
    return {f"full_valid_{verdict['metric']}": verdict["tuned"]}
