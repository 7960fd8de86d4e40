"""S3 servers on loopback."""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import boto3
import httpx

from starloom.spec.access import Access, S3Access
from tests.support.processes import eventually, free_port
from tests.testbed.server import KEY_ID, SECRET


@dataclass
class S3Server:
    endpoint: str

    @property
    def access(self):
        return Access(
            s3=S3Access(key_id=KEY_ID, secret_key=SECRET, endpoint=self.endpoint, region="us-east-1")
        )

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
def moto():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            endpoint = f"http://127.0.0.1:{port}"
            eventually(lambda: httpx.get(endpoint, trust_env=False).is_success, ignoring=httpx.TransportError)
            yield S3Server(endpoint)
        finally:
            server.kill()
