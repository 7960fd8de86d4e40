"""Workers' logs in the catalog."""

from collections.abc import Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from starloom.server.tables import Attempt, Job, LogPiece
from starloom.spec.api import LogPage

#: Of each attempt's log, about this many of the last characters are kept.
KEPT = 16 * 2**20
_PAGE = 256 * 2**10


def append(session: Session, attempt: Attempt, lines: Sequence[str]) -> None:
    # PostgreSQL's text cannot hold a zero.
    text = "".join(f"{line}\n" for line in lines).replace("\0", "\ufffd")
    its = {"job_id": attempt.job_id, "attempt": attempt.number}
    session.add(LogPiece(**its, start=attempt.log_size, text=text))
    session.execute(delete(LogPiece).filter_by(**its).where(LogPiece.start < attempt.log_size - KEPT))
    attempt.log_size += len(text)


def tail(session: Session, job: Job, count: int, rank: int | None) -> list[str]:
    """The last lines of all attempts, or of one worker in them."""
    query, mark = select(LogPiece.text).filter_by(job_id=job.id), "" if rank is None else f"[{rank}] "
    query = query.order_by(LogPiece.attempt.desc(), LogPiece.start.desc()).execution_options(yield_per=16)
    lines: list[str] = []
    with session.scalars(query.where(LogPiece.text.contains(mark)) if mark else query) as pieces:
        for text in pieces:
            lines[:0] = (line for line in text.removesuffix("\n").split("\n") if line.startswith(mark))
            if len(lines) >= count:
                break
    return lines[-count:]


def read(session: Session, job: Job, cursor: str) -> LogPage:
    """The next lines of all attempts in turn. A cursor is an attempt's place and an offset in its log."""
    place, offset = map(int, cursor.split("-"))
    if place >= len(job.attempts):
        return LogPage(lines=[], cursor=cursor)
    attempt = job.attempts[place]
    rest = select(LogPiece).filter_by(job_id=job.id, attempt=attempt.number).order_by(LogPiece.start)
    rest = rest.where(LogPiece.start >= offset)
    if first := session.scalar(rest.limit(1)):
        pieces = session.scalars(rest.where(LogPiece.start < first.start + _PAGE)).all()
        lines = "".join(piece.text for piece in pieces).removesuffix("\n").split("\n")
        if first.start > offset:
            lines.insert(0, f"Only the last {KEPT >> 20} MiB of an attempt's log are kept.")
        return LogPage(lines=lines, cursor=f"{place}-{pieces[-1].start + len(pieces[-1].text)}")
    if attempt.ended is None:
        return LogPage(lines=[], cursor=cursor)
    ending = "ended: " + attempt.failure.message.partition("\n")[0] if attempt.failure else "succeeded."
    return LogPage(lines=[f"Attempt {attempt.number} of job {job.id} {ending}"], cursor=f"{place + 1}-0")
