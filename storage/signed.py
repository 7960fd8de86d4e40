"""Reading an object of S3 or COS through a signed URL."""

import os
import re

from starloom.errors import StarloomError, UnavailableError
from starloom.spec.snapshot import File
from starloom.storage import transfer
from starloom.storage.store import changed, check_unchanged


def read_signed(link: str, file: File, start: int, stop: int) -> bytes:
    """One try. Errors name `file` and never the link, which is a secret."""
    bundle = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")
    status, content, headers = transfer.get(link, f"Range: bytes={start}-{stop - 1}", bundle or True)
    if not status:
        raise UnavailableError(f"{file.url}: the store did not answer: {content.decode()}")
    if status in (404, 416):
        raise changed(file)
    if status not in (200, 206):
        if b"expired" in content.lower():
            raise UnavailableError(f"{file.url}: the link or the session token for it has expired.")
        code = re.search(rb"<Code>(\w+)</Code>", content)
        raise refusal(file.url, status, code[1].decode() if code else str(status))
    # Servers treat If-Match differently, so the answer's own ETag is compared.
    size = int(headers[b"content-range"].rpartition(b"/")[2]) if status == 206 else len(content)
    check_unchanged(file, size, headers.get(b"etag", b"").decode().strip('"'))
    content = content[start:stop] if status == 200 else content
    if len(content) != stop - start:
        raise UnavailableError(f"{file.url}: the store broke off its answer.")
    return content


def refusal(url: str, status: int, words: str) -> StarloomError:
    kind = UnavailableError if status >= 500 or status in (408, 429) else StarloomError
    return kind(f"{url}: the store answered {words}")
