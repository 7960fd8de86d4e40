"""Mounting: from the dataset and drive files of a snapshot to links that read those and no others."""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from sqlalchemy.orm import Session

from starloom.errors import NotFoundError, StarloomError
from starloom.server import datasets, drives
from starloom.server.catalog import Catalog
from starloom.server.people import Caller
from starloom.server.tables import Blob, DatasetVersion
from starloom.spec import locations
from starloom.spec.access import Links
from starloom.spec.snapshot import File, Snapshot

#: Also how long a link that was copied out of a job outlives the grant behind it.
LINK_LIFETIME = timedelta(hours=1)


class Target(NamedTuple):
    file: File
    #: The keys that its link is signed with.
    sealed_access: bytes | None


def resolve(session: Session, user: str, snapshots: Iterable[Snapshot]) -> dict[str, Target]:
    """Where each mounted file is kept. Raises unless the user may read them all, now."""
    targets = {}

    @cache
    def version_of(label: str) -> DatasetVersion:
        if (version := datasets.find_version(session, user, label)).label != label:
            raise NotFoundError(f'"{label}" is not pinned. It is {version.label} now.')
        return version

    for snapshot in snapshots:
        for label in snapshot.staged_from:
            version_of(label)
        for file in snapshot.files:
            if (scheme := locations.scheme_of(file.url)) == "drive":
                targets[file.url] = _uploaded(drives.blob_of(session, user, file))
            elif scheme == "dataset":
                label, path = locations.split(file.url)
                if (
                    path not in (version := version_of(label)).files
                    or datasets.mounted(version, path) != file
                ):
                    raise NotFoundError(f"{file.url} is not a file of that dataset version.")
                kept = version.files[path]
                targets[file.url] = (
                    Target(kept, version.sealed_access)
                    if kept.url
                    else _uploaded(session.get_one(Blob, kept.version))
                )
    return targets


def sign(catalog: Catalog, targets: dict[str, Target]) -> Links:
    """Call outside a transaction. A path, or a file in HDFS, is its own link and carries no credential."""
    seconds, links = int(LINK_LIFETIME.total_seconds()), {}
    for url, (file, sealed_access) in targets.items():
        links[url] = file.model_copy(
            update={"url": catalog.stores(sealed_access).at(file.url).link(file.url, seconds)}
        )
    return links


def record(session: Session, caller: Caller, labels: Iterable[str], purpose: str) -> None:
    for label in sorted(labels):
        caller.record(session, "mount", f"{label} {purpose}", label.partition("@")[0])


def objection(session: Session, user: str, space: str, labels: Iterable[str]) -> str | None:
    """Why a user may no longer run a job in a space, on these dataset versions."""
    try:
        Caller.named(session, user).enter(space, "member")
        for label in labels:
            datasets.find_version(session, user, label)
    except StarloomError as error:
        return f"Its user's access has ended. {error}"
    return None


def _uploaded(blob: Blob) -> Target:
    return Target(blob.file, blob.store.sealed_access)
