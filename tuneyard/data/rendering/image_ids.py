"""The id that all of an image's tokens have. It lies above every vocabulary, and follows from the image's hash.

So whatever compares tokens, as the prefix tree and the samplers do, tells images apart without knowing of them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIRST_IMAGE_ID = 2**62


def image_id(image: str, size: int | None) -> int:
    """At another `training.image_size`, the same file has other features."""
    return FIRST_IMAGE_ID | (int(image[:15], 16) ^ (size or 0))


def is_image(tokens: Any) -> NDArray[np.bool_]:
    return np.asarray(tokens, np.int64) >= FIRST_IMAGE_ID


def image_ids_in(tokens: Iterable[int]) -> list[int]:
    """One for each token that stands for a part of an image."""
    return [token for token in tokens if token >= FIRST_IMAGE_ID]
