"""Taking the batches of events that workers leave in the store into the catalog."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice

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
    catalog: Catalog
    _next_look: dict[int, float] = field(default_factory=dict)

    def follow(self, job: Job) -> None:
        """Nothing waits for a running job's events, so a store that does not answer is only asked later."""
        if time.monotonic() >= self._next_look.get(job.id, 0):
            pause = _LOOK_SECONDS
            try:
                self._read(job, _BATCHES_AT_ONCE)
            except StarloomError as error:
                log.warning("The charts of job %d are behind: %s", job.id, error)
                pause = _LOOK_AGAIN_SECONDS
            self._next_look[job.id] = time.monotonic() + pause

    def finish(self, job: Job) -> None:
        """Take the rest of an attempt that has ended."""
        self._next_look.pop(job.id, None)
        self._read(job, None)

    def _read(self, job: Job, most: int | None) -> None:
        store, attempt = self.catalog.open_store(job.store), job.attempts[-1]
        for number in islice(count(attempt.events + 1), most):
            url = locations.join(job.folder, events_path(attempt.number, number))
            try:
                batch = Events.model_validate_json(store.read(url))
            except NotFoundError:
                return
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
            with suppress(StarloomError):  # it is small, and is never read again
                store.remove(url)


def _keep(session: Session, job_id: int, exhibit: Exhibit) -> None:
    names = set(session.scalars(select(ExhibitRow.name).filter_by(job_id=job_id)))
    if len(names | {exhibit.name}) <= MAX_EXHIBITS:
        table = exhibit.table and exhibit.table.model_dump_json().encode()
        content = {"kind": "table" if table else "image", "content": table or exhibit.image}
        session.merge(ExhibitRow(job_id=job_id, name=exhibit.name, updated=now(), **content))
