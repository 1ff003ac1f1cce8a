"""Files to and from storage, through signed URLs: in parallel parts, each of which is tried until it arrives."""

import hashlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx

from tuneyard.client.connection import http_client
from tuneyard.client.retry import with_retries
from tuneyard.client.worker import AttemptClient
from tuneyard.common.errors import TuneyardError, UnavailableError, UploadGoneError
from tuneyard.common.guarded_http import guarded_client
from tuneyard.common.sizes import size_text
from tuneyard.common.threads import in_parallel
from tuneyard.common.tls import certificate_problem
from tuneyard.spec.manifest import StoredFile, content_md5, file_sha256
from tuneyard.spec.worker import PartRequest, SignedDownload, SignedUrl, UploadEnd, UploadStart, UploadStarted

Result = TypeVar("Result")

PARALLEL_FILES = 2
PARALLEL_PARTS = 4
DOWNLOAD_PART_BYTES = 16 * 2**20
# Uploads retry for much longer: they protect hours of training and hold no GPU, while a download holds one.
UPLOAD_RETRY_SECONDS = 6 * 3600
DOWNLOAD_RETRY_SECONDS = 600
_UPLOAD_RESTARTS = 3
_NOT_FOUND_RETRY_SECONDS = (1, 3, 10)


class DamagedFileError(TuneyardError):
    """The store does not have what it should. Asking again for the same thing will not help."""

    code = "stored_file_damaged"


class _Response(NamedTuple):
    status_code: int
    headers: httpx.Headers
    content: bytes


def _request(store: httpx.Client, method: str, url: str, most_bytes: int, **options: Any) -> _Response:
    """Reads at most `most_bytes`, since a team's own store could send an endless body."""
    with store.stream(method, url, **options) as response:
        chunks, size = [], 0
        for chunk in response.iter_raw():
            chunks.append(chunk[: most_bytes - size])
            if (size := size + len(chunk)) > most_bytes:
                break
        return _Response(response.status_code, response.headers, b"".join(chunks))


class Transfers:
    def __init__(self, server: AttemptClient, warn: Callable[[str], None]) -> None:
        self._server = server
        self._warn = warn
        # Not the server's client, which would send the attempt's token to the store.
        self._store = http_client()
        self.upload_progress_at = -math.inf
        """On the monotonic clock."""

    def upload_folder(self, folder: Path, remote_folder: str) -> list[StoredFile]:
        def upload(path: Path) -> StoredFile:
            name = path.relative_to(folder).as_posix()
            start = UploadStart(path=f"{remote_folder}/{name}", size=path.stat().st_size)
            sha256 = hashing.submit(file_sha256, path)
            for _ in range(_UPLOAD_RESTARTS):
                try:
                    self._upload(path, start)
                    return StoredFile(name=name, size=start.size, sha256=sha256.result())
                except (DamagedFileError, UploadGoneError):
                    self._warn(f"The store has forgotten the upload of {name}. Starting it again.")
            raise UnavailableError(f"The store keeps losing the upload of {name}. Check its bucket and its disk.")

        # A link could name any file of the machine.
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
        with ThreadPoolExecutor(PARALLEL_FILES) as hashing:
            return list(in_parallel(upload, paths, PARALLEL_FILES))

    def _upload(self, path: Path, start: UploadStart) -> None:
        started = self.retry_upload(lambda: self._server.start_upload(start))
        numbers = range(1, max(1, math.ceil(start.size / started.part_size)) + 1)
        etags = list(in_parallel(partial(self._upload_part, path, start, started), numbers, PARALLEL_PARTS))
        end = UploadEnd(path=start.path, size=start.size, upload_id=started.upload_id, etags=etags)
        self.retry_upload(lambda: self._server.finish_upload(end))

    def _upload_part(self, path: Path, start: UploadStart, started: UploadStarted, number: int) -> str:
        with path.open("rb") as file:
            file.seek((number - 1) * started.part_size)
            data = file.read(started.part_size)
        md5 = content_md5(data)
        part = PartRequest(path=start.path, upload_id=started.upload_id, number=number, md5=md5)

        def send() -> str:
            signed = self._server.sign_part(part)
            return self._request_store("PUT", signed, 0, content=data, headers={"Content-MD5": md5}).headers["ETag"]

        return self.retry_upload(send)

    def retry_upload(self, call: Callable[[], Result]) -> Result:
        result = with_retries(call, UPLOAD_RETRY_SECONDS, self._warn)
        self.upload_progress_at = time.monotonic()
        return result

    def download(
        self, files: list[SignedDownload], folder: Path, find_locally: Callable[[StoredFile, Path], bool] | None = None
    ) -> int:
        """Returns how many had to be downloaded. `find_locally` may put a file in its place, and says if it did."""

        def get(file: SignedDownload) -> bool:
            if find_locally and find_locally(file, folder / file.name):
                return False
            self._download(file, folder / file.name)
            return True

        return sum(in_parallel(get, files, PARALLEL_FILES))

    def _download(self, file: SignedDownload, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Not emptied, since it may be a link to a kept checkpoint's file.
        target.unlink(missing_ok=True)
        target.touch()

        def fetch(offset: int) -> int:
            length = min(DOWNLOAD_PART_BYTES, file.size - offset)
            headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
            data = with_retries(
                lambda: (
                    self._request_store("GET", self._server.sign_download(file.ticket), length, headers=headers).content
                ),
                DOWNLOAD_RETRY_SECONDS,
                self._warn,
            )
            with target.open("r+b") as output:
                output.seek(offset)
                output.write(data)
            return length

        digest = hashlib.sha256()
        with target.open("rb", buffering=0) as written:
            for length in in_parallel(fetch, range(0, file.size, DOWNLOAD_PART_BYTES), PARALLEL_PARTS):
                digest.update(written.read(length))
        if digest.hexdigest() != file.sha256:
            raise DamagedFileError(f"{file.name} in the storage does not match its SHA-256.")

    def _request_store(self, method: str, signed: SignedUrl, most_bytes: int, **options: Any) -> _Response:
        """Messages name only the host, since a signed URL is a credential."""
        host = httpx.URL(signed.url).netloc.decode()
        store = guarded_client(signed.policy) if signed.policy else self._store
        ask = partial(_request, store, method, signed.url, most_bytes, **options)
        try:
            response = ask()
            # A store or a proxy that is just starting can answer 404 for a file that it has.
            for pause in _NOT_FOUND_RETRY_SECONDS:
                if response.status_code == 404:
                    time.sleep(pause)
                    response = ask()
        except httpx.RequestError as error:
            fix = certificate_problem(error) or "Check that workers can reach the storage's worker endpoint."
            raise UnavailableError(f"The store at {host} did not answer ({type(error).__name__}). {fix}") from None
        if response.status_code in (404, 416):
            raise DamagedFileError(f"The store at {host} no longer has the whole file.")
        if response.status_code == 413:
            raise TuneyardError(
                f"The store at {host}, or a proxy in front of it, refuses a part of "
                f"{size_text(len(options.get('content', b'')))} as too large (HTTP 413). Raise its limit on a request.",
                code="part_too_large",
            )
        if not httpx.codes.is_success(response.status_code) or (method == "PUT" and "ETag" not in response.headers):
            raise UnavailableError(f"The store at {host} answered HTTP {response.status_code}.")
        return response
