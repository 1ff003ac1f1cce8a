"""Keeping credentials out of the environment of processes that have no use for them."""

from collections.abc import Mapping

_WITHHELD_PREFIXES = ("TUNEYARD_", "AWS_ACCESS", "AWS_SECRET", "AWS_SESSION", "CELERY_", "DJANGO_", "PG", "POSTGRES_")
_WITHHELD = {"DATABASE_URL", "REDIS_URL", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY"}


def without_credentials(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name not in _WITHHELD and not name.startswith(_WITHHELD_PREFIXES)
    }
