"""MinIO. It checks keys and listens on loopback by default, so it may run outside the private network too."""

import os

from tests.testbed import programs
from tests.testbed.server import KEY_ID, REGION, SECRET, Server, http_get, reserve_port


class Minio(Server):
    """With a `domain`, it also serves each bucket at `BUCKET.domain`."""

    key_id, secret, region = KEY_ID, SECRET, REGION

    def __init__(self, folder, domain=None, host="127.0.0.1"):
        super().__init__(folder)
        self._address = f"{host}:{reserve_port()}"
        self.endpoint = f"http://{self._address}"
        self._environment = {
            "PATH": os.defpath,
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.key_id,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_UPDATE": "off",
        }
        if domain:
            self._environment["MINIO_DOMAIN"] = domain

    def _create(self):
        (self.folder / "data").mkdir(exist_ok=True)

    def _start(self):
        command = [programs.minio(), "server", "--address", self._address, self.folder / "data"]
        self._start_daemon("minio", *command)
        self._wait_until(lambda: http_get(f"{self.endpoint}/minio/health/cluster").is_success)
