"""The store for HDFS, through WebHDFS."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, BinaryIO, TypeVar

import hdfs
import requests

from starloom.errors import NotFoundError, SpecError, StarloomError, UnavailableError
from starloom.spec import locations
from starloom.spec.access import HdfsAccess
from starloom.spec.snapshot import File
from starloom.storage.store import TRANSFERS, Store, changed, check_unchanged
from starloom.storage.webhdfs import WebHdfs, explained

T = TypeVar("T")

_DEFAULT_PORT = 9870
#: Of small files that are read together, one in this many goes by way of the NameNode, and so
#: makes another DataNode known.
_ASKED_EVERY = 32
#: Asking about one file costs about as much as this many entries of a listing.
_ENTRIES_PER_REQUEST = 40


class HdfsStore(Store):
    def __init__(self, access: HdfsAccess, cluster: str, patience: float) -> None:
        """`cluster` is what follows `hdfs://`: a nameservice, or a NameNode's RPC address."""
        super().__init__(patience)
        urls = access.namenodes.get(cluster) or access.namenodes.get("*")
        if not (urls or cluster):
            raise SpecError(
                "hdfs:/// names no cluster. Set HADOOP_CONF_DIR, or give the task an `hdfs_conn_id`."
            )
        urls = urls or [f"http://{cluster.partition(':')[0]}:{_DEFAULT_PORT}"]
        self._client = WebHdfs(urls, access, self._timeouts)
        self._lists_in_pages = True

    def read(self, url: str) -> bytes:
        file = self.stat(url)
        return self.read_range(file, 0, file.size) if file.size else b""

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        content = bytearray()

        def read_on() -> None:
            """A try that breaks off keeps what it got, and the next starts from there."""
            offset = start + len(content)
            try:
                with (
                    explained(file.url),
                    self._client.read(_path(file.url), offset, stop - offset) as source,
                ):
                    while chunk := source.read1(2**20):
                        content.extend(chunk)
            except UnavailableError:
                self._check(file)  # reading past the end of a shorter file fails in the same way
                if start + len(content) < stop:
                    raise
            # WebHDFS has no ETag, so the file is looked at again after it was read.
            self._check(file)
            if start + len(content) < stop:
                raise UnavailableError(f"{file.url}: the DataNode broke off its answer.")

        try:
            self._retry(lambda: read_on() if start + len(content) < stop else self._check(file))
        except NotFoundError:
            raise changed(file) from None
        return bytes(content)

    def read_whole(self, files: Sequence[File]) -> Sequence[bytes]:
        """One request a file where `read_range` makes three, and then one listing to check them all."""

        def read(number: int, file: File) -> bytes | None:
            if not (datanodes := [*self._client.datanodes]) or number % _ASKED_EVERY == 0:
                return self.read_range(file, 0, file.size)
            with suppress(StarloomError), explained(file.url):
                return self._client.read_at(datanodes[number % len(datanodes)], _path(file.url))
            return None

        def checked(file: File, content: bytes | None) -> bytes:
            if content is None or len(content) != file.size:
                return self.read_range(file, 0, file.size)
            if file not in listed:
                self._retry(partial(self._check, file))
            return content

        with ThreadPoolExecutor(TRANSFERS) as pool:
            contents = [*pool.map(read, range(len(files)), files)]
            folders = groupby(locations.parent(file.url) for file in files)
            listed = {file for folder, run in folders for file in self._list_if_cheap(folder, len([*run]))}
            return [*pool.map(checked, files, contents)]

    def write(self, url: str, content: BinaryIO) -> None:
        def upload() -> None:
            # A fresh name for each try, because a broken upload keeps its lease for a minute.
            unfinished = locations.join(locations.parent(_path(url)), f".{uuid.uuid4().hex}._COPYING_")
            content.seek(0)
            try:
                self._client.write(unfinished, iter(partial(content.read, 2**20), b""))
                # With this option a rename is atomic, and fails aloud where a plain one answers false.
                self._client._rename(unfinished, destination=_path(url), renameoptions="OVERWRITE")
            except Exception:
                with suppress(hdfs.HdfsError, requests.RequestException):
                    self._client.delete(unfinished)
                raise

        self._ask(url, upload)

    def stat(self, url: str) -> File:
        status = self._ask(url, partial(self._client.status, _path(url)))
        if status["type"] != "FILE":
            raise NotFoundError(f"{url} is not a file.")
        return _describe(url, status)

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        for url, status in self._entries(folder):
            if wanted(url):
                yield from [_describe(url, status)] if status["type"] == "FILE" else self.list(url, wanted)

    def remove(self, url: str) -> None:
        def delete() -> None:
            if not self._client.delete(_path(url), recursive=True) and self._client.status(_path(url), False):
                raise StarloomError(f"{url}: HDFS declined to delete it.")

        self._ask(url, delete)

    def _entries(self, folder: str) -> Iterator[tuple[str, Any]]:
        after, remaining = None, True
        while remaining:
            try:
                statuses, remaining = self._ask(folder, partial(self._page, _path(folder), after))
            except NotFoundError:
                if after:
                    raise
                return
            for status in statuses:
                if after := status["pathSuffix"]:  # a file lists as itself, without a name
                    yield locations.join(folder, after), status

    def _page(self, path: str, after: str | None) -> tuple[Any, bool]:
        """Some of a folder's entries, and whether more follow."""
        if self._lists_in_pages:
            try:
                page = self._client.list_page(path, startAfter=after).json()["DirectoryListing"]
                return page["partialListing"]["FileStatuses"]["FileStatus"], page["remainingEntries"] > 0
            except hdfs.HdfsError as error:
                if after or error.exception not in (
                    "IllegalArgumentException",
                    "UnsupportedOperationException",
                ):
                    raise
                self._lists_in_pages = False  # Hadoop before 2.8
        return self._client._list_status(path).json()["FileStatuses"]["FileStatus"], False

    def _list_if_cheap(self, folder: str, wanted: int) -> Iterator[File]:
        """The files directly in a folder, unless asking about `wanted` of them is less work."""
        status = wanted > 2 and self._ask(folder, partial(self._client.status, _path(folder), False))
        if status and status.get("childrenNum", 0) <= wanted * _ENTRIES_PER_REQUEST:
            yield from (_describe(url, status) for url, status in self._entries(folder))

    def _check(self, file: File) -> None:
        try:
            with explained(file.url):
                status = self._client.status(_path(file.url))
        except NotFoundError:
            raise changed(file) from None
        check_unchanged(file, status["length"], _describe(file.url, status).version)

    def _ask(self, url: str, request: Callable[[], T]) -> T:
        return self._retry(explained(url)(request))


def _path(url: str) -> str:
    return "/" + locations.split(url)[1].rstrip("/")


def _describe(url: str, status: dict[str, Any]) -> File:
    return File(
        url=url, size=status["length"], version=f"{status.get('fileId')}-{status['modificationTime']}"
    )
