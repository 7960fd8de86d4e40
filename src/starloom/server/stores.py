"""The stores that an administrator sets, and keeping users' own locations out of them."""

import io
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ForbiddenError, SpecError, StarloomError
from starloom.home import home
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.tables import DriveStore, StoreRow
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.api import StoreRequest

Row = TypeVar("Row", StoreRow, DriveStore)


def try_out(catalog: Catalog, kind: type[Row], request: StoreRequest) -> Row:
    """A row for the store, once the server has written, read and deleted there. It is not yet saved."""
    url = locations.resolve_output(request.url, Path("/")).rstrip("/")
    access = request.access.only(locations.scheme_of(url))
    if kind is DriveStore:
        if locations.scheme_of(url) == "hdfs":
            raise SpecError("HDFS has no links to single files, so drives need a folder, S3 or COS.")
        require_signing_keys(access, locations.scheme_of(url))
    row = kind(location=url, sealed_access=catalog.seal(access))
    probe = locations.join(url, f"probe-{secrets.token_hex(4)}")
    try:
        store = catalog.open_store(row)
        store.write(probe, io.BytesIO(b"probe"))
        store.read(probe)
        store.remove(probe)
    except StarloomError as error:
        raise SpecError(f"The server cannot write, read and delete in {url}: {error}") from None
    return row


def save(session: Session, catalog: Catalog, wanted: Row) -> Row:
    """Jobs are given their space's keys, so those must not be the drives'."""
    others: Iterable[StoreRow | DriveStore] = session.query(
        DriveStore if isinstance(wanted, StoreRow) else StoreRow
    )
    for other in others:
        keys, other_keys = (_key_ids(catalog.unseal(Access, row.sealed_access)) for row in (wanted, other))
        if keys & other_keys or _is_within(wanted.url, other.url) or _is_within(other.url, wanted.url):
            raise SpecError(
                f"Drives and checkpoints need different folders and different keys, and {other.url} "
                "shares one of these. Jobs hold the keys to their checkpoints."
            )
    row = session.query(type(wanted)).filter_by(location=wanted.location).one_or_none() or wanted
    row.sealed_access = wanted.sealed_access
    return row


def require_signing_keys(access: Access, scheme: str) -> None:
    """Without keys, links would be signed with whatever identity the server's machine has."""
    if scheme in ("s3", "cos"):
        keys = getattr(access, scheme)
        if not (keys.key_id and keys.secret_key) or keys.profile:
            raise SpecError(
                f"The server signs links to these files, so {scheme}:// needs a key, not a profile or a role."
            )


def refuse_reserved(session: Session, caller: Caller, urls: Iterable[str]) -> None:
    """Local workers run as the server's user, and could otherwise be pointed at what it keeps."""
    if caller.is_admin:
        return
    stores = [*session.scalars(select(StoreRow)), *session.scalars(select(DriveStore))]
    reserved = [
        os.path.realpath(url)
        for url in (str(home()), *(s.url for s in stores))
        if not locations.scheme_of(url)
    ]
    for url in urls:
        # A relative path would start from the attempt's folder, which is in the home.
        if not locations.scheme_of(url) and (
            not url.startswith("/")
            or "\0" in url
            or any(_is_within(os.path.realpath(url), r) for r in reserved)
        ):
            raise ForbiddenError(f"{url} is in a folder of the server's own. Use dataset:// or drive://.")


def _key_ids(access: Access) -> set[str | None]:
    return {access.s3.key_id, access.cos.key_id} - {None}


def _is_within(url: str, folder: str) -> bool:
    return f"{url}/".startswith(f"{folder.rstrip('/')}/")
