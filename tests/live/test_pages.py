"""Starloom's pages inside the UI of `starloom up`, in a real browser."""

import csv
import io
import re
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.live.airflow_up import Run, Up
from tests.live.browser import Person, chromium
from tests.support.processes import eventually
from tests.support.samples import clicks, spec_for, write_parts
from tests.test_commands import write

HOSTILE = '"></td></title></pre><img id=injected src=x onerror=alert(1)>{{7*7}}'


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("dags") / "clicks", clicks(20_000))


@pytest.fixture(scope="module")
def up(home, client, samples):
    shutil.copy(Path(__file__).with_name("page_dags.py"), dags := Path(samples).parent)
    client.users.add("viewer")
    client.set_role("default", "viewer", "viewer")
    client.users.add("outsider")
    up = Up(home, dags, {}, logins=["viewer", "outsider", "stranger"])
    yield up
    up.stop()


@pytest.fixture(scope="module")
def log_in(up):
    """Afterwards, no page has asked another host for anything, or broken its own content policy."""
    people = {}
    with chromium() as browser:
        yield lambda name: people.get(name) or people.setdefault(name, Person(browser, up, name))
    assert [fault for person in people.values() for fault in person.faults] == []


@pytest.fixture
def admin(log_in):
    return log_in("admin")


@pytest.fixture(scope="module")
def model(client, samples):
    """Two published versions."""
    for rate in (0.05, 0.1):
        spec = spec_for(
            samples, samples, model={"kind": "lr"}, training={"learning_rate": rate, "batch_size": 4096}
        )
        client.publish(client.wait(client.train(spec).id).model)
    return "clicks"


def test_empty_pages_say_what_to_do_and_follow_airflows_theme(admin):
    admin.page.get_by_role("link", name="Starloom").click()
    for name, words in {
        "Models": "No models",
        "Cluster": "No job of your",
        "Datasets": "None yet",
        "Jobs": "No jobs yet",
    }.items():
        admin.frame.get_by_role("link", name=name, exact=True).click()
        expect(admin.frame.locator("main")).to_contain_text(words)
    colours = set()
    for theme in ("dark", "light"):
        admin.page.emulate_media(color_scheme=theme)
        expect(admin.page.locator("html")).to_have_class(re.compile(theme))
        colours.add(
            theirs := admin.page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        )
        expect(admin.frame.locator("body")).to_have_css("background-color", theirs)
    assert len(colours) == 2


def test_a_flow_is_triggered_by_its_form_watched_on_its_tasks_tab_and_cancelled(up, client, admin, log_in):
    page = admin.page
    up.unpause("watched")
    page.goto(f"{admin.root}/dags/watched")
    page.get_by_test_id("trigger-dag-button").click()
    page.locator("[name=element_epochs]").fill("1000000")
    page.locator("[name=element_learning_rate]").fill("0.0125")
    page.get_by_test_id("trigger-dag-submit").click()
    [job] = eventually(lambda: client.jobs(dag_id="watched"))
    training = client.assignment(job.id).spec.training
    assert (training.epochs, training.learning_rate, training.batch_size) == (1_000_000, 0.0125, 4096)
    run = Run(up, "watched", job.owner.run_id)

    page.goto(f"{admin.root}/dags/watched/runs/{run.id}/tasks/train")
    page.locator("a[href$='starloom-job']").click()
    for title in ("loss", "auc", "samples_per_second"):
        line = admin.frame.locator(f"[data-chart={title}] .line").first
        expect(line).not_to_have_attribute("d", line.get_attribute("d"))
    expect(admin.frame.locator("#log")).to_contain_text("[0] Epoch")
    expect(admin.frame.locator("#time")).to_contain_text("compute")

    links = eventually(
        lambda: (
            (found := up.call("GET", f"{run.path}/taskInstances/train/links")["extra_links"])["Starloom job"]
            and found
        )
    )
    viewer = log_in("viewer")
    viewer.page.goto(viewer.root + links["Starloom job"])
    expect(viewer.frame.locator("h1")).to_have_text(f"Job {job.id}: watched")
    expect(viewer.frame.get_by_role("button", name="Cancel job")).to_have_count(0)
    refused = [
        log_in(name).post(f"jobs/{job.id}/cancel").status for name in ("viewer", "outsider", "stranger")
    ]
    assert refused == [403, 404, 403]
    for headers in ({}, {"Starloom-Page": "1", "Sec-Fetch-Site": "same-site"}):
        assert admin.post(f"jobs/{job.id}/cancel", headers).status == 403
    assert client.job(job.id).reason is None

    admin.confirm(admin.frame.get_by_role("button", name="Cancel job"))
    expect(admin.frame.locator("#head .badge")).to_have_text("cancelled")
    expect(admin.frame.locator("#facts")).to_contain_text("The user admin cancelled it.")
    assert run.wait() == "failed"
    viewer.frame.get_by_role("link", name="watched.train").click()
    expect(viewer.page).to_have_url(re.compile("/dags/watched/runs/.*/tasks/train"))


