"""Opening the catalog, and keeping secrets in it."""

import base64
import hmac
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel
from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session, sessionmaker

from starloom.errors import SpecError, StarloomError, UnavailableError
from starloom.home import write_private
from starloom.server import databases
from starloom.server.tables import StoreColumns
from starloom.spec.access import REVEAL, Access
from starloom.storage.store import Store
from starloom.storage.stores import Stores

M = TypeVar("M", bound=BaseModel)

_HOW_TO_MAKE_A_KEY = "Make one with `openssl rand -base64 32`."


class Catalog:
    def __init__(self, folder: Path, url: str | None = None, key: str | None = None) -> None:
        """Open the catalog in a folder, or in PostgreSQL at `url`. It is created or brought up to date."""
        self._url, self._key_source = url, "STARLOOM_CATALOG_KEY" if key else str(folder / "catalog.key")
        if url and not key:
            raise SpecError(f"A catalog in PostgreSQL needs STARLOOM_CATALOG_KEY. {_HOW_TO_MAKE_A_KEY}")
        if not key and not Path(self._key_source).exists():
            write_private(Path(self._key_source), Fernet.generate_key().decode())
        self._key = (key or Path(self._key_source).read_text()).strip().encode()
        try:
            self._fernet = Fernet(self._key)
        except ValueError:
            raise SpecError(f"{self._key_source} is not 32 bytes in base64. {_HOW_TO_MAKE_A_KEY}") from None
        self._stores: dict[tuple[bytes | None, float], Stores] = {}
        self._use(
            databases.postgresql(url, leading=False) if url else databases.sqlite(folder / "catalog.db")
        )
        self._migrate(folder)

    def leading(self) -> "Catalog":
        """For the controller and its chores. On all servers but one, it raises `StandbyError`."""
        if self._url is None:
            return self  # the lock on the home admits only one server
        leading = copy(self)
        leading._use(databases.postgresql(self._url, leading=True))
        return leading

    @contextmanager
    def transaction(self, then: Callable[[], None] = lambda: None) -> Iterator[Session]:
        """Transactions run one at a time, so none may wait for a store or for Airflow.

        `then` is called after the commit.
        """
        # SQLite would have the others poll for its lock, ever more slowly.
        with self._turn, self._sessions.begin() as session:
            yield session
        then()

    def seal(self, secret: BaseModel) -> bytes:
        return self._fernet.encrypt(secret.model_dump_json(context=REVEAL).encode())

    def unseal(self, schema: type[M], sealed: bytes | None) -> M:
        try:
            return schema.model_validate_json(self._fernet.decrypt(sealed) if sealed else "{}")
        except InvalidToken:
            raise StarloomError(
                f"{self._key_source} does not open the stored credentials. Restore it, or set them again."
            ) from None

    def stores(self, sealed_access: bytes | None, patience: float = 0) -> Stores:
        """By default these do not wait for a store, because the controller comes back soon anyway."""
        if (key := (sealed_access, patience)) not in self._stores:
            self._stores[key] = Stores(self.unseal(Access, sealed_access), patience)
        return self._stores[key]

    def open_store(self, row: StoreColumns, patience: float = 0) -> Store:
        return self.stores(row.sealed_access, patience).at(row.url)

    def check_lasting(self, store: StoreColumns, remedy: str) -> None:
        if self._url and store.location is None:
            raise SpecError(
                "Servers that share a database do not share their homes, so nothing is stored there. "
                f"An administrator must first run `{remedy}`."
            )

    def key_for(self, purpose: str) -> bytes:
        """Another key, which any server of this catalog can work out again."""
        return base64.urlsafe_b64encode(hmac.digest(self._key, purpose.encode(), "sha256"))

    def _use(self, engine: Engine) -> None:
        self.engine, self._turn = engine, threading.Lock()
        self._sessions = sessionmaker(engine, expire_on_commit=False)

    def _migrate(self, folder: Path) -> None:
        config = Config()
        config.set_main_option("script_location", "starloom.server:migrations")
        try:
            with self.engine.connect() as connection:
                if self._url is None:
                    # SQLite alters a table by making it anew, which the rows that refer to it would forbid.
                    connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
                    connection.detach()
                config.attributes.update(connection=connection, fernet=self._fernet, folder=folder)
                with connection.begin():
                    command.upgrade(config, "head")
        except CommandError as error:
            raise StarloomError(
                f"A newer Starloom has used this catalog. Upgrade this one. ({error})"
            ) from None
        except OperationalError as error:
            raise UnavailableError(f"The catalog cannot be opened: {error.orig}") from None
