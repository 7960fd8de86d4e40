"""Lineages, with intervals that arrive in any order, and the retention and compaction of their deltas."""

import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from starloom.errors import ConflictError, SpecError
from starloom.feed.checks import objections
from starloom.server import compaction, releases, retention, snapshots, submission, versions
from starloom.server.lineage import Lineage
from starloom.spec.access import Access
from starloom.spec.lineage import Checks, Interval, Profile, Span
from starloom.spec.release import Release
from starloom.spec.snapshot import File
from starloom.storage.checkpoints import Checkpoint
from tests.support.engine import STORES
from tests.support.world import ADMIN, World, task


def at(hour):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour)


def submit(world, hour, sections=None, owner=None, **interval):
    with world.catalog.transaction() as session:
        samples = snapshots.add(session, "default", "admin", [File(url=f"/{hour}.csv", size=1, version="1")])
    interval = Interval(**{"start": at(hour), "end": at(hour + 1), "origin": at(0), **interval})
    sections = {"data": {"split": {"share": 0.1}}, **(sections or {})}
    return world.submit(uuid.uuid4().hex, owner, samples=samples, interval=interval, **sections)


def train(world, *hours, auc=0.7, **options):
    return [world.succeed(submit(world, hour, **options), auc).model for hour in hours]


def finish_all(world):
    while running := [job for job, puppet in world.latest.items() if not puppet.outcome]:
        world.succeed(running[0])


def ask(world, question):
    with world.catalog.transaction() as session:
        return question(Lineage(session, "default", "clicks"))


def view(world, reference="clicks"):
    return ask(
        world,
        lambda lineage: versions.view(lineage.session, versions.find(lineage.session, "default", reference)),
    )


def ancestry(world, reference="clicks"):
    """The hours that a version has learnt, in order."""
    version = view(world, reference)
    own = [(version.data_start - at(0)) / timedelta(hours=1)] if version.data_start else [version.model]
    return [*(ancestry(world, version.parent) if version.parent else []), *own]


def rebuild(world):
    ids = ask(
        world,
        lambda lineage: [
            job.id for job in submission.rebuild(lineage.session, world.catalog, ADMIN, lineage, Access())
        ],
    )
    world.controller.tick()
    return ids


