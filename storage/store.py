"""What every kind of store can do."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, Protocol, cast

import tenacity

from starloom.errors import DataError, UnavailableError
from starloom.spec.snapshot import File

#: How many requests one process keeps in flight when it moves many files.
TRANSFERS = 16
#: Spark and Hadoop write this into a folder when its last file is there.
MARKER = "_SUCCESS"


class Listing(Protocol):
    """The part of a store that pinning needs."""

    def stat(self, url: str) -> File: ...

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]: ...


class Readable(ABC):
    @abstractmethod
    def read_range(self, file: File, start: int, stop: int) -> bytes:
        """Bytes within a file. Fails if it is no longer the one that was pinned."""

    def read_whole(self, files: Sequence[File]) -> Sequence[bytes]:
        """Many small files at once."""
        with ThreadPoolExecutor(TRANSFERS) as pool:
            return list(pool.map(lambda file: self.read_range(file, 0, file.size), files))

    def open(self, file: File) -> BinaryIO:
        """A seekable reader, as libraries want one."""
        return cast(BinaryIO, PinnedFile(self, file))


class Store(Readable):
    """Objects by URL. What is absent raises `NotFoundError`, and silence `UnavailableError`."""

    def __init__(self, patience: float) -> None:
        """`patience` is how many seconds of trouble each call rides out."""
        self._timeouts = (10, 60) if patience else (2, 5)
        self._retry = retrying(patience)

    @abstractmethod
    def read(self, url: str) -> bytes: ...

    @abstractmethod
    def write(self, url: str, content: BinaryIO) -> None:
        """Store `content`, which must be seekable, so that a reader sees all of it or none."""

    @abstractmethod
    def stat(self, url: str) -> File: ...

    @abstractmethod
    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        """Every file below `folder`, at any depth, in no set order.

        A store may save work by passing over a folder or file whose URL is not `wanted`.
        """

    @abstractmethod
    def remove(self, url: str) -> None:
        """Delete a file, or everything below a folder. Neither need exist."""

    def link(self, url: str, seconds: int) -> str:
        """A URL that reads this one object for a while or, in a store that has none such, `url` itself."""
        return url


class PinnedFile(io.RawIOBase):
    def __init__(self, store: Readable, file: File) -> None:
        self._store, self._file, self._at = store, file, 0
        #: What the store raised, for a caller whose library hides it.
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._file.size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._at + size, self._file.size)
        try:
            content = self._store.read_range(self._file, self._at, stop) if stop > self._at else b""
        except Exception as error:
            self.failure = error
            raise
        self._at += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def retrying(patience: float) -> tenacity.Retrying:
    """Calls a function again, ever more slowly, while it raises `UnavailableError`."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        wait=tenacity.wait_exponential(0.1, max=4) + tenacity.wait_random(0, 0.3),
        stop=tenacity.stop_after_delay(patience),
        reraise=True,
    )


def check_unchanged(pinned: File, size: int, version: str) -> None:
    if size != pinned.size or pinned.version not in ("", version):
        raise changed(pinned)


def changed(file: File) -> DataError:
    return DataError(
        f"{file.url} was changed or removed after it was pinned. "
        "Start a new job, or register a new dataset version, to read it as it is now."
    )
