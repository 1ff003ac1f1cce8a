"""An export: what a user asks for, and the task that the trainer's program gets."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.events import Evaluated
from tuneyard.spec.fields import Name
from tuneyard.spec.gguf import Quantization
from tuneyard.spec.job import JobSpec
from tuneyard.spec.run import RunSpec
from tuneyard.spec.workfolder import TrainerTask

Format = Literal["merged", "adapter", "gguf"]


class ExportSource(Settings):
    id: Name
    """A checkpoint's id, or a job's id for its result."""
    weight: float = Field(1, ge=-100, le=100)
    """An adapter's change to the base model is multiplied by this."""


class HubTarget(Settings):
    repo: Annotated[str, Field(max_length=200, pattern=r"^[\w.-]+/[\w.-]+$")] = Field(title="Repository")
    """Such as `my-team/maths-tutor`. It is made if need be, with the token saved on your account page."""
    private: bool = True
    """A new repository is made private, and a public one is refused. A private one always stays private."""
    replace: bool = Field(False, title="Replace its model")
    """Delete the repository's model or adapter, and replace its README. Otherwise one with a model is refused."""


class ExportSpec(Settings):
    sources: list[ExportSource] = Field(min_length=1, max_length=16)
    """Several must all be adapters on the same base model. Their changes are added up."""
    format: Format = "merged"
    """`merged` is a whole model, `adapter` goes on top of the base model, and `gguf` is for Ollama and llama.cpp."""
    quantization: Quantization = "q8_0"
    """Of a GGUF file. `q8_0` is about half the size of `f16`, and `q4_k_m` about a third."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of a merged model's weights. `auto` is the base model's own, or fp32 where that would round the training away."""
    shard_gib: float = Field(5, gt=0, le=1000, title="Largest file, in GiB")
    """A merged model is split into safetensors files of at most this size."""
    hub: HubTarget | None = None
    """Also push the files to the Hugging Face Hub."""

    @field_validator("quantization")
    @classmethod
    def _only_for_gguf(cls, quantization: Quantization, given: ValidationInfo) -> Quantization:
        if quantization != "q8_0" and given.data.get("format", "gguf") != "gguf":
            raise ValueError("Only a GGUF file is quantised. Set format to gguf, or leave this out")
        return quantization


def label(format: Format, quantization: Quantization) -> str:
    return f"gguf {quantization}" if format == "gguf" else format


class DataFacts(Message):
    name: str
    rows: int
    sha256: str
    for_evaluation: bool = False


class ExportInput(Message):
    """One of `ExportSpec.sources`, with what its model card says of it."""

    folder: str
    """The checkpoint's or result's weights, relative to the work folder. Optimizer state need not be there."""
    job_id: str
    step: int
    spec: JobSpec | RunSpec
    data: list[DataFacts]
    evaluation: Evaluated | None = None
    """Only where the verdict is about these very weights."""
    longest_row: int = 0
    """In tokens."""


class ExportTask(Message):
    version: Literal[1] = 1
    kind: Literal["export"] = "export"
    spec: ExportSpec
    inputs: list[ExportInput]
    model_path: Path
    model_revision: str | None = None
    base_weights: str | None = None
    """As `TrainerTask.base_weights`."""
    job: TrainerTask | None = None
    """For GGUF: the task of the only source's job. Of its files, only those that choose its rows are there."""
    stall_seconds: float | None = None
