"""Waiting for a partition to be finished, without holding a worker slot."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseHook, BaseSensorOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowFailException
from airflow.triggers.base import BaseTrigger, TriggerEvent

from starloom.errors import StarloomError, UnavailableError
from starloom.operators.base import (
    Location,
    StarloomOperator,
    checked_locations,
    no_retry_on_bad_input,
    settle_seconds,
)
from starloom.operators.connections import access_from
from starloom.spec import locations
from starloom.storage.pinning import is_finished
from starloom.storage.store import MARKER
from starloom.storage.stores import Stores


class PartitionSensor(StarloomOperator, BaseSensorOperator):
    """Succeed when every location is finished. It takes a sensor's usual arguments.

    :param marker: the file that a finished folder has. With None, a folder is finished when it has
        samples and nothing in it is named as being written.
    """

    template_fields: Sequence[str] = ("samples",)

    def __init__(
        self,
        *,
        samples: Location | XComArg | Sequence[Location],
        marker: str | None = MARKER,
        poke_interval: timedelta | float = 15,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, **kwargs)
        self.samples: Any = checked_locations(samples)
        self.marker = marker

    def execute(self, context: Context) -> None:
        with no_retry_on_bad_input():
            places = self.locate_all(self.samples, context)
            waiting = unfinished(places, Stores(self.access(), patience=0), self.marker)
        if waiting:
            self.log.info("Waiting for %s.", "; ".join(waiting.values()))
            trigger = PartitionTrigger(
                list(waiting), self.marker, self.store_conn_ids, self.poke_interval, settle_seconds()
            )
            self.defer(
                trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout)
            )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> None:
        if "error" in event:
            raise AirflowFailException(event["error"])


class PartitionTrigger(BaseTrigger):
    """It holds the connections' ids and not their secrets, because its arguments are stored."""

    def __init__(
        self,
        places: list[str],
        marker: str | None,
        conn_ids: dict[str, str],
        interval: float,
        settle_seconds: float,
        until: float | None = None,
    ) -> None:
        """At the time `until`, it fires whether or not they are finished."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.places, self.marker, self.conn_ids = places, marker, conn_ids
        self.interval, self.settle_seconds, self.until = interval, settle_seconds, until

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("places", "marker", "conn_ids", "interval", "settle_seconds", "until")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await asyncio.sleep(self.settle_seconds)
        try:
            connections = {
                scheme: await BaseHook.aget_connection(id_) for scheme, id_ in self.conn_ids.items()
            }
            stores = Stores(access_from(connections), patience=0)
            while waiting := await asyncio.to_thread(unfinished, self.places, stores, self.marker):
                self.log.info("Waiting for %s.", "; ".join(waiting.values()))
                if self.until and time.time() > self.until:
                    break
                await asyncio.sleep(self.interval)
        except StarloomError as error:
            yield TriggerEvent({"error": str(error)})
        else:
            yield TriggerEvent({"waiting": list(waiting)})


def unfinished(places: list[str], stores: Stores, marker: str | None) -> dict[str, str]:
    """What each is waiting for. A dataset version is finished once it exists, and a silent store is not."""
    waiting = {}
    for place in places:
        try:
            if not locations.is_mounted(place) and not is_finished(place, stores.at(place), marker):
                waiting[place] = f"{marker or 'samples'} in {place}"
        except UnavailableError as error:
            waiting[place] = str(error).rstrip(".")
    return waiting
