"""Datasets: their versions, and who may read them.

To a user without a grant, a dataset looks exactly like one that does not exist.
"""

from datetime import datetime

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, ForbiddenError, NotFoundError, SpecError
from starloom.server import drives, stores
from starloom.server.catalog import Catalog
from starloom.server.people import Caller, find_user
from starloom.server.tables import Dataset, DatasetVersion, Grant, now
from starloom.spec import locations
from starloom.spec.datasets import DatasetVersionView, VersionRequest
from starloom.spec.snapshot import File


def may_read(session: Session, user: str, dataset: Dataset) -> bool:
    """An administrator needs a grant like anyone else."""
    grant = session.get(Grant, (dataset.name, user))
    return dataset.owner == user or (grant is not None and grant.state == "approved")


def readable(user: str) -> Select[Dataset]:
    is_current = Grant.expires.is_(None) | (Grant.expires > now())
    granted = select(Grant.dataset).filter_by(user=user, decision="approved").where(is_current)
    return select(Dataset).where((Dataset.owner == user) | Dataset.name.in_(granted))


def latest(session: Session, dataset: Dataset) -> DatasetVersion:
    its = select(DatasetVersion).filter_by(name=dataset.name)
    return session.scalars(its.order_by(DatasetVersion.number.desc()).limit(1)).one()


def find(session: Session, user: str, name: str) -> Dataset:
    dataset = session.get(Dataset, name)
    if dataset is None or not may_read(session, user, dataset):
        raise NotFoundError(
            f'There is no dataset "{name}" that {user} may read. If it exists, ask its owner with '
            "`starloom datasets request`."
        )
    return dataset


def find_own(session: Session, user: str, name: str) -> Dataset:
    if (dataset := find(session, user, name)).owner != user:
        raise ForbiddenError(f'Only {dataset.owner}, who owns "{name}", may do this.')
    return dataset


def find_version(session: Session, user: str, reference: str) -> DatasetVersion:
    """`name@3`, or `name@latest` or `name` for the newest."""
    name, _, wanted = reference.partition("@")
    versions = find(session, user, name).versions
    for version in reversed(versions):
        if wanted in ("", "latest", str(version.number)):
            return version
    raise NotFoundError(f'There is no dataset version "{reference}". The latest is {versions[-1].label}.')


def add_version(
    session: Session, catalog: Catalog, caller: Caller, name: str, request: VersionRequest
) -> DatasetVersion:
    """The same files again make no new version, but they renew the keys of the one that has them."""
    dataset = session.get(Dataset, name) or Dataset(name=name, owner=caller.name)
    if dataset.owner != caller.name:
        raise ConflictError(f'The name "{name}" is taken.')
    files = {path: _taken_in(session, caller.name, file) for path, file in request.files.items()}
    in_place = [file.url for file in files.values() if file.url]
    stores.refuse_reserved(session, caller, in_place)
    schemes = set(map(locations.scheme_of, in_place))
    for scheme in schemes:
        stores.require_signing_keys(request.access, scheme)
    session.add(dataset)
    if not dataset.versions or dataset.versions[-1].files != files:
        dataset.versions.append(
            DatasetVersion(
                name=name,
                number=len(dataset.versions) + 1,
                description=request.description,
                files=files,
                count=len(files),
                size=sum(file.size for file in files.values()),
            )
        )
    version = dataset.versions[-1]
    version.columns = request.columns or version.columns or {}
    version.sealed_access = catalog.seal(request.access.only(*schemes)) if in_place else None
    caller.record(session, "register" if in_place else "upload", version.label, name)
    session.flush()
    return version


def mounted(version: DatasetVersion, path: str) -> File:
    """A file as jobs know it, which says nothing of where it is kept."""
    return version.files[path].model_copy(update={"url": f"dataset://{version.label}/{path}"})


def view(version: DatasetVersion) -> DatasetVersionView:
    return DatasetVersionView(
        dataset=version.label,
        owner=version.dataset.owner,
        description=version.description,
        created=version.created,
        files=version.count,
        size=version.size,
        in_place=version.sealed_access is not None,
    )


def request_access(session: Session, caller: Caller, name: str, reason: str) -> None:
    """Answers alike whether or not there is such a dataset."""
    dataset = session.get(Dataset, name)
    if dataset and not may_read(session, caller.name, dataset):
        session.merge(
            Grant(dataset=name, user=caller.name, decision="requested", reason=reason, expires=None)
        )
        caller.record(session, "request", reason, name)


def approve(session: Session, caller: Caller, name: str, user: str, expires: datetime | None) -> Grant:
    find_own(session, caller.name, name)
    find_user(session, user)
    if expires and expires <= now():
        raise SpecError(f"expires: {expires} has passed.")
    grant = session.get(Grant, (name, user)) or Grant(dataset=name, user=user, reason="")
    grant.decision, grant.expires = "approved", expires
    session.add(grant)
    caller.record(session, "approve", f"{user} until {expires.isoformat() if expires else 'revoked'}", name)
    return grant


def refuse(session: Session, caller: Caller, name: str, user: str) -> Grant:
    """Deny a request, or revoke a grant. The controller then stops the jobs that rely on it."""
    find_own(session, caller.name, name)
    if (grant := session.get(Grant, (name, user))) is None:
        raise NotFoundError(f'{user} has neither asked for "{name}" nor been granted it.')
    if grant.decision in ("requested", "approved"):
        was_granted = grant.decision == "approved"
        grant.decision = "revoked" if was_granted else "denied"
        caller.record(session, "revoke" if was_granted else "deny", user, name)
    return grant


def _taken_in(session: Session, user: str, file: File) -> File:
    scheme = locations.scheme_of(file.url)
    if scheme == "drive":
        drives.blob_of(session, user, file).in_dataset = True
        return file.model_copy(update={"url": ""})
    if scheme == "dataset":
        raise ForbiddenError("A dataset cannot be made of another, whose owner decides who reads it.")
    if not file.version or (scheme not in locations.STORE_SCHEMES and not file.url.startswith("/")):
        raise SpecError(f'"{file.url}" is not a pinned file in a folder or a store.')
    return file
