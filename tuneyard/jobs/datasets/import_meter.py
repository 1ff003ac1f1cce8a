"""Holds an import to the size limit, the team's quota and a least speed, whatever size its source claims."""

import time
from collections.abc import Iterable, Iterator

from tuneyard.common.errors import UserError
from tuneyard.common.sizes import size_text
from tuneyard.jobs.datasets.create import check_size
from tuneyard.jobs.models import Storage
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.validation_queue.claims import Progress

# An import holds one of the server's few task processes.
GRACE_SECONDS = 300.0
LEAST_BYTES_A_SECOND = 100 * 2**10
_CHECK_EVERY_BYTES = 64 * 2**20
# So that a folder of many small files is not taken for slow.
_SECONDS_A_FILE = 0.25


class Meter:
    def __init__(self, storage: Storage, progress: Progress) -> None:
        self._storage, self._progress = storage, progress
        self._deadline = time.monotonic() + GRACE_SECONDS
        self._expected = self._checked = self._received = 0

    def expect(self, size: int) -> None:
        self._expected = size
        self.require_room(size)
        self._tick()

    def require_room(self, size: int) -> None:
        check_size(size, "url")
        limits.require_storage_space(self._storage, size)
        self._checked = size

    def counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """For one file."""
        self._deadline += _SECONDS_A_FILE
        for chunk in chunks:
            self._received += len(chunk)
            self._deadline += len(chunk) / LEAST_BYTES_A_SECOND
            if self._received > self._checked + _CHECK_EVERY_BYTES:
                self.require_room(self._received)
            self._tick()
            yield chunk

    def _tick(self) -> None:
        self._progress(min(1, self._received / self._expected) if self._expected else 0)
        if time.monotonic() > self._deadline:
            least = size_text(LEAST_BYTES_A_SECOND)
            raise UserError(f"The data came at under {least} a second. Try again later, or upload it.", code="too_slow")
