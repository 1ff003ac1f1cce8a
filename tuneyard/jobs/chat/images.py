"""The images of one request: checked, and set aside under their hashes."""

import base64
from typing import Any

from tuneyard.common.errors import FieldError
from tuneyard.data.images import embedded
from tuneyard.data.images.decoding import MAX_IMAGE_PIXELS, ImageError
from tuneyard.data.images.store import ImageWriter
from tuneyard.data.shapes.image_marks import MOST_IMAGES

# A few bytes can hold millions of pixels, and each has to be decoded.
_MOST_PIXELS = 5 * MAX_IMAGE_PIXELS


class RequestImages:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        """In base64."""
        self._checker = ImageWriter(None)
        self._count = self._pixels = 0

    def from_url(self, url: str, field: str) -> dict[str, Any]:
        """Returns the image's part of a canonical message."""
        if url[:5].lower() != "data:":
            raise FieldError(field, "No address is fetched. Send the image as data:image/png;base64,…")
        try:
            data = embedded.bytes_of(url)
        except ValueError:
            raise FieldError(field, "The image is not valid base64. Encode it again.") from None
        return self.add(data, field)

    def add(self, data: bytes, field: str, name: str = "The image") -> dict[str, Any]:
        self._count += 1
        try:
            part = self._checker.part(self._checker.add(data))
        except ImageError as error:
            raise FieldError(field, f"{name} {error.fault}") from None
        if part["image"] not in self.files:
            self._pixels += part["width"] * part["height"]
            self.files[part["image"]] = base64.b64encode(data).decode()
        if self._count > MOST_IMAGES or self._pixels > _MOST_PIXELS:
            limit = f"{MOST_IMAGES} images, with {_MOST_PIXELS // 10**6} million pixels in all"
            raise FieldError(field, f"A request may have {limit}. Send fewer, or scale them down.")
        return part
