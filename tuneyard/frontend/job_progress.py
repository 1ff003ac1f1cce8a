"""What a job is doing now, how far it has come and how long it has left, in the words of its page."""

from dataclasses import dataclass
from functools import cached_property

from django.contrib.humanize.templatetags.humanize import ordinal
from django.template.defaultfilters import pluralize

from tuneyard.frontend.job_kinds import presentation
from tuneyard.frontend.templatetags.tuneyard import figure, percent
from tuneyard.jobs.models import Job
from tuneyard.jobs.scheduling.queue_position import queue_place
from tuneyard.spec.methods import METHODS

Status = Job.Status

PHASES = {
    "downloading_model": "Downloading the model",
    "downloading_data": "Fetching the data",
    "loading": "Loading the model",
    "training": "Training",
    "saving": "Saving",
    "scoring": "Scoring the trial for its sweep",
    "evaluating": "Comparing with the base model",
    "uploading": "Uploading to storage",
}
_STAGES = ("Check", "Queue", "Load", "Train", "Evaluate", "Store")
_STAGE_OF_PHASE = {
    "training": "Train",
    "saving": "Train",
    "scoring": "Evaluate",
    "evaluating": "Evaluate",
    "uploading": "Store",
}


@dataclass(frozen=True)
class Figure:
    metric: str
    label: str
    help: str = ""
    is_share: bool = False


_LOSS = Figure("loss", "Loss")
_SPEED = [
    Figure("tokens_per_second", "Tokens/s"),
    Figure("samples_per_second", "Samples/s"),
    Figure(
        "saved_share",
        "Tokens saved",
        "Tokens that were not computed: repeats of a shared prefix, and GRPO replies that teach nothing",
        is_share=True,
    ),
    Figure("epoch", "Epoch"),
]
_METRICS: dict[str, str] = {name: method.metric for name, method in METHODS.items()}
# By the metric of the job's method.
_FIGURES = {
    "loss": [_LOSS, *_SPEED],
    "accuracy": [_LOSS, Figure("accuracy", "Accuracy", is_share=True), Figure("margin", "Margin"), *_SPEED],
    "reward": [
        Figure("reward", "Reward"),
        Figure("signal_share", "With signal", "The share of groups whose rewards differ", is_share=True),
        Figure("cut_off_share", "Cut off", "The share of replies that reached the longest reply", is_share=True),
        *_SPEED,
    ],
    Job.INTERACTIVE: [
        _LOSS,
        Figure("learning_rate", "Learning rate"),
        Figure("grad_norm", "Gradient norm"),
        Figure("tokens", "Tokens", "In the last step"),
    ],
}


@dataclass
class Progress:
    job: Job

    @property
    def activity(self) -> str:
        job = self.job
        steps = f"{job.step:,} step{pluralize(job.step)}"
        reached = f"at step {job.step:,}" if job.step else "before its first step"
        match job.status:
            case Status.VALIDATING:
                return "Checking the data"
            case Status.QUEUED:
                return "Waiting to start" if job.started_at is None else "Waiting to go on"
            case Status.RUNNING:
                return presentation(job).running or PHASES.get(job.phase, "Starting")
            case Status.SUCCEEDED:
                return f"Stopped early, after {steps}" if job.stopped_early else f"Trained for {steps}"
        return f"{job.get_status_display()} {reached}"

    @cached_property
    def detail(self) -> str:
        job = self.job
        match job.status:
            case Status.VALIDATING:
                return job.waiting_reason or "Every row is read with the model's tokenizer. No GPU is held meanwhile."
            case Status.QUEUED:
                reason, place = job.waiting_reason or "Waiting for a worker.", queue_place(job)
                queue = f"the queue for {job.gpu_type_id} in {job.region_id}"
                return f"{reason} It is {ordinal(place)} in {queue}." if place else reason
            case Status.PAUSED:
                return job.waiting_reason or "It continues from its last checkpoint when you resume it."
            case Status.SUCCEEDED:
                return job.early_stop_reason
        return ""

    @property
    def stages(self) -> list[tuple[str, bool]]:
        """Each with whether the job is in it. None for a job that is not on its way."""
        job = self.job
        if not presentation(job).is_planned or job.has_ended or job.status == Status.PAUSED:
            return []
        waiting: dict[str, str] = {Status.VALIDATING: "Check", Status.QUEUED: "Queue"}
        current = waiting.get(job.status) or _STAGE_OF_PHASE.get(job.phase, "Load")
        return [(stage, stage == current) for stage in _STAGES]

    @property
    def training_seconds(self) -> float | None:
        """What is left of its training, once it runs: by its own pace, or before it has one by the preflight."""
        job = self.job
        if job.has_ended or not presentation(job).is_planned:
            return None
        if job.seconds_per_step and job.total_steps:
            return max(0, job.total_steps - job.step) * job.seconds_per_step
        return job.preflight.get("seconds") if job.preflight else None

    @property
    def figures(self) -> list[tuple[Figure, str]]:
        metrics = self.job.latest_metrics
        shown = _FIGURES.get(_METRICS.get(self.job.method, self.job.method), [])
        return [(item, (percent if item.is_share else figure)(metrics.get(item.metric))) for item in shown]
