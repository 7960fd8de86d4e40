"""The stand-in for COS is as strict as the tests of Starloom's storage take it to be."""

import base64
import hashlib
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import boto3
import httpx
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.processes import eventually
from tests.testbed import network
from tests.testbed.cos import BUCKETS, Cos

pytestmark = pytest.mark.skipif(not network.is_private(), reason="needs `python -m tests.testbed run`")

BUCKET = BUCKETS[0]


@pytest.fixture(scope="module")
def cos(tmp_path_factory):
    with Cos(tmp_path_factory.mktemp("cos")) as server:
        yield server


@pytest.fixture
def s3(cos):
    return connect(cos)


@pytest.fixture
def key():
    return uuid.uuid4().hex


def connect(cos, addressing="virtual", checksums="when_required"):
    config = Config(
        signature_version="s3v4",
        s3={"addressing_style": addressing},
        request_checksum_calculation=checksums,
        response_checksum_validation=checksums,
        retries={"total_max_attempts": 1},
    )
    session = boto3.Session(cos.key_id, cos.secret, region_name=cos.region)
    return session.client("s3", endpoint_url=cos.endpoint, config=config)


@contextmanager
def refused(code, saying):
    with pytest.raises(ClientError, match=rf"\({code}\).*{saying}"):
        yield


def listed(s3, prefix, **options):
    pages = s3.get_paginator("list_objects").paginate(Bucket=BUCKET, Prefix=prefix, **options)
    names = pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]")
    return sorted(name.removeprefix(prefix) for name in names if name)


def test_path_style_addressing_is_refused(cos, key):
    with refused("PathStyleDomainForbidden", "host"):
        connect(cos, addressing="path").put_object(Bucket=BUCKET, Key=key, Body=b"rows")


def test_a_bucket_without_an_appid_is_refused(cos):
    response = httpx.get(f"{cos.endpoint}/key", headers={"Host": "plain.cos.test"})
    assert response.status_code == 400
    assert "<Code>InvalidBucketName</Code>" in response.text


def test_the_checksums_that_boto3_sends_by_default_are_refused(cos, key):
    s3 = connect(cos, checksums="when_supported")
    with refused("InvalidArgument", "checksum"):
        s3.put_object(Bucket=BUCKET, Key=key, Body=b"rows")
    with refused("InvalidArgument", "x-amz-checksum-mode"):
        s3.get_object(Bucket=BUCKET, Key=key)


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Content-Encoding", "aws-chunked"),
        ("x-amz-content-sha256", "STREAMING-UNSIGNED-PAYLOAD-TRAILER"),
        ("x-amz-trailer", "x-amz-checksum-crc32"),
        ("x-amz-checksum-crc32", "AAAAAA=="),
        ("x-amz-sdk-checksum-algorithm", "CRC32"),
    ],
)
def test_a_streamed_or_checksummed_upload_is_refused_and_its_connection_lives_on(cos, s3, key, header, value):
    url = httpx.URL(s3.generate_presigned_url("put_object", {"Bucket": BUCKET, "Key": key}))
    with closing(HTTPConnection(url.host, url.port)) as connection:
        connection.request("PUT", url.raw_path.decode(), iter([b"ro", b"ws"]), {header: value})
        first_socket = connection.sock
        assert b"<Code>InvalidArgument</Code>" in connection.getresponse().read()
        connection.request("PUT", url.raw_path.decode(), b"rows")
        assert connection.getresponse().status == 200
        assert connection.sock is first_socket


def test_deleting_many_needs_content_md5(s3, key):
    def use_md5(request, **_):
        del request.headers["x-amz-checksum-crc32"]
        del request.headers["x-amz-sdk-checksum-algorithm"]
        request.headers["Content-MD5"] = base64.b64encode(hashlib.md5(request.body).digest()).decode()

    s3.put_object(Bucket=BUCKET, Key=key, Body=b"rows")
    deletion = {"Bucket": BUCKET, "Delete": {"Objects": [{"Key": key}]}}
    with refused("InvalidRequest", "Content-MD5"):
        s3.delete_objects(**deletion)
    s3.meta.events.register("before-sign.s3.DeleteObjects", use_md5)
    s3.delete_objects(**deletion)
    with refused("404", "Not Found"):
        s3.head_object(Bucket=BUCKET, Key=key)


def test_the_second_version_of_listing_is_refused(s3):
    with refused("NotImplemented", "ListObjectsV2"):
        s3.list_objects_v2(Bucket=BUCKET)


@pytest.mark.parametrize("condition", [{"IfNoneMatch": "*"}, {"IfMatch": '"etag"'}])
def test_conditional_writes_are_refused(s3, key, condition):
    with refused("NotImplemented", "Conditional"):
        s3.put_object(Bucket=BUCKET, Key=key, Body=b"rows", **condition)


def test_a_new_object_is_readable_at_once_and_listed_only_after_the_lag(cos, s3, key):
    before = time.monotonic()
    s3.put_object(Bucket=BUCKET, Key=f"{key}/new", Body=b"rows")
    assert listed(s3, f"{key}/") == []
    assert s3.head_object(Bucket=BUCKET, Key=f"{key}/new")["ContentLength"] == 4
    assert s3.get_object(Bucket=BUCKET, Key=f"{key}/new")["Body"].read() == b"rows"
    assert eventually(lambda: listed(s3, f"{key}/")) == ["new"]
    assert time.monotonic() - before >= cos.lag


def test_pages_and_folders_show_the_old_objects_and_hide_the_new(cos, s3, key):
    for name in ("b", "day=1 +é/old", "z"):
        s3.put_object(Bucket=BUCKET, Key=f"{key}/{name}", Body=b"")
    time.sleep(cos.lag)
    for name in ("a", "day=1 +é/new", "day=2/new"):
        s3.put_object(Bucket=BUCKET, Key=f"{key}/{name}", Body=b"")
    assert listed(s3, f"{key}/", MaxKeys=1) == ["b", "day=1 +é/old", "z"]
    assert listed(s3, f"{key}/", MaxKeys=1, Delimiter="/") == ["b", "day=1 +é/", "z"]


def test_a_multipart_upload_lags_from_its_completion_and_is_read_in_parallel_ranges(cos, s3, key):
    data, step = os.urandom(6 << 20), 1 << 18
    where = {"Bucket": BUCKET, "Key": key}
    upload = where | {"UploadId": s3.create_multipart_upload(**where)["UploadId"]}
    parts = [
        {"PartNumber": number, "ETag": s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"]}
        for number, body in enumerate([data[: 5 << 20], data[5 << 20 :]], start=1)
    ]
    time.sleep(cos.lag)
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    assert listed(s3, key) == []

    def read(start):
        return s3.get_object(**where, Range=f"bytes={start}-{start + step - 1}")["Body"].read()

    with ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(read, range(0, len(data), step))) == data


def test_a_presigned_url_still_works_after_a_crash(cos, s3, key):
    s3.put_object(Bucket=BUCKET, Key=key, Body=b"rows")
    url = s3.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key})
    cos.stop()
    with pytest.raises(httpx.ConnectError):
        httpx.get(url)
    cos.start()
    assert httpx.get(url).content == b"rows"
