"""The store for Tencent's COS: S3's protocol, with COS's own rules."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from starloom.errors import NotFoundError, SpecError, UnavailableError
from starloom.spec import locations
from starloom.spec.access import S3Access
from starloom.spec.snapshot import File
from starloom.storage.s3 import S3Store
from starloom.storage.store import MARKER

#: A listing is believed when it has stayed the same for this long.
SETTLE_SECONDS = 3.0
_MOST_LISTINGS = 20


class CosStore(S3Store):
    addressing = "virtual"

    def __init__(self, access: S3Access, patience: float) -> None:
        # Left to itself, boto3 would offer COS this machine's AWS identity.
        if not (access.key_id and access.secret_key and access.region):
            raise SpecError(
                "cos:// needs keys and a region. Set COS_SECRET_ID, COS_SECRET_KEY and COS_REGION, "
                "or give the task a `cos_conn_id`."
            )
        endpoint = access.endpoint or f"https://cos.{access.region}.myqcloud.com"
        super().__init__(access.model_copy(update={"endpoint": endpoint}), patience)
        self._client.meta.events.register("provide-client-params.s3", _check_bucket)

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        """Listings lag behind writes, and pinning half a partition would lose samples in silence."""
        earlier = None
        for _ in range(_MOST_LISTINGS):
            found = {f.url: f for f in self._walk(folder) if wanted(f.url) or f.url.endswith(MARKER)}
            if found == earlier and not self._lacks_marker(folder, found):
                return iter(found.values())
            earlier = found
            time.sleep(SETTLE_SECONDS)
        raise UnavailableError(f"The listing of {folder} does not settle. Is it still being written?")

    def _page(self, bucket: str, prefix: str, cursor: str) -> tuple[Any, str | None]:
        """With the first version of the call, as Tencent's own SDK lists."""
        page = self._client.list_objects(Bucket=bucket, Prefix=prefix, Marker=cursor)
        items = page.get("Contents", [])
        # Servers differ in how they escape NextMarker, so it serves only after an empty page.
        return items, (items[-1]["Key"] if items else page["NextMarker"]) if page["IsTruncated"] else None

    def _lacks_marker(self, folder: str, found: dict[str, File]) -> bool:
        """An object is seen by name at once, so a marker that is not listed proves a lag."""
        with suppress(NotFoundError):
            return self.stat(locations.join(folder, MARKER)).url not in found
        return False


def _check_bucket(params: dict[str, str], **_: object) -> None:
    if not re.fullmatch(r"[a-z0-9-]+-[0-9]+", params["Bucket"]):
        raise SpecError(f'The COS bucket "{params["Bucket"]}" must end in its APPID, like logs-1250000000.')
