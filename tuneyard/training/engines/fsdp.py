"""FSDP2. Each rank holds a slice of every weight, and gathers a layer only while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tuneyard.training.engines import sharded_optimizer
from tuneyard.training.engines.base import Engine, to_full_precision
from tuneyard.training.model.four_bit import quantise_deferred
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.runtime.process import StopRequestedError


class Fsdp(Engine):
    shards_weights = True

    def __init__(self, hardware: Hardware, max_grad_norm: float) -> None:
        super().__init__(hardware, max_grad_norm)
        self._mesh = init_device_mesh(hardware.device.type, (hardware.ranks,))
        self._out_of_step = False

    @property
    def loading_device(self) -> torch.device:
        return torch.device("cpu")

    def as_loaded(self, dtype: torch.dtype) -> torch.dtype | str:
        """As stored, since a conversion would take RAM for the whole model in every rank."""
        return "auto"

    def place(self, model: Any, *, narrows_frozen: bool = False) -> Any:
        """Moves and shards one layer at a time, so that no device ever holds the whole model."""
        policy = MixedPrecisionPolicy(self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layer_kinds = model._no_split_modules or ()
        layers = [module for module in model.modules() if type(module).__name__ in layer_kinds]
        # Innermost first, which is how FSDP tells one group of weights from another.
        for module in [*reversed(layers), model]:
            for weight in module.parameters() if narrows_frozen else []:
                if weight.is_floating_point() and not (weight.requires_grad or isinstance(weight, DTensor)):
                    weight.data = weight.data.to(self.hardware.dtype)
            quantise_deferred(module, self.hardware.device)
            to_full_precision(module)
            fully_shard(module, mesh=self._mesh, mp_policy=policy)
        return model

    def start(self, model: Any, optimizer: torch.optim.Optimizer) -> Any:
        self._module, self._optimizer = model, optimizer
        return model

    @property
    def description(self) -> str:
        return f"FSDP2 in {sum(isinstance(module, FSDPModule) for module in self._module.modules())} groups"

    @contextmanager
    def one_pass(self, *, last: bool) -> Iterator[None]:
        """Gradients are reduced after every pass. Putting that off would keep all of them whole on every device."""
        yield

    def save_optimizer(self, state: dict[str, Any], folder: Path, ranks: Any) -> None:
        sharded_optimizer.save(state, folder, ranks)

    @contextmanager
    def out_of_step(self, model: Any, *, sampling: bool = False) -> Iterator[None]:
        """For `sampling`, as many layers as there is room for are gathered once, and not for each token."""
        if self._out_of_step:
            yield
            return
        groups = [module for module in model.modules() if isinstance(module, FSDPModule)]
        # The root stays gathered in any case.
        kept = self._that_fit(groups[1:]) if sampling else []
        for layer in kept:
            layer.set_reshard_after_forward(False, recurse=False)
        for group in (model, *kept):
            group.unshard()
        self._out_of_step, stop = True, None
        with nullcontext() if len(kept) == len(groups) - 1 else self._voting(model):
            try:
                yield
            except StopRequestedError as error:
                # Any other error may have come in the middle of a pass, after which the ranks cannot meet again.
                stop = error
            finally:
                self._out_of_step = False
        for layer in kept:
            layer.set_reshard_after_forward(True, recurse=False)
        for group in (model, *kept):
            group.reshard()
        if stop:
            raise stop

    def _that_fit(self, layers: list[Any]) -> list[Any]:
        number = self.hardware.dtype.itemsize
        sizes = accumulate(number * sum(weight.numel() for weight in layer.parameters()) for layer in layers)
        return [layer for layer, size in zip(layers, sizes, strict=True) if size <= self.sampling_room]

    @contextmanager
    def _voting(self, model: Any) -> Iterator[None]:
        """A forward pass needs every rank's slices. So ranks vote before each, and one that is done runs empty ones."""

        def vote(*_: object) -> None:
            self._anyone(working=True)

        with model.register_forward_pre_hook(vote, prepend=True):
            yield
        while self._anyone(working=False):
            with torch.no_grad(), self.hardware.autocast():
                model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.hardware.device), use_cache=False)

    def _anyone(self, *, working: bool) -> bool:
        votes = torch.tensor([int(working)], device=self.hardware.device)
        dist.all_reduce(votes)
        return bool(votes)
