"""DeepSpeed's ZeRO stages 0 to 2. Every rank holds the weights; stage 1 splits the optimizer, and 2 also gradients."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate.utils.other
import torch

from tuneyard.common.errors import TuneyardError
from tuneyard.data.memory import DEEPSPEED_BUCKET
from tuneyard.training.engines.base import Engine
from tuneyard.training.runtime.hardware import Hardware

# accelerate would import DeepSpeed in every job, only to ask whether a model is one of its engines. That takes seconds.
accelerate.utils.other.is_deepspeed_available = lambda: "deepspeed" in sys.modules


class Zero(Engine):
    def __init__(self, hardware: Hardware, max_grad_norm: float, stage: int, offload: bool) -> None:
        super().__init__(hardware, max_grad_norm)
        self._stage, self._offload = stage, offload
        self._deepspeed = _import_deepspeed(hardware)

    def start(self, model: Any, optimizer: torch.optim.Optimizer) -> Any:
        self._optimizer = optimizer
        if self._offload and not self.hardware.cpu:
            # torchrun leaves each rank one thread, on which an update of billions of weights takes seconds.
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self.hardware.ranks_here))
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        self._module, *_ = self._deepspeed.initialize(model=model, optimizer=optimizer, config=self._config())
        return self._module

    def _config(self) -> dict[str, Any]:
        """DeepSpeed's own bf16 mode is left off: it would round the adapter's weights and gradients too."""
        zero: dict[str, Any] = {
            "stage": self._stage,
            "reduce_bucket_size": DEEPSPEED_BUCKET,
            "allgather_bucket_size": DEEPSPEED_BUCKET,
        }
        if self._offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": not self.hardware.cpu}
        return {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,
            # Any number above 1 makes it add up the passes. `one_pass` says which is the last.
            "gradient_accumulation_steps": 2,
            "gradient_clipping": self.max_grad_norm if self._stage else 0.0,
            # PyTorch's fused AdamW serves on the CPU too, and needs no compiler on the worker.
            "zero_force_ds_cpu_optimizer": False,
        }

    @property
    def description(self) -> str:
        offload = " with the optimizer offloaded" if self._module.zero_cpu_offload() else ""
        return f"DeepSpeed ZeRO-{int(self._module.zero_optimization_stage())}{offload}"

    @contextmanager
    def one_pass(self, *, last: bool) -> Iterator[None]:
        self._module.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, loss: torch.Tensor) -> None:
        self._module.backward(loss, scale_wrt_gas=False)

    def clip(self) -> float:
        if self._stage == 0:
            return super().clip()
        # With split gradients DeepSpeed clips and updates in one call. It skips an update that is not finite.
        self._module.step()
        return float(self._module.get_global_grad_norm())

    def step(self) -> None:
        if self._stage == 0:
            self._module.step()

    @property
    def _splits_optimizer(self) -> bool:
        return self._stage > 0

    def finish(self) -> None:
        self._module.destroy()
        super().finish()


def _import_deepspeed(hardware: Hardware) -> Any:
    if hardware.cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        import deepspeed
    except ImportError as error:
        raise TuneyardError(
            "This worker lacks DeepSpeed. Set resources.strategy to ddp or fsdp2, or have the operator install it.",
            code="engine_missing",
        ) from error
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # It would compile its own all-reduce for the CPU, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
