"""The device that this process trains on, and its place among the job's ranks."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuneyard.common.errors import TuneyardError
from tuneyard.spec.job import Precision
from tuneyard.training.runtime.heap import prepare_heap
from tuneyard.training.runtime.process import machine_count, rank_count, rank_index

Value = TypeVar("Value")

# A rank waits this long for the others, which may still be loading the model or sampling long replies.
RANK_TIMEOUT = timedelta(hours=2)

# cuDNN's attention is left out: it builds a new plan for every shape, and unpadded rows rarely repeat one.
ATTENTION_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32
    """The dtype of the frozen weights and the matrix products."""
    rank: int = 0
    ranks: int = 1

    @classmethod
    def detect(cls, cpu: bool, precision: Precision | None = None) -> Self:
        """Without `cpu` there must be an accelerator: the job would otherwise hold a GPU for weeks of CPU time."""
        device = torch.device("cpu") if cpu else _accelerator()
        half = precision == "bf16" if precision else not cpu or cpu_is_fast_at_bf16()
        return cls(device, torch.bfloat16 if half else torch.float32, rank=rank_index(), ranks=rank_count())

    @property
    def cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def mixed_precision(self) -> bool:
        return self.dtype != torch.float32

    @property
    def precision(self) -> Precision:
        return "bf16" if self.mixed_precision else "fp32"

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Copies through pinned memory. From pageable memory, a copy would wait for all the queued GPU work."""
        tensor = torch.from_numpy(array)
        return tensor if self.cpu else tensor.pin_memory().to(self.device, non_blocking=True)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Select the device and join the other ranks."""
        if self.cpu:
            prepare_heap()
        self.select_device()
        if self.ranks > 1 and not dist.is_initialized():
            # Never destroyed, since the process is about to exit anyway: gloo's destructor holds the GIL while it
            # waits for threads that need it, and NCCL's waits for ranks that may have died.
            dist.init_process_group(dist.get_default_backend_for_device(self.device), timeout=RANK_TIMEOUT)
        with sdpa_kernel(ATTENTION_KERNELS):
            yield

    def select_device(self) -> None:
        """For the calling thread."""
        if not self.cpu:
            torch.accelerator.set_device_index(self.device.index)

    @property
    def ranks_here(self) -> int:
        """Those that share this machine's memory."""
        return self.ranks // machine_count()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.mixed_precision)

    def meet(self) -> None:
        """Wait for the other ranks."""
        self.gather(None)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order. All ranks must call this together."""
        if self.ranks == 1:
            return [value]
        values = [value] * self.ranks
        dist.all_gather_object(values, value)
        return values


def has_accelerator() -> bool:
    return torch.accelerator.current_accelerator(check_available=True) is not None


def cpu_is_fast_at_bf16() -> bool:
    """Without the instructions, bf16 is several times slower than fp32. oneDNN does the products, and may be capped."""
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _accelerator() -> torch.device:
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", "0")))
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is not built for CUDA"
    raise TuneyardError(
        f"PyTorch {torch.__version__}, which {build}, finds no GPU on this worker. Have the operator run "
        "`tuneyard doctor gpus` there, and install a driver and a build of PyTorch that suit each other.",
        code="no_gpu",
    )
