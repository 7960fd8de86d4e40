"""What predictors are told: the release of a model, which the server keeps up to date in the store."""

import io
import logging
import secrets

from sqlalchemy import select, tuple_
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, StarloomError
from starloom.server import checkpoints, versions
from starloom.server.catalog import Catalog
from starloom.server.tables import Serving, Space, Version
from starloom.spec.job import Spec
from starloom.spec.release import Release

log = logging.getLogger(__name__)


def find(session: Session, space: str, reference: str) -> Release:
    """A bare name gives one that can be followed."""
    version = versions.find(session, space, reference)
    if "@" in reference:
        return release_of(session, versions.use(version))
    return release_of(session, version, _serving(session, space, reference))


def release_of(session: Session, version: Version, serving: Serving | None = None) -> Release:
    assert version.checkpoint_id
    return Release(
        model=version.label,
        revision=version.revision,
        spec=version.job.spec,
        code=version.job.code,
        checkpoint=checkpoints.ref_of(checkpoints.chain(session, version.checkpoint_id)),
        number=serving.number if serving else 0,
        url=serving and serving.url,
    )


def pin(session: Session, space: str, name: str, reference: str | None) -> Version:
    """Serve one version whatever is published or, with None, the newest published again."""
    version = versions.find(session, space, reference or f"{name}@latest")
    if version.name != name:
        raise ConflictError(f'{version.label} is not a version of "{name}".')
    _serving(session, space, name).pin = versions.use(version) if reference else None
    versions.announce(session, space, name)
    if served := versions.served(session, space, name):
        return served
    raise ConflictError(f'No version of "{name}" is published, so nothing would be served.')


def roll_back(session: Session, space: str, name: str, away_from: str) -> Version:
    """Pin the published version that comes before one."""
    later = versions.find(session, space, away_from)
    order = tuple_(Version.as_of, Version.number)
    if earlier := session.scalar(
        versions.published(space, name).where(order < (later.as_of, later.number)).limit(1)
    ):
        if (served := versions.served(session, space, name)) and served not in (later, earlier):
            raise ConflictError(f"{served.label} is served by now, and not {later.label}.")
        return pin(session, space, name, earlier.label)
    raise ConflictError(f"No version before {later.label} is published and still kept.")


class Announcer:
    """Each model has one object, which only this writes. A predictor reads it without the server."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._complaints: dict[str, str] = {}

    def write_pending(self) -> None:
        with self._catalog.transaction() as session:
            pending = [
                (serving, serving.store, release_of(session, version, serving))
                for serving in session.scalars(select(Serving).where(Serving.written < Serving.number))
                if (version := versions.by_bare_name(session, serving.space, serving.name))
                and isinstance(version.job.any_spec, Spec)  # no predictor serves any other
            ]
        for serving, store, release in pending:
            try:
                self._catalog.open_store(store).write(
                    serving.url, io.BytesIO(release.model_dump_json().encode())
                )
            except StarloomError as error:
                if self._complaints.get(serving.url) != str(error):
                    log.warning("Predictors have not yet been told of %s: %s", release.model, error)
                self._complaints[serving.url] = str(error)
                continue
            self._complaints.pop(serving.url, None)
            with self._catalog.transaction() as session:
                session.get_one(Serving, (serving.space, serving.name)).written = release.number


def _serving(session: Session, space: str, name: str) -> Serving:
    if session.get(Serving, (space, name)) is None:
        store = session.get_one(Space, space).store
        session.add(Serving(space=space, name=name, uid=secrets.token_hex(4), store=store))
        versions.announce(session, space, name)
    return session.get_one(Serving, (space, name))
