"""Routes for datasets, their grants and mounts, and the audit log."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import exists, select

from starloom.server import datasets, mounts
from starloom.server.catalog import Catalog
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import Who
from starloom.server.tables import AuditEntry, Dataset, DatasetVersion, Grant
from starloom.spec.access import Links
from starloom.spec.api import Page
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
    def list_datasets(caller: Who, paging: Paging) -> Page[DatasetVersionView]:
        """The latest version of each that the caller may read."""
        with catalog.transaction() as session:
            view = each(lambda dataset: datasets.view(datasets.latest(session, dataset)))
            return paging.of(session, datasets.readable(caller.name), view, Dataset.name)

    @router.get("/datasets/{name}/versions")
    def list_dataset_versions(
        caller: Who, name: str, paging: Paging, newest_first: bool = False
    ) -> Page[DatasetVersionView]:
        with catalog.transaction() as session:
            query = select(DatasetVersion).filter_by(name=datasets.find(session, caller.name, name).name)
            return paging.of(
                session, query, each(datasets.view), DatasetVersion.number, descending=newest_first
            )

    @router.post("/datasets/{name}/versions")
    def add_dataset_version(caller: Who, name: Name, request: VersionRequest) -> DatasetVersionView:
        with catalog.transaction() as session:
            return datasets.view(datasets.add_version(session, catalog, caller, name, request))

    @router.get("/datasets/{reference}/files")
    def list_dataset_files(caller: Who, reference: str) -> Contents:
        """All at once, since a version never changes and has at most 200,000."""
        with catalog.transaction() as session:
            version = datasets.find_version(session, caller.name, reference)
            return Contents(
                dataset=version.label, files=[datasets.mounted(version, path) for path in version.files]
            )

    @router.get("/datasets/{reference}/columns")
    def show_columns(caller: Who, reference: str) -> dict[str, str]:
        """Each one's type. Empty if that is not known."""
        with catalog.transaction() as session:
            return datasets.find_version(session, caller.name, reference).columns

    @router.post("/datasets/{name}/requests")
    def request_access(caller: Who, name: Name, request: AccessRequest) -> None:
        with catalog.transaction() as session:
            datasets.request_access(session, caller, name, request.reason)

    @router.get("/grants")
    def list_grants(
        caller: Who, paging: Paging, dataset: str | None = None, pending: bool = False
    ) -> Page[GrantView]:
        """Requests and grants for the caller's own datasets."""
        query = select(Grant).filter_by(**{"dataset": dataset} if dataset else {})
        query = query.filter_by(decision="requested") if pending else query
        with catalog.transaction() as session:
            own = query.join(Dataset).where(Dataset.owner == caller.name)
            return paging.of(session, own, each(_view), Grant.dataset, Grant.user)

    @router.put("/datasets/{name}/grants/{user}")
    def approve_access(caller: Who, name: str, user: str, request: Approval) -> GrantView:
        with catalog.transaction() as session:
            return _view(datasets.approve(session, caller, name, user, request.expires))

    @router.delete("/datasets/{name}/grants/{user}")
    def refuse_access(caller: Who, name: str, user: str) -> GrantView:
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
    def list_audit(
        caller: Who,
        paging: Paging,
        dataset: str | None = None,
        before: Annotated[int, Query(ge=0, lt=2**31, description="Only entries with a lower id.")] = 2**31
        - 1,
    ) -> Page[AuditView]:
        """The newest first: all of it for administrators, and their datasets' part for owners."""
        query = (
            select(AuditEntry)
            .where(AuditEntry.id < before)
            .filter_by(**{"dataset": dataset} if dataset else {})
        )
        if not caller.is_admin:
            query = query.where(
                exists().where(Dataset.name == AuditEntry.dataset, Dataset.owner == caller.name)
            )
        with catalog.transaction() as session:
            view = each(lambda entry: AuditView.model_validate(entry, from_attributes=True))
            return paging.of(session, query, view, AuditEntry.id, descending=True)

    return router


def _view(grant: Grant) -> GrantView:
    return GrantView.model_validate(grant, from_attributes=True)
