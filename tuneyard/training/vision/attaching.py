"""Giving a loaded model the images of its work."""

from collections.abc import Iterable
from typing import Any

from tuneyard.common.errors import UserError
from tuneyard.data.images.store import ImageStore
from tuneyard.data.rendering.findings import NO_VISION
from tuneyard.data.rendering.image_formats import ImageFormat
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.runtime.hardware import Hardware
from tuneyard.training.vision.feature_cache import FeatureCache
from tuneyard.training.vision.inputs import ImageVision, vision_of
from tuneyard.training.vision.pictures import Pictures
from tuneyard.training.vision.tower import Tower


def _add_vision(model: Any, hardware: Hardware, tower: Tower) -> None:
    getattr(model, "get_base_model", lambda: model)().vision = ImageVision(model, hardware, tower)


def show_files(
    model: Any,
    hardware: Hardware,
    folder: WorkFolder,
    files: list[str],
    formats: Iterable[ImageFormat | None],
    *,
    is_frozen: bool,
) -> None:
    """`is_frozen` promises that the tower gives the same features for as long as the work folder lasts."""
    pictures, store = Pictures(), ImageStore(*(folder.root / name for name in files))
    for format in formats:
        if format is None:
            raise UserError(f"The rows have images, and {NO_VISION}", code="model_unusable")
        pictures.add_all(store, format)
    cache = FeatureCache(folder.root / "features") if is_frozen else None
    _add_vision(model, hardware, Tower(model, hardware, pictures, cache))


def show_requests(model: Any, hardware: Hardware) -> None:
    """For samples that bring their own images. Nothing is kept, since the next one's adapter may change the tower."""
    _add_vision(model, hardware, Tower(model, hardware, Pictures()))


def share_vision(model: Any, reference: Any, hardware: Hardware) -> None:
    """The reference reads through the model's own tower, unless that is trained."""
    if tower := vision_of(model).tower:
        _add_vision(reference, hardware, Tower(reference, hardware, tower.pictures) if tower.cache is None else tower)
