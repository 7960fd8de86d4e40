"""Routes for snapshots, model versions and what is served."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter
from sqlalchemy import select

from starloom.server import models, mounts, releases, snapshots, stores, versions
from starloom.server.catalog import Catalog
from starloom.server.routes.paging import Paging
from starloom.server.routes.parameters import Who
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

    @router.get("/models")
    def list_models(caller: Who, paging: Paging, space: str | None = None) -> api.Page[api.ModelView]:
        # No version's record is ever deleted, so each model has a first.
        query = select(Version.name).filter_by(space=(space := caller.enter(space, "viewer")), number=1)
        with catalog.transaction() as session:
            return paging.of(session, query, partial(models.views, session, space), Version.name)

    @router.get("/models/{name}")
    def show_model(caller: Who, name: Name, space: str | None = None) -> api.ModelView:
        with catalog.transaction() as session:
            latest = versions.find(session, caller.enter(space, "viewer"), f"{name}@latest")
            return models.views(session, latest.space, [name])[0]

    @router.get("/versions")
    def list_versions(
        caller: Who, paging: Paging, space: str | None = None, name: str | None = None
    ) -> api.Page[api.VersionView]:
        """The newest first."""
        query = select(Version).where(Version.space == caller.enter(space, "viewer"))
        query, key = (query.where(Version.name == name), Version.number) if name else (query, Version.id)
        with catalog.transaction() as session:
            return paging.of(session, query, partial(versions.views, session), key, descending=True)

    @router.get("/versions/{reference:path}")
    def show_version(caller: Who, reference: str, space: str | None = None) -> api.VersionView:
        with catalog.transaction() as session:
            return versions.view(session, versions.find(session, caller.enter(space, "viewer"), reference))

    @router.post("/versions/{reference:path}/publish")
    def publish_version(
        caller: Who, reference: str, request: api.PublishRequest, space: str | None = None
    ) -> api.Verdict:
        with changing() as session:
            return versions.publish(
                session, versions.find(session, caller.enter(space, "member"), reference), request
            )

    @router.post("/versions/{reference:path}/release")
    def release_version(caller: Who, reference: str, space: str | None = None) -> Release:
        """What a predictor needs. For a bare name, the server then keeps it up to date in the store."""
        with changing() as session:
            return releases.find(session, caller.enter(space, "member"), reference)

    @router.put("/models/{name}/pin")
    def pin_version(
        caller: Who, name: Name, request: api.PinRequest, space: str | None = None
    ) -> api.VersionView:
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
