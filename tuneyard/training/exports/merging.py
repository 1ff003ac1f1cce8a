"""Writing a whole model, with its adapters' changes added in, one layer at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tuneyard.spec.load_commands import MODEL_CONFIG
from tuneyard.training.checkpoints.weights import config_to_store
from tuneyard.training.exports.adapters import Layers
from tuneyard.training.exports.loading import widened
from tuneyard.training.exports.request import OnProgress

Tensors = dict[str, torch.Tensor]

_LAYER = re.compile(r".*?\.\d+\.")
# At most this much of a file is its header: once, and for each tensor besides its name.
_HEADER_BYTES, _ENTRY_BYTES = 64, 128


class WholeModel:
    """Create this before attaching adapters, because that renames the model's weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors: Tensors = model.state_dict()
        self._distinct = list(remove_tied_weights_from_state_dict(dict(self._tensors), model))
        self._parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        self._dtype = model.dtype
        self._tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}

    def write(self, folder: Path, layers: Layers, dtype: torch.dtype, shard_bytes: int, progress: OnProgress) -> None:
        config = config_to_store(self._model, dtype, untie=self._is_untied(layers))
        config.save_pretrained(folder)
        _add_older_rope_settings(folder / MODEL_CONFIG)
        _write_shards(folder, self._merged(list(self.shapes(layers)), layers, dtype, progress), shard_bytes)

    def shapes(self, layers: Layers) -> dict[str, torch.Size]:
        """Of the weights to write, by their names in the loaded model."""
        names = self._tensors if self._is_untied(layers) else self._distinct
        return {name: self._tensors[name].shape for name in names}

    def _is_untied(self, layers: Layers) -> bool:
        """An adapter on the output head does not change the embeddings that share its weight."""
        return bool(self._tied & layers.keys())

    def _merged(
        self, names: list[str], layers: Layers, dtype: torch.dtype, progress: OnProgress
    ) -> Iterator[tuple[str, torch.Tensor]]:
        groups = by_layer(names)
        for done, group in enumerate(groups):
            progress(done / len(groups), "Writing the model")
            tensors = {name: self.merge(name, layers.get(name, []), dtype) for name in group}
            # Other programs know the names and shapes that the base model was published with.
            yield from revert_weight_conversion(self._model, tensors).items()

    def merge(self, name: str, layers: list[Any], dtype: torch.dtype) -> torch.Tensor:
        tensor = self._tensors[name]
        # Buffers, and what the architecture keeps in a wider precision, are never rounded.
        kept_wide = any(re.search(pattern, name) for pattern in self._model._keep_in_fp32_modules_strict or ())
        if name not in self._parameters or tensor.dtype != self._dtype or kept_wide:
            dtype = tensor.dtype
        if layers:
            # Summed in fp32 and rounded once.
            tensor = tensor.to(torch.float32, copy=True)
            for layer in layers:
                # PEFT rounds a change to the precision of the weight that it is for.
                with widened(layer.get_base_layer()):
                    for adapter in layer.lora_A:
                        tensor += layer.get_delta_weight(adapter)
        return tensor.to(dtype)


def _add_older_rope_settings(path: Path) -> None:
    """Ollama and transformers 4 do not read `rope_parameters`, and would rotate by their defaults without a word."""
    config = json.loads(path.read_bytes())
    if "rope_theta" in (scaling := dict(config.get("rope_parameters") or {})):
        config["rope_theta"] = scaling.pop("rope_theta")
        if scaling.get("rope_type", "default") != "default":
            config["rope_scaling"] = scaling
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Weights that are converted together are in one layer. Those outside the layers make one more group."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(found[0] if (found := _LAYER.match(name)) else "", []).append(name)
    return list(groups.values())


def _write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], shard_bytes: int) -> None:
    """Writes what `save_pretrained` would, without holding all of the tensors at once."""
    shards: list[list[str]] = []
    pending: Tensors = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"shard-{len(shards)}", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        size = tensor.nbytes + len(name) + _ENTRY_BYTES
        if pending and _HEADER_BYTES + pending_bytes + size > shard_bytes:
            flush()
            pending_bytes = 0
        # A copy, since safetensors refuses tensors that share memory.
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)
        pending_bytes += size
        total_bytes += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        number = f"-{index + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = (folder / f"shard-{index}").rename(folder / f"model{number}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index_file = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index_file, indent=2, sort_keys=True) + "\n")
