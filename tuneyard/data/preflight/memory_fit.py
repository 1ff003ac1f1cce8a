"""Choosing the best strategy and optimizer that fit a job's devices, or else saying what would fit."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, get_args

from tuneyard.common.model_files import Shapes
from tuneyard.data.memory import GIB, RUNTIME_BYTES
from tuneyard.data.memory.job import JobMemory
from tuneyard.data.memory.passes import FP32
from tuneyard.data.memory.size import ModelSize
from tuneyard.spec.combinations import supported_strategies
from tuneyard.spec.job import JobSpec, Optimizer, Precision, Strategy
from tuneyard.spec.preflight import PreflightProblem

_SHORTEST_USEFUL_ROW = 128
_MACHINES_WORTH_NAMING = 16


@dataclass(frozen=True)
class Hardware:
    """The devices that a job asks for, the fleet's others, and the weights that are to go on them."""

    shapes: Shapes
    gpu_type: str
    memory_gib: float
    """The memory of one device, or 0 where that is not known."""
    cpu: bool
    gpus: int
    """On each machine."""
    most_gpus: int
    """The most GPUs of this type that one machine has."""
    ram_gib: float
    """The most RAM that a machine with this type has, or 0 where that is not known."""
    other_types: dict[str, float]
    """The memory of the fleet's other GPU types, in GiB."""
    judges_gib: float = 0
    """What the job's judges take on each device."""
    most_machines: int = 1
    """The most machines of this type that one network has."""
    starts_from_adapter: bool = False


class _Way(NamedTuple):
    strategy: Strategy
    optimizer: Optimizer


@dataclass(frozen=True)
class MemoryCheck:
    strategy: Strategy
    optimizer: Optimizer
    gib: float
    problems: list[PreflightProblem]


@dataclass(frozen=True)
class _Setup:
    """The job as it was submitted, or with a change that might make it fit."""

    spec: JobSpec
    model: ModelSize
    hardware: Hardware
    row_tokens: int
    least_limit: int = 0
    """Under this length limit, hardly any row would be left."""

    @property
    def gpus(self) -> int:
        return self.hardware.gpus * self.spec.resources.machines

    def longest_that_fits(self) -> int:
        # Lengths count from 1, so the number of those that fit is the longest one.
        lengths = range(1, self.row_tokens)
        return bisect_right(lengths, False, key=lambda tokens: not replace(self, row_tokens=tokens).best_that_fits())

    def ways(self) -> Iterator[_Way]:
        """The strategies and optimizers that the job may use, best first. Any `adamw` comes before `adamw_8bit`."""
        given, hardware = self.spec.training.optimizer, self.hardware
        for optimizer in [given] if given else get_args(Optimizer):
            spec = self.with_settings("training", optimizer=optimizer).spec
            for strategy in supported_strategies(spec, self.gpus, hardware.cpu):
                if strategy == "ddp" or self.model.config.quantisation != "bitsandbytes":
                    yield _Way(strategy, optimizer)

    def memories(self, way: _Way) -> list[JobMemory]:
        """An estimate for each precision that the job may get. Only the worker knows if its CPU is fast at bf16."""
        spec = (
            self.with_settings("resources", strategy=way.strategy)
            .with_settings("training", optimizer=way.optimizer)
            .spec
        )
        cpu, given = self.hardware.cpu, spec.training.precision
        precisions: Sequence[Precision] = [given] if given else get_args(Precision) if cpu else ["bf16"]
        return [JobMemory(spec, self.model, precision, cpu, self.gpus) for precision in precisions]

    def gib(self, way: _Way) -> float:
        ram = self.hardware.ram_gib * GIB or math.inf
        own = max(memory.least_bytes(self.row_tokens, ram) for memory in self.memories(way)) + RUNTIME_BYTES
        return own / GIB + self.hardware.judges_gib

    def best_that_fits(self) -> _Way | None:
        room = self.hardware.memory_gib
        return next((way for way in self.ways() if not room or self.gib(way) <= room), None)

    def with_settings(self, section: str, **values: Any) -> Self:
        changed = getattr(self.spec, section).model_copy(update=values)
        return replace(self, spec=self.spec.model_copy(update={section: changed}))

    def on(self, **changes: Any) -> Self:
        return replace(self, hardware=replace(self.hardware, **changes))


