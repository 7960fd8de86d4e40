"""Taking the batches of events that workers leave in the store into the catalog."""

import logging
import time
from dataclasses import dataclass, field
from itertools import count

from pydantic import ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import NotFoundError, StarloomError
from starloom.server import scalars
from starloom.server.catalog import Catalog
from starloom.server.tables import Attempt, ExhibitRow, Job, now
from starloom.spec import locations
from starloom.spec.events import MAX_EXHIBITS, Events, Exhibit, events_path

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LOOK_AGAIN_SECONDS = 0.5, 15.0
#: After an outage of the server, a job that goes on is still tended while its batches are caught up on.
_BATCHES_AT_ONCE = 50


@dataclass
class EventReader:
    """Nothing waits for events, so a store that does not answer is only asked again later."""

    catalog: Catalog
    _next_look: dict[int, float] = field(default_factory=dict)

    def catch_up(self, job: Job, *, has_ended: bool) -> None:
        if not has_ended and time.monotonic() < self._next_look.get(job.id, 0):
            return
        pause = _LOOK_SECONDS
        try:
            self._read(job, has_ended=has_ended)
        except NotFoundError:
            pass
        except StarloomError as error:
            log.warning("The charts of job %d are behind: %s", job.id, error)
            pause = _LOOK_AGAIN_SECONDS
        self._next_look[job.id] = time.monotonic() + pause
        if has_ended:
            del self._next_look[job.id]

    def _read(self, job: Job, *, has_ended: bool) -> None:
        store, attempt = self.catalog.open_store(job.store), job.attempts[-1]
        first = attempt.events + 1
        for number in count(first) if has_ended else range(first, first + _BATCHES_AT_ONCE):
            url = locations.join(job.folder, events_path(attempt.number, number))
            try:
                batch = Events.model_validate_json(store.read(url))
            except ValidationError:
                log.warning("%s is damaged, and is left out of the charts.", url)
                batch = Events()
            with self.catalog.transaction() as session:
                current = session.get_one(Attempt, (job.id, attempt.number))
                if current.events < number:
                    current.events = number
                    scalars.append(session, job.id, attempt.number, batch.scalars)
                    for exhibit in batch.exhibits:
                        _keep(session, job.id, exhibit)
            store.remove(url)


def _keep(session: Session, job_id: int, exhibit: Exhibit) -> None:
    names = set(session.scalars(select(ExhibitRow.name).filter_by(job_id=job_id)))
    if len(names | {exhibit.name}) <= MAX_EXHIBITS:
        table = exhibit.table and exhibit.table.model_dump_json().encode()
        content = {"kind": "table" if table else "image", "content": table or exhibit.image}
        session.merge(ExhibitRow(job_id=job_id, name=exhibit.name, updated=now(), **content))
