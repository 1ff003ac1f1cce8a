"""The size that a job's images are read at, and the preflight checks of a job that has some."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tuneyard.data.rendering.chat_template import image_parts
from tuneyard.data.rendering.findings import NO_VISION
from tuneyard.data.rendering.render import Renderer
from tuneyard.data.tokens import TokenFile
from tuneyard.spec.combinations import supported_strategies, why_unsupported
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import PreflightProblem
from tuneyard.spec.rewards import judges_in

_STEP, _LARGEST = 512, 2048


def image_size_for(samples: Iterable[Path], without_images: int | None = _LARGEST) -> int | None:
    """From files of canonical rows. It loses no detail, and SmolVLM does not blow a small image up to 17 tiles."""
    rows = (json.loads(line) for sample in samples for line in _lines(sample))
    parts = (part for row in rows for part in image_parts(row.get("messages") or row.get("prompt") or []))
    longest = max((max(part["width"], part["height"]) for part in parts), default=0)
    return min(_LARGEST, math.ceil(longest / _STEP) * _STEP) or without_images


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (line for line in file if b'"image"' in line)


def check_images(
    spec: JobSpec, model_folder: Path, files: list[TokenFile], gpus: int, cpu: bool
) -> Iterator[PreflightProblem]:
    def error(message: str) -> PreflightProblem:
        return PreflightProblem(level="error", message=message)

    if not spec.training.image_size:
        # An adapter that is trained on keeps the layers that it has.
        if spec.tuning.train_vision and not (spec.start_from and spec.tuning.is_adapter):
            yield error("No row has an image, so the vision tower would learn nothing. Turn tuning.train_vision off.")
        return
    if (images := Renderer.load(model_folder).images) is None:
        yield error(f"The rows have images, and {NO_VISION}")
        return
    # Submission has checked the settings before it knew of the images.
    if not supported_strategies(spec, gpus, cpu):
        yield error(why_unsupported(spec, gpus, cpu).message)
    if spec.environment:
        yield error("An environment's episodes cannot show images. Remove grpo.environment, or the rows' images.")
    if spec.training.pad_tokens and images.attends_within:
        yield error("This model's attention within an image needs packed rows. Leave training.pad_tokens out.")
    if judges_in(spec.scoring_rewards) and any(file.has_images for file in files):
        fix = "Give it the right answer in its rubric, as {{ row.answer }}."
        yield PreflightProblem(level="warning", message=f"A judge reads only text, and does not see the images. {fix}")