def test_a_model_is_compared_rolled_back_and_promoted_but_not_by_a_viewer(client, admin, log_in, model):
    frame = admin.visit("models")
    frame.get_by_role("link", name=model, exact=True).click()
    expect(admin.confirm(frame.get_by_role("button", name="Roll back"))).to_have_text(
        "clicks@1 is served now."
    )
    expect(frame.locator("#served")).to_contain_text("clicks@1 pinned")
    for name, status in {"viewer": 403, "outsider": 404, "stranger": 403}.items():
        for action in ("rollback", "promote", "unpin"):
            assert (
                log_in(name).post(f"models/clicks/{action}?space=default", version="clicks@2").status
                == status
            )
    assert client.version(model).model == "clicks@1"
    expect(admin.confirm(frame.get_by_role("button", name="Promote"))).to_have_text("clicks@2 is served now.")
    expect(frame.locator("#served")).to_contain_text("clicks@2 pinned")
    for box in frame.get_by_role("checkbox").all():
        box.check()
    frame.get_by_role("button", name="Compare ticked").click()
    expect(frame.locator("tr", has_text="training.learning_rate").locator("td")).to_have_text(["0.05", "0.1"])
    expect(frame.locator("tr", has_text="training.epochs")).to_have_count(0)
    expect(log_in("viewer").visit("models/clicks?space=default").get_by_role("button")).to_have_text(
        ["Compare ticked"]
    )


def test_a_request_for_a_dataset_is_approved_by_its_owner_alone(client, admin, log_in, samples):
    client.datasets.upload("private", [samples], HOSTILE)
    viewer = log_in("viewer")
    expect(viewer.visit("datasets/private").locator("h1")).to_have_text("Not found")
    frame = viewer.visit("datasets")
    frame.get_by_label("Dataset", exact=True).fill(" private ")
    frame.get_by_label("What for").fill(HOSTILE)
    frame.get_by_role("button", name="Ask its owner").click()
    expect(frame.locator("#said")).to_contain_text("its owner now sees your request")
    assert [
        log_in(name).post("datasets/private/approve", user="viewer").status for name in ("viewer", "stranger")
    ] == [404, 403]

    expect(admin.visit("datasets").locator("#requests")).to_contain_text(HOSTILE)
    expect(admin.confirm(admin.frame.get_by_role("button", name="Approve"))).to_contain_text("for 30 days")
    frame.get_by_role("link", name="private@1").click()
    expect(frame.locator("#schema")).to_contain_text("list<int64>")
    expect(frame.locator("#versions")).to_contain_text(HOSTILE)
    assert [(entry.user, entry.action) for entry in client.datasets.audit("private")[:2]] == [
        ("admin", "approve"),
        ("viewer", "request"),
    ]


