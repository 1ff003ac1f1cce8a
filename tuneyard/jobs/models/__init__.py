from tuneyard.jobs.models.datasets import Dataset, Reading, Tokenization, Upload, UploadPart
from tuneyard.jobs.models.fleet import GpuType, ModelDescription, ModelVersion, Region, Worker, WorkerToken
from tuneyard.jobs.models.jobs import Attempt, Checkpoint, Event, Job, JobInput
from tuneyard.jobs.models.storage import Bucket, Storage

__all__ = [
    "Attempt",
    "Bucket",
    "Checkpoint",
    "Dataset",
    "Event",
    "GpuType",
    "Job",
    "JobInput",
    "ModelDescription",
    "ModelVersion",
    "Reading",
    "Region",
    "Storage",
    "Tokenization",
    "Upload",
    "UploadPart",
    "Worker",
    "WorkerToken",
]
