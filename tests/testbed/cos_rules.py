"""Requests that S3 accepts, but that a client of Tencent COS must not send.

Where COS is merely undependable, as with conditional writes, a refusal makes relying on it fail every time.
"""

import re
from typing import NamedTuple

from tests.testbed.cos import DOMAIN


class Refusal(NamedTuple):
    status: int
    code: str
    message: str

    def xml(self):
        error = f"<Error><Code>{self.code}</Code><Message>{self.message}</Message></Error>"
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{error}'.encode()


def bucket_of(headers):
    """The bucket that the Host header names, or None."""
    host = headers.get("Host", "").partition(":")[0]
    return host.removesuffix(f".{DOMAIN}") if host.endswith(f".{DOMAIN}") else None


def refusal_of(method, path, query, headers):
    """Why the request is refused, or None."""
    bucket = bucket_of(headers)
    if bucket is None and path != "/":
        return Refusal(403, "PathStyleDomainForbidden", "Name the bucket in the host, not in the path.")
    if bucket is not None and not re.fullmatch(r"[a-z0-9-]+-\d{10}", bucket):
        return Refusal(400, "InvalidBucketName", "A bucket's name must end in -APPID.")
    if _is_aws_chunked(headers):
        return Refusal(400, "InvalidArgument", "aws-chunked bodies and trailers are not supported.")
    if method == "POST" and "delete" in query and "Content-MD5" not in headers:
        return Refusal(400, "InvalidRequest", "Missing required header for this request: Content-MD5.")
    for name in map(str.lower, headers):
        if name.startswith(("x-amz-checksum-", "x-amz-sdk-checksum-")):
            return Refusal(400, "InvalidArgument", f"The header {name} is not supported.")
    if "list-type" in query:
        return Refusal(501, "NotImplemented", "ListObjectsV2 is not supported.")
    if method in ("PUT", "POST") and ("If-Match" in headers or "If-None-Match" in headers):
        return Refusal(501, "NotImplemented", "Conditional writes are not supported.")
    return None


def _is_aws_chunked(headers):
    return (
        "aws-chunked" in headers.get("Content-Encoding", "")
        or headers.get("x-amz-content-sha256", "").startswith("STREAMING-")
        or "x-amz-trailer" in headers
    )
