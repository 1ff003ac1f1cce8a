"""Fetching an object from a team's own bucket, or a folder of them as a zip, with that team's own keys."""

import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from botocore.exceptions import ClientError

from tuneyard.common.errors import FieldError, UserError
from tuneyard.jobs.datasets.import_meter import Meter
from tuneyard.jobs.models import Storage
from tuneyard.jobs.storage.stores.base import StoreError
from tuneyard.jobs.storage.stores.s3 import S3Store
from tuneyard.platform.models import Team

MAX_OBJECTS = 200_000
_SMALL_BYTES = 2**20
_AT_ONCE, _BATCH = 8, 64
# Teams may have been given the same bucket and keys. Each storage's files are under a folder that is named by its id.
_STORED_BY_TUNEYARD = re.compile(r"(^|/)storage_[a-z2-9]{16}(/|$)")
# A store or its proxy may resolve these, and so reach a key other than the one that was checked.
_LEAVES_ITS_FOLDER = re.compile(r"(^|[/\\])\.\.?([/\\]|$)")


@dataclass(frozen=True)
class Source:
    storage: Storage
    key: str

    def download(self, target: Path, meter: Meter) -> None:
        store, url = S3Store(self.storage.bucket), f"{self.storage.bucket}/{self.key}"
        try:
            sizes = self._sizes(store, meter)
            if not sizes:
                raise UserError(f"{url} is no object, and no folder with files. Check the key, and its capitals.")
            if len(sizes) == 1:
                with target.open("wb") as file:
                    file.writelines(meter.counted(store.stream(next(iter(sizes)))))
            else:
                self._zip(store, sizes, target, meter)
        except StoreError as error:
            cause = error.__cause__
            status = cause.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(cause, ClientError) else 0
            if status in (400, 401, 403, 404):
                fix = f"The keys of the storage {self.storage.name} must be allowed to list and read {url}."
                raise UserError(f"{error.message} {fix}", code="import_failed") from error
            raise

    def _sizes(self, store: S3Store, meter: Meter) -> dict[str, int]:
        if self.key != self._folder and (size := store.size(self.key)) is not None:
            meter.expect(size)
            return {self.key: size}
        sizes: dict[str, int] = {}
        for page in store.list_objects(self._folder):
            sizes |= {key: size for key, size in page.items() if _is_data(key)}
            if len(sizes) > MAX_OBJECTS:
                raise UserError(f"The folder has over {MAX_OBJECTS:,} files. Import a part of it, or join them.")
            meter.expect(sum(sizes.values()))
        return sizes

    @property
    def _folder(self) -> str:
        return self.key if self.key[-1:] in "/" else f"{self.key}/"

    def _zip(self, store: S3Store, sizes: dict[str, int], target: Path, meter: Meter) -> None:
        def begin(key: str) -> Iterator[bytes] | list[bytes]:
            """A small one is read ahead, since most of its time is the wait for an answer."""
            return list(store.stream(key, most=_SMALL_BYTES)) if sizes[key] <= _SMALL_BYTES else store.stream(key)

        keys = list(sizes)
        with zipfile.ZipFile(target, "w") as archive, ThreadPoolExecutor(_AT_ONCE) as pool:
            for batch in (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH)):
                for key, chunks in zip(batch, pool.map(begin, batch), strict=True):
                    # With no time in an entry, the same files give the same hash.
                    entry = zipfile.ZipInfo(key.removeprefix(self._folder))
                    with archive.open(entry, "w", force_zip64=sizes[key] > _SMALL_BYTES) as member:
                        member.writelines(meter.counted(chunks))


def _is_data(key: str) -> bool:
    """Not a folder's marker, one that Spark or Hadoop leaves, or a file of Tuneyard's own."""
    is_a_marker = key.endswith(("/", "/_SUCCESS", "_$folder$"))
    return not (is_a_marker or _STORED_BY_TUNEYARD.search(key) or _LEAVES_ITS_FOLDER.search(key))


def find(team: Team, url: str, preferred: Storage | None) -> Source:
    """Never one of the operator's buckets, whose keys reach every team's files."""
    name, _, key = url.removeprefix("s3://").partition("/")
    if not url.isprintable() or _LEAVES_ITS_FOLDER.search(key) or len(key.encode()) > 1024:
        raise FieldError("url", "Give the object's whole key, of up to 1,024 bytes, with no . or .. as a folder.")
    if _STORED_BY_TUNEYARD.search(key):
        raise FieldError("url", "That folder holds Tuneyard's own files. To use a dataset elsewhere, copy it.")
    own = list(team.storages.filter(bucket__team=team).select_related("bucket").order_by("created_at"))
    if not (named := [storage for storage in own if storage.bucket.name == name]):
        known = ", ".join(sorted({str(storage.bucket) for storage in own})) or "none"
        fix = "Add it with its keys under Storage, or give a signed https address."
        raise FieldError("url", f"That is not one of your team's own buckets. It has: {known}. {fix}")
    if preferred and preferred in named:
        return Source(preferred, key)
    if len({storage.bucket.endpoint for storage in named}) > 1:
        raise FieldError(
            "storage", f"Several of your stores have a bucket {name}. Choose the storage on the right one."
        )
    return Source(named[0], key)
