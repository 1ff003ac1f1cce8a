"""What every kind of file gives to the validator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneyard.data.files import limits
from tuneyard.data.reading.problems import ProblemLog
from tuneyard.spec.dataset import ReadOptions

# The line it starts on, its value or a RowError, and roughly its bytes. A plain tuple, since there are millions.
Record = tuple[int, Any, int]

SAMPLE_BYTES = 2**20
# A sample holds this many records even where they are large.
SAMPLE_RECORDS = 6


@dataclass(frozen=True)
class InputFile:
    path: Path
    options: ReadOptions
    log: ProblemLog
    progress: Callable[[float], None]
    """May raise to cancel, so never call it inside a `try` that catches a library's errors."""
    size_in_archive: int | None = None
    """Set while one file of the archive at `path` is read."""
    share: float = 1
    """That file's share of the archive, and so of what the archive may expand to."""

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.size_in_archive is None else self.size_in_archive

    @property
    def most_bytes(self) -> int:
        return int(limits.max_expanded_bytes(self.path.stat().st_size) * self.share)


class Container(ABC):
    name: str
    columns: tuple[str, ...] = ()
    """Known before the first record where the file has a header or a schema."""
    lost_rows = False
    """Set when a damaged stretch was skipped that may have held more than one row."""

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Raises FileError where the rest of the file cannot be read."""

    @abstractmethod
    def write_sample(self, target: Path) -> None:
        """Write a file of the same kind that holds the first records."""

    def finish(self, rows: int) -> None:  # noqa: B027
        """Says what is known only once every row has been read. `rows` counts the usable ones."""

    def reread(self) -> Any:
        """The latest record again, with its numbers as they were written."""
        raise AssertionError(f"The numbers of a {self.name} file are always exact")


def sample_is_full(records: int, size: int) -> bool:
    return records >= SAMPLE_RECORDS and size > SAMPLE_BYTES
