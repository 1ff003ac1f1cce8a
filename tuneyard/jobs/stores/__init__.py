"""The two kinds of bucket, behind one interface."""

from django.conf import settings

from tuneyard.jobs.models import Bucket
from tuneyard.jobs.stores.base import Store
from tuneyard.jobs.stores.folder import FolderStore
from tuneyard.jobs.stores.s3 import S3Store


def open_store(bucket: Bucket) -> Store:
    if bucket.kind == Bucket.Kind.FOLDER:
        return FolderStore(bucket.id, settings.HOME / bucket.name)
    return S3Store(bucket)
