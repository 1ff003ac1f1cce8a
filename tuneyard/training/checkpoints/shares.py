"""Which rank writes which weights. Under FSDP each writes some whole layers, so that none holds the whole model."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from tuneyard.training.checkpoints.weights import (
    adapter_base,
    config_to_store,
    gather_weights,
    save_adapter,
    save_model,
    stored_tensors,
)
from tuneyard.training.loop.session import Session

# transformers stores some of a layer's weights joined or split, so one rank must have all of them.
_LAYER = re.compile(r".*?\.\d+(?=\.)|.*(?=\.)|.*")


def _is_split(session: Session) -> bool:
    return session.engine.shards_weights and not session.spec.tuning.is_adapter


def own_tensors(session: Session) -> dict[str, torch.Tensor]:
    """The model's tensors that this rank is to write, not yet gathered."""
    tensors, hardware = stored_tensors(session.model), session.hardware
    if not _is_split(session):
        return tensors if hardware.rank == 0 else {}
    layers = {name: _LAYER.findall(name)[0] for name in tensors}
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        sizes[layers[name]] += tensor.numel()
    loads, writers = [0] * hardware.ranks, {}
    for layer, size in sizes.most_common():
        writers[layer] = loads.index(min(loads))
        loads[writers[layer]] += size
    return {name: tensor for name, tensor in tensors.items() if writers[layers[name]] == hardware.rank}


def gather_own(session: Session) -> dict[str, torch.Tensor]:
    """`own_tensors`, whole and on the CPU. All ranks call this together."""
    return gather_weights(session.model, session.engine.trained_dtype, own_tensors(session))


@dataclass(frozen=True)
class WeightShare:
    """What one rank writes. Together, the ranks' files are an ordinary folder of PEFT's or of transformers'."""

    session: Session
    weights: dict[str, torch.Tensor]
    index: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(session: Session, weights: dict[str, torch.Tensor]) -> "WeightShare":
        """All ranks call this together, with their `gather_own`."""
        if not _is_split(session):
            return WeightShare(session, weights)
        stored = revert_weight_conversion(session.model, weights)
        sizes = session.hardware.gather({name: tensor.nbytes for name, tensor in stored.items()})
        files = {name: _file(rank, len(sizes)) for rank, its in enumerate(sizes) for name in its}
        total = sum(sum(its.values()) for its in sizes)
        return WeightShare(session, stored, {"metadata": {"total_size": total}, "weight_map": files})

    def write(self, folder: Path) -> None:
        """Calls no other rank, and reads none of the model's own tensors."""
        session, task, model, hardware = self.session, self.session.task, self.session.model, self.session.hardware
        if self.index and self.weights:
            tensors = {name: tensor.contiguous() for name, tensor in self.weights.items()}
            save_file(tensors, folder / _file(hardware.rank, hardware.ranks), {"format": "pt"})
        if hardware.rank > 0:
            return None
        if task.spec.tuning.is_adapter:
            base = adapter_base(task.spec.model, task.model_revision, task.model_path, is_tuned=bool(task.base_weights))
            return save_adapter(model, self.weights, folder, *base)
        model.generation_config.eos_token_id = list(session.renderer.stop_token_ids)
        if not self.index:
            return save_model(model, self.weights, folder)
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(self.index, indent=2, sort_keys=True))
        model.generation_config.save_pretrained(folder)
        return config_to_store(model, max(self.weights.values(), key=torch.numel).dtype).save_pretrained(folder)


def _file(rank: int, ranks: int) -> str:
    return f"model-{rank + 1:05d}-of-{ranks:05d}.safetensors"
