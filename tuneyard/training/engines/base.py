"""One device, or DDP: every rank holds everything. The other engines override what they do otherwise."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from tuneyard.spec.manifest import OPTIMIZER_SLICES
from tuneyard.training.engines import sharded_optimizer
from tuneyard.training.runtime.hardware import Hardware


class Engine:
    shards_weights = False
    sampling_room = 0.0
    """The bytes that sampling leaves free on every rank. Layers that are sharded may stay gathered in them."""

    def __init__(self, hardware: Hardware, max_grad_norm: float, trained_dtype: torch.dtype = torch.float32) -> None:
        self.hardware = hardware
        self.max_grad_norm = max_grad_norm
        self.trained_dtype = trained_dtype
        """The dtype of the trained weights and their gradients."""

    @property
    def loading_device(self) -> torch.device:
        return self.hardware.device

    def place(self, model: Any, *, narrows_frozen: bool = False) -> Any:
        """Takes a model from `loading_device` to where it runs, with its trained weights in `trained_dtype`.

        With `narrows_frozen`, the others are to be in the job's precision, if `as_loaded` has left them otherwise.
        """
        if self.trained_dtype == torch.float32:
            to_full_precision(model)
        return model

    def as_loaded(self, dtype: torch.dtype) -> torch.dtype | str:
        """The dtype to ask transformers for, where `place` is to give `dtype`."""
        return dtype

    def start(self, model: Any, optimizer: torch.optim.Optimizer) -> Any:
        """Returns the module that training passes must go through."""
        self._optimizer = optimizer
        if self.hardware.ranks > 1:
            # A vision tower, or an expert that no token chose, gets no gradient.
            has_idle_parts = model.config.get_text_config() is not model.config or has_experts(model)
            # Every rank has read the same files and drawn from the same seed, so there is nothing to broadcast.
            model = DistributedDataParallel(model, find_unused_parameters=has_idle_parts, init_sync=False)
        self._module = model
        return model

    @property
    def description(self) -> str:
        """Read from what `start` has built, so that the log cannot name an engine that is not running."""
        return "DDP" if isinstance(self._module, DistributedDataParallel) else "one device"

    @contextmanager
    def one_pass(self, *, last: bool) -> Iterator[None]:
        with nullcontext() if last or self.hardware.ranks == 1 else self._module.no_sync():
            yield

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def clip(self) -> float:
        """Returns the gradient's norm before clipping. `step` follows only if that is finite."""
        return float(torch.nn.utils.clip_grad_norm_(self._module.parameters(), self.max_grad_norm or math.inf))

    def step(self) -> None:
        self._optimizer.step()

    @contextmanager
    def out_of_step(self, model: Any, *, sampling: bool = False) -> Iterator[None]:
        """Inside this, ranks may run different numbers of passes without gradients. All of them must enter it."""
        yield

    def optimizer_state(self) -> dict[str, Any] | None:
        """What this rank must give to `save_optimizer`."""
        return self._optimizer.state_dict() if self._splits_optimizer or self.hardware.rank == 0 else None

    def save_optimizer(self, state: dict[str, Any], folder: Path, ranks: Any) -> None:
        """`ranks` is a process group that the calling thread may use."""
        torch.save(state, self._optimizer_file(folder))

    def load_optimizer(self, folder: Path) -> None:
        if (folder / OPTIMIZER_SLICES).is_dir():
            return sharded_optimizer.load(self._optimizer, folder)
        # Release 0.1.0 stored FSDP's in this way too.
        state = torch.load(self._optimizer_file(folder), map_location="cpu", weights_only=True)
        return self._optimizer.load_state_dict(state)

    def _optimizer_file(self, folder: Path) -> Path:
        part = f"-{self.hardware.rank + 1}-of-{self.hardware.ranks}" if self._splits_optimizer else ""
        return folder / f"optimizer{part}.pt"

    @property
    def _splits_optimizer(self) -> bool:
        return self.shards_weights

    def finish(self) -> None:
        """Free the optimizer's state, which makes room for the base model beside the tuned one."""
        self._optimizer.state.clear()
        del self._module, self._optimizer


def has_experts(model: torch.nn.Module) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def to_full_precision(module: torch.nn.Module) -> None:
    for weight in module.parameters():
        if weight.requires_grad and weight.dtype != torch.float32:
            weight.data = weight.data.float()
