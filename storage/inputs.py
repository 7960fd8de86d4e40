"""How a job reaches the files that it reads: through its mounts and this node's cache."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from starloom.spec import locations
from starloom.spec.access import REVEAL, Credentials
from starloom.spec.snapshot import File
from starloom.storage.cache import CHUNK_BYTES, Cache, Cached
from starloom.storage.mounts import Mounts
from starloom.storage.store import TRANSFERS, Readable
from starloom.storage.stores import JOB_PATIENCE, Stores


class InputFiles(Readable):
    def __init__(self, latest: Callable[[], Credentials], patience: float = JOB_PATIENCE) -> None:
        """`latest` is asked again when a link has expired."""
        credentials = latest()
        self._stores = Stores(credentials.user, patience)
        self._mounts = Mounts(credentials.links, lambda: latest().links, patience)
        self._identities = {
            scheme: access.model_dump_json(context=REVEAL) for scheme, access in credentials.user
        }

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        reader, target = self._route(file)
        return reader.read_range(target, start, stop)

    def fetch(self, files: Iterable[File], readers: int = 1) -> None:
        """Bring remote files into the cache, many at a time, unless they would fill half of it.

        `readers` is how many processes each fetch about as much.
        """
        remote = [file for file in files if locations.scheme_of(self._target(file).url)]
        if remote and 2 * readers * sum(file.size for file in remote) <= self._cache.capacity:
            chunks = [(file, start) for file in remote for start in range(0, file.size, CHUNK_BYTES)]
            with ThreadPoolExecutor(TRANSFERS) as pool:
                [*pool.map(lambda chunk: self.read_range(chunk[0], chunk[1], chunk[1] + 1), chunks)]

    @cached_property
    def _cache(self) -> Cache:
        return Cache.of_this_node()

    def _target(self, file: File) -> File:
        return self._mounts.link_of(file) if locations.is_mounted(file.url) else file

    def _route(self, file: File) -> tuple[Readable, File]:
        target = self._target(file)
        scheme = locations.scheme_of(target.url)
        if target is not file and scheme in ("http", "https"):
            # The server checked the grant when it signed the link, so all who hold one share the copy.
            return Cached(self._mounts, self._cache, target.url.partition("?")[0]), file
        store = self._stores.at(target.url)
        return Cached(store, self._cache, self._identities[scheme]) if scheme else store, target
