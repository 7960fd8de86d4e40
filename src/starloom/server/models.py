"""A model as a whole: its latest version, the one that is served, and what is stale."""

from sqlalchemy.orm import Session

from starloom.server import versions
from starloom.server.lineage import Lineage
from starloom.spec.api import ModelView


def view(session: Session, space: str, name: str) -> ModelView:
    latest, served = versions.find(session, space, f"{name}@latest"), versions.served(session, space, name)
    return ModelView(
        name=name,
        space=space,
        latest=latest.label,
        updated=latest.created,
        served=served and served.label,
        pinned=versions.pinned(session, space, name) is not None,
        data_end=served and served.as_of,
        metrics=served.metrics if served else {},
        stale=len(Lineage(session, space, name).stale()),
    )
