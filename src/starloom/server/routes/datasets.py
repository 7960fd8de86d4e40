"""Routes for datasets, their grants and mounts, and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select

from starloom.server import datasets, mounts
from starloom.server.catalog import Catalog
from starloom.server.routes.parameters import Limit, Who
from starloom.server.tables import AuditEntry, Dataset, Grant
from starloom.spec.access import Links
from starloom.spec.datasets import (
    AccessRequest,
    Approval,
    AuditView,
    Contents,
    DatasetVersionView,
    GrantView,
    VersionRequest,
)
from starloom.spec.schema import Name
from starloom.spec.snapshot import Snapshot


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.get("/datasets")
    def list_datasets(caller: Who) -> list[DatasetVersionView]:
        """The latest version of each that the caller may read."""
        with catalog.transaction() as session:
            return [
                datasets.view(dataset.versions[-1]) for dataset in datasets.readable(session, caller.name)
            ]

    @router.get("/datasets/{name}/versions")
    def list_versions(caller: Who, name: str) -> list[DatasetVersionView]:
        with catalog.transaction() as session:
            return list(map(datasets.view, datasets.find(session, caller.name, name).versions))

    @router.post("/datasets/{name}/versions")
    def add_version(caller: Who, name: Name, request: VersionRequest) -> DatasetVersionView:
        with catalog.transaction() as session:
            return datasets.view(datasets.add_version(session, catalog, caller, name, request))

    @router.get("/datasets/{reference}/files")
    def list_files(caller: Who, reference: str) -> Contents:
        with catalog.transaction() as session:
            version = datasets.find_version(session, caller.name, reference)
            return Contents(
                dataset=version.label, files=[datasets.mounted(version, path) for path in version.files]
            )

    @router.post("/datasets/{name}/requests")
    def request_access(caller: Who, name: Name, request: AccessRequest) -> None:
        with catalog.transaction() as session:
            datasets.request_access(session, caller, name, request.reason)

    @router.get("/grants")
    def list_grants(caller: Who) -> list[GrantView]:
        """Requests and grants for the caller's own datasets."""
        query = (
            select(Grant)
            .join(Dataset)
            .where(Dataset.owner == caller.name)
            .order_by(Grant.dataset, Grant.user)
        )
        with catalog.transaction() as session:
            return list(map(_view, session.scalars(query)))

    @router.put("/datasets/{name}/grants/{user}")
    def approve(caller: Who, name: str, user: str, request: Approval) -> GrantView:
        with catalog.transaction() as session:
            return _view(datasets.approve(session, caller, name, user, request.expires))

    @router.delete("/datasets/{name}/grants/{user}")
    def refuse(caller: Who, name: str, user: str) -> GrantView:
        with catalog.transaction() as session:
            return _view(datasets.refuse(session, caller, name, user))

    @router.post("/mounts")
    def mount(caller: Who, snapshot: Snapshot) -> Links:
        """For reading outside a job, as inspecting and replaying do."""
        with catalog.transaction() as session:
            targets = mounts.resolve(session, caller.name, [snapshot])
            mounts.record(session, caller, snapshot.datasets, "outside a job")
        return mounts.sign(catalog, targets)

    @router.get("/audit")
    def audit(
        caller: Who,
        dataset: str | None = None,
        before: Annotated[int, Query(ge=0, lt=2**31)] = 2**31 - 1,
        limit: Limit = 100,
    ) -> list[AuditView]:
        """The newest first: all of it for administrators, and their datasets' part for owners."""
        query = select(AuditEntry).where(AuditEntry.id < before).order_by(AuditEntry.id.desc()).limit(limit)
        if not caller.is_admin:
            query = query.where(AuditEntry.dataset.in_(select(Dataset.name).filter_by(owner=caller.name)))
        with catalog.transaction() as session:
            found = session.scalars(query.filter_by(dataset=dataset) if dataset else query)
            return [AuditView.model_validate(entry, from_attributes=True) for entry in found]

    return router


def _view(grant: Grant) -> GrantView:
    return GrantView.model_validate(grant, from_attributes=True)
