"""Choosing the store, and the credentials, for a URL."""

import threading
from collections.abc import Mapping

from starloom.spec.access import S3Access
from starloom.spec.locations import scheme_of
from starloom.storage.folder import FolderStore
from starloom.storage.store import Store

_FOLDERS = FolderStore()


class Stores:
    def __init__(self, access: Mapping[str, S3Access] | S3Access, *, patient: bool = True) -> None:
        """Take one access for every URL, or one for each of some folders."""
        self._access = {"s3:/": access} if isinstance(access, S3Access) else access
        self._patient = patient
        self._open: dict[str, Store] = {}
        self._lock = threading.Lock()

    def at(self, url: str) -> Store:
        if not scheme_of(url):
            return _FOLDERS
        from starloom.storage.s3 import S3Store  # boto3 is slow to import

        root = max((r for r in self._access if url.startswith(f"{r.rstrip('/')}/")), key=len, default="")
        with self._lock:
            if root not in self._open:
                self._open[root] = S3Store(self._access.get(root, S3Access()), patient=self._patient)
            return self._open[root]
