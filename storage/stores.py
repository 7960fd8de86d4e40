"""Choosing the store, and the credentials, for a URL."""

import threading
from collections.abc import Mapping

from starloom.errors import SpecError
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.storage.folder import FolderStore
from starloom.storage.store import Store

#: Seconds of trouble that are ridden out: by a job, and by a command that somebody waits for.
JOB_PATIENCE, COMMAND_PATIENCE = 180.0, 15.0


class Stores:
    def __init__(self, access: Mapping[str, Access] | Access, patience: float = JOB_PATIENCE) -> None:
        """Take one access for every URL, or one for each of some folders."""
        self._access = {"": access} if isinstance(access, Access) else access
        self._patience = patience
        self._open: dict[tuple[str, str, str], Store] = {}
        self._lock = threading.Lock()

    def at(self, url: str) -> Store:
        within = (root for root in self._access if not root or f"{url}/".startswith(f"{root.rstrip('/')}/"))
        root, scheme = max(within, key=len, default=""), locations.scheme_of(url)
        key = root, scheme, locations.split(url)[0] if scheme == "hdfs" else ""
        with self._lock:
            if key not in self._open:
                self._open[key] = self._connect(self._access.get(root, Access()), *key[1:])
            return self._open[key]

    def _connect(self, access: Access, scheme: str, cluster: str) -> Store:
        """Each store's library is slow to import."""
        match scheme:
            case "":
                return FolderStore(self._patience)
            case "s3":
                from starloom.storage.s3 import S3Store

                return S3Store(access.s3, self._patience)
            case "cos":
                from starloom.storage.cos import CosStore

                return CosStore(access.cos, self._patience)
            case "hdfs":
                from starloom.storage.hdfs import HdfsStore

                return HdfsStore(access.hdfs, cluster, self._patience)
        raise SpecError(f"{scheme}:// is not a store. Give a folder, or an s3://, cos:// or hdfs:// URL.")
