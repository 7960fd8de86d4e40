"""Datasets, their grants, and the audit log."""

import uuid
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from starloom.client.columns import columns_of
from starloom.client.connection import Connection, Paged, path_of
from starloom.client.drive import Drive
from starloom.client.locating import locate
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.datasets import (
    AccessRequest,
    Approval,
    AuditView,
    Contents,
    DatasetVersionView,
    GrantView,
    VersionRequest,
)
from starloom.spec.schema import check_name, validate
from starloom.spec.snapshot import File
from starloom.storage.pinning import by_relative_path
from starloom.storage.stores import COMMAND_PATIENCE, Stores


class Datasets:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._call, self._pages = connection, connection.call, connection.pages

    def latest(self, *, limit: int | None = None, cursor: str | None = None) -> Paged[DatasetVersionView]:
        """Of each dataset that this user may read."""
        return self._pages(DatasetVersionView, "datasets", limit, cursor)

    def versions(
        self, name: str, *, newest_first: bool = False, limit: int | None = None, cursor: str | None = None
    ) -> Paged[DatasetVersionView]:
        path = path_of("datasets", name, "versions")
        return self._pages(DatasetVersionView, path, limit, cursor, newest_first=newest_first)

    def columns(self, reference: str) -> dict[str, str]:
        """Each one's type, as found in a version's first rows. Empty if that is not known."""
        return self._call(dict[str, str], "GET", path_of("datasets", reference, "columns"))

    def contents(self, reference: str) -> Contents:
        return self._call(Contents, "GET", path_of("datasets", reference, "files"))

    def register(
        self, name: str, samples: Sequence[str], description: str = "", access: Access | None = None
    ) -> DatasetVersionView:
        """Make a version of files that stay where they are, be that a store or the drive."""
        access = access or Access.from_environment()
        files = self._files(samples, access)
        return self._add(name, files, description, access, columns_of(self._connection, files, access))

    def upload(
        self, name: str, samples: Sequence[str], description: str = "", access: Access | None = None
    ) -> DatasetVersionView:
        """Make a version of copies that the server keeps."""
        check_name(name)
        access, drive, folder = (
            access or Access.from_environment(),
            Drive(self._connection),
            f".{uuid.uuid4().hex}",
        )
        files = self._files(samples, access)
        outside = {path: file for path, file in files.items() if not locations.is_mounted(file.url)}
        columns = columns_of(self._connection, files, access)
        try:
            drive.put_files(outside, folder, Stores(access, COMMAND_PATIENCE))
            files |= {file.url.removeprefix(f"drive://{folder}/"): file for file in drive.files(folder)}
            return self._add(name, files, description, Access(), columns)
        finally:
            drive.remove(folder)

    def request(self, name: str, reason: str = "") -> None:
        request = validate(AccessRequest, {"reason": reason}, name)
        self._call(object, "POST", path_of("datasets", name, "requests"), request)

    def grants(self, name: str | None = None, *, pending: bool = False) -> list[GrantView]:
        """Requests and grants for this user's own datasets."""
        return self._pages(GrantView, "grants", dataset=name, pending=pending)

    def approve(self, name: str, user: str, expires: datetime | None = None) -> GrantView:
        return self._call(
            GrantView, "PUT", path_of("datasets", name, "grants", user), Approval(expires=expires)
        )

    def revoke(self, name: str, user: str) -> GrantView:
        """Or deny a request."""
        return self._call(GrantView, "DELETE", path_of("datasets", name, "grants", user))

    def audit(
        self, name: str | None = None, *, limit: int = 100, before: int | None = None
    ) -> list[AuditView]:
        return self._pages(AuditView, "audit", limit, dataset=name, before=before)

    def _files(self, samples: Sequence[str], access: Access) -> dict[str, File]:
        places = [locations.resolve(location, Path()) for location in samples]
        return by_relative_path(places, locate(self._connection, places, access, whole=True))

    def _add(
        self, name: str, files: dict[str, File], description: str, access: Access, columns: dict[str, str]
    ) -> DatasetVersionView:
        needed = access.only(*{locations.scheme_of(file.url) for file in files.values()})
        request = validate(
            VersionRequest,
            {"files": files, "description": description, "access": needed, "columns": columns},
            name,
        )
        return self._call(DatasetVersionView, "POST", path_of("datasets", name, "versions"), request)
