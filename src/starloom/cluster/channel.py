"""The folder in the store through which the server and an attempt's pods talk.

Every job of a space can read and write its store, so all is sealed with a key of the attempt's own.
"""

import io
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

from cryptography.fernet import Fernet, InvalidToken
from pydantic import TypeAdapter

from starloom.errors import DamagedError, NotFoundError
from starloom.spec import locations
from starloom.spec.access import Links
from starloom.spec.pods import Report
from starloom.spec.work import Assignment
from starloom.storage.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Channel:
    store: Store
    folder: str
    key: bytes = field(repr=False)

    @property
    def assignment(self) -> "Slot[Assignment]":
        """It holds the user's code."""
        return Slot(self, "assignment", Assignment)

    @property
    def links(self) -> "Slot[Links]":
        return Slot(self, "links", Links)

    def report(self, pod: int) -> "Slot[Report]":
        return Slot(self, f"report-{pod}", Report)

    def page(self, pod: int, number: int) -> "Slot[list[str]]":
        """Of a pod's log."""
        return Slot(self, f"log-{pod}-{number}", list[str])

    def remove(self) -> None:
        self.store.remove(self.folder)


class Slot(Generic[T]):
    """One object of a channel."""

    def __init__(self, channel: Channel, name: str, schema: type[T]) -> None:
        self._store, self._url = channel.store, locations.join(channel.folder, name)
        self._fernet, self._adapter = Fernet(channel.key), _adapter(schema)

    def write(self, content: T) -> None:
        sealed = self._fernet.encrypt(zlib.compress(self._adapter.dump_json(content)))
        self._store.write(self._url, io.BytesIO(sealed))

    def read(self) -> T | None:
        try:
            opened = self._fernet.decrypt(self._store.read(self._url))
        except NotFoundError:
            return None
        except InvalidToken:
            raise DamagedError(f"{self._url} is not as it was written.") from None
        content: T = self._adapter.validate_json(zlib.decompress(opened))
        return content

    def remove(self) -> None:
        self._store.remove(self._url)


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
