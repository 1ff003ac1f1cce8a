"""The file that holds a reading's images, each once and as it came, under the SHA-256 of its bytes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from PIL import Image

from tuneyard.data.images.decoding import decode, measure, thumbnail
from tuneyard.data.images.embedded import as_text

__all__ = ["IMAGES_FILE", "ImageStore", "ImageWriter", "decode", "extents", "hash_of", "images_of", "thumbnails"]

IMAGES_FILE = "images.arrow"

_SCHEMA = pa.schema(
    [("hash", pa.binary(32)), ("width", pa.int32()), ("height", pa.int32()), ("data", pa.large_binary())],
    metadata={"version": "1"},
)
_BATCH_BYTES = 8 * 2**20
_MESSAGE_KEYS = ("messages", "prompt", "completion", "chosen", "rejected")


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def images_of(value: Mapping[str, Any] | Sequence[Any]) -> list[str]:
    """The hashes in a canonical row or in a list of messages, in order and with repeats."""
    if isinstance(value, Mapping):
        value = [message for key in _MESSAGE_KEYS if type(value.get(key)) is list for message in value[key]]
    return [
        part["image"]
        for message in value
        if type(message) is dict and type(message.get("content")) is list and message.get("role") != "assistant"
        for part in message["content"]
        if type(part) is dict and part.get("type") == "image" and "image" in part
    ]


def thumbnails(path: Path, rows: list[dict[str, Any]]) -> dict[str, str]:
    """A `data:` URL for each image of the rows."""
    images = ImageStore(path)
    return {image: as_text(thumbnail(images.read(image))) for image in {one for row in rows for one in images_of(row)}}


def extents(path: Path) -> Iterator[tuple[str, int, int]]:
    """Each image's hash, where in the file its bytes start, and how many they are."""
    for number in range(pa.ipc.open_file(str(path)).num_record_batches):
        # Mapped anew for each batch, or the process would come to hold the whole file.
        whole = pa.memory_map(str(path)).read_buffer()
        batch = pa.ipc.open_file(whole).get_batch(number)
        _, offsets, data = batch["data"].buffers()
        bounds = pairwise(memoryview(offsets).cast("q"))
        for digest, (start, end) in zip(batch["hash"].to_pylist(), bounds, strict=False):
            yield digest.hex(), data.address - whole.address + start, end - start


class ImageWriter:
    """Leaves no file if it is given no image. With no path, it only checks them."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._seen: dict[bytes, tuple[int, int]] = {}
        self._batch: list[tuple[bytes, int, int, bytes]] = []
        self._batch_bytes = 0
        self._writer: pa.RecordBatchFileWriter | None = None

    def __enter__(self) -> Self:
        if self._path:
            self._path.unlink(missing_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, data: bytes) -> str:
        """Raises ImageError for a damaged or oversized image."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._seen:
            self._seen[digest] = measure(data)
            self._batch.append((digest, *self._seen[digest], data))
            self._batch_bytes += len(data)
            if self._batch_bytes > _BATCH_BYTES:
                self._flush()
        return digest.hex()

    def part(self, image: str) -> dict[str, Any]:
        """What stands for an added image in a message. With its size, counting tokens needs no file of images."""
        width, height = self._seen[bytes.fromhex(image)]
        return {"type": "image", "image": image, "width": width, "height": height}

    def _flush(self) -> None:
        if self._batch and self._path:
            self._writer = self._writer or pa.ipc.new_file(str(self._path), _SCHEMA)
            self._writer.write_batch(pa.record_batch(list(map(list, zip(*self._batch, strict=True))), schema=_SCHEMA))
        self._batch, self._batch_bytes = [], 0


class ImageStore:
    """Safe to read from several threads. An unknown hash raises KeyError."""

    def __init__(self, *paths: Path) -> None:
        self._places: dict[str, tuple[pa.RecordBatch, int]] = {}
        for path in paths:
            reader = pa.ipc.open_file(pa.memory_map(str(path)))
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                for index, digest in enumerate(batch["hash"].to_pylist()):
                    self._places[digest.hex()] = batch, index

    def __contains__(self, image: str) -> bool:
        return image in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def size(self, image: str) -> tuple[int, int]:
        """The upright width and height."""
        batch, index = self._places[image]
        return batch["width"][index].as_py(), batch["height"][index].as_py()

    def read(self, image: str) -> bytes:
        batch, index = self._places[image]
        return batch["data"][index].as_py()

    def open(self, image: str) -> Image.Image:
        return decode(self.read(image))
