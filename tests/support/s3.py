"""S3 servers on loopback."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import boto3
import httpx
import pytest
from filelock import FileLock

from starloom.home import cache
from starloom.spec.access import S3Access
from tests.support.processes import eventually, free_port

KEY_ID, SECRET = "test-key", "planted-secret-7Qx"
MINIO = "minio-server=2025.01.20.14.49.07"


@dataclass
class S3Server:
    endpoint: str

    @property
    def access(self):
        return S3Access(key_id=KEY_ID, secret_key=SECRET, endpoint=self.endpoint, region="us-east-1")

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def make_bucket(self, name):
        session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
        session.client("s3", endpoint_url=self.endpoint).create_bucket(Bucket=name)
        return f"s3://{name}"


@contextmanager
def _serving(command, port, ready_path, environment=None):
    endpoint = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            eventually(
                lambda: httpx.get(endpoint + ready_path, trust_env=False).is_success,
                ignoring=httpx.TransportError,
            )
            yield S3Server(endpoint)
        finally:
            server.kill()


def moto():
    port = free_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, "/")


def minio(folder):
    port = free_port()
    environment = os.environ | {
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [_minio_program(), "server", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    return _serving([*command, folder / "data"], port, "/minio/health/cluster", environment)


def _minio_program():
    if found := shutil.which("minio"):
        return found
    prefix = cache() / "testbed" / MINIO
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.parent / "lock"):
        if not (prefix / "bin/minio").exists():
            if not shutil.which("micromamba"):
                pytest.fail("The live tests need `minio`, or `micromamba` to install it with, on PATH.")
            subprocess.run(
                [
                    "micromamba",
                    "create",
                    "-qy",
                    "-r",
                    prefix.parent / "mamba",
                    "-p",
                    prefix,
                    "-c",
                    "conda-forge",
                    MINIO,
                ],
                check=True,
            )
    return prefix / "bin/minio"
