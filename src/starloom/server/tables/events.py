"""What jobs show while they run."""

from datetime import datetime
from typing import Literal

from sqlalchemy import BigInteger, Double, ForeignKey, SmallInteger, String, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from starloom.server.tables.base import Base


class Scalar(Base):
    __tablename__ = "scalars"
    __table_args__ = (UniqueConstraint("job_id", "name"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"))
    name: Mapped[str]
    count: Mapped[int] = mapped_column(BigInteger)
    latest: Mapped[float | None] = mapped_column(Double)


class PointRow(Base):
    """At level 0, a point. At each higher one, a summary of a few rows of the level below."""

    __tablename__ = "points"
    __table_args__ = ({"sqlite_with_rowid": False},)
    scalar_id: Mapped[int] = mapped_column(ForeignKey("scalars.id"), primary_key=True)
    level: Mapped[int] = mapped_column(SmallInteger, primary_key=True)
    #: From 0, in the order of arrival.
    number: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    attempt: Mapped[int]
    step: Mapped[int] = mapped_column(BigInteger)
    at: Mapped[float] = mapped_column(Double)
    mean: Mapped[float | None] = mapped_column(Double)
    #: None at level 0.
    low: Mapped[float | None] = mapped_column(Double)
    high: Mapped[float | None] = mapped_column(Double)


class ExhibitRow(Base):
    __tablename__ = "exhibits"
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[Literal["table", "image"]] = mapped_column(String)
    updated: Mapped[datetime]
    #: JSON, PNG or JPEG.
    content: Mapped[bytes] = mapped_column(deferred=True)
