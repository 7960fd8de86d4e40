"""The store for HDFS, through WebHDFS."""

import getpass
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

import hdfs
import requests
import urllib3
from hdfs.client import _Request

from starloom.errors import NotFoundError, SpecError, StarloomError, UnavailableError
from starloom.spec import locations
from starloom.spec.access import HdfsAccess
from starloom.spec.snapshot import File
from starloom.storage.store import TRANSFERS, Store, changed, check_unchanged

T = TypeVar("T")

_DEFAULT_PORT = 9870
#: Java exceptions that trying again will not mend. Any other may come from a restart.
_FINAL = {
    *("AccessControlException", "SecurityException", "AuthorizationException", "InvalidToken"),
    *("IllegalArgumentException", "InvalidPathException", "UnsupportedOperationException"),
    *("FileAlreadyExistsException", "ParentNotDirectoryException", "PathComponentTooLongException"),
    *("DSQuotaExceededException", "NSQuotaExceededException"),
}

# It warns of each failed try, and we report the last one ourselves.
logging.getLogger("hdfs.client").setLevel(logging.ERROR)


class _Client(hdfs.Client):  # type: ignore[misc]
    """The library moves on to the next NameNode when one is down or on standby."""

    _list_status_batch = _Request("GET").to_method("LISTSTATUS_BATCH")

    def resolve(self, hdfs_path: str) -> str:
        """As it stands, where the library would expand `#LATEST`."""
        return hdfs_path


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
        self._client = _Client(";".join(urls), timeout=self._timeouts, session=_session(access, urls[0]))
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
                    _explained(file.url),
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
        after, remaining = None, True
        while remaining:
            try:
                statuses, remaining = self._ask(folder, partial(self._page, _path(folder), after))
            except NotFoundError:
                if after:
                    raise
                return
            for status in statuses:
                # A file lists as itself, without a name.
                if (after := status["pathSuffix"]) and wanted(url := locations.join(folder, after)):
                    yield from (
                        [_describe(url, status)] if status["type"] == "FILE" else self.list(url, wanted)
                    )

    def remove(self, url: str) -> None:
        def delete() -> None:
            if not self._client.delete(_path(url), recursive=True) and self._client.status(_path(url), False):
                raise StarloomError(f"{url}: HDFS declined to delete it.")

        self._ask(url, delete)

    def _page(self, path: str, after: str | None) -> tuple[Any, bool]:
        """Some of a folder's entries, and whether more follow."""
        if self._lists_in_pages:
            try:
                page = self._client._list_status_batch(path, startAfter=after).json()["DirectoryListing"]
                return page["partialListing"]["FileStatuses"]["FileStatus"], page["remainingEntries"] > 0
            except hdfs.HdfsError as error:
                if after or error.exception not in (
                    "IllegalArgumentException",
                    "UnsupportedOperationException",
                ):
                    raise
                self._lists_in_pages = False  # Hadoop before 2.8
        return self._client._list_status(path).json()["FileStatuses"]["FileStatus"], False

    def _check(self, file: File) -> None:
        with _explained(file.url):
            now = _describe(file.url, self._client.status(_path(file.url)))
        check_unchanged(file, now.size, now.version)

    def _ask(self, url: str, request: Callable[[], T]) -> T:
        return self._retry(_explained(url)(request))


def _session(access: HdfsAccess, url: str) -> requests.Session:
    session = requests.Session()
    # The environment is read once, here. For each request, that would cost more than the request.
    settings = session.merge_environment_settings(url, {}, None, access.verify, None)
    session.trust_env, session.proxies, session.verify = False, settings["proxies"], settings["verify"]
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(256, 4 * TRANSFERS))
    if not access.kerberos:
        session.params = {"user.name": access.user or getpass.getuser()}
        return session
    try:
        from hdfs.ext.kerberos import KerberosClient
    except ImportError:
        raise SpecError('This HDFS needs Kerberos. Install Starloom with its "kerberos" extra.') from None
    KerberosClient(url, max_concurrency=TRANSFERS, session=session)  # which gives the session its login
    return session


def _path(url: str) -> str:
    return "/" + locations.split(url)[1].rstrip("/")


def _describe(url: str, status: dict[str, Any]) -> File:
    return File(
        url=url, size=status["length"], version=f"{status.get('fileId')}-{status['modificationTime']}"
    )


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except hdfs.HdfsError as error:
        words = str(error).partition("\n")[0][:300]
        if error.exception == "FileNotFoundException":
            raise NotFoundError(f"{url} does not exist.") from None
        is_final = error.exception in _FINAL or words.startswith("Authentication failure")
        raise (StarloomError if is_final else UnavailableError)(f"{url}: HDFS answered: {words}") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # Without the request's URL, which may hold a delegation token.
        host = "/".join(getattr(getattr(error, "request", None), "url", "").split("/")[:3])
        raise UnavailableError(
            f"{url}: WebHDFS did not answer {host and f'at {host} '}({type(error).__name__})."
        ) from None
