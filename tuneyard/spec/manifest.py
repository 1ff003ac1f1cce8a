"""The list of files that makes a checkpoint or a result exist."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tuneyard.common.schema import Message

OPTIMIZER_SLICES = "optimizer"
"""The folder of a checkpoint in which `torch.distributed.checkpoint` keeps FSDP's optimizer."""
_RANKS_FILE = re.compile(rf"{OPTIMIZER_SLICES}/__(\d+)_0\.distcp")


def _stays_inside(path: str) -> str:
    if any(part in ("", ".", "..") for part in path.split("/")):
        raise ValueError("A path must be relative, and stay inside its folder")
    return path


RelativePath = Annotated[str, Field(max_length=500, pattern=r"^[\w.+=@/-]+$"), AfterValidator(_stays_inside)]


class StoredFile(Message):
    name: RelativePath
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Manifest(Message):
    version: Literal[1] = 1
    kind: Literal["checkpoint", "result"]
    step: int = Field(ge=0)
    files: list[StoredFile]
    """A machine's part of a checkpoint may have none."""
    best_step: int | None = Field(None, ge=0)
    """As `CheckpointSaved.best_step`."""

    @property
    def without_optimizer(self) -> list[StoredFile]:
        """The weights and what describes them. The optimizer's state is twice their size, and only resumes a job."""
        return [file for file in self.files if not file.name.startswith("optimizer")]

    def needed_by(self, own_ranks: range, ranks: int) -> list[StoredFile]:
        """To resume on one machine. With as many ranks as wrote it, each reads only its own slices of the optimizer."""
        writers = {file.name: int(found[1]) for file in self.files if (found := _RANKS_FILE.fullmatch(file.name))}
        others = {name for name, rank in writers.items() if rank not in own_ranks and len(writers) == ranks}
        return [file for file in self.files if file.name not in others]


def manifest_folder(kind: str, step: int) -> str:
    """Where a manifest's files lie, under their attempt's own prefix."""
    return "result" if kind == "result" else f"checkpoint-{step}"


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
