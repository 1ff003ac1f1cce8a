"""An image file's bytes as the picture that a person sees: upright, and on white where it is transparent."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tuneyard.common.errors import UserError
from tuneyard.common.sizes import size_text

MAX_IMAGE_BYTES = 32 * 2**20
# A phone's 50 megapixels. Decoded, they take 200 MB.
MAX_IMAGE_PIXELS = 52_000_000
# These decoders hold four copies of the picture.
_MAX_PIXELS_OF = {"WEBP": MAX_IMAGE_PIXELS // 4, "AVIF": MAX_IMAGE_PIXELS // 4}
THUMBNAIL_PIXELS = 320

# Pillow knows many more, and some of those start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_KINDS = {
    b"ftyphei": "a HEIC photo",
    b"ftypmif1": "a HEIC photo",
    b"%PDF": "a PDF",
    b"<svg": "an SVG drawing",
    b"<html": "a web page",
    b"git-lfs": "a Git LFS pointer",
}

# A page asks for many thumbnails at once, and each may take hundreds of megabytes for a moment.
_AT_ONCE = threading.BoundedSemaphore(4)

# Pillow warns of odd metadata, and of sizes that are refused here anyway.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageError(UserError):
    """`fault` completes a sentence that names the image, and gives the fix."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"The image {fault}")
        self.fault = fault


def check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"is larger than {size_text(MAX_IMAGE_BYTES)}. Scale it down, or save it as a JPEG.")


def measure(data: bytes) -> tuple[int, int]:
    """The upright width and height. All of the file is decoded, so an image that passes here can be trained on."""
    with _AT_ONCE, _opened(data) as image:
        size = image.size
        # A JPEG shows its damage at an eighth of its size too, and sooner.
        reduced = image.draft(None, (1, 1))
        image.load()
        width, height = size if reduced else image.size
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(data: bytes, within: int | None = None) -> Image.Image:
    """The first frame in RGB. With `within`, it is scaled down until neither side is longer."""
    with _opened(data) as image:
        if within:
            image.draft(None, (within, within))
        image.load()
        turn = _UPRIGHT.get(_orientation(image))
        picture = _as_rgb(image)
    if within:
        picture.thumbnail((within, within))
    picture.info.clear()
    return picture if turn is None else picture.transpose(turn)


def thumbnail(data: bytes, within: int = THUMBNAIL_PIXELS) -> bytes:
    """A JPEG of what the model sees, with none of the file's metadata."""
    with _AT_ONCE:
        decode(data, within).save(file := BytesIO(), "JPEG", quality=88, subsampling=0)
    return file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    check_bytes(len(data))
    if not data:
        raise ImageError("is an empty file. Replace it.")
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > (most := _MAX_PIXELS_OF.get(image.format or "", MAX_IMAGE_PIXELS)):
            size = f"{image.width:,} × {image.height:,} pixels"
            raise ImageError(f"has {size}, and a {image.format} may have {most // 10**6} million. Scale it down.")
        yield image
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"has more than {MAX_IMAGE_PIXELS // 10**6} million pixels. Scale it down.") from None
    except UnidentifiedImageError:
        if kind := next((kind for mark, kind in _OTHER_KINDS.items() if mark in data[:300]), None):
            raise ImageError(f"is {kind}, which is not read. Replace it with a JPEG or a PNG.") from None
        raise ImageError("is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file. Save it as one of them.") from None
    except Exception:
        # Each of Pillow's decoders has errors of its own.
        raise ImageError("is damaged or cut short. Replace it.") from None


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        # Viewers, too, show a picture whose metadata is damaged.
        return 1
    return value if type(value) is int and value in _UPRIGHT else 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16-bit and floating-point grey to white or black.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I;16") else max(float(values.max()), 1.0)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(image, mask=image)
    return picture
