"""Column types, and what the tables share."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, ClassVar

from pydantic import TypeAdapter
from sqlalchemy import JSON, DateTime, Dialect, MetaData, String, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from starloom.home import home
from starloom.spec.api import JobState
from starloom.spec.datasets import GrantState
from starloom.spec.people import Role


def now() -> datetime:
    return datetime.now(UTC)


class _Moment(TypeDecorator[datetime]):
    """UTC, which SQLite would otherwise give back without its zone."""

    impl = DateTime
    cache_ok = True
    python_type = datetime

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def document(schema: Any, *, remembered: int = 0) -> TypeDecorator[Any]:
    """A JSON column that holds one of our schemas. The last `remembered` values are not validated again."""
    adapter: TypeAdapter[Any] = TypeAdapter(schema)
    from_text = lru_cache(remembered)(lambda text: adapter.validate_python(json.loads(text)))

    class Document(TypeDecorator[Any]):
        impl = JSON(none_as_null=True)
        cache_ok = True

        def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
            return None if value is None else adapter.dump_python(value, mode="json")

        def process_result_value(self, value: Any, dialect: Dialect) -> Any:
            if value is None:
                return None
            return from_text(json.dumps(value)) if remembered else adapter.validate_python(value)

    return Document()


class Base(DeclarativeBase):
    type_annotation_map = {datetime: _Moment, JobState: String(), GrantState: String(), Role: String()}  # noqa: RUF012
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )


class StoreColumns:
    """A row is kept when another store takes its place, because what was stored stays where it is."""

    folder_in_home: ClassVar[str]
    id: Mapped[int] = mapped_column(primary_key=True)
    #: None for the folder in the home, which can then be moved.
    location: Mapped[str | None] = mapped_column(unique=True)
    sealed_access: Mapped[bytes | None]

    @property
    def url(self) -> str:
        return self.location or str(home() / self.folder_in_home)
