"""Model versions: making, finding, judging and describing them."""

import re
from collections.abc import Iterator

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from starloom.errors import ConflictError, NotFoundError
from starloom.server.tables import Job, Version, now
from starloom.spec.api import PublishRequest, UserOwner, Verdict, VersionView
from starloom.spec.gate import Gate
from starloom.spec.manifest import CheckpointRef
from starloom.spec.schema import suggest
from starloom.spec.work import Evaluate, Train


def create(session: Session, job: Job, work: Train, checkpoint: CheckpointRef) -> None:
    name = work.spec.name
    last = session.scalar(_of(job.space, name).with_only_columns(func.max(Version.number))) or 0
    job.version = Version(
        space=job.space,
        name=name,
        number=last + 1,
        path=checkpoint.path,
        sha256=checkpoint.sha256,
        as_of=work.data_end or now(),
    )


def find(session: Session, space: str, reference: str) -> Version:
    """`name@3`, `name@latest`, or `name` for the served version.

    A model that is only trained by hand need not be published: its bare name is its latest version.
    """
    name, at, wanted = reference.partition("@")
    latest = session.scalar(_of(space, name).order_by(Version.number.desc()).limit(1))
    if latest is None:
        names = list(session.scalars(select(Version.name).filter_by(space=space).distinct()))
        raise NotFoundError(
            f'There is no model "{name}". {suggest(name, names) if names else "Train one first."}'
        )
    if wanted == "latest":
        return latest
    if at:
        number = int(wanted) if re.fullmatch(r"[0-9]{1,9}", wanted) else 0
        if found := session.scalar(_of(space, name).where(Version.number == number)):
            return found
        raise NotFoundError(f'There is no version "{reference}". The latest is {latest.label}.')
    if found := served(session, space, name):
        return found
    if isinstance(latest.job.owner, UserOwner) and latest.refusal is None:
        return latest
    raise NotFoundError(f'No version of "{name}" is published. Name one, such as {latest.label}.')


def served(session: Session, space: str, name: str) -> Version | None:
    """The published version with the newest data, so that a backfill never turns serving back."""
    published = _of(space, name).where(Version.published.is_not(None))
    return session.scalar(published.order_by(Version.as_of.desc(), Version.number.desc()).limit(1))


def publish(session: Session, version: Version, request: PublishRequest) -> Verdict:
    gate = Gate(request.gate)
    judged = version.job
    if request.evaluation is not None:
        evaluation = session.get(Job, request.evaluation)
        if not (
            evaluation
            and isinstance(evaluation.work, Evaluate)
            and evaluation.base is judged
            and evaluation.result
        ):
            raise ConflictError(f"Job {request.evaluation} is not a finished evaluation of {version.label}.")
        judged = evaluation
    assert judged.result
    gate.check_metrics(judged.spec)
    objections = gate.objections(judged.result.metrics)
    if version.published is None:
        version.refusal = "; ".join(objections) or None
        version.published = None if objections else now()
    return Verdict(version=view(session, version), metrics=judged.result.metrics, objections=objections)


def view(session: Session, version: Version) -> VersionView:
    job = version.job
    assert isinstance(job.work, Train)
    assert job.result
    return VersionView(
        model=version.label,
        job=job.id,
        parent=job.work.spec.training.parent,
        spec=job.work.spec,
        train=job.work.samples,
        validation=job.work.validation,
        datasets=sorted(set(_datasets_behind(job))),
        samples=job.result.samples,
        metrics=job.result.metrics,
        checkpoint=version.checkpoint.url,
        created=job.ended,
        data_end=job.work.data_end,
        published=version.published,
        refusal=version.refusal,
        served=served(session, version.space, version.name) is version,
    )


def _datasets_behind(job: Job | None) -> Iterator[str]:
    while job:
        yield from job.datasets
        job = job.base


def _of(space: str, name: str) -> Select[Version]:
    return select(Version).where(Version.space == space, Version.name == name)
