"""Routes for snapshots and model versions."""

from fastapi import APIRouter
from sqlalchemy import select

from starloom.server import mounts, snapshots, stores, versions
from starloom.server.catalog import Catalog
from starloom.server.routes.parameters import Limit, Who
from starloom.server.tables import Job, Version
from starloom.spec import api
from starloom.spec.snapshot import Snapshot


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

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
            found = session.scalars(query.join(Job).order_by(Job.ended.desc()).limit(limit))
            return [versions.view(session, version) for version in found]

    @router.get("/versions/{reference:path}")
    def show_version(caller: Who, reference: str, space: str | None = None) -> api.VersionView:
        with catalog.transaction() as session:
            return versions.view(session, versions.find(session, caller.enter(space, "viewer"), reference))

    @router.post("/versions/{reference:path}/publish")
    def publish(
        caller: Who, reference: str, request: api.PublishRequest, space: str | None = None
    ) -> api.Verdict:
        with catalog.transaction() as session:
            return versions.publish(
                session, versions.find(session, caller.enter(space, "member"), reference), request
            )

    return router
