"""Every route, as those who should get little or nothing from it."""

import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from starloom.errors import ConflictError, ForbiddenError, NotFoundError, SpecError, StarloomError
from starloom.spec.api import JobRequest, UserOwner
from starloom.spec.lineage import Interval, Span
from starloom.spec.loading import load_spec
from starloom.spec.work import Export, Train
from tests.support.processes import eventually, starloom, starloom_json
from tests.support.samples import clicks, spec_for, write_parts
from tests.support.users import enrol

#: In the dataset's and the drive's file names, and its description. No outsider may ever see it.
PRIVATE = "merger-plans"
HOUR = Span(start="2026-01-01T00:00Z", end="2026-01-01T01:00Z")


@pytest.fixture(scope="module")
def news(client, home, tmp_path_factory):
    """A space whose owner has trained on a dataset of their own."""
    owner = enrol(client, home, "owner", news="owner")
    folder = tmp_path_factory.mktemp("clicks")
    write_parts(folder / PRIVATE, clicks(200))
    owner.drive.put(str(folder))
    owner.datasets.register("clicks", ["drive://"], PRIVATE)
    spec = spec_for("dataset://clicks@1", features={"categorical": ["item"]}, model={"kind": "lr"})
    job = owner.wait(owner.train(spec).id)
    assert job.model == "clicks@1"
    snapshot_id = owner.version(job.model).train
    return SimpleNamespace(
        owner=owner,
        job=job,
        work=Train(spec=load_spec(spec).spec, samples=snapshot_id),
        snapshot=owner.snapshot(snapshot_id),
        stranger=enrol(client, home, "stranger"),
        viewer=enrol(client, home, "viewer", news="viewer"),
        outsider=enrol(client, home, "outsider", sport="member"),
        member=enrol(client, home, "member", news="member"),
    )


CALLERS = ("stranger", "viewer", "outsider", "member")
#: What each of those gets when they aim a route at the space, its owner and the owner's dataset.
STATUSES = {
    "GET /health": (200, 200, 200, 200),
    "POST /jobs": (404, 403, 404, 404),
    "GET /jobs": (404, 200, 404, 200),
    "GET /jobs/{job_id}": (404, 200, 404, 200),
    "GET /jobs/{job_id}/log": (404, 403, 404, 403),
    "GET /jobs/{job_id}/log/tail": (404, 403, 404, 403),
    "GET /jobs/{job_id}/scalars": (404, 200, 404, 200),
    "GET /jobs/{job_id}/points": (404, 200, 404, 200),
    "GET /jobs/{job_id}/exhibits": (404, 403, 404, 403),
    "GET /jobs/{job_id}/table": (404, 403, 404, 403),
    "GET /jobs/{job_id}/image": (404, 403, 404, 403),
    "GET /jobs/{job_id}/assignment": (404, 403, 404, 404),
    "POST /jobs/{job_id}/cancel": (404, 403, 404, 403),
    "POST /jobs/{job_id}/release": (404, 403, 404, 403),
    "POST /jobs/{job_id}/claim": (404, 403, 404, 403),
    "POST /jobs/{job_id}/adopt": (404, 403, 404, 403),
    "POST /snapshots": (404, 403, 404, 404),
    "GET /snapshots/{snapshot_id}": (404, 404, 404, 404),
    "GET /models": (404, 200, 404, 200),
    "GET /models/{name}": (404, 200, 404, 200),
    "GET /versions": (404, 200, 404, 200),
    "GET /versions/{reference}": (404, 200, 404, 200),
    "POST /versions/{reference}/publish": (404, 403, 404, 200),
    "POST /versions/{reference}/release": (404, 403, 404, 200),
    "PUT /models/{name}/pin": (404, 403, 404, 200),
    "POST /models/{name}/rollback": (404, 403, 404, 409),
    "PUT /models/{name}/lineage": (404, 403, 404, 200),
    "GET /models/{name}/lineage": (404, 404, 404, 200),
    "POST /models/{name}/lineage/skip": (404, 403, 404, 200),
    "POST /models/{name}/lineage/rebase": (404, 403, 404, 422),
    "POST /models/{name}/lineage/rebuild": (404, 403, 404, 200),
    "GET /datasets": (200, 200, 200, 200),
    "GET /datasets/{name}/versions": (404, 404, 404, 404),
    "POST /datasets/{name}/versions": (409, 409, 409, 409),
    "GET /datasets/{reference}/files": (404, 404, 404, 404),
    "GET /datasets/{reference}/columns": (404, 404, 404, 404),
    "POST /datasets/{name}/requests": (200, 200, 200, 200),
    "PUT /datasets/{name}/grants/{user}": (404, 404, 404, 404),
    "DELETE /datasets/{name}/grants/{user}": (404, 404, 404, 404),
    "GET /grants": (200, 200, 200, 200),
    "POST /mounts": (404, 404, 404, 404),
    "GET /audit": (200, 200, 200, 200),
    "GET /drive": (200, 200, 200, 200),
    "GET /drive/file": (404, 404, 404, 404),
    "PUT /drive/file": (200, 200, 200, 200),
    "DELETE /drive": (200, 200, 200, 200),
    "PUT /drive/store": (403, 403, 403, 403),
    "GET /spaces": (200, 200, 200, 200),
    "PUT /spaces/{name}": (403, 403, 403, 403),
    "PUT /spaces/{name}/members/{user}": (404, 403, 404, 403),
    "DELETE /spaces/{name}/members/{user}": (404, 403, 404, 403),
    "PUT /spaces/{name}/quotas/{kind}": (403, 403, 403, 403),
    "GET /cluster": (403, 200, 200, 200),
    "PUT /store": (403, 403, 403, 403),
    "PUT /airflow": (403, 403, 403, 403),
    "GET /metrics": (403, 200, 200, 200),
    "GET /me": (200, 200, 200, 200),
    "GET /users": (200, 200, 200, 200),
    "PUT /users/{name}": (403, 403, 403, 403),
    "GET /users/{name}/tokens": (403, 403, 403, 403),
    "POST /users/{name}/tokens": (403, 403, 403, 403),
    "DELETE /users/{name}/tokens/{token_id}": (403, 403, 403, 403),
}


