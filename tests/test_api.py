"""What other programs rely on: pages, keys, errors, metrics and a client for every route."""

import io
from contextlib import suppress
from functools import partial

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from starloom.client import Client
from starloom.errors import ConflictError, SpecError, StarloomError
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.api import AirflowLogin
from starloom.spec.events import Events, Point, events_path
from starloom.spec.lineage import Interval
from starloom.spec.work import Export, PredictStream
from starloom.storage.folder import FolderStore
from tests import test_lineage as lineage
from tests.support.processes import free_port
from tests.support.served import TOKEN, served
from tests.support.world import SNAPSHOT, task


@pytest.fixture
def address(world):
    with served(world) as url:
        yield url


@pytest.fixture
def api(address):
    return Client(address, TOKEN)


def in_pages(read, size):
    found = page = read(limit=size)
    while page.next:
        assert len(page) == size
        found = [*found, *(page := read(limit=size, cursor=page.next))]
        assert page
    return found


@pytest.mark.parametrize("size", [1, 2, 5])
def test_pages_of_any_size_add_up_to_the_list(world, api, size):
    lineage.train(world, *range(4))
    for name in "bac":
        world.succeed(world.submit(name, name=name))
    lists = {api.jobs: 7, api.versions: 7, partial(api.versions, "clicks"): 4, api.models: 4}
    for read, count in (lists | {partial(api.lineages.links, "clicks"): 5}).items():
        assert in_pages(read, size) == read(limit=None)
        assert len(read(limit=None)) == count


def test_a_job_that_arrives_between_two_pages_moves_none_from_one_to_the_other(world, api):
    ids = [world.submit(f"k{number}") for number in range(4)]
    first = api.jobs(limit=2)
    world.submit("late")
    assert [job.id for job in (*first, *api.jobs(cursor=first.next))] == ids[::-1]
    for cursor in ("?", "WyJhIl0=", "Wzk5OTk5OTk5OTk5OTk5OTk5OTk5OV0="):
        with pytest.raises(SpecError, match="cursor: give the `next`"):
            api.jobs(cursor=cursor)


def test_jobs_are_found_by_their_state_model_and_task_even_after_the_task_lets_go(world, api):
    done, first, second = (
        world.submit("a", name="other"),
        world.submit("b", task()),
        world.submit("c", task(run="s")),
    )
    world.succeed(done)
    api.adopt(first)

    def found(**filters):
        return [job.id for job in api.jobs(**filters)]

    assert (found(state="succeeded"), found(model="other"), found(active=True)) == (
        [done],
        [done],
        [second, first],
    )
    assert found(airflow="http://a", dag_id="d", task_id="t", run_id="r", map_index=-1) == [first]
    assert found(dag_id="d", model="other") == found(kind="export") == found(user="nobody") == []
    with pytest.raises(SpecError, match='Did you mean "state"'):
        api.jobs(status="failed")


def test_a_key_gives_the_same_job_again_and_is_refused_for_other_work(world, api, tmp_path):
    world.succeed(world.submit("a"))
    work = Export(model="clicks", destination=str(tmp_path / "out"))
    job = api.start(work, key="nightly")
    world.succeed(world.submit("b"))  # so that "clicks" means another version now
    assert api.start(work, key="nightly").id == job.id
    with pytest.raises(ConflictError, match=f"Job {job.id} has this key"):
        api.start(Export(model="clicks", destination=str(tmp_path / "other")), key="nightly")


def test_every_error_has_one_shape(world, address, monkeypatch):
    http = httpx.Client(
        base_url=f"{address}/v1", headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False
    )
    answers = [
        http.get("/jobs", headers={"Authorization": ""}),
        http.get("/nothing"),
        http.patch("/jobs"),
        http.get("/jobs/x"),
        http.post("/jobs", content=b"{", headers={"Content-Type": "application/json"}),
        http.post(
            "/datasets/a/requests", content=b'{"\\ud800": 1}', headers={"Content-Type": "application/json"}
        ),
    ]
    monkeypatch.setattr(world.scheduler, "cluster", lambda *_: 1 / 0)
    answers.append(http.get("/cluster"))
    assert [answer.status_code for answer in answers] == [401, 404, 405, 422, 422, 422, 500]
    assert {tuple(answer.json()) for answer in answers} == {("error", "message")}


def samples_of(api):
    return [sample for family in text_string_to_metric_families(api.metrics()) for sample in family.samples]


def test_metrics_show_the_queue_and_the_quotas(world, api):
    world.set_quota("slot", 2)
    for key in "abc":
        world.submit(key, resources={"priority": "high"})
    world.job(1)
    values = {(s.name.removeprefix("starloom_"), *s.labels.values()): s.value for s in samples_of(api)}
    assert (values["jobs", "default", "running"], values["jobs", "default", "queued"]) == (2, 1)
    assert (values["quota", "slot", "default"], values["usage", "slot", "default", "waiting"]) == (2, 1)
    assert (values["capacity", "slot"], values["longest_wait_seconds", "default"] > 0) == (2, True)


