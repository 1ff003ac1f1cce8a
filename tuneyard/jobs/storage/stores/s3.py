"""Any S3-compatible store, through boto3."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boto3.exceptions import Boto3Error
from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, EndpointResolutionError
from botocore.parsers import ResponseParserError
from django.conf import settings
from django.db.models import QuerySet
from django.utils.http import content_disposition_header

from tuneyard.common.addresses import AddressPolicy, AddressRefusedError, host_and_port
from tuneyard.common.errors import UploadGoneError
from tuneyard.common.tls import CA_VARIABLE
from tuneyard.jobs.models import Bucket, OpenUpload
from tuneyard.jobs.storage.stores.base import UPLOAD_GONE, Audience, StoreError
from tuneyard.jobs.storage.stores.call_limit import limited
from tuneyard.jobs.storage.stores.guard import guard
from tuneyard.jobs.storage.stores.s3_errors import explain
from tuneyard.platform.encryption import decrypt
from tuneyard.spec.manifest import content_md5

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

DEFAULT_REGION = "us-east-1"
_ENDPOINTS = ("endpoint", "worker_endpoint", "browser_endpoint")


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
            # boto3 has a variable of its own, but one is to serve for every client.
            verify=os.environ.get("AWS_CA_BUNDLE") or os.environ.get(CA_VARIABLE) or None,
        )
    if policy:
        guard(client, policy)
    return client


def _code(error: ClientError) -> str | None:
    return error.response.get("Error", {}).get("Code")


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
            with limited(self._bucket):
                yield self._client_at(endpoint)
        except AddressRefusedError as error:
            raise StoreError(
                f"Could not {action} {self._bucket}: {error.message}", code=error.code, setting="endpoint"
            ) from error
        except (ValueError, EndpointResolutionError) as error:
            address = endpoint or self._bucket.endpoint
            named = next(name for name in _ENDPOINTS if getattr(self._bucket, name) == address)
            raise StoreError(f"{address} is not an address that S3 allows.", setting=named) from error
        except (ClientError, Boto3Error, BotoCoreError, ResponseParserError, KeyError) as error:
            cause = error.__context__ if isinstance(error, Boto3Error) else error
            if isinstance(cause, ClientError) and _code(cause) == "NoSuchUpload":
                raise UploadGoneError(UPLOAD_GONE) from error
            setting, why = explain(cause)
            raise StoreError(f"Could not {action} {self._bucket}. {why}", setting=setting) from error

    def create_bucket(self) -> None:
        with self._calling("create") as s3:
            try:
                s3.head_bucket(Bucket=self._name)
            except ClientError:
                # AWS wants to be told every region but its first. `auto` is R2's word for none.
                region = self._bucket.s3_region
                where: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
                s3.create_bucket(Bucket=self._name, **({} if region in (DEFAULT_REGION, "auto") else where))

    def true_region(self) -> str:
        """boto3 follows AWS's redirect to another region by itself, but a URL signed for the wrong one is refused."""
        given = self._bucket.s3_region
        if self._bucket.endpoint and given != DEFAULT_REGION:
            return given
        with self._calling("reach") as s3:
            headers = s3.head_bucket(Bucket=self._name)["ResponseMetadata"]["HTTPHeaders"]
        # R2 answers with a place, such as ENAM, that is no region to sign for.
        return found if (found := headers.get("x-amz-bucket-region", "")).islower() else given

    def put_file(self, key: str, source: Path) -> None:
        with self._calling("write to") as s3:
            s3.upload_file(str(source), self._name, key)

    def get_file(self, key: str, target: Path) -> None:
        with self._calling("read from") as s3:
            s3.download_file(self._name, key, str(target))

    def read(self, key: str, start: int, length: int) -> bytes:
        with self._calling("read from") as s3:
            return s3.get_object(Bucket=self._name, Key=key, Range=f"bytes={start}-{start + length - 1}")["Body"].read()

    def stream(self, key: str, most: float = math.inf) -> Iterator[bytes]:
        """In one request, so that an object which is replaced meanwhile is not mixed with its successor."""
        with self._calling("read from") as s3, closing(s3.get_object(Bucket=self._name, Key=key)["Body"]) as body:
            for chunk in body.iter_chunks(2**16):
                if (most := most - len(chunk)) < 0:
                    raise StoreError(f"An object in {self._bucket} has grown since it was listed.")
                yield chunk

    def list_objects(self, prefix: str) -> Iterator[dict[str, int]]:
        """Their sizes by key, a page at a time."""
        with self._calling("list") as s3:
            for page in s3.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix):
                yield {item["Key"]: item["Size"] for item in page.get("Contents", [])}

    def size(self, key: str) -> int | None:
        with self._calling("read from") as s3:
            try:
                return s3.head_object(Bucket=self._name, Key=key)["ContentLength"]
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                    return None
                raise

    def _open_uploads(self) -> QuerySet[OpenUpload]:
        return OpenUpload.objects.filter(bucket_id=self._bucket.id)

    def _unfinished_uploads(self, s3: "S3Client", prefix: str) -> list[tuple[str, str]]:
        recorded = self._open_uploads().filter(key__startswith=f"{prefix}/").values_list("key", "upload_id")
        pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._name, Prefix=f"{prefix}/")
        listed = {(upload["Key"], upload["UploadId"]) for page in pages for upload in page.get("Uploads", [])}
        return sorted(listed.union(recorded))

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
                with suppress(s3.exceptions.NoSuchUpload):
                    s3.abort_multipart_upload(Bucket=self._name, Key=key, UploadId=upload_id)
                self._open_uploads().filter(key=key, upload_id=upload_id).delete()
            # One by one: the batch call requires a checksum header that some stores reject.
            answers = [s3.delete_object(Bucket=self._name, Key=key) for key in self._keys(s3, prefix)]
            is_freed = self._delete_versions(s3, prefix)
        if any(answer.get("DeleteMarker") for answer in answers):
            self._bucket.keeps_versions = not is_freed
            Bucket.objects.filter(pk=self._bucket.pk, keeps_versions=is_freed).update(keeps_versions=not is_freed)

    def _delete_versions(self, s3: "S3Client", prefix: str) -> bool:
        """In a versioned bucket, deleting only hides an object. False where the keys, a lock or the store forbid it."""
        try:
            pages = list(s3.get_paginator("list_object_versions").paginate(Bucket=self._name, Prefix=f"{prefix}/"))
            # The markers last, or a refusal halfway would bring a file back.
            items: list[Any] = [item for page in pages for item in page.get("Versions", [])]
            items += [item for page in pages for item in page.get("DeleteMarkers", [])]
            for item in items:
                s3.delete_object(Bucket=self._name, Key=item["Key"], VersionId=item["VersionId"])
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 403, 404, 405, 501):
                return False
            raise
        return True

    def start_upload(self, key: str) -> str:
        with self._calling("write to") as s3:
            upload_id = s3.create_multipart_upload(Bucket=self._name, Key=key)["UploadId"]
        OpenUpload.objects.create(bucket_id=self._bucket.id, key=key, upload_id=upload_id)
        return upload_id

    def _part(self, key: str, upload_id: str, number: int, md5: str) -> dict[str, Any]:
        return {"Bucket": self._name, "Key": key, "UploadId": upload_id, "PartNumber": number, "ContentMD5": md5}

    def put_part(self, key: str, upload_id: str, number: int, data: bytes) -> str:
        with self._calling("write to") as s3:
            return s3.upload_part(Body=data, **self._part(key, upload_id, number, content_md5(data)))["ETag"]

    def finish_upload(self, key: str, upload_id: str, etags: list[str]) -> None:
        parts: Any = {"Parts": [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]}
        with self._calling("write to") as s3:
            s3.complete_multipart_upload(Bucket=self._name, Key=key, UploadId=upload_id, MultipartUpload=parts)
        self._open_uploads().filter(key=key, upload_id=upload_id).delete()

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
