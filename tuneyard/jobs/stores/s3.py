"""Any S3-compatible store, through boto3."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boto3.exceptions import Boto3Error
from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, EndpointResolutionError
from django.conf import settings
from django.utils.http import content_disposition_header

from tuneyard.jobs.models import Bucket
from tuneyard.jobs.stores.base import UPLOAD_GONE, Audience, StoreError
from tuneyard.jobs.stores.guard import guard
from tuneyard.platform.encryption import decrypt
from tuneyard.spec.addresses import AddressPolicy, AddressRefusedError, host_and_port
from tuneyard.spec.errors import UploadGoneError
from tuneyard.spec.manifest import content_md5

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_FIXES = {
    "InvalidAccessKeyId": "Check the access key.",
    "SignatureDoesNotMatch": "Check the secret key and the S3 region.",
    "AccessDenied": "Check the keys, and that they may list, read, write and delete in the bucket.",
    "NoSuchBucket": "Check the bucket's name, or create it.",
}


def policy_for(bucket: Bucket, endpoint: str) -> AddressPolicy | None:
    """None where no user chose the address: for the operator's buckets, and for AWS's own endpoints."""
    policy: AddressPolicy = settings.ADDRESS_POLICY
    return policy if bucket.team_id and endpoint else None


# One for all clients, since each session parses S3's description anew. It is not safe across threads.
_session, _making_a_client = cache(Session), threading.Lock()


@lru_cache(maxsize=64)
def _client(
    endpoint: str, region: str, access_key_id: str, encrypted_secret_key: str, policy: AddressPolicy | None
) -> "S3Client":
    config = Config(
        # A proxy looks the name up by itself, unchecked, so only a host that the operator names may go through one.
        proxies={} if policy and not policy.names(*host_and_port(endpoint)) else None,
        signature_version="s3v4",
        s3={"addressing_style": "path" if endpoint else "virtual"},
        # Some stores reject the checksums that boto3 sends by default. We check MD5 and SHA-256 ourselves.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        connect_timeout=5,
        retries={"total_max_attempts": 3, "mode": "standard"},
    )
    secret_key = decrypt(encrypted_secret_key) if encrypted_secret_key else None
    with _making_a_client:
        client = _session().client(
            "s3",
            region_name=region,
            endpoint_url=endpoint or None,
            aws_access_key_id=access_key_id or None,
            aws_secret_access_key=secret_key,
            config=config,
        )
    if policy:
        guard(client, policy)
    return client


class S3Store:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._name = bucket.name

    def _client_at(self, endpoint: str) -> "S3Client":
        bucket = self._bucket
        endpoint = endpoint or bucket.endpoint
        policy = policy_for(bucket, endpoint)
        return _client(endpoint, bucket.s3_region, bucket.access_key_id, bucket.encrypted_secret_key, policy)

    @contextmanager
    def _calling(self, action: str, endpoint: str = "") -> Iterator["S3Client"]:
        try:
            yield self._client_at(endpoint)
        except AddressRefusedError as error:
            raise StoreError(f"Could not {action} {self._bucket}: {error.message}", code=error.code) from error
        except (ValueError, EndpointResolutionError) as error:
            raise StoreError(f"{endpoint or self._bucket.endpoint} is not an address that S3 allows.") from error
        except (ClientError, Boto3Error, BotoCoreError) as error:
            cause = error.__context__ if isinstance(error, Boto3Error) else error
            if isinstance(cause, ClientError):
                code = cause.response.get("Error", {}).get("Code", "an error")
                if code == "NoSuchUpload":
                    raise UploadGoneError(UPLOAD_GONE) from error
                why = f"it answered {code}. {_FIXES.get(code, 'Check the store, and try again.')}"
            else:
                why = f"{type(error).__name__}. Check the endpoint, and that the store is running."
            raise StoreError(f"Could not {action} {self._bucket}: {why}") from error

    def create_bucket(self) -> None:
        with self._calling("create") as s3:
            try:
                s3.head_bucket(Bucket=self._name)
            except ClientError:
                s3.create_bucket(Bucket=self._name)

    def true_region(self) -> str:
        """boto3 follows AWS's redirect to another region by itself, but a URL signed for the wrong one is refused."""
        with self._calling("reach") as s3:
            headers = s3.head_bucket(Bucket=self._name)["ResponseMetadata"]["HTTPHeaders"]
        return headers.get("x-amz-bucket-region") or self._bucket.s3_region

    def put_file(self, key: str, source: Path) -> None:
        with self._calling("write to") as s3:
            s3.upload_file(str(source), self._name, key)

    def get_file(self, key: str, target: Path) -> None:
        with self._calling("read from") as s3:
            s3.download_file(self._name, key, str(target))

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._calling("read from") as s3:
            return s3.get_object(Bucket=self._name, Key=key, Range=f"bytes={start}-{start + length - 1}")["Body"].read()

    def size(self, key: str) -> int | None:
        with self._calling("read from") as s3:
            try:
                return s3.head_object(Bucket=self._name, Key=key)["ContentLength"]
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise

    def _unfinished_uploads(self, s3: "S3Client", prefix: str) -> list[tuple[str, str]]:
        pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._name, Prefix=f"{prefix}/")
        return [(upload["Key"], upload["UploadId"]) for page in pages for upload in page.get("Uploads", [])]

    def _keys(self, s3: "S3Client", prefix: str) -> list[str]:
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=f"{prefix}/")
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def list_folders(self, prefix: str) -> list[str]:
        with self._calling("list") as s3:
            keys = self._keys(s3, prefix) + [key for key, _ in self._unfinished_uploads(s3, prefix)]
        return sorted({key.removeprefix(f"{prefix}/").partition("/")[0] for key in keys} - {""})

    def delete_folder(self, prefix: str) -> None:
        with self._calling("delete from") as s3:
            for key, upload_id in self._unfinished_uploads(s3, prefix):
                s3.abort_multipart_upload(Bucket=self._name, Key=key, UploadId=upload_id)
            # One by one: the batch call requires a checksum header that some stores reject.
            for key in self._keys(s3, prefix):
                s3.delete_object(Bucket=self._name, Key=key)

    def start_upload(self, key: str) -> str:
        with self._calling("write to") as s3:
            return s3.create_multipart_upload(Bucket=self._name, Key=key)["UploadId"]

    def _part(self, key: str, upload_id: str, number: int, md5: str) -> dict[str, Any]:
        return {"Bucket": self._name, "Key": key, "UploadId": upload_id, "PartNumber": number, "ContentMD5": md5}

    def put_part(self, key: str, upload_id: str, number: int, data: bytes) -> str:
        with self._calling("write to") as s3:
            return s3.upload_part(Body=data, **self._part(key, upload_id, number, content_md5(data)))["ETag"]

    def finish_upload(self, key: str, upload_id: str, etags: list[str]) -> None:
        parts: Any = {"Parts": [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]}
        with self._calling("write to") as s3:
            s3.complete_multipart_upload(Bucket=self._name, Key=key, UploadId=upload_id, MultipartUpload=parts)

    def _sign(self, audience: Audience, operation: str, parameters: dict[str, Any]) -> str:
        endpoint = self._bucket.worker_endpoint if audience == "worker" else self._bucket.browser_endpoint
        with self._calling("sign a URL for", endpoint) as s3:
            return s3.generate_presigned_url(operation, parameters, settings.SIGNED_URL_SECONDS)

    def sign_download(self, key: str, audience: Audience, filename: str | None = None) -> str:
        parameters: dict[str, Any] = {"Bucket": self._name, "Key": key}
        if filename:
            parameters["ResponseContentDisposition"] = content_disposition_header(True, filename)
        return self._sign(audience, "get_object", parameters)

    def sign_part(self, key: str, upload_id: str, number: int, md5: str) -> str:
        return self._sign("worker", "upload_part", self._part(key, upload_id, number, md5))
