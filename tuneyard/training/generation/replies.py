"""The replies of a generation so far, which are saved a chunk at a time."""

import time
from collections.abc import Iterable
from pathlib import Path

from tuneyard.data.generation import Generated
from tuneyard.spec.events import CheckpointSaved
from tuneyard.spec.generation import REPLIES
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.checkpoints.outputs import whole_folder
from tuneyard.training.runtime.eventlog import EventLog

# Each chunk costs an upload and a commit.
SECONDS_BETWEEN_CHUNKS = 10
# In long work they come less often, since the next attempt fetches each.
_SHARE_OF_THE_TIME, _MOST_SECONDS = 0.05, 300


class Replies:
    """A chunk is a checkpoint whose step is the count of all replies. It holds only those that are new."""

    def __init__(self, folder: WorkFolder, events: EventLog, saved: Iterable[str]) -> None:
        self._folder, self._events = folder, events
        self.by_key: dict[tuple[int, int], Generated] = {}
        """By the model's place and the prompt's index."""
        for name in saved:
            with (folder.root / name).open("rb") as file:
                self._note(map(Generated.model_validate_json, file))
        self._unsaved: list[Generated] = []
        self._due_at, self._started_at = 0.0, time.monotonic()

    def __len__(self) -> int:
        return len(self.by_key)

    def add(self, replies: list[Generated]) -> None:
        self._note(replies)
        self._unsaved += replies
        if time.monotonic() >= self._due_at:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            _write(self._folder.checkpoint(len(self)), self._unsaved)
            wait = min(_MOST_SECONDS, _SHARE_OF_THE_TIME * ((now := time.monotonic()) - self._started_at))
            self._unsaved, self._due_at = [], now + max(SECONDS_BETWEEN_CHUNKS, wait)
            self._events.emit(CheckpointSaved(step=len(self), keeps_epoch=True))

    def write_result(self, places: list[int]) -> None:
        _write(self._folder.result, [reply for key, reply in sorted(self.by_key.items()) if key[0] in places])

    def _note(self, replies: Iterable[Generated]) -> None:
        self.by_key |= {(reply.model, reply.prompt): reply for reply in replies}


def _write(target: Path, replies: list[Generated]) -> None:
    with whole_folder(target) as folder, (folder / REPLIES).open("w", encoding="utf-8") as file:
        file.writelines(f"{reply.model_dump_json(exclude_defaults=True)}\n" for reply in replies)
