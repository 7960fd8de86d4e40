"""Drives and datasets: versions, grants, mounts and the audit log."""

import json
import re
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest

from starloom.client import Client
from starloom.errors import DataError, ForbiddenError, NotFoundError, SpecError
from starloom.spec.access import Access
from starloom.spec.loading import load_spec
from starloom.spec.snapshot import Snapshot
from starloom.spec.work import Stage, Train
from tests.support import formats, own_models
from tests.support.places import Place
from tests.support.processes import eventually, launcher_of, starloom, starloom_json
from tests.support.samples import clicks, write_spec
from tests.support.users import enrol
from tests.testbed.server import SECRET

ITEM = {"categorical": ["item", "day"]}


@pytest.fixture(scope="module")
def owner(client, home):
    return enrol(client, home, "owner")


@pytest.fixture(scope="module")
def reader(client, home):
    return enrol(client, home, "reader", news="member")


def files_in(folder, **contents):
    for name, content in contents.items():
        (path := folder / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return str(folder)


def read(user, location):
    return {url: Path(link.url).read_text() for url, link in user.mount(user.locate([location])).items()}


def test_a_version_never_changes_and_outlives_the_drives_files(owner, home, tmp_path):
    assert owner.drive.put(files_in(tmp_path / "in", a="one", deep__b="two", spare="3"), "Raw") == [
        f"drive://Raw/{name}" for name in ("a", "deep/b", "spare")
    ]
    for _ in range(2):
        assert owner.datasets.register("kept", ["drive://Raw/a", "drive://Raw/deep"]).dataset == "kept@1"
    pinned = owner.locate(["drive://Raw/a"])
    owner.drive.put(files_in(tmp_path / "new", a="ONE"), "Raw")
    with pytest.raises(DataError, match="changed or removed"):
        owner.mount(pinned)
    assert [Path(copy).read_text() for copy in owner.drive.get("Raw", str(tmp_path / "out"))] == [
        "ONE",
        "two",
        "3",
    ]
    assert (owner.drive.remove("raw"), owner.drive.remove("Raw")) == (0, 3)
    assert owner.datasets.upload("kept", [str(tmp_path / "new")]).dataset == "kept@2"

    eventually(
        lambda: sorted(path.read_text() for path in (home / "drives").iterdir()) == ["ONE", "one", "two"]
    )
    assert read(owner, "dataset://kept@1") == {"dataset://kept@1/a": "one", "dataset://kept@1/deep/b": "two"}
    assert read(owner, "dataset://kept") == {"dataset://kept@2/a": "ONE"}
    assert (list(read(owner, "dataset://kept@1/*/b")), owner.drive.files()) == (
        ["dataset://kept@1/deep/b"],
        [],
    )


@pytest.mark.parametrize("path", ["../x", "a/../../x", "/etc/x", "a//b", "a\\..\\b", "a\0", "", "x" * 2000])
def test_a_path_cannot_leave_its_drive_or_mount(owner, tmp_path, path):
    for method in ("PUT", "GET"):
        assert owner.http.request(method, "/v1/drive/file", params={"path": path}).status_code == 422
    owner.datasets.register("fenced", [files_in(tmp_path / "in", a="one")])
    [file] = owner.locate(["dataset://fenced"]).files
    with pytest.raises(NotFoundError, match="is not a file of that dataset version"):
        owner.mount(Snapshot(files=[file.model_copy(update={"url": f"{file.url[:-1]}{path}"})]))
    with pytest.raises(SpecError, match=r'cannot hold "\." or "\.\."'):
        owner.locate(["dataset://fenced/../kept@1"])


def test_an_oversized_upload_is_refused_before_it_is_read(owner):
    connection = HTTPConnection(owner.http.base_url.host, owner.http.base_url.port, timeout=30)
    connection.request(
        "PUT", "/v1/drive/file?path=a", headers={**owner.http.headers, "Content-Length": str(2**33)}
    )
    assert connection.getresponse().status == 413
    connection.close()


def test_a_grant_is_requested_approved_and_ends_and_cannot_be_passed_on(
    client, owner, reader, tmp_path, monkeypatch
):
    def state():
        [grant] = [grant for grant in owner.datasets.grants() if grant.dataset == "shared"]
        return grant.state, "shared@1" in [view.dataset for view in reader.datasets.latest()]

    owner.datasets.upload("shared", [files_in(tmp_path, a="one")])
    reader.datasets.request("shared", "for \x1b[2J ranking")
    assert state() == ("requested", False)
    owner.datasets.revoke("shared", "reader")
    assert state() == ("denied", False)
    owner.datasets.approve("shared", "reader", datetime.now(UTC) + timedelta(seconds=3))
    assert (state(), read(reader, "dataset://shared")) == (
        ("approved", True),
        {"dataset://shared@1/a": "one"},
    )
    with pytest.raises(ForbiddenError):
        reader.datasets.approve("shared", "admin")
    with pytest.raises(ForbiddenError):
        reader.datasets.register("mine", ["dataset://shared"])
    eventually(lambda: state() == ("expired", False))
    for user in (reader, client):
        with pytest.raises(NotFoundError, match='no dataset "shared"'):
            user.locate(["dataset://shared@1"])

    monkeypatch.setenv("STARLOOM_TOKEN", owner.token)
    assert starloom_json("datasets", "approve", "shared", "reader", "--for", "1d")["state"] == "approved"
    assert [(entry.user, entry.action) for entry in reversed(owner.datasets.audit("shared"))] == [
        *[("owner", "upload"), ("reader", "request"), ("owner", "deny")],
        *[("owner", "approve"), ("reader", "mount"), ("owner", "approve")],
    ]
    assert "for \ufffd[2J ranking" in starloom("datasets", "audit").stdout


def test_a_job_shows_its_space_nothing_of_its_users_drive(client, home, reader, tmp_path):
    viewer = enrol(client, home, "viewer", news="viewer")
    reader.drive.put(files_in(tmp_path / "in", **{"layoffs.csv": "item,day,click\n1,1,confidential\n"}))
    spec = load_spec(write_spec(tmp_path, "drive://layoffs.csv", features=ITEM)).spec
    work = Stage(spec=spec, samples=reader.pin(spec.data.train), destination=str(tmp_path / "out"))
    job = reader.wait(reader.start(work).id)
    assert "confidential" in job.failure.message
    for path in (f"jobs/{job.id}", "jobs", f"jobs/{job.id}/log", f"snapshots/{work.samples}"):
        assert not re.search("layoffs|confidential", viewer.http.get(f"/v1/{path}").text)


def test_drives_never_share_keys_or_a_folder_with_checkpoints(client, bucket, s3_server, home):
    client.create_space("other")
    Client(space="other").set_store(f"{bucket}/checkpoints", s3_server.access)
    for url in (f"{bucket}/drives", str(home / "store/drives")):
        with pytest.raises(SpecError, match="different folders and different keys"):
            client.drive.set_store(url, s3_server.access)


def test_a_job_reads_anothers_dataset_through_links_for_as_long_as_it_is_granted(
    client, owner, reader, home, bucket, s3_server, tmp_path
):
    place = Place(bucket, s3_server.access)
    url = place.put("day=1/part.csv.gz", formats.write(clicks(300), tmp_path / "part.csv.gz").read_bytes())
    keyless = Access(s3=place.access.s3.model_copy(update={"secret_key": None}))
    request = {"files": {"a": place.store.stat(url).model_dump()}, "access": keyless.model_dump()}
    assert "needs a key" in owner.http.post("/v1/datasets/logs/versions", json=request).text
    owner.datasets.register("logs", [f"{bucket}/day=1"], access=place.access)
    owner.datasets.approve("logs", "reader")

    # Staged and trained on, the rows still name their dataset.
    spec = load_spec(write_spec(tmp_path, "dataset://logs", features=ITEM, model={"kind": "lr"})).spec
    stage = Stage(spec=spec, samples=reader.pin(spec.data.train), destination=str(tmp_path / "staged"))
    staged = reader.wait(reader.start(stage).id)
    train = Train(spec=spec, samples=reader.pin([staged.result.output]))
    assert train.samples == staged.result.snapshot
    version = reader.version(reader.wait(reader.start(train).id).model)
    assert (version.datasets, version.samples) == (["logs@1"], 300)

    child = write_spec(
        tmp_path,
        str(formats.write(clicks(9), tmp_path / "day=2/a.csv")),
        features=ITEM,
        model={"kind": "lr"},
        training={"parent": version.model},
    )
    assert reader.version(reader.wait(reader.train(child).id).model).datasets == ["logs@1"]

    waiting = own_models.model("waiting", until=str(tmp_path / "never"))
    job = reader.train(write_spec(tmp_path, "dataset://logs@1", features=ITEM, model=waiting))
    launcher = launcher_of(home, job.id, 1)
    [given] = [path.read_text() for path in home.glob(f"attempts/{job.id}-*/credentials.json")]
    [link] = json.loads(given)["links"].values()
    assert SECRET not in given
    assert httpx.get(link["url"], trust_env=False).content == place.store.read(url)

    launcher.kill()
    launcher_of(home, job.id, 2)
    owner.datasets.revoke("logs", "reader")
    ended = reader.wait(job.id)
    assert (ended.state, "access has ended" in ended.failure.message) == ("cancelled", True)
    for work in (train, stage):
        with pytest.raises(NotFoundError, match='no dataset "logs"'):
            reader.start(work)
    assert [entry.detail for entry in owner.datasets.audit("logs") if entry.action == "mount"] == [
        f"logs@1 for attempt {attempt} of job {job_id} in space news"
        for job_id, attempt in [(job.id, 2), (job.id, 1), (version.job, 1), (staged.id, 1)]
    ]
    assert [path for path in home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_a_file_goes_from_a_drive_to_a_dataset_to_staged_parquet_by_commands(reader, tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_TOKEN", reader.token)
    monkeypatch.chdir(tmp_path)
    formats.write(clicks(50).select(["item", "click"]), tmp_path / "in/day=1/a.jsonl.gz")
    assert starloom_json("drive", "put", "in", "raw") == {"files": ["drive://raw/day=1/a.jsonl.gz"]}
    assert starloom_json("datasets", "register", "typed", "drive://raw")["dataset"] == "typed@1"
    assert starloom_json("drive", "remove", "raw") == {"removed": 1}
    assert "dataset://typed@1/day=1/a.jsonl.gz" in starloom("datasets", "show", "typed").stdout
    found = starloom_json("data", "inspect", "dataset://typed", "--write-spec", "typed.yaml")
    assert (found["rows"], found["columns"]) == (50, {"item": "int64", "click": "int64", "day": "int64"})
    staged = starloom_json("data", "stage", "typed.yaml", "out")
    assert (staged["samples"], reader.snapshot(staged["snapshot"]).datasets) == (50, {"typed@1"})
    assert "read-only" in starloom("data", "stage", "typed.yaml", "drive://out").stderr
