"""The device that this process trains on, and its place among the job's ranks."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuneyard.training.heap import prepare_heap
from tuneyard.training.process import rank_count, rank_index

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
    """Of the frozen weights and the matrix products. Trained weights and optimizer state are always fp32."""
    rank: int = 0
    ranks: int = 1

    @classmethod
    def detect(cls, cpu: bool, precision: Literal["bf16", "fp32"] | None = None) -> Self:
        accelerator = None if cpu else torch.accelerator.current_accelerator(check_available=True)
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        device = torch.device(accelerator.type, local_rank) if accelerator else torch.device("cpu")
        half = precision == "bf16" if precision else accelerator is not None
        return cls(device, torch.bfloat16 if half else torch.float32, rank=rank_index(), ranks=rank_count())

    @property
    def cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def mixed_precision(self) -> bool:
        return self.dtype != torch.float32

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Select the device and join the other ranks."""
        if self.cpu:
            prepare_heap()
        else:
            torch.accelerator.set_device_index(self.device.index)
        if self.ranks > 1 and not dist.is_initialized():
            # Never destroyed, since the process is about to exit anyway: gloo's destructor holds the GIL while it
            # waits for threads that need it, and NCCL's waits for ranks that may have died.
            dist.init_process_group(dist.get_default_backend_for_device(self.device), timeout=RANK_TIMEOUT)
        with sdpa_kernel(ATTENTION_KERNELS):
            yield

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
