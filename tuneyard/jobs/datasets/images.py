"""One image of a reading, fetched from storage without the gigabytes around it."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tuneyard.common.errors import NotFoundError
from tuneyard.data.images.store import IMAGES_FILE, extents
from tuneyard.jobs.models import Reading
from tuneyard.jobs.storage.stores import open_store

# Where the entries of each first byte of a hash start, and then the entries in the order of their hashes.
INDEX = "images.index"

_ENTRY = np.dtype([("hash", "S64"), ("start", "<u8"), ("length", "<u8")])
_BOUNDS = 257


def write_index(folder: Path) -> None:
    entries = np.sort(np.fromiter(extents(folder / IMAGES_FILE), _ENTRY))
    bounds = np.searchsorted(entries["hash"], [b"%02x" % byte for byte in range(256)] + [b"z"])
    (folder / INDEX).write_bytes(bounds.astype("<u8").tobytes() + entries.tobytes())


def read_image(readings: Iterable[Reading], image: str) -> bytes:
    """The file as it came, from the first of the readings that has it."""
    for reading in readings if re.fullmatch(r"[0-9a-f]{64}", image) else ():
        if not reading.report.images:
            continue
        store, index = open_store(reading.dataset.storage.bucket), reading.key(INDEX)
        first, end = np.frombuffer(store.read(index, 8 * int(image[:2], 16), 16), "<u8").tolist()
        if first < end:
            stretch = store.read(index, 8 * _BOUNDS + first * _ENTRY.itemsize, (end - first) * _ENTRY.itemsize)
            entries = np.frombuffer(stretch, _ENTRY)
            for _, start, length in entries[entries["hash"] == image.encode()].tolist():
                return store.read(reading.key(IMAGES_FILE), start, length)
    raise NotFoundError("There is no such image. Its dataset may have been deleted.")
