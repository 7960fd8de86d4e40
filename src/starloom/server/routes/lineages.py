"""Routes for a model's lineage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from fastapi import APIRouter

from starloom.errors import NotFoundError
from starloom.server import jobs, submission, versions
from starloom.server.catalog import Catalog
from starloom.server.lineage import Lineage, view
from starloom.server.people import Caller
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import Who
from starloom.server.tables import Link
from starloom.spec import api
from starloom.spec.lineage import Interval, LinkView, RebaseRequest, SkipRequest
from starloom.spec.people import Role
from starloom.spec.schema import Name


def routes(catalog: Catalog, wake: Callable[[], None]) -> APIRouter:
    router = APIRouter(prefix="/models/{name}/lineage")

    @contextmanager
    def opened(
        caller: Caller, space: str | None, name: str, role: Role, *, exists: bool = True
    ) -> Iterator[Lineage]:
        with catalog.transaction(then=wake) if role != "viewer" else catalog.transaction() as session:
            lineage = Lineage(session, caller.enter(space, role), name)
            if exists and lineage.base_before() is None:
                raise NotFoundError(
                    f'"{name}" has no lineage. The first run of a batch online flow makes it.'
                )
            yield lineage

    @router.get("")
    def list_links(caller: Who, name: Name, paging: Paging, space: str | None = None) -> api.Page[LinkView]:
        """The latest first."""
        with opened(caller, space, name, "viewer") as lineage:
            return paging.of(lineage.session, lineage.links(), each(view), Link.end, descending=True)

    @router.put("")
    def begin_lineage(caller: Who, name: Name, interval: Interval, space: str | None = None) -> datetime:
        """Make it, if there is none, as this interval's job would. Gives the moment at which it begins."""
        with opened(caller, space, name, "member", exists=False) as lineage:
            return lineage.open(interval)

    @router.post("/skip")
    def skip_interval(caller: Who, name: Name, request: SkipRequest, space: str | None = None) -> LinkView:
        """Gives what stands at the interval now, which without `replace` may be a version."""
        with opened(caller, space, name, "member") as lineage:
            return view(lineage.skip(request, replace=request.replace))

    @router.post("/rebase")
    def rebase_lineage(caller: Who, name: Name, request: RebaseRequest, space: str | None = None) -> LinkView:
        with opened(caller, space, name, "member") as lineage:
            base, end = lineage.find_base(request.version, request.data_end)
            if last := lineage.session.scalar(
                versions.newest(lineage.space, name).filter_by(origin="interval")
            ):
                last.job.spec.check_continues(base.job.spec, base.label)
            return view(lineage.rebase(base, end))

    @router.post("/rebuild")
    def rebuild_lineage(
        caller: Who, name: Name, request: api.RebuildRequest, space: str | None = None
    ) -> list[api.JobView]:
        with opened(caller, space, name, "member") as lineage:
            found = submission.rebuild(lineage.session, catalog, caller, lineage, request.access)
            return [jobs.view(lineage.session, caller, job) for job in found]

    return router