def walk(news, client, tmp_path, routes=STATUSES, *, exists=True):
    """Each route's answer. Unless `exists`, the space, job and dataset that are asked for are made up."""
    space, dataset, job = ("news", "clicks", news.job.id) if exists else ("nooo", "nohits", 999)
    snapshot = news.snapshot.model_dump_json().replace("clicks@", f"{dataset}@")
    bodies = {
        "/jobs": JobRequest(key="new", work=news.work, owner=UserOwner(name="owner")).model_dump_json(),
        "/snapshots": snapshot,
        "/mounts": snapshot,
        "/models/{name}/rollback": '{"away_from": "clicks@1"}',
        "/models/{name}/lineage": Interval(origin=HOUR.start, **dict(HOUR)).model_dump_json(),
        "/models/{name}/lineage/skip": HOUR.model_dump_json(),
        "/models/{name}/lineage/rebase": '{"version": "clicks@1"}',
        "/datasets/{name}/versions": '{"files": {"a": {"url": "/a", "size": 1, "version": "1"}}}',
        "/spaces/{name}/members/{user}": '{"role": "owner"}',
        "/airflow": '{"url": "", "username": "", "password": ""}',
        **dict.fromkeys(("/store", "/drive/store"), f'{{"url": "{tmp_path}"}}'),
    }
    for route in routes:
        method, path = route.split()
        subject = (dict.fromkeys(("datasets", "versions", "models"), dataset) | {"spaces": space}).get(
            path.split("/")[1], "owner"
        )
        names = {
            "name": subject,
            "reference": f"{subject}@1",
            "job_id": job,
            "user": "owner",
            "kind": "cpu",
            "snapshot_id": news.work.samples,
        }
        yield (
            route,
            client.http.request(
                method,
                "/v1" + path.format(**names, token_id=news.owner.users.tokens("owner")[0].id),
                params={"space": space, "dataset": dataset, "path": f"{PRIVATE}/part-0.parquet"}
                | ({"name": "train/loss"} if "jobs" in path else {}),
                content=bodies.get(path, "{}"),
                headers={"Content-Type": "application/json"},
            ),
        )


def test_the_walk_knows_every_route(news):
    paths = news.owner.http.get("/v1/openapi.json").json()["paths"]
    assert {
        f"{method.upper()} {path.removeprefix('/v1')}" for path in paths for method in paths[path]
    } == set(STATUSES)


@pytest.mark.parametrize("who", CALLERS)
def test_every_route_gives_a_caller_only_their_due(news, tmp_path, who):
    before = news.owner.drive.files(), news.owner.spaces(), news.owner.jobs(), news.owner.datasets.latest()
    answers = dict(walk(news, getattr(news, who), tmp_path))
    assert {route: answer.status_code for route, answer in answers.items()} == {
        route: statuses[CALLERS.index(who)] for route, statuses in STATUSES.items()
    }
    del (
        answers["PUT /drive/file"],
        answers["GET /drive/file"],
    )  # these echo the path, in the caller's own drive
    assert [route for route, answer in answers.items() if PRIVATE in answer.text] == []
    for route in ("GET /datasets", "GET /grants", "GET /audit", "GET /drive"):
        assert answers[route].json() == {"items": [], "next": None}
    assert [user["name"] for user in answers["GET /users"].json()["items"]] == [who]
    for route in ("GET /spaces", "GET /metrics"):
        assert ("news" in answers[route].text) == (who in ("viewer", "member"))
    assert (
        news.owner.drive.files(),
        news.owner.spaces(),
        news.owner.jobs(),
        news.owner.datasets.latest(),
    ) == before


