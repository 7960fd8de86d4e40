"""The catalog's rules for jobs and versions."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from starloom.errors import NotFoundError, SpecError, StarloomError, UnavailableError
from starloom.server import datasets, jobs, mounts, owners, retention, snapshots
from starloom.server.catalog import Catalog
from starloom.server.controller import Controller
from starloom.server.tables import Base, now
from starloom.spec.datasets import VersionRequest
from starloom.spec.manifest import BestEpoch
from starloom.spec.work import Outcome, Result
from tests.support.world import ADMIN, SNAPSHOT, task


def test_migrations_build_exactly_the_tables_that_the_code_uses(world):
    with world.catalog.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_catalog_from_a_newer_starloom_is_refused(world, tmp_path):
    with world.catalog.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StarloomError, match="A newer Starloom"):
        Catalog(tmp_path)


def test_jobs_beyond_the_slots_wait_in_order_and_say_why(world):
    first, _, third, fourth = (world.submit(key) for key in "abcd")
    assert "number 2 in the queue" in world.job(fourth).reason
    world.succeed(first)
    assert [world.job(id_).state for id_ in (third, fourth)] == ["running", "queued"]


def test_a_retry_reattaches_even_to_a_job_that_has_succeeded(world):
    job_id = world.submit("k", task(1))
    assert world.submit("k", task(2)) == job_id
    world.succeed(job_id)
    assert world.submit("k", task(3)) == job_id
    assert (world.job(job_id).model, len(world.puppets)) == ("clicks@1", 1)


@pytest.mark.parametrize(("cause", "state"), [("stall", "running"), ("input", "failed"), ("error", "failed")])
def test_a_retry_revives_a_job_only_if_it_might_now_succeed(world, cause, state):
    job_id = world.submit("k", task(1))
    saved = world.latest[job_id].checkpoint()
    world.fail(job_id, cause)
    assert world.job(world.submit("k", task(1))).state == "failed"
    assert world.job(world.submit("k", task(2))).state == state
    assert world.latest[job_id].assignment.resume == ([saved] if state == "running" else [])


def test_a_cleared_task_gets_a_new_job_and_its_old_one_makes_no_version(world):
    old, other = world.submit("old", task(1, 3)), world.submit("other", task(run="another"))
    new = world.submit("new", task(2, 4))
    assert (world.latest[old].asked_to_stop, world.latest[other].asked_to_stop) == (True, False)
    assert (world.succeed(old).state, world.succeed(new).model) == ("cancelled", "clicks@1")


def test_a_deadline_stops_a_job_that_is_running_or_waiting(world):
    running = world.submit("a", deadline=now() + timedelta(hours=1))
    world.submit("b")
    assert world.job(world.submit("c", deadline=now())).failure.cause == "timeout"
    assert not world.latest[running].asked_to_stop
    world.submit("a", deadline=now())
    assert world.latest[running].asked_to_stop
    assert world.fail(running, "stopped").failure.cause == "timeout"


def test_only_crashes_without_progress_use_up_restarts(world):
    job_id = world.submit("k", resources={"restarts": 2})
    for _ in range(4):
        world.latest[job_id].checkpoint()
        assert world.fail(job_id, "crash").is_active
        assert world.fail(job_id, "stopped").is_active
    assert [world.fail(job_id, "crash").is_active for _ in range(2)] == [True, False]


def test_what_an_ended_attempt_writes_later_is_ignored(world):
    job_id = world.submit("k")
    zombie = world.latest[job_id]
    accepted = zombie.checkpoint()
    world.fail(job_id, "crash")
    zombie.checkpoint()
    world.fail(job_id, "crash")
    assert world.latest[job_id].assignment.resume == [accepted]


def test_a_result_whose_checkpoint_is_not_in_the_store_makes_no_version(world):
    job_id = world.submit("k")
    puppet = world.latest[job_id]
    puppet.outcome = Outcome(result=Result(checkpoint=puppet.checkpoint()))
    Path(puppet.written[0].url).write_text("{")
    job = world.job(job_id)
    assert (job.model, len(job.attempts)) == (None, 2)


def test_retention_keeps_the_last_few_and_the_best_epoch_and_waits_before_deleting(world):
    job_id = world.submit("k", checkpoints={"keep": 2})
    puppet = world.latest[job_id]
    best = puppet.checkpoint()
    for _ in range(4):
        puppet.checkpoint(best=BestEpoch(epoch=1, score=0, metrics={}, path=best.path, sha256=best.sha256))

    def left(grace):
        world.job(job_id)
        retention.sweep(world.catalog, timedelta(seconds=grace))
        return [Path(ref.url).exists() for ref in puppet.written]

    assert left(60) == [True] * 5
    assert left(0) == [True, False, False, True, True]
    puppet.outcome = Outcome(result=Result(checkpoint=best))
    assert left(0) == [True, False, False, False, False]


def test_the_newest_data_is_served_whatever_order_it_is_published_in(world):
    for day, auc in ((2, 0.7), (1, 0.7), (3, 0.5)):
        world.succeed(
            world.submit(str(day), task(run=str(day)), data_end=datetime(2026, 1, day, tzinfo=UTC)), auc
        )
    with pytest.raises(NotFoundError, match='No version of "clicks" is published'):
        world.resolve("clicks")
    verdicts = [world.publish(f"clicks@{number}") for number in (1, 2, 3)]
    assert [(bool(v.version.published), v.version.served) for v in verdicts] == [
        (True, True),
        (True, False),
        (False, False),
    ]
    assert verdicts[2].objections == ["auc is 0.5, and must be >= 0.6"]
    assert (world.resolve("clicks"), world.resolve("clicks@latest")) == ("clicks@1", "clicks@3")


def test_a_parent_is_pinned_when_the_job_is_submitted_and_must_fit(world):
    parent = world.succeed(world.submit("a"))
    child = world.submit("b", training={"parent": "clicks", "learning_rate": 0.01})
    assignment = world.latest[child].assignment
    assert (assignment.spec.training.parent, assignment.base) == ("clicks@1", parent.result.checkpoint)
    with pytest.raises(SpecError, match=r"model\.embedding_dim: this differs from the parent clicks@1"):
        world.submit("c", training={"parent": "clicks@1"}, model={"embedding_dim": 8})
    with pytest.raises(SpecError, match=r'training\.parent: There is no version "clicks@9"'):
        world.submit("d", training={"parent": "clicks@9"})


def test_without_airflows_api_only_a_release_that_nobody_claims_cancels(world):
    job_id = world.submit("k", task())
    for released_ago, stops in (
        (None, False),
        (timedelta(seconds=1), False),
        (2 * owners.RELEASE_GRACE, True),
    ):
        with world.catalog.transaction() as session:
            jobs.find(session, job_id).released = released_ago and now() - released_ago
        owners.OwnerWatch(world.catalog).check()
        world.job(job_id)
        assert world.latest[job_id].asked_to_stop == stops


def test_links_are_renewed_while_a_job_runs_and_by_a_new_server(world, monkeypatch):
    with world.catalog.transaction() as session:
        request = VersionRequest(files={"a.csv": SNAPSHOT.files[0]})
        file = datasets.mounted(datasets.add_version(session, world.catalog, ADMIN, "logs", request), "a.csv")
        samples = snapshots.add(session, "default", "admin", [file])
    job_id = world.submit("a", samples=samples)
    renewals = world.latest[job_id].renewals
    world.job(job_id)
    assert renewals == []

    later = now() + mounts.LINK_LIFETIME / 2
    monkeypatch.setattr("starloom.server.attempts.now", lambda: later)
    for controller in (world.controller, world.controller, Controller(world.catalog, world.scheduler)):
        controller.tick()
    assert renewals == [{"dataset://logs@1/a.csv": SNAPSHOT.files[0]}] * 2


def test_a_high_job_evicts_a_low_one_which_queues_again_at_no_cost(world):
    low = [world.submit(key, resources={"priority": "low", "restarts": 0}) for key in "ab"]
    saved = world.latest[low[1]].checkpoint()
    high = world.submit("c")
    assert (
        world.job(low[1]).reason
        == f'Stopping: Job {high} of space "default" needs its room, within its quota.'
    )
    assert [world.latest[id_].asked_to_stop for id_ in low] == [False, True]
    assert world.job(high).state == "queued"

    evicted = world.fail(low[1], "crash")  # it was killed before it had left
    assert (evicted.state, evicted.attempts[0].failure.cause) == ("queued", "preempted")
    world.succeed(high)
    assert world.latest[low[1]].assignment.resume == [saved]


def test_a_high_job_beyond_its_quota_is_refused_and_leaves_nothing(world):
    world.set_quota("slot", 0)
    with pytest.raises(SpecError, match='needs 1 job slot, and the quota of space "default" is 0 job slots'):
        world.submit("a", resources={"priority": "high"})
    with pytest.raises(SpecError, match="runs workers on its own machine's processor"):
        world.submit("a", resources={"gpu": True})
    assert world.job(world.submit("a")).state == "running"


def test_a_job_that_its_backend_cannot_start_waits_before_the_next_try(world, monkeypatch):
    def refuse(*_):
        raise UnavailableError("The store is away.")

    monkeypatch.setattr(world.scheduler.backend, "start", refuse)
    job = world.job(world.submit("a"))
    assert (job.state, len(job.attempts), job.reason.endswith("The store is away.")) == ("queued", 1, True)


def test_a_log_is_kept_line_for_line_up_to_its_limit(world, monkeypatch):
    job_id = world.submit("a")
    world.latest[job_id].log += ["one", "", "a zero \0, a return \r and 二"]
    world.job(job_id)
    page = world.log(job_id)
    assert page.lines == ["one", "", "a zero \ufffd, a return \r and 二"]
    assert world.log(job_id, page.cursor).lines == []

    monkeypatch.setattr("starloom.server.logs.KEPT", 10)
    for line in ("x" * 20, "y" * 5, "z"):
        world.latest[job_id].log.append(line)
        world.job(job_id)
    notice, *kept = world.log(job_id, page.cursor).lines
    assert (notice.startswith("Only the last"), kept) == (True, ["y" * 5, "z"])
