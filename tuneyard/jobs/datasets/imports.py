"""Datasets that the server fetches from the team's own bucket, or from an HTTPS address."""

import re
from pathlib import Path

from django.db import transaction

from tuneyard.common.errors import FieldError, UserError
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets import bucket_import, create, web_import
from tuneyard.jobs.datasets.import_meter import Meter
from tuneyard.jobs.datasets.readings import scratch_folder
from tuneyard.jobs.models import Dataset, Storage
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.storages import default_storage
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit import idempotency
from tuneyard.jobs.validation_queue.claims import Claim, ClaimLostError, Progress
from tuneyard.platform.encryption import decrypt, encrypt
from tuneyard.platform.models import Membership
from tuneyard.platform.outside_urls import read_url
from tuneyard.spec.manifest import file_sha256

_EXAMPLES = "s3://BUCKET/KEY or https://example.com/rows.jsonl"


def begin_import(
    actor: Membership, url: str, storage: Storage | None, name: str | None, read: create.ReadSettings, key: str
) -> Dataset:
    dataset, url = Dataset(team=actor.team, created_by=actor.user, idempotency_key=key, **read.as_fields()), url.strip()
    scheme, _, rest = url.partition("://")
    if scheme.lower() == "s3":
        dataset.url = f"s3://{rest}"
        source = bucket_import.find(actor.team, dataset.url, storage)
        dataset.storage, dataset.name = storage or source.storage, name or rest.rstrip("/").rpartition("/")[2]
    elif scheme.lower() == "https":
        address = read_url(url, _EXAMPLES)
        # Any part of a signed URL may be its secret. The name of a file is taken not to be.
        last = address.path.rpartition("/")[2]
        file_name = last if last.isprintable() and re.fullmatch(r".{1,150}\.\w{1,8}", last) else ""
        dataset.url = f"https://{address.netloc.decode()}/…/{file_name}".rstrip("/")
        dataset.encrypted_url, dataset.name = encrypt(str(address)), name or file_name or address.host
        dataset.storage = storage or default_storage(actor.team, None, "storage")
    else:
        raise FieldError("url", f"Give an address such as {_EXAMPLES}. Plain http is not fetched.")

    def begin() -> Dataset:
        limits.require_storage_space(dataset.storage)
        return create.begin_validation(dataset)

    begun = idempotency.find_or_make(actor.team.datasets.all(), key, begin)
    if begun.url != dataset.url:
        raise idempotency.key_reused(begun, "another address")
    return begun


def fetch(claim: Claim, dataset: Dataset, progress: Progress) -> None:
    """Puts the file in the dataset's storage. From there on, it is read like an upload."""
    meter = Meter(dataset.storage, progress)
    with scratch_folder() as scratch:
        file = Path(scratch, "original")
        if dataset.url.startswith("s3://"):
            bucket_import.find(dataset.team, dataset.url, dataset.storage).download(file, meter)
        elif dataset.encrypted_url:
            web_import.download(decrypt(dataset.encrypted_url), file, meter)
        else:
            raise UserError("The address of this dataset is not kept, since it may be a secret. Import it again.")
        dataset.size, dataset.sha256 = file.stat().st_size, file_sha256(file)
        meter.require_room(dataset.size)
        open_store(dataset.storage.bucket).put_file(dataset.key("original"), file)
    with transaction.atomic():
        if claim.row.update(size=dataset.size, sha256=dataset.sha256, encrypted_url=""):
            return
        if not Dataset.objects.filter(pk=dataset.pk).exists():
            trash.add(dataset.storage, dataset.prefix)
    raise ClaimLostError
