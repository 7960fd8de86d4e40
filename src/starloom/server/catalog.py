"""Opening the catalog, and keeping secrets in it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel
from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.orm import Session, sessionmaker

from starloom.errors import StarloomError
from starloom.home import write_private
from starloom.server.tables import StoreColumns
from starloom.spec.access import REVEAL, Access
from starloom.storage.store import Store
from starloom.storage.stores import Stores

M = TypeVar("M", bound=BaseModel)


class Catalog:
    def __init__(self, folder: Path) -> None:
        """Open the catalog in a folder, creating it or bringing it up to date."""
        self._key_file = folder / "catalog.key"
        if not self._key_file.exists():
            write_private(self._key_file, Fernet.generate_key().decode())
        self._fernet = Fernet(self._key_file.read_bytes())
        self._stores: dict[tuple[bytes | None, float], Stores] = {}
        database = folder / "catalog.db"
        database.touch(0o600)
        self.engine = create_engine(
            URL.create("sqlite", database=str(database)), connect_args={"timeout": 60}
        )
        event.listen(self.engine, "connect", _configure_sqlite)
        event.listen(self.engine, "begin", _begin_writing)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        self._turn = threading.Lock()
        self._migrate()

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
                f"{self._key_file} does not open the stored credentials. Restore it, or set them again."
            ) from None

    def stores(self, sealed_access: bytes | None, patience: float = 0) -> Stores:
        """By default these do not wait for a store, because the controller comes back soon anyway."""
        if (key := (sealed_access, patience)) not in self._stores:
            self._stores[key] = Stores(self.unseal(Access, sealed_access), patience)
        return self._stores[key]

    def open_store(self, row: StoreColumns, patience: float = 0) -> Store:
        return self.stores(row.sealed_access, patience).at(row.url)

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "starloom.server:migrations")
        with self.engine.connect() as connection:
            # SQLite alters a table by making it anew, which the rows that refer to it would forbid.
            connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
            connection.detach()
            config.attributes.update(connection=connection, fernet=self._fernet)
            try:
                with connection.begin():
                    command.upgrade(config, "head")
            except CommandError as error:
                raise StarloomError(
                    f"A newer Starloom has used this catalog. Upgrade this one. ({error})"
                ) from None


def _configure_sqlite(connection: Any, _record: Any) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves
    for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_writing(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE")
