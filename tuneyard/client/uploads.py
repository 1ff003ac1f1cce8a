"""Uploading a file as a dataset, unless the team already has it."""

from itertools import chain
from pathlib import Path
from typing import Any

from tuneyard.client.progress import ShowProgress
from tuneyard.client.session import Session
from tuneyard.common.errors import UserError
from tuneyard.common.sizes import size_text
from tuneyard.common.threads import in_parallel
from tuneyard.spec.api import Dataset, Upload
from tuneyard.spec.manifest import file_sha256
from tuneyard.spec.replies import read_reply

PARALLEL_PARTS = 3


def upload(
    server: Session, file: Path, name: str, storage_id: str, read: dict[str, Any], show: ShowProgress
) -> Dataset:
    """`read` has `options` and `skip_bad_rows`."""
    try:
        show(None, f"Reading {name}")
        known = [read_reply(Dataset, item) for item in server.listing("datasets", sha256=file_sha256(file))]
        # Skip datasets that were never read: they may have failed only because their store was down.
        known = [dataset for dataset in known if dataset.format or dataset.status == "validating"]
        # The oldest, so that a file keeps its id when somebody adds it again.
        for dataset in reversed(known):
            if dataset.storage == storage_id and dataset.expires_at is None and _has_read_settings(dataset, read):
                return dataset
        if known:
            return read_reply(
                Dataset, server.call("POST", f"datasets/{known[0].id}/copy", json=read | {"storage": storage_id})
            )
        return _send(server, file, name, storage_id, read, show)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None


def _has_read_settings(dataset: Dataset, read: dict[str, Any]) -> bool:
    return dataset.skip_bad_rows == read["skip_bad_rows"] and given_options(dataset.options) == given_options(
        read["options"]
    )


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    inner = {key: given_options(value) if isinstance(value, dict) else value for key, value in options.items()}
    return {key: value for key, value in inner.items() if value not in (None, {}, [])}


def _send(server: Session, file: Path, name: str, storage_id: str, read: dict[str, Any], show: ShowProgress) -> Dataset:
    size = file.stat().st_size
    started = read_reply(
        Upload, server.call("POST", "uploads", json={"name": name, "size": size, "storage": storage_id})
    )

    def send(number: int) -> int:
        with file.open("rb") as source:
            source.seek((number - 1) * started.part_size)
            server.call("PUT", f"uploads/{started.id}/parts/{number}", content=source.read(started.part_size))
            return source.tell()

    for sent in chain([0], in_parallel(send, range(1, started.part_count + 1), PARALLEL_PARTS)):
        show(sent / (size or 1), f"Uploading {name}: {size_text(sent)} of {size_text(size)}")
    return read_reply(Dataset, server.call("POST", f"uploads/{started.id}/complete", json=read))