@pytest.mark.parametrize("who", ["stranger", "outsider"])
def test_to_an_outsider_what_is_denied_looks_like_what_does_not_exist(news, tmp_path, who):
    # Names are unique, so trying to take one shows that it is taken.
    routes = [route for route in STATUSES if route != "POST /datasets/{name}/versions"]

    def told(exists):
        answers = walk(news, getattr(news, who), tmp_path, routes, exists=exists)
        return {
            r: (a.status_code, re.sub("news|nooo|clicks|nohits|[0-9a-f]{32}|[0-9]+", "", a.text))
            for r, a in answers
        }

    assert told(True) == told(False)


def test_another_spaces_models_snapshots_and_job_keys_are_of_no_use(news, tmp_path):
    assert (news.outsider.jobs(everywhere=True), news.outsider.versions()) == ([], [])
    for work in (news.work, Export(model="clicks@1", destination=str(tmp_path))):
        with pytest.raises(NotFoundError, match=r"There is no (snapshot|model)"):
            news.outsider.start(work)
    with pytest.raises(ConflictError):
        news.member.submit(JobRequest(key=news.job.key, work=news.work, owner=UserOwner(name="member")))


def test_a_users_locations_cannot_be_the_servers_own_folders(news, home, tmp_path):
    (tmp_path / "link").symlink_to(home / "drives")
    for location in (home / "drives", home / "catalog.key", tmp_path / "link"):
        with pytest.raises(ForbiddenError, match="folder of the server's own"):
            news.member.pin([str(location)])
        with pytest.raises(ForbiddenError, match="folder of the server's own"):
            news.member.datasets.register("stolen", [str(location)])
    for destination in (str(home / "store"), "../.."):
        with pytest.raises(ForbiddenError, match="folder of the server's own"):
            news.member.start(Export(model="clicks@1", destination=destination))


def test_a_token_is_stored_hashed_and_ends_when_it_is_revoked_or_expires(client, home, monkeypatch):
    user = enrol(client, home, "leaver", news="member", sport="viewer")
    assert [
        path for path in home.rglob("*") if path.is_file() and user.token.encode() in path.read_bytes()
    ] == []
    with pytest.raises(SpecError, match=r"Choose a space .* news, sport"):
        user.jobs()
    user.users.revoke_token("leaver", user.users.tokens("leaver")[0].id)
    with pytest.raises(StarloomError, match="unknown, expired or revoked"):
        user.health()

    brief = client.users.issue_token("leaver", expires=datetime.now(UTC) + timedelta(seconds=3))
    monkeypatch.setenv("STARLOOM_TOKEN", brief.token.get_secret_value())
    user.http.headers["Authorization"] = f"Bearer {brief.token.get_secret_value()}"
    assert user.http.get("/v1/health").json()["user"] == "leaver"
    eventually(lambda: user.http.get("/v1/health").status_code == 401)
    assert "expired or revoked" in starloom("jobs").stderr


def test_an_administrator_enrols_a_user_from_the_command_line(client, monkeypatch):
    for command in ("users add newcomer", "spaces create maps", "spaces add maps newcomer --role viewer"):
        starloom_json(*command.split())
    monkeypatch.setenv(
        "STARLOOM_TOKEN", starloom_json("users", "issue-token", "newcomer", "--for", "30d")["token"]
    )
    assert starloom_json("users") == {
        "users": [{"name": "newcomer", "is_admin": False, "roles": {"maps": "viewer"}}]
    }
    assert 'no space "news"' in starloom("--space", "news", "models").stderr


def test_only_an_administrators_token_acts_as_another_user_and_then_has_only_their_rights(news, client):
    assert client.acting_as("viewer").users.me() == news.viewer.users.me()
    with pytest.raises(ForbiddenError, match="viewer is a viewer"):
        client.acting_as("viewer").cancel(news.job.id)
    with pytest.raises(ForbiddenError, match="Only an administrator's token"):
        news.member.acting_as("owner").health()
    for name in ("nobody", "", "admin\r\nX: y"):
        with pytest.raises(ForbiddenError, match="not a user of Starloom"):
            client.acting_as(name).health()
    client.acting_as("viewer").datasets.request("clicks", "why")
    [entry] = news.owner.datasets.audit(limit=1)
    assert (entry.user, entry.detail) == ("viewer", "why (with a token of admin)")
    client.users.add("zoë@example.org")
    assert client.acting_as("zoë@example.org").health()["user"] == "zoë@example.org"


def test_a_datasets_columns_and_readers_are_known(news):
    columns = news.owner.datasets.columns("clicks")
    assert (columns["user"], columns["tags"], len(columns)) == ("string", "list<int64>", 9)
    assert [job.id for job in news.viewer.jobs(dataset="clicks")] == [news.job.id]
    assert news.viewer.jobs(dataset="click") == []
