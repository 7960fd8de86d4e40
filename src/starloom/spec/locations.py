"""Locations: paths on this machine and URLs in a store."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from starloom.errors import SpecError
from starloom.spec.schema import suggest

STORE_SCHEMES = ("s3", "cos", "hdfs")
#: These are read-only, and reach a job as links that the server makes.
MOUNT_SCHEMES = ("dataset", "drive")

#: What Hadoop and Spark call the same stores.
_ALIASES = {"s3a": "s3", "cosn": "cos"}


def scheme_of(location: str) -> str:
    """The scheme of a URL, or "" for a path."""
    scheme, separator, _ = location.partition("://")
    return scheme if separator and "/" not in scheme else ""


def is_mounted(location: str) -> bool:
    return scheme_of(location) in MOUNT_SCHEMES


def split(url: str) -> tuple[str, str]:
    """A URL's bucket, cluster or dataset, and the path in it. Nothing is unescaped."""
    authority, _, path = url.partition("://")[2].partition("/")
    return authority, path


def resolve(location: str | os.PathLike[str], base: Path) -> str:
    """Make a location absolute, so that it means the same to every process."""
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise SpecError("A location is empty. Give a path or a URL.")
    if not (given := scheme_of(text)):
        return os.path.normpath(base.absolute() / os.path.expanduser(text))
    scheme, known = _ALIASES.get(given, given), STORE_SCHEMES + MOUNT_SCHEMES
    if scheme not in known:
        raise SpecError(f'Starloom cannot open "{given}://". {suggest(given, known)}')
    if scheme in STORE_SCHEMES and "@" in split(text)[0]:
        raise SpecError("A location must not hold credentials. Use a connection or the environment.")
    if {".", ".."} & set(text.split("/")):
        raise SpecError(f'{text}: a URL cannot hold "." or ".." as a name.')
    return scheme + text.removeprefix(given)


def resolve_output(location: str | os.PathLike[str], base: Path) -> str:
    url = resolve(location, base)
    if is_mounted(url):
        raise SpecError(f"{url}: datasets and drives are read-only to jobs. Write to a folder or a store.")
    return url


def join(folder: str, *names: object) -> str:
    return "/".join([folder.rstrip("/"), *map(str, names)])


def parent(location: str) -> str:
    return location.rpartition("/")[0]


def is_loopback(url: str) -> bool:
    """Such a server is reached directly, so that a proxy never sees its token."""
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
