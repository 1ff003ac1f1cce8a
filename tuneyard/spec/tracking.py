"""The experiment trackers that a job can log to."""

from typing import Annotated

from pydantic import Field, SecretStr, field_validator

from tuneyard.common.schema import Settings
from tuneyard.spec.fields import ApiKey, Name

# A trainer that is given no key logs nothing, so this stands in where an MLflow server needs none.
NO_MLFLOW_KEY = "no-mlflow-key-is-needed"


class Wandb(Settings):
    project: str = Field("tuneyard", max_length=128, pattern=r"^[^/\\#?%:\x00-\x1f]+$", title="W&B project")
    """The project that the run goes in. With `tracking.wandb` left out, nothing is sent to W&B."""
    entity: Name | None = Field(None, title="W&B entity")
    """Default: the key's default entity."""
    name: Name | None = Field(None, title="W&B run name")
    """Default: the job's name."""
    tags: list[Annotated[Name, Field(max_length=64)]] = Field([], max_length=32, title="W&B tags")
    """Labels for the run."""
    api_key: SecretStr | None = Field(None, exclude=True, max_length=500, title="W&B key")
    """Stored encrypted and never returned. Default: the key saved on your account page."""


class Swanlab(Settings):
    project: str = Field("tuneyard", pattern=r"^[0-9a-zA-Z_+.-]{1,100}$", title="SwanLab project")
    """The project that the run goes in. With `tracking.swanlab` left out, nothing is sent to SwanLab."""
    workspace: str | None = Field(None, pattern=r"^[0-9a-zA-Z_-]{1,25}$", title="SwanLab workspace")
    """Default: the key's own."""
    name: Name | None = Field(None, title="SwanLab run name")
    """Default: the job's name."""
    tags: list[Annotated[Name, Field(max_length=20)]] = Field([], max_length=30, title="SwanLab tags")
    """Labels for the run."""
    api_key: SecretStr | None = Field(None, exclude=True, max_length=500, title="SwanLab key")
    """Stored encrypted and never returned. Default: the key saved on your account page."""


class Mlflow(Settings):
    url: str = Field(min_length=1, max_length=500, title="MLflow server")
    """Such as https://mlflow.example.com. The workers must reach it."""
    experiment: Name = Field("tuneyard", title="MLflow experiment")
    """It is created if it does not exist."""
    name: Name | None = Field(None, title="MLflow run name")
    """Default: the job's name."""
    api_key: ApiKey = Field(None, exclude=True, title="MLflow key")
    """A token, or USER:PASSWORD. Stored encrypted and never returned. Default: the key saved for this server."""

    @field_validator("url")
    @classmethod
    def _without_the_page(cls, url: str) -> str:
        """As copied from a browser, it ends in the page that was open."""
        return url.strip().partition("#")[0].rstrip("/")


class Tracking(Settings):
    wandb: Wandb | None = None
    """Log the job's metrics to Weights & Biases."""
    swanlab: Swanlab | None = None
    """Log the job's metrics to SwanLab."""
    mlflow: Mlflow | None = None
    """Log the job's metrics to MLflow."""
