"""Listings that lag behind writes, as those of Tencent COS do."""

from datetime import UTC, datetime, timedelta
from urllib.parse import unquote_plus
from xml.etree import ElementTree

S3 = {"": "http://s3.amazonaws.com/doc/2006-03-01/"}


def delayed(answer, bucket, lag, minio):
    """MinIO's `answer`, less the objects younger than `lag` seconds and the folders that hold nothing else.

    Ages come from MinIO's own timestamps, so a restart of the proxy forgets nothing. A page can end up
    empty and still be truncated; its NextMarker leads on.
    """
    listing = ElementTree.fromstring(answer)
    if not listing.tag.endswith("ListBucketResult"):
        return answer
    cutoff = datetime.now(UTC) - timedelta(seconds=lag)
    for entry in listing.findall("Contents", S3):
        if datetime.fromisoformat(entry.findtext("LastModified", namespaces=S3)) > cutoff:
            listing.remove(entry)
    decode = unquote_plus if listing.findtext("EncodingType", namespaces=S3) == "url" else str
    for folder in listing.findall("CommonPrefixes", S3):
        prefix = decode(folder.findtext("Prefix", namespaces=S3))
        pages = minio.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        if all(entry["LastModified"] > cutoff for page in pages for entry in page.get("Contents", [])):
            listing.remove(folder)
    return ElementTree.tostring(listing, encoding="UTF-8", xml_declaration=True, default_namespace=S3[""])
