"""Copies of remote files on this node, shared by its processes, within a size cap."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from starloom.home import home
from starloom.spec.schema import Bytes, Record, from_variables
from starloom.spec.snapshot import File
from starloom.storage.store import TRANSFERS, Readable

#: A file is fetched and kept in chunks of this size, so a reader of a few columns takes only those.
CHUNK_BYTES = 8 * 2**20
#: What an entry takes on disk is rounded up to this.
_PAGE_BYTES = 4096


class _Settings(Record):
    cache_dir: Path | None = None
    cache_size: Bytes = 20 * 2**30


class Cache:
    """The least recently used entries go first.

    An entry is a file that only grows, and whoever writes it writes the same bytes. So the bytes
    that a reader finds are right, even while it is written or after its writer was killed.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.capacity, self._folder = capacity, folder
        self._entries = folder / "entries"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._entries.mkdir(mode=0o700, exist_ok=True)
        # Entries are not synced, so those from before a power cut cannot be trusted.
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text()

    @classmethod
    def of_this_node(cls) -> Self:
        settings = from_variables(_Settings)
        return cls(settings.cache_dir or home() / "cache", int(settings.cache_size))

    def name(self, *parts: object) -> str:
        return hashlib.sha256(repr((self._boot, parts)).encode()).hexdigest()

    def read(self, name: str, start: int, stop: int) -> bytes | None:
        with suppress(OSError), open(f"{self._entries}/{name}", "rb", buffering=0) as entry:
            os.utime(entry.fileno())
            if len(content := os.pread(entry.fileno(), stop - start, start)) == stop - start:
                return content
        return None

    def write(self, entries: Mapping[str, bytes]) -> None:
        """A full disk costs a later fetch, and nothing else."""
        needed = sum(_on_disk(len(content)) for content in entries.values())
        if needed > self.capacity:
            return
        with suppress(OSError), ExitStack() as writing:
            with self._locked("used") as counter:
                used = int.from_bytes(os.pread(counter, 8, 0))
                if used + needed > self.capacity:
                    with self._locked("writing"):
                        used = self._evict(min(self.capacity - needed, self.capacity * 9 // 10))
                os.pwrite(counter, (used + needed).to_bytes(8), 0)
                writing.enter_context(self._locked("writing", fcntl.LOCK_SH))
            for name, content in entries.items():
                entry = os.open(f"{self._entries}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    os.write(entry, content)
                finally:
                    os.close(entry)

    def holding(self, name: str) -> AbstractContextManager[object]:
        """So that of several threads and processes that want an entry, one fetches it."""
        return self._locked(f"lock-{name[:2]}")

    def _evict(self, most: int) -> int:
        """Gives the bytes that are left. Counting afresh mends what a killed process left wrong."""
        entries = sorted(os.scandir(self._entries), key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
        used = sum(_on_disk(entry.stat().st_size) for entry in entries)
        while used > most:
            used -= _on_disk(entries[-1].stat().st_size)
            os.unlink(entries.pop())
        return used

    @contextmanager
    def _locked(self, name: str, how: int = fcntl.LOCK_EX) -> Iterator[int]:
        descriptor = os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, how)
            yield descriptor
        finally:
            os.close(descriptor)


class Cached(Readable):
    def __init__(self, origin: Callable[[], Readable], cache: Cache, reader: str) -> None:
        """Entries are kept apart by `reader`, so that nobody is served what the store would refuse."""
        self._origin, self._cache, self._reader = origin, cache, reader

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        if _on_disk(min(file.size, CHUNK_BYTES)) > self._cache.capacity:
            return self._origin().read_range(file, start, stop)
        chunks = range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES)
        read = partial(self._read_chunk, file, start, stop)
        if len(chunks) <= 2:
            return b"".join(map(read, chunks))
        with ThreadPoolExecutor(TRANSFERS // 4) as pool:
            return b"".join(pool.map(read, chunks))

    def fetch_whole(self, files: Sequence[File]) -> None:
        """Keep files of one chunk each, with less work for each than reading them would take."""
        named = {self._name(file, 0): file for file in files}
        if lacking := {
            name: file for name, file in named.items() if not self._cache.read(name, file.size - 1, file.size)
        }:
            self._cache.write(
                dict(zip(lacking, self._origin().read_whole(list(lacking.values())), strict=True))
            )

    def _name(self, file: File, first: int) -> str:
        return self._cache.name(self._reader, file.url, file.size, file.version, first, CHUNK_BYTES)

    def _read_chunk(self, file: File, start: int, stop: int, first: int) -> bytes:
        end = min(first + CHUNK_BYTES, file.size)
        start, stop = max(start, first) - first, min(stop, end) - first
        name = self._name(file, first)
        if (found := self._cache.read(name, start, stop)) is not None:
            return found
        with self._cache.holding(name):
            if (found := self._cache.read(name, start, stop)) is not None:
                return found
            content = self._origin().read_range(file, first, end)
            self._cache.write({name: content})
        return content[start:stop]


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
