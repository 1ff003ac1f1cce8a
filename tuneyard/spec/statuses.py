"""Apart from the models, since the command line's help lists these and must not wait for pydantic."""

from typing import Literal

JobStatus = Literal["validating", "queued", "running", "paused", "succeeded", "failed", "cancelled"]
