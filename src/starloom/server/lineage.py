"""A model's lineage: one current link for each end of an interval, whatever order they were made in."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, SpecError
from starloom.server import versions
from starloom.server.tables import Link, Version
from starloom.spec.kinds import as_feed
from starloom.spec.lineage import Interval, LinkKind, LinkView, Profile, Span, moment
from starloom.spec.work import Train

#: Links that pass their own parent on.
_PASSED_OVER = ("skipped", "refused")


@dataclass
class Lineage:
    session: Session
    space: str
    name: str

    def at(self, end: datetime) -> Link | None:
        return self.session.get(Link, (self.space, self.name, end))

    def links(self) -> Select[Link]:
        return select(Link).filter_by(space=self.space, name=self.name)

    def heir(self, start: datetime) -> Link | None:
        """The link whose version is the parent of an interval that starts here."""
        link = self.at(start)
        while link and link.start and link.kind in _PASSED_OVER:
            link = self.at(link.start)
        return link

    def base_before(self, start: datetime | None = None) -> Link | None:
        """The base that an interval which starts here descends from. By default, the latest."""
        bases = self.links().filter_by(kind="base").order_by(Link.end.desc())
        return self.session.scalar(bases.where(Link.end <= start) if start else bases)

    def after(self, end: datetime) -> list[Link]:
        return list(self.session.scalars(self.links().where(Link.end > end).order_by(Link.end)))

    def stale(self) -> list[Link]:
        """In order. Those before the latest base no longer matter."""
        base = self.base_before()
        found = self.links().filter_by(stale=True).order_by(Link.end)
        return list(self.session.scalars(found.where(Link.end > base.end))) if base else []

    def descends(self, start: datetime, parent: Version | None) -> bool:
        """Whether an interval that starts here has its true parent, and that is not stale."""
        heir = self.heir(start)
        return heir is not None and not heir.stale and heir.version is parent

    def sound_until(self, start: datetime, *, ignoring_stale: bool) -> datetime:
        """Where the first interval begins that is lacking or stale, from the base before `start` on."""
        base = self.base_before(start)
        assert base
        reached = base.end
        for link in self.after(reached):
            if link.start != reached or (link.stale and not ignoring_stale):
                break
            reached = link.end
        return reached

    def open(self, interval: Interval) -> datetime:
        """Make the lineage if there is none. Gives the moment at which it begins."""
        if first := self.session.scalar(self.links().filter_by(kind="base").order_by(Link.end)):
            if first.version is None and interval.end <= first.end:
                raise ConflictError(
                    f'The lineage of "{self.name}" begins at {moment(first.end)}, after this interval. '
                    "To train from an earlier date, give the model another name."
                )
            return first.end
        base, end = (
            self.find_base(interval.base, interval.base_end) if interval.base else (None, interval.origin)
        )
        self.rebase(base, end)
        return end

    def find_base(self, reference: str, stated_end: datetime | None) -> tuple[Version, datetime]:
        version = versions.find(self.session, self.space, reference)
        if version.origin != "offline":
            raise SpecError(f"base: {version.label} is not an offline version. Name one with its number.")
        as_feed(version.job.any_spec)
        assert isinstance(version.job.work, Train)
        if end := stated_end or version.job.work.data_end:
            return version, end
        raise SpecError(f"base: {version.label} was trained by hand, so say when its data ends.")

    def rebase(self, version: Version | None, end: datetime) -> Link:
        if cut := self.session.scalar(self.links().where(Link.start < end, Link.end > end)):
            raise ConflictError(
                f"The base's data ends at {moment(end)}, inside the interval from {_span(cut)}. "
                "Its rows would be trained on twice."
            )
        return self._put(Link(start=None, end=end, kind="base", version=version))

    def check_fits(self, span: Span) -> None:
        """Refuse an interval that would hold some of another's rows."""
        begins = func.coalesce(Link.start, Link.end)
        for link in self.session.scalars(self.links().where(begins < span.end, Link.end > span.start)):
            if (link.start, link.end) != (span.start, span.end):
                other = f"the interval from {_span(link)}" if link.start else f"a base at {moment(link.end)}"
                raise ConflictError(
                    f'The interval from {span} overlaps {other} in the lineage of "{self.name}".'
                )

    def record(self, span: Span, kind: LinkKind, version: Version | None) -> None:
        """A base stays, because it has seen this interval's rows and all before them."""
        self.check_fits(span)
        if not ((link := self.at(span.end)) and link.kind == "base"):
            self._put(Link(start=span.start, end=span.end, kind=kind, version=version))

    def skip(self, span: Span, *, replace: bool) -> Link:
        if replace or self.at(span.end) is None:
            self.record(span, "skipped", None)
        return self.session.get_one(Link, (self.space, self.name, span.end))

    def recent(self, start: datetime, count: int) -> list[Profile]:
        """Of the partitions before a moment, the latest first."""
        trained = self.links().where(Link.end <= start, Link.kind.in_(("trained", "refused")))
        links = self.session.scalars(trained.order_by(Link.end.desc()).limit(count))
        results = (link.version.job.result for link in links if link.version)
        return [result.profile for result in results if result and result.profile]

    def _put(self, link: Link) -> Link:
        if old := self.at(link.end):
            self.session.delete(old)
            self.session.flush()
        link.space, link.name, link.stale = self.space, self.name, False
        self.session.add(link)
        for each in (link, *self.after(link.end)):
            if each.start and each.version:
                each.stale = not self.descends(each.start, each.version.parent)
        return link


def view(link: Link) -> LinkView:
    model = link.version and link.version.label
    return LinkView(start=link.start, end=link.end, kind=link.kind, model=model, stale=link.stale)


def _span(link: Link) -> Span:
    return Span(start=link.start, end=link.end)
