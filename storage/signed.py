"""Reading an object through a signed URL, which costs a fraction of a call through boto3."""

import os
import re
from functools import cache

from botocore import exceptions as boto
from botocore.awsrequest import AWSPreparedRequest
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from starloom.errors import StarloomError, UnavailableError
from starloom.spec.snapshot import File
from starloom.storage.store import TRANSFERS, changed, check_unchanged


def read_signed(link: str, file: File, start: int, stop: int) -> bytes:
    """One try. Errors name `file` and never the link, which is a secret."""
    origin = "/".join(link.split("/", 3)[:3])
    request = AWSPreparedRequest("GET", link, {"Range": f"bytes={start}-{stop - 1}"}, None, False)  # type: ignore[arg-type]
    try:
        answer = _session(origin).send(request)
    except boto.BotoCoreError as error:
        raise UnavailableError(f"{file.url}: {origin} did not answer ({type(error).__name__}).") from None
    if answer.status_code in (404, 416):
        raise changed(file)
    if answer.status_code not in (200, 206):
        if b"expired" in answer.content.lower():
            raise UnavailableError(f"{file.url}: the link or the session token for it has expired.")
        code = re.search(rb"<Code>(\w+)</Code>", answer.content)
        raise refusal(file.url, answer.status_code, code[1].decode() if code else str(answer.status_code))
    content: bytes = answer.content
    # Servers treat If-Match differently, so the answer's own ETag is compared.
    size = answer.headers.get("Content-Range", f"/{len(content)}").rpartition("/")[2]
    check_unchanged(file, int(size), answer.headers.get("ETag", "").strip('"'))
    if answer.status_code == 200:
        content = content[start:stop]
    if len(content) != stop - start:
        raise UnavailableError(f"{file.url}: {origin} broke off its answer.")
    return content


def refusal(url: str, status: int, words: str) -> StarloomError:
    kind = UnavailableError if status >= 500 or status in (408, 429) else StarloomError
    return kind(f"{url}: the store answered {words}")


@cache
def _session(origin: str) -> URLLib3Session:
    return URLLib3Session(
        verify=os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE") or True,  # type: ignore[arg-type]
        proxies=get_environ_proxies(origin),
        timeout=(10, 60),  # type: ignore[arg-type]
        max_pool_connections=4 * TRANSFERS,
    )
