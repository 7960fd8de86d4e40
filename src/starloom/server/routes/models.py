"""Routes for snapshots, model versions and what is served."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter
from sqlalchemy import select

from starloom.server import mounts, releases, snapshots, stores, versions
from starloom.server.catalog import Catalog
from starloom.server.routes.parameters import Limit, Who
from starloom.server.tables import Version
from starloom.spec import api
from starloom.spec.release import Release
from starloom.spec.schema import Name
from starloom.spec.snapshot import Snapshot


def routes(catalog: Catalog, wake: Callable[[], None]) -> APIRouter:
    router = APIRouter()
    changing = partial(catalog.transaction, then=wake)

    @router.post("/snapshots")
    def add_snapshot(caller: Who, snapshot: Snapshot, space: str | None = None) -> str:
        space = caller.enter(space, "member")
        with catalog.transaction() as session:
            stores.refuse_reserved(session, caller, (file.url for file in snapshot.files))
            mounts.resolve(session, caller.name, [snapshot])
            return snapshots.add(session, space, caller.name, snapshot.files)

    @router.get("/snapshots/{snapshot_id}")
    def show_snapshot(caller: Who, snapshot_id: str, space: str | None = None) -> Snapshot:
        with catalog.transaction() as session:
            return snapshots.find(session, caller.enter(space, "viewer"), caller.name, snapshot_id)

    @router.get("/versions")
    def list_versions(
        caller: Who, space: str | None = None, name: str | None = None, limit: Limit = 100
    ) -> list[api.VersionView]:
        """The newest first."""
        query = select(Version).where(Version.space == caller.enter(space, "viewer"))
        query = query.where(Version.name == name) if name else query
        with catalog.transaction() as session:
            found = session.scalars(query.order_by(Version.created.desc(), Version.id.desc()).limit(limit))
            return [versions.view(session, version) for version in found]

    @router.get("/versions/{reference:path}")
    def show_version(caller: Who, reference: str, space: str | None = None) -> api.VersionView:
        with catalog.transaction() as session:
            return versions.view(session, versions.find(session, caller.enter(space, "viewer"), reference))

    @router.post("/versions/{reference:path}/publish")
    def publish(
        caller: Who, reference: str, request: api.PublishRequest, space: str | None = None
    ) -> api.Verdict:
        with changing() as session:
            return versions.publish(
                session, versions.find(session, caller.enter(space, "member"), reference), request
            )

    @router.post("/versions/{reference:path}/release")
    def release(caller: Who, reference: str, space: str | None = None) -> Release:
        """What a predictor needs. For a bare name, the server then keeps it up to date in the store."""
        with changing() as session:
            return releases.find(session, caller.enter(space, "member"), reference)

    @router.put("/models/{name}/pin")
    def pin(caller: Who, name: Name, request: api.PinRequest, space: str | None = None) -> api.VersionView:
        """Gives the version that is served."""
        with changing() as session:
            return versions.view(
                session, releases.pin(session, caller.enter(space, "member"), name, request.version)
            )

    @router.post("/models/{name}/rollback")
    def roll_back(
        caller: Who, name: Name, request: api.RollbackRequest, space: str | None = None
    ) -> api.VersionView:
        with changing() as session:
            version = releases.roll_back(session, caller.enter(space, "member"), name, request.away_from)
            return versions.view(session, version)

    return router
