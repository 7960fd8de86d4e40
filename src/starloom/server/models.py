"""Models as wholes: the latest version of each, the one that is served, and what is stale."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session, aliased

from starloom.server import versions
from starloom.server.tables import Link, Serving, Version
from starloom.spec.api import ModelView


def views(session: Session, space: str, names: Sequence[str]) -> list[ModelView]:
    """Of models that exist. Each subquery reads a few entries of an index, however long the history."""
    first, base = aliased(Version), aliased(Link)
    latest, published = (
        listed(space, first.name).with_only_columns(Version.id).limit(1).scalar_subquery()
        for listed in (versions.newest, versions.published)
    )
    pin = select(Serving.pin_id).filter_by(space=space, name=first.name).scalar_subquery()
    based = select(func.max(base.end)).filter_by(space=space, name=first.name, kind="base").correlate(first)
    stale = select(func.count()).select_from(Link).filter_by(space=space, name=first.name, stale=True)
    query = select(
        first.name, latest, published, pin, stale.where(Link.end > based.scalar_subquery()).scalar_subquery()
    )
    rows = {
        row[0]: row[1:]
        for row in session.execute(
            query.where(first.space == space, first.number == 1, first.name.in_(names))
        )
    }
    named = select(Version).where(Version.id.in_({id_ for row in rows.values() for id_ in row[:3]}))
    by_id = {version.id: version for version in session.scalars(named)}

    def view(latest_id: int, published_id: int, pin_id: int | None, stale: int) -> ModelView:
        latest, served = by_id[latest_id], by_id.get(pin_id or published_id)
        return ModelView(
            name=latest.name,
            space=space,
            latest=latest.label,
            updated=latest.created,
            served=served and served.label,
            pinned=pin_id is not None,
            data_end=served and served.as_of,
            metrics=served.metrics if served else {},
            stale=stale,
        )

    return [view(*rows[name]) for name in names]
