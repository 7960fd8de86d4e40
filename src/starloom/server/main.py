"""Running the server of a home: the API, the controller and its slower chores."""

import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout
from pydantic import Field, SecretStr

from starloom.cluster.backend import Backend
from starloom.cluster.local import LocalBackend
from starloom.errors import StarloomError
from starloom.home import SERVER_FILE, SERVER_LOCK, home, write_private
from starloom.listening import listen
from starloom.server import compaction, retention
from starloom.server.app import create_app
from starloom.server.catalog import Catalog
from starloom.server.controller import Controller
from starloom.server.databases import StandbyError
from starloom.server.monitoring import Monitor
from starloom.server.owners import OwnerWatch
from starloom.server.people import Caller, holder_of
from starloom.server.scheduling import Policy, Scheduler
from starloom.spec.access import IDENTITY_VARIABLES, REVEAL
from starloom.spec.api import LocalServer
from starloom.spec.people import ADMIN
from starloom.spec.schema import Seconds, from_variables

log = logging.getLogger(__name__)

_TEND_SECONDS, _TICK_SECONDS, _CHORE_SECONDS = 0.1, 1.0, 3.0


class Settings(Policy):
    max_jobs: int = Field(default=2, ge=1)
    idle_exit: Seconds = 600.0
    delete_after: Seconds = 60.0
    warm_pool: bool = True
    database_url: SecretStr | None = None
    catalog_key: SecretStr | None = None
    #: With one, workers run on Kubernetes.
    site_profile: Path | None = None

    def open_catalog(self) -> Catalog:
        url, key = (
            secret.get_secret_value() if secret else None for secret in (self.database_url, self.catalog_key)
        )
        return Catalog(home(), url, key)

    def open_backend(self) -> Backend:
        if self.site_profile is None:
            return LocalBackend(home() / "attempts", self.max_jobs, warm=self.warm_pool)
        from starloom.cluster.kubernetes.api import Api
        from starloom.cluster.kubernetes.backend import KubernetesBackend
        from starloom.cluster.kubernetes.profile import SiteProfile

        return KubernetesBackend(Api.connect(), SiteProfile.read(self.site_profile))


class Server:
    def __init__(self, settings: Settings, *, exit_when_idle: bool) -> None:
        self._settings, self._exit_when_idle = settings, exit_when_idle
        self._home = home()
        self._catalog = settings.open_catalog()
        self._leading = self._catalog.leading()
        backend = settings.open_backend()
        if isinstance(backend, LocalBackend) and not exit_when_idle:
            backend.warm_up()  # one that a command started may never be given a job
        self._scheduler = Scheduler(backend, settings)
        self._controller = Controller(self._leading, self._scheduler)
        self._monitor, self._wake = Monitor(self._catalog, self._scheduler), threading.Event()
        self._last_needed = time.monotonic()
        self._is_leaving = self._is_leading = False

    def run(self, listener: socket.socket, token: str) -> None:
        identify = partial(self._identify, token)
        app = create_app(self._catalog, self._scheduler, self._monitor, self._wake.set, identify)
        http = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        serving = threading.Thread(target=http.run, args=([listener],), daemon=True)
        serving.start()
        _repeat(OwnerWatch(self._leading).check)
        _repeat(lambda: retention.sweep(self._leading, timedelta(seconds=self._settings.delete_after)))
        _repeat(self._compact)
        self._control()
        http.should_exit = True
        serving.join(5)

    def leave(self) -> None:
        """Pods go on without it. Workers on its own machine first save their place and queue again."""
        self._controller.draining = isinstance(self._scheduler.backend, LocalBackend)
        self._is_leaving = True

    def _compact(self) -> None:
        with self._leading.transaction() as session:
            compaction.submit_due(session)

    def _identify(self, own_token: str, given: str) -> Caller | None:
        with self._catalog.transaction() as session:
            name = (
                ADMIN
                if secrets.compare_digest(given.encode(), own_token.encode())
                else holder_of(session, given)
            )
            if name is None:
                return None
            self._note_use()
            return Caller.named(session, name)

    def _note_use(self) -> None:
        self._last_needed = time.monotonic()

    def _control(self) -> None:
        # A home that was deleted takes its server with it.
        while (self._home / SERVER_FILE).exists():
            self._wake.clear()
            leaving, draining = self._is_leaving, self._controller.draining
            if leaving and not draining:
                return
            if busy := self._tick():
                self._note_use()
            elif draining or (
                self._exit_when_idle and time.monotonic() - self._last_needed > self._settings.idle_exit
            ):
                return
            self._tend_until_needed(busy=busy)

    def _tick(self) -> bool:
        """Gives whether there are jobs to stay up for."""
        was_leading, busy = self._is_leading, True
        try:
            with self._monitor.passes.time():
                busy, self._is_leading = bool(self._controller.tick()), True
            self._monitor.leading.set(1)
        except StandbyError:
            busy = self._is_leading = False
            self._monitor.leading.set(0)
        except Exception:
            log.exception("The controller's pass failed.")
            self._monitor.leading.set(0)
        if self._is_leading != was_leading:
            log.info(
                "This server runs the controller." if self._is_leading else "Another server has taken over."
            )
        return busy

    def _tend_until_needed(self, *, busy: bool) -> None:
        """Checkpoints and endings are noticed soon. The queue is looked at when it may have changed."""
        until = time.monotonic() + _TICK_SECONDS
        while not self._wake.wait(_TEND_SECONDS if busy else _TICK_SECONDS) and time.monotonic() < until:
            with suppress(Exception):  # the next whole pass meets it too, and logs it
                if any(self._controller.tend().values()):
                    return


def _repeat(chore: Callable[[], None]) -> None:
    """Chores wait on Airflow and on stores, so each has a thread and holds up nothing else."""

    def forever() -> None:
        while True:
            try:
                with suppress(StandbyError):
                    chore()
            except Exception:
                log.exception("A chore failed, and will be tried again.")
            time.sleep(_CHORE_SECONDS)

    threading.Thread(target=forever, daemon=True).start()


def serve(host: str = "127.0.0.1", port: int = 0, *, exit_when_idle: bool = False) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("starloom").setLevel(logging.INFO)
    settings = from_variables(Settings)
    token = os.environ.get("STARLOOM_TOKEN") or secrets.token_urlsafe(32)
    # Workers do not get these, so the server must not come to depend on them either.
    for name in IDENTITY_VARIABLES:
        os.environ.pop(name, None)
    address_file = home() / SERVER_FILE
    try:
        with FileLock(home() / SERVER_LOCK, timeout=2):
            address_file.unlink(missing_ok=True)
            server = Server(settings, exit_when_idle=exit_when_idle)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: server.leave())
            listener, url = listen(host, port)
            with listener:
                address = LocalServer(url=url, token=SecretStr(token), pid=os.getpid())
                write_private(address_file, address.model_dump_json(context=REVEAL))
                log.info("Listening at %s. The token is in %s.", url, address_file)
                server.run(listener, token)
                address_file.unlink(missing_ok=True)
    except Timeout:
        raise StarloomError(
            f"A server is already running for {home()}. End it with `starloom server stop`."
        ) from None


if __name__ == "__main__":
    try:
        serve(exit_when_idle=True)
    except StarloomError as problem:
        raise SystemExit(str(problem)) from None
