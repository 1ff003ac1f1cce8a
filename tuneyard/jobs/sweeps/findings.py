"""What a sweep has found: the order of its trials, and whether the best one beats the job's own settings."""

import math
from statistics import fmean

from tuneyard.jobs.models import Job, Sweep, Trial
from tuneyard.spec.events import Evaluated, RoundScored
from tuneyard.spec.verdict_text import headline, lead, score_text

SIGNIFICANCE = 0.05


def merit(score: RoundScored) -> tuple[float, float]:
    """Higher is better. A few rows often give equal scores, and early on every trial may score 0."""
    return -score.value if score.lower_is_better else score.value, -(score.loss or 0)


def ranked(trials: list[Trial], round: int) -> list[Trial]:
    """Those with a score in the round, the best first. Of equals, the job's own settings come first."""
    merits = {trial: merit(score) for trial in trials if (score := trial.score_in(round))}
    return sorted(merits, key=lambda trial: (merits[trial], -trial.number), reverse=True)


def best_of(trials: list[Trial]) -> Trial | None:
    """Only the trial that won every round is trained to its end."""
    return next(
        (trial for trial in trials if "succeeded" in (trial.final_status, trial.job and trial.job.status)), None
    )


def is_out(trial: Trial, trials: list[Trial]) -> bool:
    """Of one that is waiting: others have gone further. It gets another turn only if they all fail."""
    return any(other.round > trial.round for other in trials)


def conclusion(sweep: Sweep, trials: list[Trial], best: Trial) -> str:
    found = _against_own_settings(sweep, trials, best)
    if (
        best.job
        and best.job.evaluation
        and (judged := Evaluated.model_validate(best.job.evaluation)).verdict == "worse"
    ):
        return f"{found} By its verdict, trial {best.number} is {headline(judged).lower()}."
    return found


def _against_own_settings(sweep: Sweep, trials: list[Trial], best: Trial) -> str:
    own, scored = trials[0], sum(bool(trial.stored_scores) or trial == best for trial in trials)
    among = f"{scored} trials" + f" that were scored, out of {len(trials)}" * (scored < len(trials))
    won = f"Trial {best.number} did best of {among}"
    if scored == 1:
        won = f"Only trial {best.number} of {len(trials)} was scored"
    if best != own and best.job and sweep.from_job and (compared := _against_the_job(best.job, sweep.from_job, won)):
        return compared
    if scored == 1:
        return f"{won}, so no settings were compared. The others failed or were cancelled: see their jobs."
    if best == own:
        return f"No better settings were found: the job's own did best of {among}."
    if not own.scores or (theirs := best.score_in((mine := own.scores[-1]).round)) is None:
        return f"{won}. The job's own settings were never scored, so it cannot be compared with them."
    share = sweep.REDUCTION ** (sweep.rounds - mine.round)
    gap = f"{_against(theirs.metric, theirs.value, mine.value)} the job's own settings"
    if theirs.value == mine.value and theirs.loss is not None and mine.loss is not None:
        gap = f"it scored as the job's own settings did, and {_against('loss', theirs.loss, mine.loss)} them"
    return f"{won}. After 1/{share} of the training, {gap}. Those were not trained further, and might have caught up."


def _against(metric: str, value: float, other: float) -> str:
    return f"its {metric.replace('_', ' ')} was {score_text(value, metric)}, against {score_text(other, metric)} for"


def _against_the_job(best: Job, job: Job, won: str) -> str | None:
    """By both verdicts, where they are of the same rows."""
    if not (best.evaluation and job.evaluation):
        return None
    after, before = (Evaluated.model_validate(each.evaluation) for each in (best, job))
    if (metric := lead(after).metric) != lead(before).metric:
        return None

    def told(rows: int, value: float, other: float, *, is_clear: bool, is_better: bool) -> str:
        where = f"On {rows:,} held-out rows that had no part in the choice"
        figures = f"{where}, {_against(metric, value, other)} the job that the sweep started from"
        if not is_clear:
            return f"{won}, but is not clearly better than the job. {figures}, which may be chance."
        if is_better:
            return f"{won}, and is better than the job. {figures}."
        return f"{won}, but ended worse than the job. Keep the job's settings. {figures}."

    if after.task is None:
        if after.rows != before.rows or not math.isclose(after.base, before.base, rel_tol=0.01):
            return None
        is_better = (after.tuned < before.tuned) == (metric == "loss")
        return told(after.rows, after.tuned, before.tuned, is_clear=_are_apart(after, before), is_better=is_better)
    new, old = _row_scores(best), _row_scores(job)
    if not new or not new.keys() <= old.keys():
        return None
    means = fmean(new.values()), fmean(old[row] for row in new)
    gains, losses = sum(new[row] > old[row] for row in new), sum(new[row] < old[row] for row in new)
    is_clear = _sign_test(gains, losses) < SIGNIFICANCE and (gains > losses) == (means[0] > means[1])
    return told(len(new), *means, is_clear=is_clear, is_better=gains > losses)


def _are_apart(one: Evaluated, other: Evaluated) -> bool:
    """Free text keeps no score for each row. Both intervals are of a change from the same base model."""
    if one.interval is None or other.interval is None:
        return False
    lower, higher = sorted(
        (each.base + interval[0], each.base + interval[1])
        for each, interval in [(one, one.interval), (other, other.interval)]
    )
    return lower[1] < higher[0]


def _row_scores(job: Job) -> dict[tuple[int, str], float]:
    scored = job.predictions.exclude(score=None).values_list("data__line", "data__prompt", "score")
    return {(line, prompt): score for line, prompt, score in scored if score is not None}


def _sign_test(gains: int, losses: int) -> float:
    """The chance that two equal models differ so unevenly, in either direction."""
    changed = gains + losses
    return 2 * sum(math.comb(changed, count) for count in range(min(gains, losses) + 1)) / 2**changed
