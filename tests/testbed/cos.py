"""A stand-in for Tencent COS, which has no server to install: MinIO behind `cos_proxy`."""

import sys
from contextlib import ExitStack
from pathlib import Path

from tests.testbed import network
from tests.testbed.minio import Minio
from tests.testbed.server import KEY_ID, REGION, SECRET, Server, http_get, reserve_port

DOMAIN = "cos.test"
# A hosts file has no wildcards, so only these buckets have a name that resolves.
BUCKETS = tuple(f"bucket{number}-1250000000" for number in range(8))
HOST_NAMES = (DOMAIN, *(f"{bucket}.{DOMAIN}" for bucket in BUCKETS))


def minio_client(endpoint):
    """A client for the MinIO behind the proxy, to which none of COS's rules apply."""
    # Every command in the private network would wait for this import, through HOST_NAMES.
    import boto3
    from botocore.config import Config

    config = Config(s3={"addressing_style": "path"})
    return boto3.Session(KEY_ID, SECRET, region_name=REGION).client(
        "s3", endpoint_url=endpoint, config=config
    )


class Cos(Server):
    """Holds the `BUCKETS`. Its listings leave out whatever was written in the last `lag` seconds."""

    key_id, secret, region = KEY_ID, SECRET, REGION

    def __init__(self, folder, lag=2.0):
        super().__init__(folder)
        self.lag = lag
        self._port = reserve_port()
        self.endpoint = f"http://{DOMAIN}:{self._port}"
        self._minio = Minio(self.folder / "minio", domain=DOMAIN)
        self._behind = ExitStack()

    def stop(self):
        super().stop()
        self._minio.stop()

    def _create(self):
        network.require_private("COS")
        self._behind.enter_context(self._minio)
        client = minio_client(self._minio.endpoint)
        for bucket in BUCKETS:
            client.create_bucket(Bucket=bucket)

    def _start(self):
        self._minio.start()
        proxy = [sys.executable, "-m", "tests.testbed.cos_proxy"]
        arguments = [str(self._port), self._minio.endpoint, str(self.lag)]
        self._start_daemon("proxy", *proxy, *arguments, cwd=Path(__file__).parents[2])
        self._wait_until(lambda: http_get(self.endpoint).is_client_error)

    def _close(self):
        super()._close()
        self._behind.close()
