"""Downloading stored files. Each is checked against its hash, and a broken transfer resumes where it stopped."""

import uuid
from collections.abc import Callable
from pathlib import Path

import httpx

from tuneyard.client.connection import Connection, error_of, http_client
from tuneyard.client.progress import ShowProgress
from tuneyard.client.retry import with_retries
from tuneyard.common.errors import TuneyardError, UnavailableError, UserError
from tuneyard.common.sizes import size_text
from tuneyard.spec.api import Artifact
from tuneyard.spec.manifest import file_sha256

_RETRY_SECONDS = 120


def download(
    list_files: Callable[[], list[Artifact]], folder: Path, show: ShowProgress, warn: Callable[[str], None]
) -> None:
    """`list_files` is called again for fresh URLs after a failure. A file that is already right is left alone."""
    files = list_files()
    total, done = sum(file.size for file in files), 0

    def on_progress(size: int) -> None:
        show((done + size) / (total or 1), f"Downloading: {size_text(done + size)} of {size_text(total)}")

    try:
        # Not the server's client, which would send the API key to the store.
        with http_client() as store:
            for file in files:
                target = folder / file.name
                if not (target.is_file() and target.stat().st_size == file.size and file_sha256(target) == file.sha256):
                    _Download(store, file, target, list_files, on_progress).run(warn)
                on_progress(file.size)
                done += file.size
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Make room, or choose another folder.") from None


def download_from_server(
    server: Connection, path: str, target: Path, sha256: str | None, show: ShowProgress, warn: Callable[[str], None]
) -> None:
    """For a file that the server hands out itself. It sends no parts, so a broken transfer starts again."""
    if target.is_dir():
        raise UserError(f"{target} is a folder. Name a file, such as {target / 'rows.jsonl'}.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")

    def fetch() -> None:
        try:
            with server.http.stream("GET", path) as response:
                if not response.is_success:
                    response.read()
                    raise error_of(response)
                total = int(response.headers.get("Content-Length", 0))
                with partial.open("wb") as output:
                    for chunk in response.iter_bytes():
                        output.write(chunk)
                        show(output.tell() / total if total else None, f"Downloading: {size_text(output.tell())}")
        except httpx.RequestError as error:
            raise UnavailableError(f"The server at {server.url} stopped sending ({type(error).__name__}).") from error

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with_retries(fetch, _RETRY_SECONDS, warn)
            _put_in_place(partial, target, sha256)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {target}: {error.strerror}. Make room, or choose another place.") from None


def _put_in_place(partial: Path, target: Path, sha256: str | None) -> None:
    if sha256 is not None and file_sha256(partial) != sha256:
        partial.unlink()
        raise TuneyardError(f"{target.name} does not match its SHA-256. Try again, then tell the operator.")
    partial.replace(target)


class _Download:
    def __init__(
        self,
        store: httpx.Client,
        file: Artifact,
        target: Path,
        list_files: Callable[[], list[Artifact]],
        on_progress: Callable[[int], None],
    ) -> None:
        self._store, self._file, self._target, self._list_files, self._on_progress = (
            store,
            file,
            target,
            list_files,
            on_progress,
        )
        self._url: str | None = file.url
        # Named by the content, so that it is never continued with another file's bytes.
        self._partial = target.with_name(f".{file.sha256[:16]}.partial")

    def run(self, warn: Callable[[str], None]) -> None:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        while self._partial.stat().st_size < self._file.size:
            with_retries(self._fetch_more, _RETRY_SECONDS, warn)
        _put_in_place(self._partial, self._target, self._file.sha256)

    def _fetch_more(self) -> None:
        """Raises only if no bytes arrived, so that a transfer that makes progress never runs out of retries."""
        url, self._url = self._url or self._fresh_url(), None
        start = size = self._partial.stat().st_size
        try:
            with self._store.stream("GET", url, headers={"Range": f"bytes={start}-"}) as response:
                why = f"it answered HTTP {response.status_code}"
                if response.is_success:
                    size = start if response.status_code == 206 else 0
                    with self._partial.open("ab" if size else "wb") as output:
                        for chunk in response.iter_bytes():
                            size += output.write(chunk)
                            self._on_progress(size)
        except httpx.RequestError as error:
            why = type(error).__name__
        if size <= start:
            # Only the host, since a signed URL is a credential.
            raise UnavailableError(f"Could not get {self._file.name} from the store at {httpx.URL(url).host}: {why}.")

    def _fresh_url(self) -> str:
        if url := next((file.url for file in self._list_files() if file.sha256 == self._file.sha256), None):
            return url
        raise UserError(f"{self._file.name} was deleted from the storage while it was being downloaded.")
