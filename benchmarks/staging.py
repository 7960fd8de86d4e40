"""Bringing a folder of a store onto this machine: Starloom's way, and the loops that people write."""

import os
from collections.abc import Callable
from pathlib import Path

import boto3
import hdfs

from starloom.spec import locations
from starloom.spec.access import Access, Credentials
from starloom.storage.inputs import InputFiles
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores

#: From a store's folder, with these credentials, into an empty local one.
Fetch = Callable[[str, Access, Path], None]


def starloom(folder: str, access: Access, target: Path) -> None:
    """What a job does before it trains. It also checks that each file is the one that was pinned."""
    os.environ["STARLOOM_CACHE_DIR"] = str(target)
    try:
        InputFiles(lambda: Credentials(user=access)).fetch(pin([folder], Stores(access).at).files)
    finally:
        del os.environ["STARLOOM_CACHE_DIR"]


def _s3_loop(download: Callable[..., object]) -> Fetch:
    def fetch(folder: str, access: Access, target: Path) -> None:
        keys, (bucket, prefix) = access.s3, locations.split(folder)
        session = boto3.Session(keys.key_id, keys.secret_key.get_secret_value(), region_name=keys.region)
        client = session.client("s3", endpoint_url=keys.endpoint)
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
            for item in page["Contents"]:
                download(client, bucket, item["Key"], target / item["Key"].rpartition("/")[2])

    return fetch


def _hdfs_loop(download: Callable[..., object]) -> Fetch:
    def fetch(folder: str, access: Access, target: Path) -> None:
        cluster, path = locations.split(folder)
        client = hdfs.InsecureClient(";".join(access.hdfs.namenodes[cluster]), access.hdfs.user)
        for name in client.list(f"/{path}"):
            download(client, f"/{path}/{name}", target / name)

    return fetch


def _hdfs_read(client: hdfs.Client, source: str, target: Path) -> None:
    with client.read(source) as content:
        target.write_bytes(content.read())


LOOPS: dict[str, dict[str, Fetch]] = {
    "s3": {
        "get_object": _s3_loop(
            lambda s3, bucket, key, path: path.write_bytes(
                s3.get_object(Bucket=bucket, Key=key)["Body"].read()
            )
        ),
        "download_file": _s3_loop(lambda s3, bucket, key, path: s3.download_file(bucket, key, str(path))),
    },
    "hdfs": {
        "read": _hdfs_loop(_hdfs_read),
        "download": _hdfs_loop(lambda client, source, path: client.download(source, str(path))),
    },
}