def test_the_client_calls_every_route(world, api, address, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("files")).joinpath("a.txt").write_text("a,b\n1,2\n")
    lineage.train(world, 0)
    hour, data, users, shown = (
        Interval(start=lineage.at(1), end=lineage.at(2), origin=lineage.at(0)),
        api.datasets,
        api.users,
        api.outputs,
    )
    nowhere = AirflowLogin(url=f"http://127.0.0.1:{free_port()}", username="a", password="b")
    calls = [
        *[
            (call,)
            for call in (api.health, api.jobs, api.models, api.versions, api.spaces, api.cluster, api.metrics)
        ],
        *[(call,) for call in (data.latest, data.grants, data.audit, users.me, users.all)],
        *[
            (call, 1)
            for call in (api.job, api.log, api.cancel, api.claim, api.adopt, api.release, api.assignment)
        ],
        *[(call, 1) for call in (shown.scalars, shown.exhibits, shown.last_lines)],
        *[(call, 1, "name") for call in (shown.points, shown.table, shown.image)],
        *[(call, "clicks") for call in (api.model, api.publish, api.release_of, api.unpin, api.roll_back)],
        *[
            (call, "clicks")
            for call in (api.lineages.links, api.lineages.rebuild, api.create_space, users.add)
        ],
        *[(call, "clicks") for call in (data.versions, data.contents, data.columns, data.request)],
        *[(call, "admin") for call in (users.tokens, users.issue_token)],
        *[
            (call, "clicks", "admin")
            for call in (data.approve, data.revoke, api.remove_member, users.revoke_token)
        ],
        (api.set_store, str(folder / "store"), Access()),
        (api.drive.set_store, str(folder / "drives"), Access()),
        (api.drive.put, str(folder / "a.txt")),
        (api.drive.get, "a.txt", str(folder / "back")),
        (data.upload, "clicks", ["drive://a.txt"]),
        (api.pin, [str(folder / "a.txt")]),
        (api.snapshot, SNAPSHOT.id),
        (api.start, Export(model="clicks", destination=str(folder))),
        (api.lineages.begin, "clicks", hour),
        (api.lineages.skip, "clicks", hour.start, hour.end),
        (api.lineages.rebase, "clicks", "clicks@1"),
        (api.set_role, "default", "admin", "owner"),
        (api.set_quota, "default", "slot", 1),
        (api.watch_airflow, nowhere),
    ]
    for call, *arguments in calls:
        with suppress(StarloomError):
            call(*arguments)
    paths = httpx.get(
        f"{address}/v1/openapi.json", headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False
    ).json()["paths"]
    called = {
        (s.labels["method"].lower(), s.labels["route"]) for s in samples_of(api) if s.labels.get("route")
    }
    assert called - {("get", "/v1/openapi.json")} == {
        (method, path) for path in paths for method in paths[path]
    }
    assert data.columns("clicks") == {"a": "int64", "b": "int64"}


def test_events_reach_the_catalog_once_and_a_damaged_batch_holds_up_no_other(world, api):
    job = world.submit("a")
    folder = world.latest[job].assignment.folder
    batches = [Events(scalars={"loss": [Point(step, 1.0, step / 2)]}).model_dump_json() for step in (1, 3)]
    for number, content in enumerate([batches[0], '{"scalars": {"loss": [[2, 1, NaN]]}}', batches[1]], 1):
        FolderStore(0).write(locations.join(folder, events_path(1, number)), io.BytesIO(content.encode()))
    world.job(job)
    world.succeed(job)
    assert [(p.step, p.value) for p in in_pages(partial(api.outputs.points, job, "loss"), 1)] == [
        (1, 0.5),
        (3, 1.5),
    ]
    assert list(FolderStore(0).list(f"{folder}/events")) == []


def test_the_end_of_a_log_can_be_read_for_one_worker(world, api):
    job = world.submit("a")
    for number in range(30):
        world.latest[job].log += [f"[{number % 12}] {number}", "[0] says [1] too"]
        world.job(job)
    assert api.outputs.last_lines(job, 3) == ["[0] says [1] too", "[5] 29", "[0] says [1] too"]
    assert api.outputs.last_lines(job, 2, rank=1) == ["[1] 13", "[1] 25"]


def test_a_rollback_is_safe_to_repeat_and_never_rolls_forward(world, api):
    lineage.train(world, 0, 1, 2)
    assert [api.roll_back("clicks", "clicks@3").model for _ in range(2)] == ["clicks@2"] * 2
    api.roll_back("clicks")
    with pytest.raises(ConflictError, match="clicks@1 is served by now"):
        api.roll_back("clicks", "clicks@3")


def test_a_model_tells_what_is_served_and_stale(world, api):
    lineage.train(world, 0, 1, 2, 0)
    world.succeed(world.submit("a", name="unpublished"))

    def told():
        return [(m.latest, m.served, m.pinned, m.stale, m.data_end) for m in api.models()]

    assert told() == [
        ("clicks@4", "clicks@3", False, 2, lineage.at(3)),
        ("unpublished@1", None, False, 0, None),
    ]
    api.pin_version("clicks@2")
    assert told()[0] == ("clicks@4", "clicks@2", True, 2, lineage.at(2))


def test_a_model_is_trained_further_while_a_predictor_follows_it(world, api, monkeypatch):
    monkeypatch.setenv("KAFKA_BOOTSTRAP_SERVERS", "127.0.0.1:1")
    world.succeed(world.submit("first"))
    api.start(PredictStream(model="clicks", requests={"topic": "a"}, scores="b"))
    assert world.succeed(world.submit("second")).model == "clicks@2"