def test_a_jobs_text_stays_text_in_its_page_and_its_exports(client, admin, tmp_path):
    source = f"""
        import PIL.Image
        print(job.rank, text := {HOSTILE!r})
        job.report(**{{text: -1}})
        job.table(text, [{{"=cmd()": "@x", text: text, "n": -2}}])
        job.image("picture " + text, PIL.Image.new("RGB", (30, 20)))
        job.report(**{{f"m{{n}}": n for n in range(30)}})
        time.sleep(job.rank == 0)
        job.table("last", [{{"words": 1}}])
        assert job.rank, text
    """
    job = client.wait(client.train(write(tmp_path, source)).id)
    frame = admin.visit(f"jobs/{job.id}")
    for part in ("facts", "charts", "exhibits", "time", "log"):
        expect(frame.locator(f"#{part}")).to_contain_text(HOSTILE)
    expect(frame.locator("#injected")).to_have_count(0)
    frame.locator("#exhibits img").scroll_into_view_if_needed()
    expect(frame.locator("#exhibits img")).to_have_js_property("naturalWidth", 30)
    frame.get_by_label("Worker").select_option("1")
    expect(frame.locator("#log")).not_to_contain_text("[0]")
    expect(frame.locator("#log")).to_contain_text("[1] 1 ")

    with admin.page.expect_download() as download:
        frame.locator("#exhibits").get_by_role("link", name="CSV").first.click()
    rows = list(csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert rows == [["'=cmd()", HOSTILE, "n"], ["'@x", HOSTILE, "-2"]]
    [row] = csv.DictReader(io.StringIO(admin.get("jobs.csv?state=failed").text()))
    assert row["reason"] == job.failure.message
    assert (
        admin.get(frame.locator("#charts a").first.get_attribute("href").removeprefix("/starloom/"))
        .text()
        .endswith(",-1.0\r\n")
    )
    assert client.outputs.table(job.id, "last").rows == [[1]]
    frame.get_by_role("link", name="All charts").click()
    expect(frame.locator("[data-chart]")).to_have_count(31)
    assert admin.get("models/clicks/versions.csv?space=default").text().count("\r\nclicks@") == 2


def test_a_waiting_job_says_why_in_the_list_and_the_queue(client, admin, tmp_path):
    client.set_quota("default", "slot", 1)
    spec = write(tmp_path, "time.sleep(600)", workers=1, resources={"priority": "high"})
    first, second = client.train(spec), client.train(spec)
    reason = eventually(lambda: client.job(second.id).reason)
    frame = admin.visit("cluster")
    expect(frame.locator("#queue")).to_contain_text(reason)
    assert [cell.get_attribute("class") for cell in frame.locator(".node i").all()] == ["high", "free"]
    admin.visit("jobs").get_by_label("State").select_option("queued")
    expect(frame.locator("#jobs tr:has(td)")).to_have_count(1)
    expect(frame.locator("#jobs")).to_contain_text(reason)
    for job in (second, first):
        client.cancel(job.id)


def test_every_route_needs_airflows_login_and_a_stranger_sees_nothing(
    up, log_in, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    from starloom.plugins.app import app

    query, stranger = "?space=default&name=x&version=clicks@1&dag_id=d&run_id=r&task_id=t", log_in("stranger")
    assert len(app.routes) > 20
    for route in app.routes:
        [method], path = route.methods, route.path.format(job_id=1, name=model).removeprefix("/") + query
        address = f"{up.login['airflow']}/starloom/{path}"
        assert (
            httpx.request(method, address, headers={"Starloom-Page": "1"}, trust_env=False).status_code == 401
        )
        if not route.path.startswith("/static"):
            answer = (
                stranger.get(path)
                if method == "GET"
                else stranger.post(path, version="clicks@1", user="a", name="a")
            )
            assert answer.status == 403, route.path
    expect(stranger.visit("jobs").locator("main")).to_contain_text('"stranger" is not a user of Starloom')
    expect(log_in("outsider").visit("jobs").locator("main")).to_contain_text("outsider is in no space")
