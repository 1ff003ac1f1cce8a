"""What a vision tower takes beside its weights. It reads one image at a time."""

import math
from dataclasses import dataclass
from typing import Self

from tuneyard.data.memory.passes import FP32, MARGIN
from tuneyard.data.memory.size import ModelSize
from tuneyard.data.model.layer_names import is_idle
from tuneyard.data.model.layers import Layer

# What the processor's steps hold of one pixel, in fp32.
_PIXEL_BYTES = 3 * FP32 * 2


@dataclass(frozen=True)
class TowerMemory:
    layers: list[Layer]
    width: int
    inner: int
    depth: int
    patch_pixels: int
    patches_a_token: int
    most_patches: int
    """Of one image."""
    features: int
    """The numbers that it makes for one token."""

    @classmethod
    def of(cls, model: ModelSize, image_size: int) -> Self | None:
        layers, config = [layer for layer in model.linear if is_idle(layer.path)], model.config.tower
        first = [layer for layer in layers if ".0." in layer.path and "merger" not in layer.path]
        if not (first and config):
            return None
        tiles = math.ceil(image_size / (config.tile or image_size))
        side = (config.tile or image_size) // config.patch
        return cls(
            layers=layers,
            width=min(min(layer.rows, layer.columns) for layer in first),
            inner=max(max(layer.rows, layer.columns) for layer in first),
            depth=len(layers) // len(first),
            patch_pixels=config.patch**2,
            patches_a_token=config.patches_a_token,
            most_patches=side**2 * (tiles**2 + 1 if tiles > 1 and config.splits else 1),
            features=model.hidden * config.levels,
        )

    def reading_bytes(self, number: int, longest: int) -> float:
        """The peak of one image without gradients. None has more tokens than the `longest` row."""
        widths = 2 * self.inner * number + self.width * (2 * number + 4 * FP32)
        return MARGIN * self._patches(longest) * (widths + self.patch_pixels * _PIXEL_BYTES)

    def kept_bytes(self, stream: int, tokens: int, *, is_trained: bool) -> float:
        """Through a pass that is all images. A trained tower keeps each layer's input, and runs the layer again."""
        inputs = self.patches_a_token * ((self.depth + 4) * self.width * stream + self.patch_pixels * _PIXEL_BYTES)
        return MARGIN * tokens * (3 * self.features * stream + inputs * is_trained)

    def going_back_bytes(self, number: int, longest: int) -> float:
        return MARGIN * self._patches(longest) * (4 * self.inner * number + self.width * (6 * number + 6 * FP32))

    def _patches(self, longest: int) -> int:
        return min(self.most_patches, longest * self.patches_a_token)
