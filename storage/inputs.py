"""How a job reaches the files that it reads: through its mounts and this node's cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial

from starloom.spec import locations
from starloom.spec.access import REVEAL, Credentials
from starloom.spec.snapshot import File
from starloom.storage.cache import CHUNK_BYTES, Cache, Cached
from starloom.storage.mounts import Mounts
from starloom.storage.store import TRANSFERS, Readable
from starloom.storage.stores import JOB_PATIENCE, Stores

#: Files up to this size are fetched in batches, of which two are under way at a time.
_SMALL_BYTES = 2**20
_BATCH_FILES, _BATCH_BYTES = 500, 32 * 2**20


class InputFiles(Readable):
    def __init__(self, latest: Callable[[], Credentials], patience: float = JOB_PATIENCE) -> None:
        """`latest` is asked again when a link has expired."""
        credentials = latest()
        self._user, self._stores = credentials.user, Stores(credentials.user, patience)
        self._mounts = Mounts(credentials.links, lambda: latest().links, patience)
        self._cached = cache(self._cached_for)

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        reader, target = self._route(file)
        return reader.read_range(target, start, stop)

    def fetch(self, files: Sequence[File]) -> None:
        """Bring remote files into the cache, many at a time, unless they would fill half of it."""
        self.fetch_small(files, 1, lambda: None)
        self.fetch_large(files, 1)

    def fetch_small(self, files: Sequence[File], readers: int, pulse: Callable[[], None]) -> None:
        """`readers` is how many processes each fetch about as much."""
        small = defaultdict(list)
        for reader, file in self._worth_fetching(files, readers):
            if 0 < file.size <= _SMALL_BYTES:
                small[reader].append(file)
        batches = [(reader, batch) for reader in small for batch in _batches(small[reader])]
        with ThreadPoolExecutor(2) as pool:
            for _ in pool.map(lambda pair: pair[0].fetch_whole(pair[1]), batches):
                pulse()

    def fetch_large(self, files: Sequence[File], readers: int) -> None:
        large = self._worth_fetching(files, readers) if any(f.size > _SMALL_BYTES for f in files) else []
        chunks = [
            (r, f, at) for r, f in large if f.size > _SMALL_BYTES for at in range(0, f.size, CHUNK_BYTES)
        ]
        with ThreadPoolExecutor(TRANSFERS // 2) as pool:
            list(pool.map(lambda chunk: chunk[0].read_range(chunk[1], chunk[2], chunk[2] + 1), chunks))

    def _worth_fetching(self, files: Sequence[File], readers: int) -> list[tuple[Cached, File]]:
        remote = [(reader, file) for reader, file in map(self._route, files) if isinstance(reader, Cached)]
        fits = remote and 2 * readers * sum(file.size for _, file in remote) <= self._cache.capacity
        return remote if fits else []

    @cached_property
    def _cache(self) -> Cache:
        return Cache.of_this_node()

    def _route(self, file: File) -> tuple[Readable, File]:
        target = self._mounts.link_of(file) if locations.is_mounted(file.url) else file
        scheme = locations.scheme_of(target.url)
        if target is not file and scheme in ("http", "https"):
            # The server checked the grant when it signed the link, so all who hold one share the copy.
            return self._cached("", ""), file
        if not scheme:
            return self._stores.at(target.url), target
        return self._cached(scheme, locations.split(target.url)[0]), target

    def _cached_for(self, scheme: str, authority: str) -> Cached:
        """A store is connected to only when something is not in the cache, as that takes a while."""
        origin = partial(self._stores.at, f"{scheme}://{authority}/") if scheme else lambda: self._mounts
        return Cached(origin, self._cache, self._user.only(scheme).model_dump_json(context=REVEAL))


def _batches(files: list[File]) -> Iterator[list[File]]:
    size = min(_BATCH_FILES, _BATCH_BYTES // max(file.size for file in files))
    return (files[start : start + size] for start in range(0, len(files), size))
