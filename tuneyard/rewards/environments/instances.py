"""Making an environment's instances, and finding its tools."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from typing import TypeVar

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.schema import Json
from tuneyard.rewards.environments.base import BusyError, Instance
from tuneyard.rewards.environments.sandboxed import SandboxedInstance
from tuneyard.spec.environment import Environment

Value = TypeVar("Value")

_RETRY_SECONDS, _MOMENT_SECONDS = 0.1, 2


def new_instance(settings: Environment, policy: AddressPolicy) -> Instance:
    if not settings.url:
        return SandboxedInstance(settings)
    # Imported here, since a machine that only trains may have no HTTP client.
    from tuneyard.rewards.environments.openenv import OpenEnvInstance

    return OpenEnvInstance(settings, policy)


def once_free(begin: Callable[[], Value], deadline: Callable[[], float] | None = None) -> Value:
    """Waits for a server's session, which another job or another rank may hold. By default it waits only a moment."""
    soon = time.monotonic() + _MOMENT_SECONDS
    while True:
        try:
            return begin()
        except BusyError:
            if time.monotonic() > (deadline() if deadline else soon):
                raise
        time.sleep(_RETRY_SECONDS)


def describe(settings: Environment, policy: AddressPolicy) -> tuple[list[Json], bool]:
    """Its tools, and whether it gives a reward. A server's can change, and a source's cannot."""
    return _describe(settings, policy) if settings.url else _describe_source(settings.source, settings.class_name)


@lru_cache(maxsize=32)
def _describe_source(source: str, name: str | None) -> tuple[list[Json], bool]:
    return _describe(Environment.model_validate({"source": source, "class": name}), AddressPolicy())


def _describe(settings: Environment, policy: AddressPolicy) -> tuple[list[Json], bool]:
    with closing(new_instance(settings, policy)) as instance:
        return once_free(instance.describe)
