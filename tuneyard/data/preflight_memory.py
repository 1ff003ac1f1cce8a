"""Choosing the quickest strategy that fits a job's devices, or else saying what would fit."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from tuneyard.data.layers import Layer
from tuneyard.data.memory import ModelSize, Placement, estimate_gib, offloaded_gib, token_budget
from tuneyard.data.model_config import ModelConfig
from tuneyard.spec.combinations import supported_strategies
from tuneyard.spec.job import JobSpec, Strategy
from tuneyard.spec.preflight import PreflightProblem

_SHORTEST_USEFUL_ROW = 128


@dataclass(frozen=True)
class Hardware:
    """The devices that a job asks for, the fleet's others, and the weights that are to go on them."""

    parameters: int
    layers: list[Layer]
    gpu_type: str
    memory_gib: float
    """Of one device; 0 where that is not known."""
    cpu: bool
    gpus: int
    most_gpus: int
    """Of this type, in one machine."""
    ram_gib: float
    """The most that a machine with this type has; 0 where that is not known."""
    other_types: dict[str, float]
    """The memory of the fleet's other GPU types, in GiB."""


@dataclass(frozen=True)
class MemoryCheck:
    strategy: Strategy
    gib: float
    problems: list[PreflightProblem]


@dataclass(frozen=True)
class _Setup:
    """The job as it was submitted, or with a change that might make it fit."""

    spec: JobSpec
    model: ModelSize
    hardware: Hardware
    row_tokens: int

    def needs(self) -> dict[Strategy, float]:
        """In GiB, for each strategy that it may run under, the quickest first."""
        cpu, gpus = self.hardware.cpu, self.hardware.gpus
        return {
            strategy: estimate_gib(self.spec, self.model, Placement(cpu, gpus, strategy), self.row_tokens)
            for strategy in supported_strategies(self.spec, gpus, cpu)
            if strategy == "ddp" or not self.model.config.quantisation
        }

    def quickest_that_fits(self) -> Strategy | None:
        room = self.hardware.memory_gib
        return next((strategy for strategy, gib in self.needs().items() if not room or gib <= room), None)

    def with_settings(self, section: str, **values: Any) -> Self:
        changed = getattr(self.spec, section).model_copy(update=values)
        return replace(self, spec=self.spec.model_copy(update={section: changed}))

    def on(self, **changes: Any) -> Self:
        return replace(self, hardware=replace(self.hardware, **changes))


def check_memory(spec: JobSpec, config: ModelConfig, hardware: Hardware, row_tokens: int) -> MemoryCheck:
    """For a supported spec. `row_tokens` is the longest sequence that a pass must hold, with its reply."""
    model = ModelSize.of(config, hardware.parameters, hardware.layers, spec.tuning)
    setup = _Setup(spec, model, hardware, row_tokens)
    needs = setup.needs()
    if strategy := setup.quickest_that_fits():
        return MemoryCheck(strategy, round(needs[strategy], 1), list(_offloading(setup)))

    strategy = min(needs, key=needs.__getitem__)
    device = "CPU slot" if hardware.cpu else hardware.gpu_type
    where = f" on each of {hardware.gpus} under {strategy}" if hardware.gpus > 1 else ""
    remedy = ", or ".join(_remedies(setup)) or "choose a smaller model"
    message = (
        f"The job needs about {needs[strategy]:.1f} GiB{where} for rows of up to {row_tokens:,} tokens, and one "
        f"{device} has {hardware.memory_gib:.3g} GiB. To make it fit, {remedy}."
    )
    return MemoryCheck(strategy, round(needs[strategy], 1), [PreflightProblem(level="error", message=message)])


def _offloading(setup: _Setup) -> Iterator[PreflightProblem]:
    needed, hardware = offloaded_gib(setup.spec, setup.model), setup.hardware
    if setup.spec.resources.offload and 0 < hardware.ram_gib < needed:
        yield PreflightProblem(
            level="error",
            message=f"Offloading needs about {needed:.1f} GiB of RAM, and the largest {hardware.gpu_type} machine has "
            f"{hardware.ram_gib:.0f} GiB. Turn resources.offload off, or train an adapter.",
        )


def _remedies(setup: _Setup) -> Iterator[str]:
    """Changes of which any one is enough."""
    spec, hardware = setup.spec, setup.hardware
    yield from _smaller_passes(setup)
    any_strategy = setup.with_settings("resources", strategy=None)
    if strategy := any_strategy.quickest_that_fits():
        yield f"set resources.strategy to {strategy}"
    else:
        for gpus in range(hardware.gpus + 1, hardware.most_gpus + 1):
            if strategy := any_strategy.on(gpus=gpus).quickest_that_fits():
                differs = spec.resources.strategy not in (None, strategy)
                yield f"set resources.gpus to {gpus}" + (f" and resources.strategy to {strategy}" if differs else "")
                break
    for lighter in ("lora", "qlora"):
        if setup.with_settings("tuning", type=lighter).quickest_that_fits():
            yield f"set tuning.type to {lighter}"
            break
    by_memory = sorted(hardware.other_types.items(), key=lambda item: item[1])
    if larger := [
        f"{name} ({gib:g} GiB)"
        for name, gib in by_memory
        if gib and setup.on(cpu=False, memory_gib=gib).quickest_that_fits()
    ]:
        yield f"choose the GPU type {' or '.join(larger)}"
    yield from _shorter_rows(setup)


def _smaller_passes(setup: _Setup) -> Iterator[str]:
    def is_too_many(tokens: int) -> bool:
        return not setup.with_settings("training", token_budget=tokens).quickest_that_fits()

    budget = setup.spec.training.token_budget or token_budget(setup.row_tokens, setup.hardware.cpu)
    if room := bisect_right(range(1, budget), False, key=is_too_many):
        yield f"set training.token_budget to {room // 64 * 64 or room} or less"


def _shorter_rows(setup: _Setup) -> Iterator[str]:
    spec = setup.spec
    # Lengths count from 1, so the number of those that fit is the longest one.
    room = bisect_right(
        range(1, setup.row_tokens), False, key=lambda tokens: not replace(setup, row_tokens=tokens).quickest_that_fits()
    )
    reply = spec.grpo.max_completion_tokens if spec.grpo else 0
    if spec.training.pad_tokens:
        setting, others = "training.pad_tokens", 0
        room = room if room - reply >= _SHORTEST_USEFUL_ROW else 0
    elif spec.grpo and room - (prompt := setup.row_tokens - reply) >= _SHORTEST_USEFUL_ROW and prompt > 0:
        setting, others = "grpo.max_completion_tokens", prompt
    else:
        setting, others = "training.max_tokens", reply
    if room - others >= _SHORTEST_USEFUL_ROW:
        yield f"set {setting} to {(room - others) // 64 * 64} or less"
