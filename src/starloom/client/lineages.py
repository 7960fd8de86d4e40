"""The lineages of batch online models."""

from datetime import datetime

from starloom.client.connection import Connection, Paged, path_of
from starloom.spec.access import Access
from starloom.spec.api import JobView, RebuildRequest
from starloom.spec.lineage import Interval, LinkView, RebaseRequest, SkipRequest
from starloom.spec.schema import validate


class Lineages:
    def __init__(self, connection: Connection) -> None:
        self._call, self._pages = connection.call, connection.pages

    def links(self, name: str, *, limit: int | None = 100, cursor: str | None = None) -> Paged[LinkView]:
        """The latest first."""
        return self._pages(LinkView, _path(name), limit, cursor)

    def begin(self, name: str, interval: Interval) -> datetime:
        """Make the lineage if there is none. Gives the moment at which it begins."""
        return self._call(datetime, "PUT", _path(name), interval)

    def skip(
        self, name: str, start: datetime | str, end: datetime | str, *, replace: bool = False
    ) -> LinkView:
        """Go on without an interval. One that has a version keeps it, unless `replace`."""
        request = validate(SkipRequest, {"start": start, "end": end, "replace": replace}, "interval")
        return self._call(LinkView, "POST", _path(name, "skip"), request)

    def rebase(self, name: str, version: str, data_end: datetime | str | None = None) -> LinkView:
        """Go on from an offline version where its data ends. Later versions become stale."""
        request = validate(RebaseRequest, {"version": version, "data_end": data_end}, "base")
        return self._call(LinkView, "POST", _path(name, "rebase"), request)

    def rebuild(self, name: str, access: Access | None = None) -> list[JobView]:
        """Train every stale interval again. Gives the jobs, in order."""
        request = RebuildRequest(access=access or Access.from_environment())
        return self._call(list[JobView], "POST", _path(name, "rebuild"), request)


def _path(name: str, *more: str) -> str:
    return path_of("models", name, "lineage", *more)
