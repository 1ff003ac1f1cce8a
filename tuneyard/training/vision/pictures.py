"""The images that token ids stand for, and their pixels, which threads make ready before they are needed."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from tuneyard.data.images.store import ImageStore, decode
from tuneyard.data.rendering.image_formats import ImageFormat
from tuneyard.data.rendering.image_ids import image_id

# Under a gigabyte of pixels, in every family.
_TOKENS_AHEAD = 16_384
_THREADS = 4


@dataclass(frozen=True, eq=False)
class Picture:
    format: ImageFormat
    size: tuple[int, int]
    read: Callable[[], bytes]

    @property
    def tokens(self) -> int:
        return self.format.count(*self.size)

    def pixels(self) -> dict[str, Any]:
        return self.format.pixels(decode(self.read()))


class Pictures:
    """By their ids."""

    def __init__(self) -> None:
        self._stored: dict[int, tuple[ImageStore, str, ImageFormat]] = {}
        self._lent: WeakValueDictionary[int, Picture] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="pixels")
        self._lock = Lock()
        self._coming: list[dict[int, Future[dict[str, Any]]]] = []

    def __getitem__(self, id: int) -> Picture:
        if id not in self._stored:
            return self._lent[id]
        store, image, format = self._stored[id]
        return Picture(format, store.size(image), partial(store.read, image))

    def add_all(self, store: ImageStore, format: ImageFormat) -> None:
        self._stored |= {image_id(image, format.size): (store, image, format) for image in store}

    def lend(self, id: int, picture: Picture) -> Picture:
        """It is known for as long as the caller keeps the result."""
        return self._lent.setdefault(id, picture)

    def prepare(self, ids: Iterable[int]) -> None:
        """Starts on a step's images. Those of the step before are still kept, since it may be running."""
        with self._lock:
            before, coming, room = self._coming[-1:], {}, _TOKENS_AHEAD
            for id in ids:
                if (room := room - self[id].tokens) >= 0:
                    coming[id] = self._started(id) or self._threads.submit(self[id].pixels)
            self._coming = [*before, coming]

    def pixels(self, ids: list[int]) -> Iterable[dict[str, Any]]:
        """In order. While the caller works on one, the next few are being made."""
        waiting: list[Future[dict[str, Any]]] = []
        for id in ids:
            waiting.append(self._started(id) or self._threads.submit(self[id].pixels))
            if len(waiting) > _THREADS:
                yield waiting.pop(0).result()
        while waiting:
            yield waiting.pop(0).result()

    def _started(self, id: int) -> Future[dict[str, Any]] | None:
        return next((step[id] for step in self._coming if id in step), None)
