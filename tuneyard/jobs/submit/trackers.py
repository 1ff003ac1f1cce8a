"""The experiment trackers that a job can log to, and whose key it uses for each."""

from contextlib import suppress
from dataclasses import dataclass

from tuneyard.common.errors import FieldError, UserError
from tuneyard.jobs.models import Job
from tuneyard.platform.encryption import decrypt, encrypt
from tuneyard.platform.models import Secret, User
from tuneyard.platform.outside_urls import read_base_url
from tuneyard.spec.job import JobSpec
from tuneyard.spec.tracking import NO_MLFLOW_KEY
from tuneyard.spec.worker import SecretVariable


@dataclass(frozen=True)
class Tracker:
    label: str
    secret: Secret.Kind
    variable: SecretVariable


# By their names under `tracking`.
TRACKERS = {
    "wandb": Tracker("W&B", Secret.Kind.WANDB, "WANDB_API_KEY"),
    "swanlab": Tracker("SwanLab", Secret.Kind.SWANLAB, "SWANLAB_API_KEY"),
    "mlflow": Tracker("MLflow", Secret.Kind.MLFLOW, "MLFLOW_KEY"),
}
MLFLOW_EXAMPLE = "https://mlflow.example.com"


def encrypted_keys(user: User, spec: JobSpec) -> dict[str, str]:
    """The keys that came with the spec. Each tracker without one must have a saved key, or need none."""
    keys = {}
    if spec.tracking.mlflow:
        read_base_url(spec.tracking.mlflow.url, MLFLOW_EXAMPLE, "tracking.mlflow.url")
    for name, settings in spec.tracking:
        if settings is None:
            continue
        if key := settings.api_key and settings.api_key.get_secret_value().strip():
            keys[name] = encrypt(key)
        elif not saved_key(user, spec, name):
            message = f"Give a {TRACKERS[name].label} key here, or save one on your account page."
            raise FieldError(f"tracking.{name}.api_key", message)
    return keys


def saved_key(user: User, spec: JobSpec, name: str) -> str | None:
    saved = user.secret(TRACKERS[name].secret)
    if name != "mlflow" or spec.tracking.mlflow is None:
        return saved
    # Or running a teammate's settings would send the key to whichever server they name.
    url, _, key = (saved or "").partition(" ")
    return key if url == spec.tracking.mlflow.url else NO_MLFLOW_KEY


def environment(job: Job) -> dict[SecretVariable, str]:
    """A key that was removed after submission, or cannot be decrypted, is left out, since no tracker may fail a job."""
    keys = {}
    for name in (name for name, settings in job.spec.tracking if settings is not None):
        own = job.encrypted_tracker_keys.get(name)
        with suppress(UserError):
            if key := decrypt(own) if own else saved_key(job.created_by, job.spec, name):
                keys[TRACKERS[name].variable] = key
    return keys
