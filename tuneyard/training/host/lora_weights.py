"""One adapter's matrices, kept apart from the model that they are applied to.

PEFT keeps its adapters inside the model and walks all of it to change from one to another, and a host may change for
every token. The names, first weights, arithmetic and files here are PEFT's.
"""

import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tuneyard.data.model.layer_names import GROUPS
from tuneyard.spec.interactive import Adapter
from tuneyard.spec.job import Tuning
from tuneyard.training.checkpoints.weights import (
    ADAPTER_WEIGHTS,
    UnusableAdapterError,
    read_adapter_config,
    save_adapter_config,
)
from tuneyard.training.model.lora import AdaptedForward
from tuneyard.training.model.patching import replaced
from tuneyard.training.model.targets import Layers, Targets, is_transposed, sizes_of
from tuneyard.training.model.towers import renamed

Tensors = dict[str, torch.Tensor]


class LoraWeights:
    def __init__(
        self, adapter: Adapter, targets: Targets, layers: Layers, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.adapter = adapter
        self._targets, self._layers = targets, layers
        self._shapes = _shapes(layers, adapter.rank)
        self.flat = torch.zeros(count_numbers(layers, adapter.rank), device=device, dtype=dtype)
        """All of the matrices, so that a step or a check is one operation however many layers there are."""
        self.matrices = {name: torch.nn.Parameter(part) for name, part in self.by_name(self.flat).items()}
        matrices = list(self.matrices.values())
        self._pairs = list(zip(layers.values(), matrices[::2], matrices[1::2], strict=True))

    @classmethod
    def new(cls, adapter: Adapter, targets: Targets, device: torch.device) -> Self:
        weights = cls(adapter, targets, targets.select(adapter.tuning.target_modules), device, torch.float32)
        random = torch.Generator().manual_seed(adapter.seed)
        for _, down, up in weights._pairs:
            # PEFT draws both matrices as it makes them, and then the first one again.
            torch.rand(down.numel() + up.numel(), generator=random)
            down.data.copy_(torch.nn.init.kaiming_uniform_(torch.empty(down.shape), math.sqrt(5), generator=random))
        return weights

    @classmethod
    def read(cls, folder: Path, targets: Targets, device: torch.device, dtype: torch.dtype) -> Self:
        """Reads an adapter that `write` or a job saved. Raises `UnusableAdapterError`."""
        config = read_adapter_config(folder)
        if config.rank_pattern or config.alpha_pattern:
            raise UnusableAdapterError("its layers differ in rank or alpha")
        stored = read_tensors(folder / ADAPTER_WEIGHTS)
        names_here = {renamed(name, targets.text_only_names) for name in stored}
        layers = {path: layer for path, layer in targets.layers.items() if _names(path)[0] in names_here}
        if not layers:
            raise UnusableAdapterError("it is on none of this model's layers")
        alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
        # The names serve only a job that goes on from here, which a list of them all would not fit.
        names = targets.names_for(layers)
        whole = not set(names) <= set(GROUPS) and layers.keys() >= targets.select("all").keys()
        adapter = Adapter.of(
            Tuning.model_construct(rank=config.r, alpha=alpha, target_modules="all" if whole else names)
        )
        weights = cls(adapter, targets, layers, device, dtype)
        weights.fill(weights.flat, stored)
        return weights

    def write(self, folder: Path, base: str, revision: str | None) -> None:
        write_tensors(folder / ADAPTER_WEIGHTS, self.by_name(self.flat))
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=self.adapter.rank,
            lora_alpha=self.adapter.alpha,  # type: ignore[arg-type]
            # Whole paths: by a short name, PEFT would adapt a mixture's routed experts too.
            target_modules=list(self._layers),
            fan_in_fan_out=is_transposed(self._layers),
        )
        save_adapter_config(config, folder, base, revision)

    def applied(self) -> AbstractContextManager[None]:
        """Applies the adapter to the model. Run the backward pass inside too, since checkpointing reruns layers."""
        scaling = self.adapter.alpha / self.adapter.rank
        return replaced({layer: AdaptedForward(layer, down, up, scaling) for layer, down, up in self._pairs})

    def scaled(self) -> dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]]:
        """By layer, the down and the up matrix, with the scaling multiplied into the second."""
        scaling = self.adapter.alpha / self.adapter.rank
        return {layer: (down.detach(), up.detach() * scaling) for layer, down, up in self._pairs}

    def by_name(self, flat: torch.Tensor) -> Tensors:
        """Splits a flat tensor, such as the weights or their gradient, into a view for each matrix."""
        parts = flat.split([rows * columns for rows, columns in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def fill(self, flat: torch.Tensor, stored: Tensors) -> torch.Tensor:
        stored = {renamed(name, self._targets.text_only_names): part for name, part in stored.items()}
        if differing := {(name, tuple(part.shape)) for name, part in stored.items()} ^ self._shapes.items():
            raise UnusableAdapterError(f"it does not fit this model, at {min(differing)[0]}")
        for name, part in self.by_name(flat).items():
            part.copy_(stored[name])
        if not is_finite(flat):
            raise UnusableAdapterError("some of its numbers are not finite")
        return flat


def count_numbers(layers: Layers, rank: int) -> int:
    return rank * sum(sum(sizes_of(layer)) for layer in layers.values())


def is_finite(tensor: torch.Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def read_tensors(path: Path) -> Tensors:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UnusableAdapterError(f"its {path.name} is damaged ({error})") from error


def write_tensors(path: Path, tensors: Tensors) -> None:
    # Copies, since safetensors refuses views of one buffer.
    save_file({name: part.to("cpu", copy=True) for name, part in tensors.items()}, path, {"format": "pt"})


def _names(path: str) -> tuple[str, str]:
    return f"base_model.model.{path}.lora_A.weight", f"base_model.model.{path}.lora_B.weight"


def _shapes(layers: Layers, rank: int) -> dict[str, tuple[int, int]]:
    shapes = {}
    for path, layer in layers.items():
        (down, up), (inputs, outputs) = _names(path), sizes_of(layer)
        shapes[down], shapes[up] = (rank, inputs), (outputs, rank)
    return shapes
