"""Waiting for a job in Airflow's triggerer, and copying its log into the task's."""

import asyncio
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from starloom.client import Client
from starloom.errors import NotFoundError
from starloom.operators.hook import client_for
from starloom.spec.api import JobView, TaskOwner

_POLL_SECONDS = 1.0
#: A run that is queued for longer than this, while all others wait for it, is kept out by them.
_BLOCKING_SECONDS = 8.0
#: Workers go on without the server, so a task waits this long for it before it gives up its try.
_SILENCE_SECONDS = 1800


class JobTrigger(BaseTrigger):
    def __init__(self, job_id: int, key: str, conn_id: str | None, settle_seconds: float) -> None:
        """The trigger fires no sooner than `settle_seconds` after it starts."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.settle_seconds = settle_seconds
        self.job_id, self.key, self.conn_id = job_id, key, conn_id
        self._client: Client | None = None
        self._blocking: tuple[datetime, float] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"job_id": self.job_id, "key": self.key, "conn_id": self.conn_id}
        return f"{__name__}.{type(self).__name__}", arguments | {"settle_seconds": self.settle_seconds}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = heard = time.monotonic()
        cursor, status = "0-0", None
        while True:
            try:
                client = await self._connect()
                job = await asyncio.to_thread(client.claim, self.job_id)
                if job.key != self.key:
                    raise NotFoundError(f"Job {self.job_id} is another task's.")
                page = await asyncio.to_thread(client.log, self.job_id, cursor)
                if await self._is_in_the_way(job):
                    job = await asyncio.to_thread(client.adopt, self.job_id)
            except NotFoundError as error:
                advice = (
                    "Tasks and the triggerer must reach the same server: set the starloom_default connection."
                )
                yield TriggerEvent({"error": f"{error} {advice}"})
                return
            except Exception as error:
                self._client = None
                self.log.warning("Job %d cannot be reached for now: %s", self.job_id, error)
                if time.monotonic() - heard > _SILENCE_SECONDS:
                    yield TriggerEvent({"error": str(error)})
                    return
                await asyncio.sleep(5 * _POLL_SECONDS)
                continue
            cursor, heard = page.cursor, time.monotonic()
            for line in page.lines:
                self.log.info("%s", line)
            if not job.is_active:
                await asyncio.sleep(began + self.settle_seconds - time.monotonic())
                yield TriggerEvent({"job": job.model_dump_json()})
                return
            if not isinstance(job.owner, TaskOwner):
                await asyncio.sleep(began + self.settle_seconds - time.monotonic())
                yield TriggerEvent({"adopted": self.job_id})
                return
            if status != (status := (job.state, job.reason)):
                self.log.info("Job %d is %s. %s", job.id, job.state, job.reason or "")
            await asyncio.sleep(_POLL_SECONDS)

    async def on_kill(self) -> None:
        """Airflow also calls this on a healthy task that moves to another triggerer, so it only hints."""
        client = await self._connect()
        await asyncio.to_thread(client.release, self.job_id)

    async def _is_in_the_way(self, job: JobView) -> bool:
        """Whether this is the last of the runs that fill Airflow's places and keep out the one they need."""
        if not (job.gap and job.gap.is_last and isinstance(job.owner, TaskOwner)):
            self._blocking = None
            return False
        if self._blocking is None or self._blocking[0] != job.gap.start:
            self._blocking = job.gap.start, time.monotonic()
        if time.monotonic() - self._blocking[1] < _BLOCKING_SECONDS:
            return False
        self._blocking = None
        ask = sync_to_async(RuntimeTaskInstance.get_dr_count)
        return bool(await ask(dag_id=job.owner.dag_id, logical_dates=[job.gap.start], states=["queued"]))

    async def _connect(self) -> Client:
        if self._client is None:
            self._client = client_for(await BaseHook.aget_connection(self.conn_id) if self.conn_id else None)
        return self._client
