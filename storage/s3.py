"""The store for S3 and the servers that imitate it."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, cast

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions as boto
from botocore.config import Config
from pydantic import SecretStr

from starloom.errors import NotFoundError, StarloomError, UnavailableError
from starloom.spec.access import S3Access
from starloom.spec.snapshot import File
from starloom.storage.store import changed

# A checkpoint's parts go up in one request each, so a killed worker leaves no unfinished upload.
_UPLOADS = TransferConfig(multipart_threshold=64 * 2**20, multipart_chunksize=64 * 2**20, use_threads=False)
_PASSING = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)


class S3Store:
    def __init__(self, access: S3Access, *, patient: bool) -> None:
        """A `patient` store rides out about a minute of trouble; the other gives up in seconds."""
        config = Config(
            connect_timeout=10 if patient else 2,
            read_timeout=60 if patient else 5,
            retries={"mode": "standard", "total_max_attempts": 8 if patient else 1},
            max_pool_connections=32,
            # Many S3 servers refuse the checksums that boto3 otherwise adds.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with _explained("S3"):
            self._client = boto3.Session(
                aws_access_key_id=access.key_id,
                aws_secret_access_key=_plain(access.secret_key),
                aws_session_token=_plain(access.session_token),
                profile_name=access.profile,
                region_name=access.region,
            ).client("s3", endpoint_url=access.endpoint, config=config)

    def read(self, url: str) -> bytes:
        bucket, key = _split(url)
        with _explained(url):
            return self._client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def write(self, url: str, content: BinaryIO) -> None:
        with _explained(url):
            self._client.upload_fileobj(content, *_split(url), Config=_UPLOADS)

    def stat(self, url: str) -> File:
        bucket, key = _split(url)
        if not key or key.endswith("/"):
            raise NotFoundError(f"{url} is not a file.")
        with _explained(url):
            head = self._client.head_object(Bucket=bucket, Key=key)
        return File(url=url, size=head["ContentLength"], version=head["ETag"].strip('"'))

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        bucket, prefix = _split(folder.rstrip("/") + "/")
        with _explained(folder):
            for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
                for item in page.get("Contents", []):
                    url = f"s3://{bucket}/{item['Key']}"
                    yield File(url=url, size=item["Size"], version=item["ETag"].strip('"'))

    def open(self, file: File) -> BinaryIO:
        return cast(BinaryIO, _PinnedObject(self, file))

    def remove(self, folder: str) -> None:
        # One request each, because servers disagree on the checksum that DeleteObjects needs.
        for file in self.list(folder):
            bucket, key = _split(file.url)
            with _explained(file.url):
                self._client.delete_object(Bucket=bucket, Key=key)

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        bucket, key = _split(file.url)
        try:
            with _explained(file.url):
                answer = self._client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
                # Servers treat If-Match differently, so the answer's own ETag is compared.
                if answer["ETag"].strip('"') != file.version:
                    raise changed(file)
                return answer["Body"].read()
        except NotFoundError:
            raise changed(file) from None


class _PinnedObject(io.RawIOBase):
    def __init__(self, store: S3Store, file: File) -> None:
        self._store, self._file, self._at = store, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._file.size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._at + size, self._file.size)
        content = self._store.read_range(self._file, self._at, stop) if stop > self._at else b""
        self._at += len(content)
        return content


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _plain(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except boto.ClientError as error:
        code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404", "InvalidRange"):
            raise NotFoundError(f"{url} does not exist.") from None
        kind = UnavailableError if status >= 500 or status == 429 else StarloomError
        raise kind(f"{url}: S3 answered {code}: {error.response['Error'].get('Message')}") from None
    except _PASSING as error:
        raise UnavailableError(f"{url}: S3 did not answer: {error}") from None
    except (boto.BotoCoreError, ValueError) as error:
        raise StarloomError(f"{url}: {error}") from None
