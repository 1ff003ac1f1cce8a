"""A model's vision tower: images in, features out."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from tuneyard.common.errors import TuneyardError
from tuneyard.data.model.layer_names import is_idle
from tuneyard.training.model.patching import checkpointed
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.vision.feature_cache import FeatureCache
from tuneyard.training.vision.pictures import Pictures


class Tower:
    def __init__(self, model: Any, hardware: Hardware, pictures: Pictures, cache: FeatureCache | None = None) -> None:
        """A `cache` is only for a tower whose weights never change."""
        self._model, self._hardware, self.pictures, self.cache = model, hardware, pictures, cache
        layers = (pair for pair in model.named_modules() if isinstance(pair[1], GradientCheckpointingLayer))
        self._layers = [layer for path, layer in layers if is_idle(path)]

    def prepare(self, ids: Iterable[int]) -> None:
        self.pictures.prepare([id for id in dict.fromkeys(ids) if self.cache is None or id not in self.cache])

    def features(self, ids: list[int]) -> list[torch.Tensor]:
        """For each image, (token, level, feature). Level 0 is the input. Qwen3-VL adds more after its first layers."""
        found = {id: kept for id in ids if self.cache is not None and (kept := self.cache.get(id)) is not None}
        missing = [id for id in ids if id not in found]
        for id, pixels in zip(missing, self.pictures.pixels(missing), strict=True):
            found[id] = features = self._encode(pixels)
            if len(features) != (expected := self.pictures[id].tokens):
                cause = f"The model made {len(features)} features of an image, for which it has {expected} tokens."
                raise TuneyardError(f"{cause} Its processor does not suit it.", code="model_unusable")
            if self.cache is not None:
                self.cache.put(id, features)
        return [found[id].to(self._hardware.device) for id in ids]

    def _encode(self, pixels: dict[str, Any]) -> torch.Tensor:
        """One image at a time. In a batch its features would depend on the others, and a resumed job has others."""
        inputs = {name: self._hardware.upload(values) for name, values in pixels.items()}
        is_trained = self.cache is None and torch.is_grad_enabled()
        # An image has up to 16 patches for each of its tokens, so their activations would outweigh the rest.
        with torch.set_grad_enabled(is_trained), checkpointed(self._layers * is_trained), self._hardware.autocast():
            output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        return torch.stack([level[0].to(self._hardware.dtype) for level in levels], dim=1)
