"""The store for S3 and the servers that imitate it, such as MinIO and Ceph's RGW."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Literal, TypeVar
from urllib.parse import quote

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions as boto
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from pydantic import SecretStr

from starloom.errors import NotFoundError, StarloomError, UnavailableError
from starloom.spec import locations
from starloom.spec.access import S3Access
from starloom.spec.snapshot import File
from starloom.storage.signed import read_signed, refusal
from starloom.storage.store import TRANSFERS, Store

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

#: A checkpoint's parts go up in one request each, so a killed worker leaves no unfinished upload.
ONE_REQUEST_BYTES = 64 * 2**20
_PASSING = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)


class S3Store(Store):
    addressing: ClassVar[Literal["auto", "virtual"]] = "auto"

    def __init__(self, access: S3Access, patience: float) -> None:
        super().__init__(patience)
        self._config = Config(
            connect_timeout=self._timeouts[0],
            read_timeout=self._timeouts[1],
            # The second try is for one part of a large upload, and for following a region's redirect.
            retries={"mode": "standard", "total_max_attempts": 2 if patience else 1},
            max_pool_connections=2 * TRANSFERS,
            s3={"addressing_style": self.addressing},
            signature_version="s3v4",
            # Many S3 servers refuse the checksums that boto3 otherwise adds.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with _explained("S3"):
            self._session = boto3.Session(
                aws_access_key_id=access.key_id,
                aws_secret_access_key=_plain(access.secret_key),
                aws_session_token=_plain(access.session_token),
                profile_name=access.profile,
                region_name=access.region,
            )
            self._client = self._session.client("s3", endpoint_url=access.endpoint, config=self._config)
        self._address_of = cache(self._find_bucket)

    def read(self, url: str) -> bytes:
        return self._ask(url, lambda: self._client.get_object(**_named(url))["Body"].read())

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        return self._retry(lambda: read_signed(self.link(file.url, 900), file, start, stop))

    def link(self, url: str, seconds: int) -> str:
        bucket, key = locations.split(url)
        with _explained(url):
            address, region = self._address_of(bucket)
            credentials = self._session.get_credentials()
            assert credentials, "finding the bucket needed them"
            request = AWSRequest("GET", address + quote(key, safe="/~"))
            S3SigV4QueryAuth(credentials.get_frozen_credentials(), "s3", region, seconds).add_auth(request)
        return str(request.url)

    def write(self, url: str, content: BinaryIO) -> None:
        def upload() -> None:
            size = content.seek(0, io.SEEK_END)
            content.seek(0)
            if size <= ONE_REQUEST_BYTES:
                self._client.put_object(**_named(url), Body=content)
            else:
                parts = TransferConfig(multipart_threshold=1, multipart_chunksize=16 * 2**20)
                self._client.upload_fileobj(content, *locations.split(url), Config=parts)

        self._ask(url, upload)

    def stat(self, url: str) -> File:
        if not locations.split(url)[1] or url.endswith("/"):
            raise NotFoundError(f"{url} is not a file.")
        head = self._ask(url, lambda: self._client.head_object(**_named(url)))
        return File(url=url, size=head["ContentLength"], version=head["ETag"].strip('"'))

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        return self._walk(folder)

    def remove(self, url: str) -> None:
        # One request each, because servers disagree on the checksum that DeleteObjects needs.
        def delete(url: str) -> None:
            self._ask(url, lambda: self._client.delete_object(**_named(url)))

        urls = [file.url for file in self._walk(url)]
        with ThreadPoolExecutor(TRANSFERS) as pool:
            [*pool.map(delete, [*urls, url] if locations.split(url)[1] else urls)]

    def _walk(self, folder: str) -> Iterator[File]:
        bucket, prefix = locations.split(folder.rstrip("/") + "/")
        root = f"{locations.scheme_of(folder)}://{bucket}"
        cursor: str | None = ""
        while cursor is not None:
            items, following = self._ask(folder, partial(self._page, bucket, prefix, cursor))
            if following == cursor:
                raise StarloomError(f"{folder}: the store gives the same page of its listing again.")
            for item in items:
                yield File(url=f"{root}/{item['Key']}", size=item["Size"], version=item["ETag"].strip('"'))
            cursor = following

    def _page(self, bucket: str, prefix: str, cursor: str) -> tuple[Any, str | None]:
        """Some of a listing, and where the next page starts if there is one."""
        more: Any = {"ContinuationToken": cursor} if cursor else {}
        page = self._client.list_objects_v2(Bucket=bucket, Prefix=prefix, **more)
        return page.get("Contents", []), page["NextContinuationToken"] if page["IsTruncated"] else None

    def _find_bucket(self, bucket: str) -> tuple[str, str]:
        """What the URLs of a bucket's objects start with, and the region to sign them for."""
        client: S3Client = self._client
        if client.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
            answer: Any
            try:
                answer = client.head_bucket(Bucket=bucket)
            except boto.ClientError as error:
                answer = error.response  # a refusal names the region too
            region = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
            if region and region != client.meta.region_name:
                client = self._session.client("s3", region_name=region, config=self._config)
        example = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"})
        return example.partition("?")[0].removesuffix("k"), client.meta.region_name

    def _ask(self, url: str, request: Callable[[], T]) -> T:
        return self._retry(_explained(url)(request))


def _named(url: str) -> dict[str, Any]:
    return dict(zip(("Bucket", "Key"), locations.split(url), strict=True))


def _plain(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except boto.ClientError as error:
        code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404"):
            raise NotFoundError(f"{url} does not exist.") from None
        raise refusal(url, status, f"{code}: {error.response['Error'].get('Message')}") from None
    except _PASSING as error:
        raise UnavailableError(f"{url}: the store did not answer: {error}") from None
    except (boto.BotoCoreError, ValueError) as error:
        raise StarloomError(f"{url}: {error}") from None
