"""The Python client. The names here are Tuneyard's whole Python interface: every other module is internal."""

from tuneyard.client.api import Client
from tuneyard.client.base import UnsuccessfulError
from tuneyard.client.connection import AuthenticationError
from tuneyard.common.errors import ConflictError, NotFoundError, TuneyardError, UnavailableError, UserError
from tuneyard.spec.api import (
    BaseModelChoice,
    Checkpoint,
    Dataset,
    Evaluation,
    Export,
    Identity,
    Job,
    Region,
    Storage,
    WorkEvent,
)
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.distillation import Cost
from tuneyard.spec.endpoint import Endpoint
from tuneyard.spec.environment import EpisodeResult
from tuneyard.spec.evaluation import EvaluatedRow, EvaluationSpec
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import Preflight
from tuneyard.spec.statuses import JobStatus
from tuneyard.spec.sweep import Sweep, SweepSpec
from tuneyard.spec.verdict import Prediction

__all__ = [
    "AuthenticationError",
    "BaseModelChoice",
    "Checkpoint",
    "Client",
    "ConflictError",
    "Cost",
    "Dataset",
    "Endpoint",
    "EpisodeResult",
    "EvaluatedRow",
    "Evaluation",
    "EvaluationSpec",
    "Export",
    "ExportSpec",
    "Identity",
    "Job",
    "JobSpec",
    "JobStatus",
    "NotFoundError",
    "Prediction",
    "Preflight",
    "ReadOptions",
    "Region",
    "Storage",
    "Sweep",
    "SweepSpec",
    "TuneyardError",
    "UnavailableError",
    "UnsuccessfulError",
    "UserError",
    "WorkEvent",
]
