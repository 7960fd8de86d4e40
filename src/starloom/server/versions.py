"""Model versions: making, finding, judging and describing them."""

import re
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Select, SQLColumnExpression, case, func, select, update
from sqlalchemy.orm import Session, selectinload

from starloom.errors import ConflictError, NotFoundError
from starloom.server.tables import CheckpointRow, Job, Link, Serving, Version, now
from starloom.spec.api import PublishRequest, UserOwner, Verdict, VersionView
from starloom.spec.gate import Gate
from starloom.spec.schema import suggest
from starloom.spec.work import Evaluate, Versioned


def create(
    session: Session, job: Job, parent: Version | None, as_of: datetime | None, **fields: Any
) -> Version:
    last = session.scalar(of(job.space, job.subject).with_only_columns(func.max(Version.number))) or 0
    version = Version(
        job=job,
        space=job.space,
        name=job.subject,
        number=last + 1,
        parent=parent,
        datasets=sorted({*job.datasets, *(parent.datasets if parent else ())}),
        as_of=as_of or now(),
        **fields,
    )
    session.add(version)
    announce(session, job.space, job.subject)
    session.flush()
    return version


def made_by(session: Session, job: Job) -> Version | None:
    """The latest, if it made several."""
    return session.scalar(select(Version).filter_by(job_id=job.id).order_by(Version.id.desc()).limit(1))


def use(version: Version) -> Version:
    """Call before anything is built on a version or pinned to it. From then on it never changes."""
    if version.checkpoint_id is None:
        raise ConflictError(f"{version.label} has expired (checkpoints.keep_versions).")
    version.is_open = False
    return version


def find(session: Session, space: str, reference: str) -> Version:
    """`name@3`, `name@latest`, or `name` for the served version."""
    name, at, wanted = reference.partition("@")
    latest = session.scalar(newest(space, name).limit(1))
    if latest is None:
        names = list(session.scalars(select(Version.name).filter_by(space=space).distinct()))
        raise NotFoundError(
            f'There is no model "{name}". {suggest(name, names) if names else "Train one first."}'
        )
    if wanted == "latest":
        return latest
    if at:
        number = int(wanted) if re.fullmatch(r"[0-9]{1,9}", wanted) else 0
        if found := session.scalar(of(space, name).where(Version.number == number)):
            return found
        raise NotFoundError(f'There is no version "{reference}". The latest is {latest.label}.')
    if found := by_bare_name(session, space, name):
        return found
    raise NotFoundError(f'No version of "{name}" is published. Name one, such as {latest.label}.')


def by_bare_name(session: Session, space: str, name: str) -> Version | None:
    """A model that is only trained by hand need not be published: its bare name is its latest version."""
    if found := served(session, space, name):
        return found
    latest = session.scalar(newest(space, name).limit(1))
    is_by_hand = latest and latest.origin == "offline" and isinstance(latest.job.owner, UserOwner)
    return latest if latest and is_by_hand and latest.refusal is None else None


def served(session: Session, space: str, name: str) -> Version | None:
    """The pinned version, or the published one with the newest data, whatever order they came in."""
    return pinned(session, space, name) or session.scalar(published(space, name).limit(1))


def pinned(session: Session, space: str, name: str) -> Version | None:
    return serving.pin if (serving := session.get(Serving, (space, name))) else None


def published(space: str, name: str | SQLColumnExpression[str]) -> Select[Version]:
    """Those that can be served, the newest data first."""
    found = of(space, name).where(Version.published.is_not(None), Version.checkpoint_id.is_not(None))
    return found.order_by(Version.as_of.desc(), Version.number.desc())


def announce(session: Session, space: str, name: str | None = None) -> None:
    """Have the model's release, or all of the space's, written again for predictors."""
    # By the clock too, so that numbers go on rising after a catalog is restored from a backup.
    clock = time.time_ns() // 1_000_000
    number = case((Serving.number < clock, clock), else_=Serving.number + 1)
    wanted = update(Serving).filter_by(space=space, **({"name": name} if name else {}))
    session.execute(wanted.values(number=number), execution_options={"synchronize_session": "fetch"})


def judge(session: Session, version: Version, objections: list[str]) -> None:
    """What is published stays so."""
    if version.published is None:
        version.refusal = "; ".join(objections) or None
        version.published = None if objections else now()
        announce(session, version.space, version.name)


def publish(session: Session, version: Version, request: PublishRequest) -> Verdict:
    gate, metrics = Gate(request.gate), use(version).metrics
    if request.evaluation is not None:
        evaluation = session.get(Job, request.evaluation)
        if not (
            evaluation
            and isinstance(evaluation.work, Evaluate)
            and evaluation.base is version
            and evaluation.result
        ):
            raise ConflictError(f"Job {request.evaluation} is not a finished evaluation of {version.label}.")
        metrics = evaluation.result.metrics
    gate.check_metrics(version.job.any_spec)
    judge(session, version, objections := gate.objections(metrics))
    return Verdict(version=view(session, version), metrics=metrics, objections=objections)


def view(session: Session, version: Version) -> VersionView:
    return views(session, [version])[0]


def views(session: Session, listed: Sequence[Version]) -> list[VersionView]:
    # While these are held, the session finds them without asking again for each version.
    ids = [version.id for version in listed]
    _held = [
        session.scalars(query).all()
        for query in (
            select(Job).where(Job.id.in_({v.job_id for v in listed})).options(selectinload(Job.attempts)),
            select(CheckpointRow).where(CheckpointRow.id.in_({v.checkpoint_id for v in listed})),
        )
    ]
    links = {
        link.version_id: link
        for link in session.scalars(select(Link).where(Link.version_id.in_(ids)).where(Link.kind != "base"))
    }
    models = {(version.space, version.name) for version in listed}
    serving = {model: (served(session, *model), pinned(session, *model)) for model in models}
    return [_view(session, v, links.get(v.id), *serving[v.space, v.name]) for v in listed]


def _view(
    session: Session, version: Version, link: Link | None, in_service: Version | None, pin: Version | None
) -> VersionView:
    job = version.job
    work = job.work if isinstance(job.work, Versioned) else None
    return VersionView(
        model=version.label,
        space=version.space,
        job=job.id,
        parent=version.parent and version.parent.label,
        spec=job.any_spec,
        image=job.attempts[-1].layout.image,
        train=getattr(work, "samples", None),
        validation=getattr(work, "validation", None),
        offsets=version.offsets,
        datasets=sorted(version.datasets),
        samples=version.samples,
        metrics=version.metrics,
        checkpoint=version.checkpoint_id and session.get_one(CheckpointRow, version.checkpoint_id).url,
        revision=version.revision,
        created=version.created,
        data_start=job.interval and job.interval.start,
        data_end=work.data_end if work else version.as_of,
        published=version.published,
        refusal=version.refusal,
        served=in_service is version,
        pinned=pin is version,
        lineage=None
        if version.origin != "interval"
        else "replaced"
        if not link
        else "stale"
        if link.stale
        else "current",
    )


def newest(space: str, name: str | SQLColumnExpression[str]) -> Select[Version]:
    return of(space, name).order_by(Version.number.desc())


def of(space: str, name: str | SQLColumnExpression[str]) -> Select[Version]:
    return select(Version).where(Version.space == space, Version.name == name)
