"""The kinds of work: a job, an interactive run, an export, a host and a generation.

Shared code asks a kind what to do, and never tests which kind it has. To add one, give it a model and a column in
`models.attempts.OfWork`, and put a module here that defines `KIND`.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from tuneyard.jobs.kinds.base import Kind
from tuneyard.jobs.models import WORK_MODELS, AnyWork, model_of


@cache
def _by_name() -> dict[str, Kind[Any]]:
    # On first use, because the kinds import the shared code that imports this package.
    names = [module.name for module in iter_modules(__path__) if module.name != "base"]
    return {name: import_module(f"{__name__}.{name}").KIND for name in names}


def of(work: AnyWork) -> Kind[Any]:
    return _by_name()[work.kind_name]


def of_id(work_id: str) -> Kind[Any]:
    """Without a query, so a run's id gives the kind `job`. That is enough for work that has attempts of its own."""
    return _by_name()[model_of(work_id).NOUN]


def scheduled() -> list[Kind[Any]]:
    """The kinds that wait in the queue and have attempts. Each has a table of its own."""
    return [_by_name()[model.NOUN] for model in WORK_MODELS]
