"""Creating, choosing and removing a team's storage."""

import secrets
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated

from django.conf import settings
from django.db import IntegrityError, transaction
from django.template.defaultfilters import pluralize
from pydantic import Field, SecretStr

from tuneyard.common.addresses import AddressRefusedError, host_and_port
from tuneyard.common.errors import ConflictError, FieldError, TuneyardError
from tuneyard.common.schema import Settings, suggest
from tuneyard.jobs import kinds
from tuneyard.jobs.models import (
    Bucket,
    Dataset,
    Region,
    Storage,
    UnorderedUpload,
    Upload,
)
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.storage.stores.base import StoreError
from tuneyard.jobs.storage.stores.part_trial import try_a_part
from tuneyard.jobs.storage.stores.s3 import S3Store
from tuneyard.platform import audit
from tuneyard.platform.encryption import encrypt
from tuneyard.platform.models import Membership, Team
from tuneyard.spec.fields import Name

Endpoint = Annotated[str, Field(max_length=500, pattern=r"^https?://[\w.\[\]:-]+(/[\w./-]*)?$")]
AccessKeyId = Annotated[str, Field(pattern=r"^[!-~]{1,255}$")]
SecretAccessKey = Annotated[SecretStr, Field(min_length=1, max_length=500)]


class OwnBucket(Settings):
    bucket: str = Field(max_length=255, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
    prefix: str = Field("", max_length=200, pattern=r"^/?([\w-][\w.-]*/?)*$")
    """A folder in the bucket to keep everything under."""
    endpoint: Endpoint | None = None
    """Such as https://s3.example.com. Leave it out for AWS."""
    worker_endpoint: Endpoint | None = None
    """Where workers reach the store under another address."""
    browser_endpoint: Endpoint | None = None
    """Where users reach the store under another address."""
    s3_region: str = Field("us-east-1", pattern=r"^[a-zA-Z0-9]([a-zA-Z0-9-]{0,60}[a-zA-Z0-9])?$")
    """Found by itself on AWS. Most other stores accept the default, us-east-1."""
    access_key_id: AccessKeyId
    secret_access_key: SecretAccessKey


class BucketKeys(Settings):
    access_key_id: AccessKeyId
    secret_access_key: SecretAccessKey


class NewStorage(Settings):
    name: Name
    region: Name
    s3: OwnBucket | None = None
    """The team's own bucket. Without it, the storage is on the region's own store."""


def find_region(name: str, field: str) -> Region:
    if region := Region.objects.filter(name__iexact=name).first():
        return region
    known = Region.objects.values_list("name", flat=True)
    raise FieldError(field, f"There is no region '{name}'. {suggest(name, known)}")


def find_storage(team: Team, storage_id: str, field: str) -> Storage:
    if storage := team.storages.select_related("bucket").filter(id=storage_id).first():
        return storage
    known = ", ".join(f"{other.id} ({other.name}, {other.region_id})" for other in team.storages.all()[:10])
    fix = f"It has: {known}." if known else "Create one first."
    raise FieldError(field, f"Your team has no storage with the id '{storage_id}'. {fix}")


def default_storage(team: Team, region: Region | None, field: str) -> Storage:
    """The team's first storage, in `region` if one is given."""
    storages = team.storages.filter(region=region) if region else team.storages.all()
    if storage := storages.select_related("bucket").order_by("created_at").first():
        return storage
    where = f" in {region}" if region else ""
    raise FieldError(field, f"Your team has no storage{where}. Create one under Storage, or POST /api/v1/storages.")


def create_storage(team: Team, request: NewStorage) -> Storage:
    storage = Storage(team=team, name=request.name, region=find_region(request.region, "region"))
    if request.s3:
        bucket = _own_bucket(team, request.s3)
        storage.prefix = f"{request.s3.prefix.strip('/') or 'tuneyard'}/{storage.id}"
    elif storage.region.bucket:
        bucket = storage.region.bucket
        storage.prefix = f"{team.id}/{storage.id}"
    else:
        raise FieldError("s3", f"The region {storage.region} has no store of its own. Give your own S3 bucket.")
    try:
        check_bucket(bucket, storage.prefix)
    except StoreError as error:
        field = ".".join(filter(None, ["s3", error.setting])) if request.s3 else "region"
        raise FieldError(field, error.message, code="storage_check_failed") from error
    try:
        with transaction.atomic():
            if request.s3:
                bucket.save()
            storage.bucket = bucket
            storage.save()
    except IntegrityError:
        raise FieldError("name", f"There is a storage of this name in {storage.region}. Choose another.") from None
    return storage


def replace_keys(actor: Membership, storage: Storage, keys: BucketKeys) -> None:
    """The old ones stay unless the new ones work."""
    bucket = storage.bucket
    if bucket.team_id is None:
        raise ConflictError(f"{storage.name} is on the region's store, whose keys are the operator's.")
    bucket.access_key_id = keys.access_key_id
    bucket.encrypted_secret_key = encrypt(keys.secret_access_key.get_secret_value())
    check_bucket(bucket, storage.prefix)
    with transaction.atomic():
        bucket.save(update_fields=["access_key_id", "encrypted_secret_key"])
        audit.record(actor, "storage.replace_keys", storage)


def remove_storage(actor: Membership, storage: Storage) -> str:
    """Only an empty one. A bucket that is out of reach does not prevent it: a sentence on that is returned."""
    _require_empty(storage)
    bucket, prefix = storage.bucket, storage.prefix
    try:
        with transaction.atomic():
            audit.record(actor, "storage.remove", storage, bucket=str(bucket))
            for kind in kinds.scheduled():
                kind.release(storage)
            UnorderedUpload.objects.filter(storage=storage).exclude(status="pending").delete()
            storage.trashedfolder_set.all().delete()
            storage.delete()
            if bucket.team_id:
                Bucket.objects.filter(pk=bucket.pk, storage=None).delete()
    except IntegrityError:
        # The foreign keys decide, so that nothing which arrives meanwhile loses its storage.
        raise ConflictError(
            f"{storage.name} is in use by a chat or a new upload. Try again in a few minutes."
        ) from None
    try:
        # The storage's trash entries are gone, so delete its whole folder now.
        open_store(bucket).delete_folder(prefix)
    except TuneyardError as error:
        return f"Files of deleted jobs and datasets may be left under {prefix} in {bucket}. {error.message}"
    return ""


def _require_empty(storage: Storage) -> None:
    counts = {"dataset": Dataset.objects.filter(storage=storage).count()}
    for kept in (kind.kept_in(storage) for kind in kinds.scheduled()):
        if first := kept.first():
            counts[first.called()] = kept.values("pk").distinct().count()
    named = (
        f"{count:,} {noun}{pluralize(count, 'es' if noun == 'batch' else 's')}"
        for noun, count in counts.items()
        if count
    )
    if held := ", ".join(named):
        raise ConflictError(f"{storage.name} is still used by {held}. Delete those first.")
    uploads = Upload.objects.all(), UnorderedUpload.objects.filter(status="pending")
    if any(kind.filter(storage=storage).exists() for kind in uploads):
        raise ConflictError(f"{storage.name} holds an unfinished upload. Try again once it has finished or expired.")


def check_bucket(bucket: Bucket, prefix: str) -> None:
    """Write, read and delete, so that wrong keys show now and not at the first checkpoint. Sets the S3 region."""
    store = open_store(bucket)
    folder, content = f"{prefix}/check-{secrets.token_hex(8)}", secrets.token_bytes(32)
    with NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        store.put_file(f"{folder}/probe", Path(file.name))
    try:
        read_back = store.read(f"{folder}/probe", 0, len(content))
        if read_back == content and isinstance(store, S3Store):
            bucket.s3_region = store.true_region()
            try_a_part(bucket, f"{folder}/part")
    finally:
        store.delete_folder(folder)
    if read_back != content or store.size(f"{folder}/probe") is not None:
        raise StoreError(
            f"{bucket} did not return what was written, or did not delete it. Check the endpoint.", setting="endpoint"
        )
    # A malformed endpoint shows only when a URL is signed for it.
    store.sign_download(folder, "worker")
    store.sign_download(folder, "browser")


def _own_bucket(team: Team, request: OwnBucket) -> Bucket:
    for field in ("endpoint", "worker_endpoint"):
        if endpoint := getattr(request, field):
            _require_permitted(endpoint, f"s3.{field}")
    return Bucket(
        team=team,
        name=request.bucket,
        endpoint=request.endpoint or "",
        worker_endpoint=request.worker_endpoint or "",
        browser_endpoint=request.browser_endpoint or "",
        s3_region=request.s3_region,
        access_key_id=request.access_key_id,
        encrypted_secret_key=encrypt(request.secret_access_key.get_secret_value()),
    )


def _require_permitted(endpoint: str, field: str) -> None:
    """Check now, so that the error can name the field. Each connection is checked again later."""
    try:
        settings.ADDRESS_POLICY.resolve(*host_and_port(endpoint))
    except AddressRefusedError as error:
        raise FieldError(field, error.message, code=error.code) from None
    except (OSError, ValueError):
        raise FieldError(field, f"The host of {endpoint} was not found. Check the address.") from None
