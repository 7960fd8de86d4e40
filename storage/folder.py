"""The store for folders on this machine, mounted ones such as CephFS included."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from starloom.errors import NotFoundError, StarloomError, UnavailableError
from starloom.spec.snapshot import File
from starloom.storage.store import Store, changed, check_unchanged

T = TypeVar("T")

#: What a network file system says while its servers are away.
_PASSING = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.EHOSTDOWN}


class FolderStore(Store):
    def read(self, url: str) -> bytes:
        return self._ask(url, Path(url).read_bytes)

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        def read() -> bytes:
            with Path(file.url).open("rb") as source:
                source.seek(start)
                content = source.read(stop - start)
                # Checked after reading, so that bytes written in the meantime are never returned.
                status = os.fstat(source.fileno())
            check_unchanged(file, status.st_size, str(status.st_mtime_ns))
            return content

        try:
            return self._ask(file.url, read)
        except NotFoundError:
            raise changed(file) from None

    def write(self, url: str, content: BinaryIO) -> None:
        self._ask(url, partial(_write, Path(url), content))

    def stat(self, url: str) -> File:
        status = self._ask(url, Path(url).stat)
        if not stat.S_ISREG(status.st_mode):
            raise NotFoundError(f"{url} is not a file.")
        return File(url=url, size=status.st_size, version=str(status.st_mtime_ns))

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        try:
            entries = self._ask(folder, lambda: [(e.path, e.is_dir()) for e in os.scandir(folder)])
        except NotFoundError:
            return
        for path, is_folder in entries:
            if wanted(path):
                yield from self.list(path, wanted) if is_folder else [self.stat(path)]

    def remove(self, url: str) -> None:
        with suppress(NotFoundError):
            self._ask(url, partial(shutil.rmtree if Path(url).is_dir() else os.unlink, url))

    def _ask(self, url: str, action: Callable[[], T]) -> T:
        def explained() -> T:
            try:
                return action()
            except FileNotFoundError:
                raise NotFoundError(f"{url} does not exist.") from None
            except NotADirectoryError:
                raise NotFoundError(f"{url} does not exist: a part of its path is a file.") from None
            except OSError as error:
                kind = UnavailableError if error.errno in _PASSING else StarloomError
                raise kind(f"{url}: {error.strerror}.") from None

        return self._retry(explained)


def _write(path: Path, content: BinaryIO) -> None:
    unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    content.seek(0)
    try:
        with unfinished.open("wb") as file:
            shutil.copyfileobj(content, file, 2**20)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
