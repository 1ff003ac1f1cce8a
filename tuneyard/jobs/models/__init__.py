from tuneyard.jobs.models.attempts import AnyWork, Attempt, Checkpoint, Event, kind_of
from tuneyard.jobs.models.datasets import Dataset, Reading, Tokenization, Upload, UploadPart
from tuneyard.jobs.models.exports import Export, ExportSource
from tuneyard.jobs.models.fleet import GpuType, ModelDescription, ModelVersion, Region, Worker, WorkerToken
from tuneyard.jobs.models.hosts import Host
from tuneyard.jobs.models.jobs import Job, JobInput, MachineSample, Rollout
from tuneyard.jobs.models.storage import Bucket, Storage
from tuneyard.jobs.models.work import GpuWork, Work

__all__ = [
    "AnyWork",
    "Attempt",
    "Bucket",
    "Checkpoint",
    "Dataset",
    "Event",
    "Export",
    "ExportSource",
    "GpuType",
    "GpuWork",
    "Host",
    "Job",
    "JobInput",
    "MachineSample",
    "ModelDescription",
    "ModelVersion",
    "Reading",
    "Region",
    "Rollout",
    "Storage",
    "Tokenization",
    "Upload",
    "UploadPart",
    "Work",
    "Worker",
    "WorkerToken",
    "kind_of",
]
