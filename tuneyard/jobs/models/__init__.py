from tuneyard.jobs.models.attempts import (
    GPU_WORK_MODELS,
    WORK_MODELS,
    AnyWork,
    Attempt,
    Checkpoint,
    by_model,
    model_of,
    of_gpu_work,
)
from tuneyard.jobs.models.datasets import (
    Dataset,
    Reading,
    Tokenization,
    UnorderedPart,
    UnorderedUpload,
    Upload,
    UploadPart,
)
from tuneyard.jobs.models.distillations import Distillation
from tuneyard.jobs.models.endpoints import Endpoint, EndpointVersion
from tuneyard.jobs.models.events import Event, StepSummary
from tuneyard.jobs.models.exports import Export, ExportSource
from tuneyard.jobs.models.fleet import GpuType, ModelDescription, ModelVersion, Region, Worker, WorkerToken
from tuneyard.jobs.models.generations import Answerer, Generation
from tuneyard.jobs.models.hosts import Host
from tuneyard.jobs.models.jobs import Job, JobInput, MachineSample, MetadataPair, Prediction, Rollout
from tuneyard.jobs.models.judges import Judge
from tuneyard.jobs.models.leases import LeaseClock
from tuneyard.jobs.models.retried_calls import RetriedCall
from tuneyard.jobs.models.runs import Operation, Piece, Run
from tuneyard.jobs.models.sessions import ClientSession, Sampler
from tuneyard.jobs.models.sharing import Charge, Queue, Quota, Tally
from tuneyard.jobs.models.storage import Bucket, OpenUpload, Storage, TrashedFolder
from tuneyard.jobs.models.sweeps import Sweep, Trial
from tuneyard.jobs.models.webhooks import Webhook, WebhookDelivery
from tuneyard.jobs.models.work import GpuWork, Work
