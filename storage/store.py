"""What every kind of store can do."""

from collections.abc import Callable, Hashable, Iterator
from typing import BinaryIO, Protocol

from starloom.errors import DataError
from starloom.spec.snapshot import File


class Store(Hashable, Protocol):
    """Objects by URL. What is absent raises `NotFoundError`, and silence `UnavailableError`."""

    def read(self, url: str) -> bytes: ...

    def write(self, url: str, content: BinaryIO) -> None:
        """Store `content` so that a reader sees all of it or none."""

    def stat(self, url: str) -> File: ...

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        """Every file below `folder`, at any depth, in no set order.

        A store may save work by passing over a folder or file whose URL is not `wanted`.
        """

    def open(self, file: File) -> BinaryIO:
        """A seekable reader that fails if the file is no longer the one that was pinned."""

    def remove(self, folder: str) -> None:
        """Delete everything below `folder`, which need not exist."""


def changed(file: File) -> DataError:
    return DataError(
        f"{file.url} was changed or removed after this job pinned it. "
        "Start a new job to train on it as it is now."
    )
