"""What a frozen tower has made of each image, as files that all ranks of a machine share."""

import shutil
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, save

from tuneyard.data.memory import GIB
from tuneyard.training.runtime.process import rank_count, rank_index

_MOST_ON_DISK = 64 * GIB
_SHARE_OF_FREE_DISK = 0.25
_MOST_IN_MEMORY = GIB // 4


class FeatureCache:
    """A full one keeps what it has: every epoch reads all images, so dropping the oldest would keep none."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._room = min(_MOST_ON_DISK, _SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free) / rank_count()
        self._recent: OrderedDict[int, bytes] = OrderedDict()
        """Those that the disk has no room for, since a step reads an image several times."""
        self._recent_bytes = 0

    def __contains__(self, id: int) -> bool:
        return id in self._recent or (self._folder / str(id)).exists()

    def get(self, id: int) -> torch.Tensor | None:
        if id not in self:
            return None
        return load(self._recent.get(id) or (self._folder / str(id)).read_bytes())["features"]

    def put(self, id: int, features: torch.Tensor) -> None:
        data = save({"features": features.cpu().contiguous()})
        self._room -= len(data)
        if self._room >= 0 and self._write(id, data):
            return
        self._recent[id] = data
        self._recent_bytes += len(data)
        while self._recent_bytes > _MOST_IN_MEMORY:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])

    def _write(self, id: int, data: bytes) -> bool:
        partial = self._folder / f".{rank_index()}"
        with suppress(OSError):
            partial.write_bytes(data)
            partial.replace(self._folder / str(id))
            return True
        partial.unlink(missing_ok=True)
        self._room = 0
        return False