@settings(max_examples=12)
@given(st.permutations([*range(5), 1, 3]), st.lists(st.booleans(), min_size=7, max_size=7))
def test_whatever_the_order_of_runs_and_reruns_each_hour_is_learnt_once_in_turn(
    tmp_path_factory, hours, finishes
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STARLOOM_HOME", str(folder := tmp_path_factory.mktemp("world")))
        world, served = World(folder), []
        for hour, finish in zip(hours, finishes, strict=True):
            submit(world, hour)
            if finish:
                finish_all(world)
                served += ask(
                    world,
                    lambda lineage: [
                        v.as_of for v in [versions.served(lineage.session, "default", "clicks")] if v
                    ],
                )
        finish_all(world)
        rebuild(world)
        finish_all(world)
        assert (ancestry(world), view(world).lineage) == ([0, 1, 2, 3, 4], "current")
        assert served == sorted(served)
        assert world.controller.tick() == 0


def test_early_runs_hold_no_slot_and_say_what_they_wait_for(world):
    submit(world, 3)  # a user's, which takes no place in Airflow
    third, second = (submit(world, hour, owner=task(run=str(hour))) for hour in (2, 1))
    jobs = [world.job(id_) for id_ in (second, third)]
    assert [(job.state, job.gap.start, job.gap.is_last) for job in jobs] == [
        ("queued", at(0), False),
        ("queued", at(0), True),
    ]
    assert "the interval from 2026-01-01 00:00 UTC, which no job is training" in jobs[1].reason
    first = submit(world, 0)
    assert (world.job(third).gap, world.job(third).reason) == (
        None,
        f"It waits for job {first}, which trains on 2026-01-01 00:00 UTC to 2026-01-01 01:00 UTC.",
    )


def test_a_wait_for_nothing_ends_in_a_failure_that_says_why(world):
    job = world.job(submit(world, 3, patience=1e-6))
    assert (job.state, job.failure.cause) == ("failed", "timeout")
    assert "which no job is training" in job.failure.message


def test_a_missing_or_broken_partition_is_passed_only_by_a_skip(world):
    train(world, 0)
    world.fail(submit(world, 1), "check")
    waiting = submit(world, 2, if_broken="skip")
    assert world.job(waiting).state == "queued"
    ask(world, lambda lineage: lineage.skip(Span(start=at(1), end=at(2)), replace=False))
    world.job(waiting)
    world.fail(waiting, "check")
    train(world, 3)
    assert ancestry(world) == [0, 3]
    train(world, 1)  # it came after all
    assert view(world).lineage == "stale"


@pytest.mark.parametrize(("inherits", "expected"), [(True, [0, 1, 2]), (False, [0, 2])])
def test_a_child_that_fails_its_gate_is_not_served(world, inherits, expected):
    options = {"gate": {"auc": ">= served - 0.01"}, "inherit_refused": inherits}
    train(world, 0, **options)
    job = submit(world, 1, **options)
    assert world.latest[job].assignment.served.model == "clicks@1"
    world.succeed(job, metrics={"auc": 0.7, "served/auc": 0.72})
    assert view(world, "clicks@2").refusal == "auc is 0.7, and must be >= served -0.01, where served is 0.72"
    assert view(world).model == "clicks@1"
    train(world, 2, **options)
    assert ancestry(world) == expected


def test_a_rerun_branches_from_its_true_parent_and_one_rebuild_mends_what_follows(world):
    train(world, 0, 1, 2, 3)
    assert (train(world, 1), view(world, "clicks@5").parent) == (["clicks@5"], "clicks@1")
    assert [view(world, f"clicks@{n}").lineage for n in range(1, 6)] == [
        "current",
        "replaced",
        "stale",
        "stale",
        "current",
    ]
    assert (train(world, 4), view(world).lineage) == (["clicks@6"], "stale")
    rerun = submit(world, 3)
    assert "the stale interval from 2026-01-01 02:00 UTC" in world.job(rerun).reason

    jobs = rebuild(world)
    assert (len(jobs), jobs[1], rebuild(world)) == (3, rerun, jobs)
    world.succeed(jobs[0])
    assert view(world).model == "clicks@6"
    finish_all(world)
    assert (view(world).model, view(world).lineage, ancestry(world)) == (
        "clicks@9",
        "current",
        [0, 1, 2, 3, 4],
    )


def test_a_version_whose_parent_was_replaced_while_it_trained_is_stale(world):
    train(world, 0)
    slow = submit(world, 1)
    train(world, 0)
    assert view(world, world.succeed(slow).model).lineage == "stale"


def test_a_lineage_starts_from_an_offline_version_and_a_newer_one_rebases_it(world):
    def offline(hour):
        return world.succeed(world.submit(str(hour), data_end=at(hour), name="daily")).model

    offline(2)
    with pytest.raises(ConflictError, match="begins at 2026-01-01 02:00 UTC"):
        submit(world, 1, base="daily")
    train(world, 2, 3, 4, base="daily")
    assert ancestry(world) == ["daily@1", 2, 3, 4]
    offline(4)
    submit(world, 5, base="daily")
    finish_all(world)
    assert ancestry(world) == ["daily@2", 4, 5]
    offline(5.5)
    with pytest.raises(ConflictError, match="inside the interval from 2026-01-01 05:00"):
        submit(world, 6, base="daily")


def test_a_rebase_also_redoes_the_interval_that_was_training_and_forgets_what_it_replaces(world):
    options = {"base": "daily", "sections": {"checkpoints": {"keep_versions": 2}}}
    world.succeed(world.submit("old", data_end=at(0), name="daily"))
    train(world, *range(6), **options)
    ask(world, lambda lineage: lineage.skip(Span(start=at(2), end=at(3)), replace=True))  # past mending
    submit(world, 6, **options)
    world.succeed(world.submit("new", data_end=at(5), name="daily"))
    submit(world, 7, **options)
    finish_all(world)
    assert (ancestry(world), view(world).lineage) == (["daily@2", 5, 6, 7], "current")


def test_a_rerun_is_not_judged_against_a_version_that_has_seen_later_data(world):
    gate = {"auc": ">= served"}
    train(world, 0, 1, gate=gate)
    assert world.latest[submit(world, 0, gate=gate)].assignment.served is None


def test_a_rerun_that_waits_for_a_stale_parent_holds_up_no_new_interval(world):
    train(world, 0, 1, 2, 3, 0)
    rerun = submit(world, 2)
    assert (train(world, 4), world.job(rerun).state) == (["clicks@6"], "queued")


def test_what_would_repeat_rows_or_cannot_fit_is_refused(world):
    train(world, 0)
    with pytest.raises(ConflictError, match="overlaps the interval from 2026-01-01 00:00"):
        submit(world, 0.5)
    with pytest.raises(SpecError, match=r"model\.hidden: this differs from the parent clicks@1"):
        submit(world, 1, {"model": {"hidden": [2]}})
    assert "the very files" in world.job(submit(world, 0, start=at(1), end=at(2))).failure.message


def test_the_hour_that_summer_time_repeats_is_an_interval_like_any_other(world):
    first, second = (
        datetime(2026, 11, 1, 1, fold=fold, tzinfo=ZoneInfo("America/New_York")) for fold in (0, 1)
    )
    later = submit(world, 1, start=second, end=second.replace(hour=2), origin=first)
    world.succeed(submit(world, 0, start=first, end=second, origin=first))
    assert view(world, world.succeed(later).model).parent == "clicks@1"


def test_retention_spares_what_kept_versions_need_until_compaction_frees_it(world):
    def stored():
        for _ in range(2):
            retention.sweep(world.catalog, timedelta(0))
        return [job for job, puppet in world.latest.items() if Path(puppet.written[0].url).exists()]

    def compact():
        with world.catalog.transaction() as session:
            compaction.submit_due(session)
        world.controller.tick()
        return max(world.latest)

    sections = {"checkpoints": {"keep_versions": 2, "compact_after": 3}}
    train(world, 0, 1, 2, 3, 4, sections=sections)
    following = ask(world, lambda lineage: releases.find(lineage.session, "default", "clicks"))
    assert [bool(view(world, f"clicks@{n}").checkpoint) for n in range(1, 6)] == [
        False,
        False,
        False,
        True,
        True,
    ]
    assert stored() == [1, 2, 3, 4, 5]
    with pytest.raises(ConflictError, match="Its parent, clicks@2, has expired"):
        submit(world, 2, sections)

    loading = submit(world, 5, sections)
    world.succeed(job := compact())
    assert compact() == job
    world.latest[loading].written.append(world.latest[loading].assignment.base)
    assert stored() == [1, 2, 3, 4, 5, loading, job]  # an attempt was told of the old layers
    world.latest[loading].written.clear()
    world.succeed(loading)
    assert stored() == [5, loading, job]
    released = Release.model_validate_json(Path(following.url).read_bytes())
    assert (released.model, len(Checkpoint(STORES, released.checkpoint).layers)) == ("clicks@6", 3)


def test_a_rollback_holds_until_it_is_lifted_and_keeps_its_version(world):
    sections = {"checkpoints": {"keep_versions": 2}}
    train(world, 0, 1, sections=sections)
    for _ in range(2):  # as when the request is repeated
        ask(world, lambda lineage: releases.roll_back(lineage.session, "default", "clicks", "clicks@2"))
    train(world, 2, 3, 4, sections=sections)
    assert (view(world).model, view(world).pinned, bool(view(world).checkpoint)) == ("clicks@1", True, True)
    ask(world, lambda lineage: releases.pin(lineage.session, "default", "clicks", None))
    assert view(world).model == "clicks@5"


def profile(rows=10_000, hours=1, rate=0.1, nulls=0.05):
    return Profile(rows=rows, hours=hours, label_rates={"click": rate}, null_rates={"user": nulls})


@pytest.mark.parametrize(
    ("partition", "last", "expected"),
    [
        (profile(rows=5000, rate=0.13, nulls=0.2), profile(), None),
        (profile(rows=240_000, hours=24), profile(), None),
        (profile(rows=300), profile(), "it has 300 rows, where 10,000 are usual (checks.rows)"),
        (
            profile(rate=0),
            profile(),
            '0.00% of "click" is positive, where 10.00% is usual (checks.label_rate)',
        ),
        (profile(nulls=0.9), profile(), '90.0% of "user" is missing, where 5.0% is usual (checks.nulls)'),
        (profile(nulls=0.9), profile(nulls=0.88), None),
    ],
)
def test_a_partition_is_judged_by_recent_ones(partition, last, expected):
    assert list(objections(Checks(), partition, [last, profile(), profile()])) == (
        [expected] if expected else []
    )
