"""Copies of remote files on this node, shared by its processes, within a size cap."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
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
    """Entries are files that appear whole. The least recently used go first."""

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

    def write(self, name: str, content: bytes) -> None:
        """Call while holding the entry. A full disk costs a later fetch, and nothing else."""
        path = f"{self._entries}/{name}"
        with suppress(OSError):
            if self._make_room(f"{path}.partial", len(content)):
                with open(f"{path}.partial", "r+b") as entry:
                    entry.write(content)
                os.replace(f"{path}.partial", path)

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """So that of several threads and processes that want an entry, one fetches it."""
        with self._locked(f"lock-{name[:2]}"):
            yield

    def _make_room(self, path: str, size: int) -> bool:
        """Make the file at its full size, so that whoever counts the entries next counts it too."""
        needed = _on_disk(size)
        if needed > self.capacity:
            return False
        with self._locked("used") as counter:
            used = int.from_bytes(os.pread(counter, 8, 0))
            if used + needed > self.capacity:
                used = self._evict(min(self.capacity - needed, self.capacity * 9 // 10))
            os.pwrite(counter, (used + needed).to_bytes(8), 0)
            with open(path, "wb", buffering=0) as entry:
                entry.truncate(size)
        return True

    def _evict(self, most: int) -> int:
        """Gives the bytes that are left. Counting afresh mends what a killed process left wrong."""
        entries = {}
        for entry in os.scandir(self._entries):
            name = entry.path.removesuffix(".partial")
            for path in (entry.path, name):  # it may be finished meanwhile
                with suppress(FileNotFoundError):
                    entries[name] = os.stat(path)
                    break
        used = sum(_on_disk(status.st_size) for status in entries.values())
        for name in sorted(entries, key=lambda name: entries[name].st_mtime_ns):
            if used <= most:
                break
            for path in (f"{name}.partial", name):
                Path(path).unlink(missing_ok=True)
            used -= _on_disk(entries[name].st_size)
        return used

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        descriptor = os.open(f"{self._folder}/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)


class Cached(Readable):
    def __init__(self, origin: Readable, cache: Cache, reader: str) -> None:
        """Entries are kept apart by `reader`, so that nobody is served what the store would refuse."""
        self._origin, self._cache, self._reader = origin, cache, reader

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        chunks = range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES)
        read = partial(self._read_chunk, file, start, stop)
        if len(chunks) <= 2:
            return b"".join(map(read, chunks))
        with ThreadPoolExecutor(TRANSFERS // 4) as pool:
            return b"".join(pool.map(read, chunks))

    def _read_chunk(self, file: File, start: int, stop: int, first: int) -> bytes:
        end = min(first + CHUNK_BYTES, file.size)
        start, stop = max(start, first) - first, min(stop, end) - first
        name = self._cache.name(self._reader, file.url, file.size, file.version, first, end)
        if (found := self._cache.read(name, start, stop)) is not None:
            return found
        with self._cache.holding(name):
            if (found := self._cache.read(name, start, stop)) is not None:
                return found
            content = self._origin.read_range(file, first, end)
            self._cache.write(name, content)
        return content[start:stop]


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
