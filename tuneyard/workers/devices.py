"""Finding this machine's devices, and noticing when someone else is using one."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pynvml

from tuneyard.spec.errors import UserError
from tuneyard.spec.worker import CPU, Device

logger = logging.getLogger(__name__)

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"

_GIB = 2**30
# In a container the driver hides other processes, so memory in use is the only sign of them.
# A desktop takes less than this.
_OCCUPIED_BYTES = 1.5 * _GIB


class CpuSlots:
    def __init__(self, count: int) -> None:
        self._count = count

    def survey(self, ours: set[int]) -> list[Device]:
        memory_gib = psutil.virtual_memory().total / _GIB / self._count
        return [Device(index=index, product=CPU, memory_gib=memory_gib) for index in range(self._count)]

    def environment(self, indexes: list[int]) -> dict[str, str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // self._count))
        return {VISIBLE_DEVICES_VARIABLE: "", "OMP_NUM_THREADS": threads}


@dataclass(frozen=True)
class _Gpu:
    uuid: str
    product: str
    memory_gib: float


class Gpus:
    def __init__(self, indexes: list[int]) -> None:
        self._broken: set[int] = set()
        self._handles = {index: pynvml.nvmlDeviceGetHandleByIndex(index) for index in indexes}
        self._gpus = {
            index: _Gpu(
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetName(handle),
                pynvml.nvmlDeviceGetMemoryInfo(handle).total / _GIB,
            )
            for index, handle in self._handles.items()
        }

    def survey(self, ours: set[int]) -> list[Device]:
        return [
            Device(
                index=index,
                product=gpu.product,
                memory_gib=gpu.memory_gib,
                occupied=index not in ours and self._is_occupied(index),
            )
            for index, gpu in self._gpus.items()
        ]

    def _is_occupied(self, index: int) -> bool:
        handle = self._handles[index]
        try:
            return bool(
                _if_supported(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
                # The second version of this call does not count the memory that the driver reserves.
                or _if_supported(
                    lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used > _OCCUPIED_BYTES
                )
            )
        except pynvml.NVMLError as error:
            if index not in self._broken:
                logger.error("GPU %s gets no job while its driver fails with: %s. Check nvidia-smi.", index, error)
            self._broken.add(index)
            return True

    def environment(self, indexes: list[int]) -> dict[str, str]:
        # By UUID, because CUDA may number the cards in another order than nvidia-smi does.
        return {VISIBLE_DEVICES_VARIABLE: ",".join(self._gpus[index].uuid for index in indexes)}


Devices = CpuSlots | Gpus


def _if_supported(query: Callable[[], object]) -> object:
    """None where the driver is too old for the query, or a container may not make it."""
    try:
        return query()
    except pynvml.NVMLError as error:
        lacking = (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_NO_PERMISSION,
        )
        if error.value not in lacking:
            raise
        return None


def find_devices(wanted: str) -> Devices:
    """`wanted` is `auto`, `gpu`, `cpu`, `cpu:N`, or nvidia-smi's numbers with commas between."""
    kind, _, slots = wanted.lower().partition(":")
    if kind == "cpu" and (not slots or (slots.isdecimal() and int(slots) > 0)):
        return CpuSlots(int(slots or 1))
    present = _gpu_uuids()
    if wanted.lower() in ("auto", "gpu"):
        if visible := _visible(present):
            return Gpus(visible)
        if wanted.lower() == "gpu":
            raise UserError(
                "No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or give --devices cpu."
            )
        return CpuSlots(1)
    if not all(part.strip().isdecimal() for part in wanted.split(",")):
        raise UserError(f"--devices {wanted} is not understood. Give auto, gpu, cpu, cpu:N, or numbers such as 0,1.")
    indexes = sorted({int(part) for part in wanted.split(",")})
    if indexes[-1] >= len(present):
        raise UserError(f"There is no GPU {indexes[-1]}: this machine has {len(present)}. Check nvidia-smi.")
    return Gpus(indexes)


def _gpu_uuids() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    handles = (pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount()))
    return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]


def _visible(uuids: list[str]) -> list[int]:
    if (limit := os.environ.get(VISIBLE_DEVICES_VARIABLE)) is None:
        return list(range(len(uuids)))
    names = [name.strip() for name in limit.split(",") if name.strip()]
    return [
        index for index, uuid in enumerate(uuids) if any(name == str(index) or uuid.startswith(name) for name in names)
    ]
