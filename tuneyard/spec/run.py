"""The spec of an interactive run, which has the parts of a job's that exports and `start_from` read."""

from typing import Literal

from pydantic import Field

from tuneyard.spec.job import DatasetRef, Evaluation, JobSpec, Training
from tuneyard.spec.tracking import Tracking


class RunSpec(JobSpec):
    """The settings of a run of the training API. Its data and its schedule are in its user's own script."""

    method: Literal["interactive"] = "interactive"  # type: ignore[assignment]
    datasets: list[DatasetRef] = Field([], max_length=0)
    training: Training = Field(Training(), exclude=True)
    evaluation: Evaluation = Field(Evaluation(), exclude=True)
    tracking: Tracking = Field(Tracking(), exclude=True)