def limit_that_fits(spec: JobSpec, model: ModelSize, hardware: Hardware, row_tokens: int, least: int) -> int | None:
    """A length limit of at least `least`, for a job whose longest rows alone are too much for the memory."""
    setup = _Setup(spec, model, hardware, row_tokens, least)
    return None if setup.best_that_fits() else _limit(setup, setup.longest_that_fits())


def _limit(setup: _Setup, room: int) -> int | None:
    limit = (room - setup.spec.sampled_tokens) // 64 * 64
    return limit if limit >= max(setup.least_limit, _SHORTEST_USEFUL_ROW) else None


def check_memory(spec: JobSpec, model: ModelSize, hardware: Hardware, row_tokens: int, least: int = 0) -> MemoryCheck:
    """For a supported spec. `row_tokens` is the longest sequence that a pass must hold, with its reply."""
    setup = _Setup(spec, model, hardware, row_tokens, least)
    device = "CPU slot" if hardware.cpu else hardware.gpu_type
    has = f"one {device} has {hardware.memory_gib:.3g} GiB"
    has += f", of which the judge takes {hardware.judges_gib:.3g}" if hardware.judges_gib else ""
    if way := setup.best_that_fits():
        problems = [*_offloading(setup, way), *_loading(setup, way), *_change_of_optimizer(setup, way, has)]
        return MemoryCheck(*way, round(setup.gib(way), 1), problems)

    way = min(setup.ways(), key=setup.gib)
    where = f" on each of {setup.gpus} under {way.strategy}" if setup.gpus > 1 else ""
    if spec.tuning.is_adapter and not spec.training.optimizer:
        # An adapter's moments are so small that naming their optimizer would mislead.
        way = way._replace(optimizer="adamw")
    how = " with adamw_8bit" if way.optimizer != (spec.training.optimizer or "adamw") else ""
    remedy = ", or ".join(_remedies(setup)) or "choose a smaller model"
    message = (
        f"The job needs about {setup.gib(way):.1f} GiB{where}{how} for rows of up to {row_tokens:,} tokens, "
        f"and {has}. To make it fit, {remedy}."
    )
    return MemoryCheck(*way, round(setup.gib(way), 1), [PreflightProblem(level="error", message=message)])


def _change_of_optimizer(setup: _Setup, way: _Way, has: str) -> Iterator[PreflightProblem]:
    if way.optimizer == "adamw" or setup.spec.training.optimizer:
        return
    plain = setup.with_settings("training", optimizer="adamw")
    is_narrow = not setup.spec.tuning.is_adapter and setup.spec.training.precision != "fp32"
    yield PreflightProblem(
        level="notice",
        message=f"With adamw the job would need about {min(map(plain.gib, plain.ways())):.1f} GiB, and {has}. So it "
        f"uses adamw_8bit, which keeps the optimizer's moments in 8 bits{' and the weights in bf16' * is_narrow}.",
    )


def _offloading(setup: _Setup, way: _Way) -> Iterator[PreflightProblem]:
    needed, hardware = setup.memories(way)[0].offloaded_bytes / GIB, setup.hardware
    if 0 < hardware.ram_gib < needed:
        yield PreflightProblem(
            level="error",
            message=f"Offloading needs about {needed:.1f} GiB of RAM, and the largest {hardware.gpu_type} machine has "
            f"{hardware.ram_gib:.0f} GiB. Turn resources.offload off, or train an adapter.",
        )


