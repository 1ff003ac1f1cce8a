"""A folder that a command puts weights in, and the record of which job they came from."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from tuneyard.common.errors import UserError
from tuneyard.common.schema import Message
from tuneyard.spec.manifest import RelativePath

_RECORD = "tuneyard-output.json"
_STAGING = ".incoming"
# A loader that found an old adapter beside a new model, or an old index beside a new file, would take the old one.
_WEIGHTS = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*_model*.bin",
    "*_model.bin.index.json",
    "adapter_config.json",
    "model-*.gguf",
)

_DESCRIPTIONS = ("chat_template.jinja", "generation_config.json", "special_tokens_map.json", "added_tokens.json")


class OutputRecord(Message):
    version: Literal[1] = 1
    job: str | None = None
    checkpoint: str | None = None
    request_sha256: str = ""
    data_sha256: str = ""
    """The hash of the method, the training files and how they are read."""
    steps_before: int = 0
    """The steps that the earlier jobs, which this one continues, took on the same data."""
    unconfirmed: tuple[str, str] | None = None
    """A request's hash and idempotency key, saved before submitting, so that a rerun starts no second job."""
    is_here: bool = False
    """Whether its weights have been downloaded."""
    files: list[RelativePath] = []
    """What the last download put here, which may have been an earlier job's."""


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file. Name a folder for the weights.")
        try:
            self.record: OutputRecord | None = OutputRecord.model_validate_json((path / _RECORD).read_bytes())
        except (OSError, ValidationError):
            self.record = None

    def _weights(self) -> list[Path]:
        return [file for pattern in _WEIGHTS for file in self.path.glob(pattern)]

    @property
    def has_weights(self) -> bool:
        return bool(self._weights() or list(self.path.glob("checkpoint-*/")))

    def require_no_weights(self, fix: str) -> None:
        if self.has_weights:
            raise UserError(f"{self.path} already holds weights. {fix}")

    def require_writable(self) -> None:
        """Checked before the job is submitted, so that days of training do not end in this error."""
        with self._explained():
            (self.path / _STAGING).mkdir(parents=True, exist_ok=True)
            if not any((self.path / _STAGING).iterdir()):
                (self.path / _STAGING).rmdir()

    def save_record(self, record: OutputRecord) -> None:
        record = record.model_copy(update={"files": record.files or (self.record.files if self.record else [])})
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _RECORD).write_text(record.model_dump_json(indent=2) + "\n")
        self.record = record

    def fill(self, make: Callable[[Path], object], record: OutputRecord) -> None:
        """`make` fills a folder that it is given. The old weights go only once the new ones are whole."""
        staging = self.path / _STAGING / (record.checkpoint or record.job or "export")
        make(staging)
        names = sorted(file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file())
        with self._explained():
            for file in [*self._weights(), *(self.path / name for name in (self.record.files if self.record else []))]:
                file.unlink(missing_ok=True)
            # What is left is the user's own, such as a README, or another program's, which a loader could mix in.
            for name in {*names, *_DESCRIPTIONS}:
                if (file := self.path / name).is_file():
                    file.replace(file.with_name(f"{file.name}.old"))
            shutil.copytree(staging, self.path, copy_function=shutil.move, dirs_exist_ok=True)
            shutil.rmtree(staging.parent)
        self.save_record(record.model_copy(update={"is_here": True, "files": names}))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
