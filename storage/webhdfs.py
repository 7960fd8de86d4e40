"""Connecting to WebHDFS, and putting its errors into words."""

import getpass
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from urllib.parse import parse_qsl, quote, urlencode

import hdfs
import requests
import urllib3
from hdfs.client import _Request

from starloom.errors import NotFoundError, SpecError, StarloomError, UnavailableError
from starloom.spec.access import HdfsAccess
from starloom.storage import transfer
from starloom.storage.store import TRANSFERS

_PREFIX = "/webhdfs/v1"
#: Java exceptions that trying again will not mend. Any other may come from a restart.
_FINAL = {
    *("AccessControlException", "SecurityException", "AuthorizationException", "InvalidToken"),
    *("IllegalArgumentException", "InvalidPathException", "UnsupportedOperationException"),
    *("FileAlreadyExistsException", "ParentNotDirectoryException", "PathComponentTooLongException"),
    *("DSQuotaExceededException", "NSQuotaExceededException"),
}

# It warns of each failed try, and we report the last one ourselves.
logging.getLogger("hdfs.client").setLevel(logging.ERROR)


class WebHdfs(hdfs.Client):  # type: ignore[misc]
    """The library moves on to the next NameNode when one is down or on standby."""

    list_page = _Request("GET").to_method("LISTSTATUS_BATCH")

    def __init__(self, urls: list[str], access: HdfsAccess, timeouts: tuple[int, int]) -> None:
        session = _session(access, urls[0])
        session.hooks["response"].append(self._follow)
        super().__init__(";".join(urls), timeout=timeouts, session=session)
        #: For each DataNode that a read was sent to, the query that opens a whole file there.
        self.datanodes: dict[str, str] = {}
        self._decodes_twice = cache(self._try_decoding)

    def resolve(self, hdfs_path: str) -> str:
        """As it stands, where the library would expand `#LATEST`."""
        return hdfs_path

    def read_at(self, datanode: str, path: str) -> bytes | None:
        """A whole file, without asking a NameNode the way: any DataNode can serve any file."""
        if not (query := self.datanodes.get(datanode)):
            return None
        answer = transfer.get(self._aim(datanode, quote(path), query), verify=self._session.verify)
        if answer.status != 200:
            self.datanodes.pop(datanode, None)
        return answer.content if answer.status == 200 else None

    def _follow(self, answer: requests.Response, **_: object) -> None:
        datanode, prefix, rest = answer.headers.get("Location", "").partition(_PREFIX)
        if answer.is_redirect and prefix:
            path, _mark, query = rest.partition("?")
            kept = {name: value for name, value in parse_qsl(query) if name not in ("offset", "length")}
            if kept.get("op") == "OPEN":
                self.datanodes[datanode] = urlencode(kept)
            answer.headers["Location"] = self._aim(datanode, path, query)

    def _aim(self, datanode: str, path: str, query: str) -> str:
        """Some releases of Hadoop unescape a path twice, or read "+" as a space, and open another file."""
        path = path.replace("+", "%2B")
        if "%25" in path:
            login = {
                n: v for n, v in parse_qsl(query) if n in ("user.name", "delegation", "namenoderpcaddress")
            }
            path = path.replace("%", "%25") if self._decodes_twice(datanode, urlencode(login)) else path
        return f"{datanode}{_PREFIX}{path}?{query}"

    def _try_decoding(self, datanode: str, login: str) -> bool:
        """Ask for a file that is not there, and see how the answer spells it."""
        name = uuid.uuid4().hex
        answer = self._request("GET", f"{datanode}{_PREFIX}/{name}%2541?op=OPEN&{login}")
        if name not in answer.text:
            raise hdfs.HdfsError("A DataNode answered %s.", answer.status_code)
        return f"{name}A" in answer.text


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


@contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except hdfs.HdfsError as error:
        words = str(error).partition("\n")[0][:300]
        if error.exception == "FileNotFoundException":
            raise NotFoundError(f"{url} does not exist.") from None
        is_final = error.exception in _FINAL or words.startswith(
            ("Authentication failure", "Permission denied")
        )
        raise (StarloomError if is_final else UnavailableError)(f"{url}: HDFS answered: {words}") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # Without the request's URL, which may hold a delegation token.
        host = "/".join(getattr(getattr(error, "request", None), "url", "").split("/")[:3])
        raise UnavailableError(
            f"{url}: WebHDFS did not answer {host and f'at {host} '}({type(error).__name__})."
        ) from None
