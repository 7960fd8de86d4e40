"""Plain HTTP downloads through libcurl.

With many small files the client's own work is the limit. A request costs this about a fifth of what
it costs boto3 or requests, and it holds Python's lock for almost none of that.
"""

import ctypes
import io
import os
import sys
from importlib.metadata import files
from typing import NamedTuple

import certifi

if "tensorflow" in sys.modules:
    # It exports an older libcurl of its own, which pycurl would otherwise be bound to.
    for _file in files("pycurl") or ():
        if "pycurl.cpython" in _file.name or "pycurl.abi" in _file.name:
            ctypes.CDLL(str(_file.locate()), os.RTLD_NOW | os.RTLD_DEEPBIND)

import pycurl

_CONNECT_SECONDS, _SILENT_SECONDS = 10, 60

#: Each keeps its connections open for the next request.
_idle: list[pycurl.Curl] = []
os.register_at_fork(after_in_child=_idle.clear)


class Answer(NamedTuple):
    #: 0 if none came whole. `content` then says why, without the URL, which may be a secret.
    status: int
    content: bytes
    #: By their names in lower case.
    headers: dict[bytes, bytes]


def get(url: str, header: str = "", verify: bool | str = True) -> Answer:
    """`verify` may name a bundle of certificates. Redirects are not followed."""
    try:
        curl = _idle.pop()
    except IndexError:
        curl = _new_handle()
    body, head = io.BytesIO(), io.BytesIO()
    options = {
        pycurl.URL: url,
        pycurl.HTTPHEADER: [header or "Accept: */*"],
        pycurl.CAINFO: verify if isinstance(verify, str) else certifi.where(),
        pycurl.SSL_VERIFYPEER: bool(verify),
        pycurl.SSL_VERIFYHOST: 2 * bool(verify),
        pycurl.WRITEDATA: body,
        pycurl.WRITEHEADER: head,
    }
    try:
        for option, value in options.items():
            curl.setopt(option, value)
        curl.perform()
        lines = (line.partition(b":") for line in head.getvalue().splitlines())
        headers = {name.lower(): value.strip() for name, _, value in lines}
        return Answer(curl.getinfo(pycurl.RESPONSE_CODE), body.getvalue(), headers)
    except pycurl.error as error:
        return Answer(0, str(error.args[-1]).encode(), {})
    finally:
        body.close()
        _idle.append(curl)


def _new_handle() -> pycurl.Curl:
    curl = pycurl.Curl()
    curl.setopt(pycurl.NOSIGNAL, True)
    curl.setopt(pycurl.PATH_AS_IS, True)
    curl.setopt(pycurl.BUFFERSIZE, 2**19)
    curl.setopt(pycurl.CONNECTTIMEOUT, _CONNECT_SECONDS)
    curl.setopt(pycurl.LOW_SPEED_LIMIT, 1)
    curl.setopt(pycurl.LOW_SPEED_TIME, _SILENT_SECONDS)
    return curl
