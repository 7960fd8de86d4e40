"""Locations: paths on this machine and URLs in a store."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from starloom.errors import SpecError

SCHEMES = ("s3",)


def scheme_of(location: str) -> str:
    """The scheme of a URL, or "" for a path."""
    scheme, separator, _ = location.partition("://")
    return scheme if separator else ""


def resolve(location: str | os.PathLike[str], base: Path) -> str:
    """Make a location absolute, so that it means the same to every process."""
    text = os.fspath(location).removeprefix("file://")
    scheme = scheme_of(text)
    if not text:
        raise SpecError("A location is empty. Give a path or an s3:// URL.")
    if not scheme:
        return os.path.normpath(base.absolute() / os.path.expanduser(text))
    if scheme not in SCHEMES:
        raise SpecError(f'Starloom cannot open "{scheme}://". Give a path or an s3:// URL.')
    if "@" in text.split("/")[2]:
        raise SpecError("A location must not hold credentials. Use a connection or the environment.")
    return text


def join(folder: str, *names: object) -> str:
    return "/".join([folder.rstrip("/"), *map(str, names)])


def parent(location: str) -> str:
    return location.rpartition("/")[0]


def is_loopback(url: str) -> bool:
    """Such a server is reached directly, so that a proxy never sees its token."""
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
