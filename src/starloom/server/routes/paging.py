"""Pages of a list. A cursor holds the key of the last row given, so no page skips or repeats a row."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query
from pydantic import Field, TypeAdapter
from pydantic_core import to_json
from sqlalchemy import Select, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from starloom.errors import SpecError
from starloom.spec.api import MAX_PAGE, Page
from starloom.spec.schema import Moment

T = TypeVar("T")

_KEY_TYPES: dict[type, Any] = {str: str, int: Annotated[int, Field(ge=0, lt=2**31)], datetime: Moment}


@dataclass
class _Paging:
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None

    def of(
        self,
        session: Session,
        query: Select[Any],
        view: Callable[[Sequence[Any]], Sequence[T]],
        *key: InstrumentedAttribute[Any],
        descending: bool = False,
    ) -> Page[T]:
        """`view` is given the first column of the page's rows. No two rows have the same `key`."""
        if self.cursor:
            last = tuple_(*self._last(key), types=[column.type for column in key])
            query = query.where(tuple_(*key) < last if descending else tuple_(*key) > last)
        order = [column.desc() if descending else column for column in key]
        rows = session.execute(query.add_columns(*key).order_by(*order).limit(self.limit + 1)).all()
        last_key = to_json(tuple(rows[-2][1:])) if len(rows) > self.limit else None
        return Page(
            items=view([row[0] for row in rows[: self.limit]]),
            next=last_key and base64.urlsafe_b64encode(last_key).decode(),
        )

    def _last(self, key: Sequence[InstrumentedAttribute[Any]]) -> Any:
        try:
            adapter = _adapter(*(column.type.python_type for column in key))
            return adapter.validate_json(base64.urlsafe_b64decode(self.cursor or ""))
        except ValueError:
            raise SpecError("cursor: give the `next` of this list's page before.") from None


Paging = Annotated[_Paging, Depends()]


def each(view: Callable[[Any], T]) -> Callable[[Sequence[Any]], list[T]]:
    return lambda rows: list(map(view, rows))


@cache
def _adapter(*kinds: type) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[*map(_KEY_TYPES.get, kinds)])  # type: ignore[arg-type, misc]
