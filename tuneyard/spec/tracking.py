"""The experiment trackers that a job can log to."""

from typing import Annotated

from pydantic import Field, SecretStr

from tuneyard.common.schema import Settings
from tuneyard.spec.fields import Name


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


class Tracking(Settings):
    wandb: Wandb | None = None
    """Log the job's metrics to Weights & Biases."""
    swanlab: Swanlab | None = None
    """Log the job's metrics to SwanLab."""
