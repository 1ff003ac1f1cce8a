"""The settings file of `tuneyard worker --slurm`."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from ruamel.yaml import YAML, YAMLError

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Settings, parse
from tuneyard.spec.fields import Name
from tuneyard.spec.members import MOST_MACHINES

EXAMPLE = """\
account: my-project
time_limit: 12:00:00
scratch: /scratch/$USER
gpus:
  H100: {partition: gpu, gres: "gpu:h100", memory_gib: 80, per_node: 4}"""

_OWN_OPTIONS = {
    **{name: f"Give the setting {name} instead." for name in ("account", "qos", "partition")},
    "time": "Give the setting time_limit instead.",
    **dict.fromkeys(("gres", "gpus", "gpus-per-node", "gpus-per-task"), "Give the setting gres instead."),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "Give the setting cpus_per_gpu, or exports.cpus, instead."),
    **dict.fromkeys(
        ("mem", "mem-per-cpu", "mem-per-gpu"), "Give the settings ram_option, and ram_gib_per_gpu or exports.ram_gib."
    ),
    **dict.fromkeys(
        ("job-name", "chdir", "output", "error", "export", "export-file", "get-user-env", "array", "wait", "wrap"),
        "Tuneyard could not follow such a job. Remove it.",
    ),
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "A job's resources.machines decides that. Remove it."),
    "requeue": "Tuneyard requeues a job itself, from its checkpoint. Remove it.",
    "clusters": "Run the worker on that cluster's login node, and remove it.",
}


def seconds_of(text: str) -> int | None:
    """A duration as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for anything else, as UNLIMITED."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text, re.ASCII)):
        return None
    days, *parts = found.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1)
    return int(days or 0) * 86400 + sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(text: str) -> str:
    if not seconds_of(text):
        raise ValueError("Give it as Slurm does, such as 12:00:00, 2-00:00:00, or 90 for minutes")
    return text


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+-]+", text):
        raise ValueError("Give the name as Slurm knows it, with no spaces or quotes")
    return text


def _gres(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+(:[\w.-]*[A-Za-z][\w.-]*)?", text):
        raise ValueError("Give it without a count, such as gpu or gpu:h100")
    return text


def _expanded(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    expanded = os.path.expandvars(os.path.expanduser(text))  # noqa: PTH111
    if unset := re.search(r"\$\{?(\w+)", expanded):
        raise ValueError(f"The variable {unset[1]} is not set. Set it, or write the path out")
    return expanded


def _absolute(path: Path) -> Path:
    if not path.is_absolute() or not str(path).isprintable():
        raise ValueError("Give the whole path, from /, as the compute nodes see it")
    return path


def _no_pattern(path: Path) -> Path:
    if {"%", "\\"} & set(str(path)):
        raise ValueError("Slurm reads % and \\ in a path as a pattern. Choose a folder without them")
    return path


def _command(text: str) -> str:
    if not shlex.split(text):
        raise ValueError("Give the path of the shared environment's Python")
    return text


def _option(text: str) -> str:
    if not (found := re.fullmatch(r"--([a-z][a-z-]+)(=.*)?", text)):
        raise ValueError(f"Write {text!r} as one long option, such as --constraint=a100 or --exclusive")
    if fix := _OWN_OPTIONS.get(found[1]):
        raise ValueError(f"--{found[1]} cannot be given here. {fix}")
    return text


Word = Annotated[str, AfterValidator(_word)]
TimeLimit = Annotated[str, AfterValidator(_time_limit)]
SharedPath = Annotated[Path, BeforeValidator(_expanded), AfterValidator(_absolute)]
Options = list[Annotated[str, AfterValidator(_option)]]


class Partition(Settings):
    """Where one kind of batch job goes. What is left out comes from the top of the file, or from Slurm's defaults."""

    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    time_limit: TimeLimit | None = None
    sbatch: Options = []


class GpuPartition(Partition):
    gres: Annotated[str, AfterValidator(_gres)] = "gpu"
    memory_gib: float = Field(gt=0)
    """Of one GPU."""
    per_node: int = Field(ge=1, le=64)
    nodes: int = Field(1, ge=1, le=MOST_MACHINES)
    """The most that one job may have."""
    interface: Word | None = None
    """The nodes' interface on the network between them, such as `ib0`."""
    at_once: int | None = Field(None, ge=1, le=1024)
    """How many GPUs the worker's jobs may hold or wait for together. Default: `per_node` times `nodes`."""
    cpus_per_gpu: int = Field(4, ge=1)
    ram_gib_per_gpu: int | None = Field(None, ge=1)
    """Default: `memory_gib`."""

    @model_validator(mode="after")
    def _nodes_have_an_interface(self) -> Self:
        if self.nodes > 1 and not self.interface:
            raise ValueError("With nodes above 1, give interface too, as `ip address` names it on a compute node")
        return self

    @property
    def devices(self) -> int:
        return self.at_once or self.per_node * self.nodes

    @property
    def largest_job(self) -> int:
        """On one node."""
        return min(self.per_node, self.devices)


class ExportPartition(Partition):
    cpus: int = Field(4, ge=1)
    ram_gib: int = Field(32, ge=1)
    gres: Annotated[str, AfterValidator(_gres)] | None = None
    """One of these is asked for, where Slurm takes no job without a GPU. The export leaves it idle."""
    enabled: bool = True
    """Off leaves exports to other workers."""


class SlurmSettings(Settings):
    account: Word | None = None
    qos: Word | None = None
    time_limit: TimeLimit
    scratch: Annotated[SharedPath, AfterValidator(_no_pattern)]
    python: Annotated[str, BeforeValidator(_expanded), AfterValidator(_command)] | None = None
    """Default: the worker's own."""
    setup: list[str] = []
    """Lines of bash that run first on the node, such as `module load cuda`."""
    models: SharedPath | None = None
    hub_cache: SharedPath | None = None
    sbatch: Options = []
    ram_option: Literal["mem", "mem-per-cpu", "none"] = "mem"
    """The option of sbatch that asks for RAM. Some sites allow only one, or none."""
    gpus: dict[Name, GpuPartition] = Field(min_length=1)
    """By GPU type. The type `CPU` asks for no GPU."""
    exports: ExportPartition = ExportPartition()
    margin_seconds: int = Field(300, ge=1)
    """How long before the limit a job is told to save, beyond what its steps and saves have taken."""
    poll_seconds: float = Field(30, ge=0.5)
    """Between two calls of squeue, for all of the worker's jobs together."""
    orphan_seconds: int = Field(300, ge=5)
    """How long a batch job goes on without a sign of life from the login node."""


def read_settings(path: Path) -> SlurmSettings:
    try:
        # Every value stays text: an account such as 0123, or a time limit of 90, is not a number.
        data = YAML(typ="base", pure=True).load(path.read_bytes())
        return parse(SlurmSettings, data or {})
    except FileNotFoundError:
        raise UserError(f"There is no {path}. Write it, or give --slurm-settings. For example:\n{EXAMPLE}") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Mend this: {error}") from None
    except UserError as error:
        raise UserError(f"In {path}: {error.message}", fields=error.fields) from None
