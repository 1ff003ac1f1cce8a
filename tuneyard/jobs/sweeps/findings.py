"""What a sweep has found: the order of its trials, and whether the best one beats the job's own settings."""

import math
from statistics import fmean

from tuneyard.jobs.models import Job, Sweep, Trial
from tuneyard.spec.events import Evaluated, RoundScored
from tuneyard.spec.verdict_text import lead, score_text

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

    def figures(rows: int, value: float, other: float) -> str:
        where = f"On {rows:,} held-out rows that had no part in the choice"
        return f"{where}, {_against(metric, value, other)} the job that the sweep started from"

    if after.task is None:
        if after.rows != before.rows or not math.isclose(after.base, before.base, rel_tol=0.01):
            return None
        return f"{won}. {figures(after.rows, after.tuned, before.tuned)}. A small gap may be chance."
    new, old = _row_scores(best), _row_scores(job)
    if not new or not new.keys() <= old.keys():
        return None
    means = fmean(new.values()), fmean(old[row] for row in new)
    gains, losses = sum(new[row] > old[row] for row in new), sum(new[row] < old[row] for row in new)
    if _sign_test(gains, losses) >= SIGNIFICANCE or (gains > losses) != (means[0] > means[1]):
        headline, end = f"{won}, but is not clearly better than the job.", ", which is within chance."
    elif gains > losses:
        headline, end = f"{won}, and is better than the job.", "."
    else:
        headline, end = f"{won}, but ended worse than the job. Keep the job's settings.", "."
    return f"{headline} {figures(len(new), *means)}{end}"


def _row_scores(job: Job) -> dict[tuple[int, str], float]:
    scored = job.predictions.exclude(score=None).values_list("data__line", "data__prompt", "score")
    return {(line, prompt): score for line, prompt, score in scored if score is not None}


def _sign_test(gains: int, losses: int) -> float:
    """The chance that two equal models differ so unevenly, in either direction."""
    changed = gains + losses
    return 2 * sum(math.comb(changed, count) for count in range(min(gains, losses) + 1)) / 2**changed
