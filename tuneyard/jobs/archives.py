"""A checkpoint as one zip file, streamed from storage."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

from tuneyard.jobs.models import Checkpoint
from tuneyard.jobs.stores import open_store
from tuneyard.jobs.stores.base import Store, read_chunks
from tuneyard.spec.manifest import Manifest


class _Pipe(io.RawIOBase):
    """Cannot seek, which makes `zipfile` write each size after its file."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def write(self, data: Any) -> int:
        self._pending.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        data, self._pending = b"".join(self._pending), []
        return data


def zip_chunks(checkpoint: Checkpoint, folder_name: str) -> Iterator[bytes]:
    """The iterator makes no database query, so it may run on any thread."""
    return _zip(open_store(checkpoint.work.storage.bucket), checkpoint.prefix, checkpoint.manifest, folder_name)


def _zip(store: Store, prefix: str, manifest: Manifest, folder_name: str) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for file in manifest.files:
            with archive.open(f"{folder_name}/{file.name}", "w", force_zip64=True) as member:
                for chunk in read_chunks(store, f"{prefix}/{file.name}", 0, file.size):
                    member.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
