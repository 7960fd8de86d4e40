"""The store for folders on this machine, mounted ones included."""

import io
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from starloom.errors import NotFoundError, StarloomError
from starloom.spec.snapshot import File
from starloom.storage.store import changed


class FolderStore:
    def read(self, url: str) -> bytes:
        with _explained(url):
            return Path(url).read_bytes()

    def write(self, url: str, content: BinaryIO) -> None:
        path = Path(url)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        with _explained(url):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    shutil.copyfileobj(content, file, 2**20)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def stat(self, url: str) -> File:
        with _explained(url):
            status = Path(url).stat()
        if not stat.S_ISREG(status.st_mode):
            raise NotFoundError(f"{url} is not a file.")
        return _describe(url, status)

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        if not Path(folder).is_dir():
            return
        with _explained(folder), os.scandir(folder) as entries:
            for entry in entries:
                if wanted(entry.path):
                    yield from self.list(entry.path, wanted) if entry.is_dir() else [self.stat(entry.path)]

    def open(self, file: File) -> BinaryIO:
        try:
            with _explained(file.url):
                return _PinnedFile(file)
        except NotFoundError:
            raise changed(file) from None

    def remove(self, folder: str) -> None:
        with suppress(NotFoundError), _explained(folder):
            shutil.rmtree(folder)


class _PinnedFile(io.FileIO):
    def __init__(self, file: File) -> None:
        super().__init__(file.url)
        self._pinned = file

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        # Checked after reading, so that bytes written in the meantime are never returned.
        if _describe(self._pinned.url, os.fstat(self.fileno())) != self._pinned:
            raise changed(self._pinned)
        return content


def _describe(url: str, status: os.stat_result) -> File:
    return File(url=url, size=status.st_size, version=str(status.st_mtime_ns))


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError(f"{url} does not exist.") from None
    except OSError as error:
        raise StarloomError(f"{url}: {error.strerror}.") from None
