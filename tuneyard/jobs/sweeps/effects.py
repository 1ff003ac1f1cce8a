"""Which settings mattered, going by the first round: the only one in which every trial is scored.

Optuna's importances always sum to 1, so they would name a setting even where none has any effect. Here each setting
is fitted to the trials' order by itself, and the fit is held against shuffled orders.
"""

import json
from typing import Any

import numpy as np

from tuneyard.jobs.models import Trial
from tuneyard.jobs.sweeps.findings import SIGNIFICANCE, merit
from tuneyard.spec.sweep import Effect

_FEWEST_TRIALS = 4
_SHUFFLES = 5000
_DIVERGED = (-np.inf, -np.inf)


def effects_of(trials: list[Trial]) -> list[Effect]:
    """The strongest first."""
    results = [(trial.settings, found) for trial in trials if (found := _first_merit(trial))]
    paths = list(trials[0].settings)
    fits = (_effect(path, [(each[path], found) for each, found in results], len(paths)) for path in paths)
    return sorted(filter(None, fits), key=lambda effect: -effect.share)


def _first_merit(trial: Trial) -> tuple[float, float] | None:
    if score := trial.score_in(1):
        return merit(score)
    return _DIVERGED if trial.job and trial.job.error and trial.job.error["code"] == "not_finite" else None


def _effect(path: str, results: list[tuple[Any, tuple[float, float]]], setting_count: int) -> Effect | None:
    results = [(value, found) for value, found in results if value is not None]
    values = [value for value, _ in results]
    if len(results) < _FEWEST_TRIALS or all(value == values[0] for value in values):
        return None
    order = _centred_ranks([found for _, found in results])
    if not order.any():
        return Effect(setting=path, share=0, is_clear=False, finding="Every trial scored the same.")
    is_number = all(type(value) in (int, float) for value in values)
    if is_number:
        # A parabola, since a learning rate can be too high as well as too low.
        columns = np.vander(_centred_ranks(values), 3)
    else:
        columns = np.array([[value == other for other in values] for value in values], dtype=float)
    fit = columns @ np.linalg.pinv(columns)
    shuffled = np.random.default_rng(0).permuted(np.tile(order, (_SHUFFLES, 1)), axis=1)
    explained = np.square(fit @ order).sum()
    chance = float(np.mean(np.square(shuffled @ fit).sum(axis=1) >= explained - 1e-9))
    return Effect(
        setting=path,
        share=round(explained / np.square(order).sum(), 3),
        is_clear=chance * setting_count < SIGNIFICANCE,
        finding=_in_words(values, fit @ order, is_number),
    )


def _centred_ranks(items: list[Any]) -> np.ndarray:
    return np.array([sum((item > other) - (item < other) for other in items) for item in items]) / 2


def _in_words(values: list[Any], fitted: np.ndarray, is_number: bool) -> str:
    best, worst = values[int(fitted.argmax())], values[int(fitted.argmin())]
    if not is_number:
        return f"{best if isinstance(best, str) else json.dumps(best)} did best."
    if {best, worst} == {min(values), max(values)}:
        return f"{'Higher' if best == max(values) else 'Lower'} values did better."
    return f"Values near {best:g} did best."
