"""Jobs side by side: which of their settings differ, and whether their verdicts measure the same thing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

from django.utils.text import get_text_list

from tuneyard.frontend.setting_texts import setting_texts
from tuneyard.jobs.models import Job, JobInput
from tuneyard.jobs.storage.sources import has_lost_starting_weights
from tuneyard.spec.events import Evaluated
from tuneyard.spec.verdict_text import lead


@dataclass
class Compared:
    job: Job
    place: int

    @property
    def letter(self) -> str:
        return ascii_uppercase[self.place]

    @cached_property
    def verdict(self) -> Evaluated | None:
        return Evaluated.model_validate(self.job.evaluation) if self.job.evaluation else None

    def inputs(self, *, for_evaluation: bool) -> list[JobInput]:
        return [item for item in self.job.inputs.all() if item.for_evaluation == for_evaluation]

    @cached_property
    def settings(self) -> dict[str, str]:
        # With the hash of the rows, since two files may have one name, and one file may be read in two ways.
        data = {
            path: ", ".join(f"{item.dataset.name} ({_rows_of(item)[-6:]})" for item in inputs)
            for path, for_evaluation in (("datasets", False), ("evaluation.dataset", True))
            if (inputs := self.inputs(for_evaluation=for_evaluation))
        }
        return setting_texts(self.job) | data | {"model_revision": self.job.model.revision[:12]}


@dataclass(frozen=True)
class SettingRow:
    path: str
    texts: list[str]

    @property
    def differs(self) -> bool:
        return len(set(self.texts)) > 1


def _rows_of(item: JobInput) -> str:
    return item.reading.sha256 if item.reading else item.dataset_id


def setting_rows(jobs: list[Compared]) -> list[SettingRow]:
    paths = list(dict.fromkeys(path for item in jobs for path in item.settings))
    sections = list(dict.fromkeys(["", *(path.split(".")[0] for path in paths)]))
    paths.sort(key=lambda path: sections.index(path.split(".")[0] if "." in path else ""))
    return [SettingRow(path, [item.settings.get(path, "") for item in jobs]) for path in paths]


def _judged_rows(item: Compared) -> object:
    """All that `data.step_plan.Split` goes by."""
    spec, given = item.job.spec, item.inputs(for_evaluation=True)
    more = spec.evaluation.validation_rows
    is_halved = (given and more) or bool(spec.evaluation.steps and not more)
    seed = spec.training.seed if is_halved or not given else None
    files = [_rows_of(each) for each in given or item.inputs(for_evaluation=False)]
    # Rows that are too long, or were trained on, are not among them.
    left_out = (item.job.preflight or {}).get("overlapping_rows" if given else "left_out_rows")
    return files, seed, is_halved, left_out, item.job.evaluation and item.job.evaluation["rows"]


def _cut_at(item: Compared) -> int | None:
    preflight = item.job.preflight or {}
    return item.job.spec.training.max_tokens if preflight.get("truncated_rows") else None


def _scoring(item: Compared) -> object:
    spec = item.job.spec
    return spec.evaluation.metrics or (spec.grpo and spec.grpo.rewards), spec.environment, spec.sampled_tokens


def _start(item: Compared) -> object:
    job = item.job
    return (
        job.spec.start_from
        if has_lost_starting_weights(job)
        else (job.model_id, job.start_adapter_id, job.base_weights_id)
    )


def _metric(item: Compared) -> str:
    return lead(item.verdict).metric if item.verdict else ""


def _apart(jobs: list[Compared], key: Callable[[Compared], object]) -> str:
    """The jobs in their groups, such as "A and B against C". Empty when they are all alike."""
    keys = [key(item) for item in jobs]
    groups: dict[int, list[str]] = {}
    for item, own in zip(jobs, keys, strict=True):
        groups.setdefault(keys.index(own), []).append(item.letter)
    return " against ".join(str(get_text_list(group, "and")) for group in groups.values()) if len(groups) > 1 else ""


def objections(jobs: list[Compared]) -> list[str]:
    """Why the scores of those that have a verdict cannot be held against each other."""
    judged = [item for item in jobs if item.verdict]
    if apart := _apart(judged, _metric):
        names = get_text_list(list(dict.fromkeys(map(_metric, judged))), "and")
        return [f"They measure different things: {names} ({apart})."]
    reasons: list[tuple[Callable[[Compared], object], str]] = [
        (_judged_rows, "They were scored on different rows ({}). Give the jobs the same evaluation data."),
        (_cut_at, "Long rows were cut at different lengths ({})."),
        (_scoring, "Their rewards, or their longest replies, differ ({})."),
        (
            _start,
            "They started from different weights ({}), and each verdict is against its own base.",
        ),
        (
            lambda item: _metric(item) == "loss" and item.job.model_id,
            "A loss is per token, and different models may split a text into different tokens ({}).",
        ),
    ]
    return [reason.format(apart) for key, reason in reasons if (apart := _apart(judged, key))]
