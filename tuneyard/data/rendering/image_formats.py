"""How each family of models takes an image: the text that stands for it, and the pixels that its tower reads.

The model's own image processor decides both, with Pillow as its backend, since the server has no torch.
"""

import json
import math
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tuneyard.data.model.config import unusable_model
from tuneyard.data.rendering.findings import UnusableRowError

if TYPE_CHECKING:
    from PIL.Image import Image

PROCESSOR_FILES = "*processor_config.json"


class ImageFormat:
    placeholder: str
    """What the chat template writes for an image."""
    token: str
    """What the tower's features take the place of."""
    opening: str
    closing: str
    attends_within = False
    """Whether an image's tokens also see those of its tokens that come after them."""

    def __init__(self, folder: Path, size: int | None) -> None:
        self._folder, self.size = folder, size
        self._config = json.loads((folder / "config.json").read_bytes())
        self.spelled = lru_cache(maxsize=1024)(self._spelled)

    def count(self, width: int, height: int) -> int:
        """How many features the tower makes."""
        return self.spelled(width, height).count(self.token)

    def grid(self, width: int, height: int) -> tuple[int, int] | None:
        """The features' rows and columns, for a model that gives them positions in two dimensions."""
        return None

    def pixels(self, image: "Image") -> dict[str, Any]:
        """The arguments of the model's `get_image_features`, as numpy arrays."""
        found = self._processor(images=[image], return_tensors="np")
        # One image needs no padding, and so no mask.
        return {name: found[name] for name in ("pixel_values", "image_grid_thw") if name in found}

    def spelled_in(self, text: str, parts: list[dict[str, Any]]) -> str:
        """`text` is what the chat template has made of messages with these images."""
        first, *others = text.split(self.placeholder)
        if len(others) != len(parts):
            raise UnusableRowError("text_lost", "an image")
        spelled = (self.spelled(part["width"], part["height"]) for part in parts)
        return first + "".join(image + after for image, after in zip(spelled, others, strict=True))

    def removed_from(self, text: str) -> str:
        opening, token, closing = map(re.escape, (self.opening, self.token, self.closing))
        return re.sub(f"{opening}(?:{token}|{opening}|<row_\\d+_col_\\d+>|<global-img>|\n)*{closing}", "", text)

    def write_size(self, folder: Path) -> None:
        """Has the processor's files in `folder` scale images as training did."""
        for path in folder.glob(PROCESSOR_FILES) if self.size else []:
            settings = json.loads(path.read_bytes())
            own = settings if path.name == "preprocessor_config.json" else settings.get("image_processor", {})
            own |= self._changes
            path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    def _spelled(self, width: int, height: int) -> str:
        """What the model's processor puts in the place of the placeholder."""
        raise NotImplementedError

    def _limited(self, own: Any, size: int) -> dict[str, Any]:
        """The changes to the processor's `own` settings that keep an image within `size`."""
        return {}

    @cached_property
    def _changes(self) -> dict[str, Any]:
        return self._limited(self._load(), self.size) if self.size else {}

    @cached_property
    def _processor(self) -> Any:
        return self._load(**self._changes)

    def _load(self, **changes: Any) -> Any:
        from transformers import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(
                self._folder, backend="pil", trust_remote_code=False, local_files_only=True, **changes
            )
        except Exception as error:  # The loaders raise anything from KeyError to a bare Exception.
            fix = "Save its processor into the same folder as the weights."
            raise unusable_model(f"its image processor does not load ({type(error).__name__}). {fix}") from error


class _Tiles(ImageFormat):
    """SmolVLM and Idefics3 scale an image up or down to one size, and read it tile by tile and then whole."""

    placeholder = token = "<image>"
    opening = closing = "<fake_token_around_image>"

    def _spelled(self, width: int, height: int) -> str:
        tower = self._config["vision_config"]
        side = tower.get("image_size", 224) // tower.get("patch_size", 32) // self._config.get("scale_factor", 2)
        rows, columns = self._tiles(width, height)
        features = self.token * side**2
        tiles = "".join(
            "".join(f"{self.opening}<row_{row + 1}_col_{column + 1}>{features}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return (tiles and tiles + "\n") + f"{self.opening}<global-img>{features}{self.closing}"

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns. The processor's `get_number_of_image_patches` rounds otherwise than it cuts."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        own, tile = self._processor, self._processor.max_image_size["longest_edge"]
        if own.do_resize:
            height, width = get_resize_output_image_size(np.empty((0, height, width)), own.size["longest_edge"])
        longer = math.ceil(max(width, height) / tile)
        if longer == 1 or not own.do_image_splitting:
            return 0, 0
        if width >= height:
            return math.ceil(int(longer * tile / (width / height)) / tile), longer
        return longer, math.ceil(int(longer * tile * (width / height)) / tile)

    def _limited(self, own: Any, size: int) -> dict[str, Any]:
        tile = own.max_image_size["longest_edge"]
        return {"size": {"longest_edge": min(own.size["longest_edge"], math.ceil(size / tile) * tile)}}


class _Grid(ImageFormat):
    """Qwen's models read an image at about its own size."""

    placeholder = token = "<|image_pad|>"
    opening, closing = "<|vision_start|>", "<|vision_end|>"

    def grid(self, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        own = self._processor
        side = own.patch_size * own.merge_size
        try:
            height, width = smart_resize(height, width, side, own.size["shortest_edge"], own.size["longest_edge"])
        except ValueError:
            raise UnusableRowError("image_shape", f"{width:,} × {height:,} pixels") from None
        return height // side, width // side

    def _spelled(self, width: int, height: int) -> str:
        rows, columns = self.grid(width, height)
        return self.token * (rows * columns)

    def _limited(self, own: Any, size: int) -> dict[str, Any]:
        least, most = (min(own.size[name], size**2) for name in ("shortest_edge", "longest_edge"))
        # Older files have the second pair, which wins.
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


class _Square(ImageFormat):
    """Gemma 3 reads every image at one size."""

    placeholder = opening = "<start_of_image>"
    token, closing = "<image_soft_token>", "<end_of_image>"
    attends_within = True

    def _spelled(self, width: int, height: int) -> str:
        return f"\n\n{self.opening}{self.token * self._config.get('mm_tokens_per_image', 256)}{self.closing}\n\n"


IMAGE_FORMATS: dict[str, type[ImageFormat]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _Tiles),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _Grid),
    "gemma3": _Square,
}
"""By model type. Tests hold each to the stock model's forward pass."""