def _loading(setup: _Setup, way: _Way) -> Iterator[PreflightProblem]:
    needed, hardware = setup.memories(way)[0].loading_bytes / GIB, setup.hardware
    merges = way.strategy == "fsdp2" and hardware.starts_from_adapter and not setup.spec.tuning.is_adapter
    if merges and 0 < hardware.ram_gib < (merging := hardware.gpus * FP32 * setup.model.parameters / GIB):
        yield PreflightProblem(
            level="error",
            message=f"Merging the adapter that the job starts from needs about {merging:.0f} GiB of RAM, and the "
            f"largest {hardware.gpu_type} machine has {hardware.ram_gib:.0f} GiB. Export it merged, and train that.",
        )
    if 0 < hardware.ram_gib < needed:
        yield PreflightProblem(
            level="error",
            message=f"This model is converted as it loads, for which the job needs about {needed:.0f} GiB of RAM, and "
            f"the largest {hardware.gpu_type} machine has {hardware.ram_gib:.0f} GiB. Choose lora under ddp, which "
            "converts it on the GPU, or fewer GPUs, or a smaller model.",
        )


def _remedies(setup: _Setup) -> Iterator[str]:
    """Changes of which any one is enough."""
    spec, hardware = setup.spec, setup.hardware
    if way := setup.with_settings("training", optimizer=None).best_that_fits():
        yield f"set training.optimizer to {way.optimizer}"
    if spec.grpo and spec.grpo.engine == "vllm" and setup.with_settings("grpo", engine=None).best_that_fits():
        yield "leave grpo.engine out"
    if spec.training.precision != "bf16" and setup.with_settings("training", precision="bf16").best_that_fits():
        yield "set training.precision to bf16"
    any_strategy = setup.with_settings("resources", strategy=None)
    if way := any_strategy.best_that_fits():
        yield f"set resources.strategy to {way.strategy}"
    elif more := next(_more_devices(any_strategy, spec.resources.strategy), None):
        yield more
    for lighter in ("lora", "qlora"):
        if setup.with_settings("tuning", type=lighter).best_that_fits():
            yield f"set tuning.type to {lighter}"
            break
    by_memory = sorted(hardware.other_types.items(), key=lambda item: item[1])
    if larger := [
        f"{name} ({gib:g} GiB)"
        for name, gib in by_memory
        if gib and setup.on(cpu=False, memory_gib=gib).best_that_fits()
    ]:
        yield f"choose the GPU type {' or '.join(larger)}"
    yield from _shorter_rows(setup)


def _more_devices(setup: _Setup, strategy: Strategy | None) -> Iterator[str]:
    """Each larger number that would do: first more GPUs of each machine, and then more whole machines."""
    hardware, given = setup.hardware, setup.spec.resources.machines
    whole = max(hardware.gpus, hardware.most_gpus)
    sizes = [(gpus, given) for gpus in range(hardware.gpus + 1, whole + 1)]
    # Nobody should be sent to buy machines that have no GPU.
    most_machines = max(hardware.most_machines, 0 if hardware.cpu else _MACHINES_WORTH_NAMING)
    for gpus, machines in [*sizes, *((whole, count) for count in range(given + 1, most_machines + 1))]:
        if way := setup.on(gpus=gpus).with_settings("resources", machines=machines).best_that_fits():
            changes = [f"resources.gpus to {gpus}"] * (gpus != hardware.gpus)
            changes += [f"resources.machines to {machines}"] * (machines != given)
            changes += [f"resources.strategy to {way.strategy}"] * (strategy not in (None, way.strategy))
            is_beyond = machines > max(given, hardware.most_machines)
            yield f"set {' and '.join(changes)}" + " (more than share a network here so far)" * is_beyond


def _shorter_rows(setup: _Setup) -> Iterator[str]:
    spec, room = setup.spec, setup.longest_that_fits()
    prompt = setup.row_tokens - spec.sampled_tokens
    if spec.training.pad_tokens:
        if _limit(setup, room):
            yield f"set training.pad_tokens to {room // 64 * 64} or less"
    elif spec.grpo and room - prompt >= _SHORTEST_USEFUL_ROW and prompt > 0:
        yield f"set grpo.max_completion_tokens to {(room - prompt) // 64 * 64} or less"
    elif limit := _limit(setup, room):
        yield f"set training.max_tokens to {limit} or less"
