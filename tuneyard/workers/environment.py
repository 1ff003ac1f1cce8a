"""Keeping credentials out of the environment of processes that have no use for them."""

from collections.abc import Mapping
from typing import get_args

from tuneyard.spec.rewards import UNSANDBOXED_VARIABLE
from tuneyard.spec.worker import SecretVariable

_WITHHELD_PREFIXES = ("TUNEYARD_", "AWS_ACCESS", "AWS_SECRET", "AWS_SESSION", "CELERY_", "DJANGO_", "PG", "POSTGRES_")
_WITHHELD = {"DATABASE_URL", "REDIS_URL", "HUGGING_FACE_HUB_TOKEN", *get_args(SecretVariable)}


def without_credentials(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name == UNSANDBOXED_VARIABLE or not (name in _WITHHELD or name.startswith(_WITHHELD_PREFIXES))
    }
