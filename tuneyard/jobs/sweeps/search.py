"""Optuna's two decisions: what to try, and which trials stop. Each makes a study in memory from our rows.

Only server tasks import this, since Optuna takes half a second to import.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tuneyard.jobs.models import Sweep
from tuneyard.jobs.sweeps.space import Search, number_type, rounded
from tuneyard.spec.sweep import Range, Values

optuna.logging.set_verbosity(optuna.logging.WARNING)

_MOST_PROPOSALS = 512


def proposals(search: Search, seed: int) -> Iterator[dict[str, Any]]:
    """A Sobol sequence, of which any beginning covers the space evenly. It may repeat itself.

    The trials start together, so a sampler that learns from earlier scores would have none.
    """
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.QMCSampler(scramble=True, seed=seed)
    study = optuna.create_study(sampler=sampler)
    distributions = {path: _distribution(path, values) for path, values in sorted(search.items())}
    # The sampler takes its space from the first trial, which it draws at random.
    study.tell(study.ask(distributions), 0)
    for _ in range(_MOST_PROPOSALS):
        drawn = study.ask(distributions).params
        yield {path: _value(values, drawn[path]) for path, values in search.items()}


def _distribution(path: str, values: Values) -> BaseDistribution:
    if not isinstance(values, Range):
        # By place, since Optuna takes no list as a choice.
        return CategoricalDistribution(range(len(values)))
    if number_type(path) is int:
        return IntDistribution(int(values.min), int(values.max), log=values.log)
    return FloatDistribution(values.min, values.max, log=values.log)


def _value(values: Values, drawn: Any) -> Any:
    if not isinstance(values, Range):
        return values[drawn]
    # Two digits would leave a narrow range too few values.
    is_wide = values.max > 1.3 * values.min
    return min(max(rounded(drawn), values.min), values.max) if is_wide and isinstance(drawn, float) else drawn


def go_on(count: int) -> list[bool]:
    """For each of a round's trials, from the best down. Optuna gets their places, since scores may be equal."""
    pruner = optuna.pruners.PercentilePruner(100 / Sweep.REDUCTION, n_startup_trials=0)
    study = optuna.create_study(pruner=pruner)
    study.add_trials(optuna.trial.create_trial(value=place, intermediate_values={0: place}) for place in range(count))
    return [not pruner.prune(study, trial) for trial in study.trials]
