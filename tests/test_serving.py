"""Scoring over HTTP and from Kafka, against batch prediction, while the model changes underneath."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from starloom.client import local_server
from starloom.feed.keys import crossed, keys_of
from starloom.serving.portable_score import cross, key_of
from starloom.serving.predictor import Predictor
from starloom.spec.loading import load_spec
from starloom.spec.release import Release
from starloom.spec.work import Predict
from starloom.storage.checkpoints import Checkpoint
from tests.support.engine import STORES, run_inline, state_of
from tests.support.processes import eventually, launcher_of, starloom_json
from tests.support.samples import FEATURES, clicks, spec_for, write_parts, write_spec
from tests.support.streams import reach, running, stop, stream_spec

ROWS = clicks(300, seed=9, users=70, items=50).to_pylist()
REQUEST = {"context": {}, "candidates": ROWS}
SECTIONS = {
    "data": {"keep_negatives": 0.8, "derived": {"pair": "cross(user, item)"}},
    "features": FEATURES | {"categorical": ["user", "item", "pair"]},
}


def batch_scores(client, model, folder):
    samples = client.pin([write_parts(folder / "rows", pa.Table.from_pylist(ROWS))])
    job = client.wait(
        client.start(Predict(model=model, samples=samples, output=f"{folder}/scores.parquet")).id
    )
    return pq.read_table(job.result.output)["score"].to_numpy()


@contextmanager
def serving(model):
    command = [sys.executable, "-m", "starloom", "serve", model, "--port", "0", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"STARLOOM_SERVE_TOKEN": "t"}
    ) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with httpx.Client(
                base_url=url, headers={"Authorization": "Bearer t"}, trust_env=False, timeout=60
            ) as http:
                http.process = psutil.Process(process.pid)
                yield http
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def stream(client, kafka):
    topic = kafka.topic()
    kafka.send(topic, clicks(2000).to_pylist())
    job = client.train_stream(stream_spec("ctr", topic, **SECTIONS))
    reach(client, job.id, 2000)
    sent = [2000]

    def feed():
        kafka.send(topic, clicks(600, seed=sent[0]).to_pylist())
        sent[0] += 600
        return reach(client, job.id, sent[0])

    yield feed
    stop(client, job.id)


@pytest.fixture(scope="module")
def http(stream):
    with serving("ctr") as http:
        yield http


def answer_of(http, version):
    wanted = version.model, version.revision
    return eventually(
        lambda: ((a := http.post("/v1/score", json=REQUEST).json())["model"], a["revision"]) == wanted and a
    )


def test_served_scores_follow_the_stream_match_batch_prediction_and_can_be_rolled_back(
    client, stream, http, tmp_path
):
    before = answer_of(http, stream())
    first = stream()
    followed = answer_of(http, first)
    assert np.abs(np.subtract(followed["score"], before["score"])).max() > 1e-3
    np.testing.assert_allclose(followed["score"], batch_scores(client, "ctr", tmp_path), rtol=0, atol=1e-6)

    second = stream()  # a new version, since the first was used
    assert answer_of(http, second)["model"] != first.model
    assert starloom_json("models", "rollback", "ctr") == {"model": first.model, "status": "pinned"}
    third = stream()
    assert answer_of(http, first)["score"] == followed["score"]
    assert client.unpin("ctr").model == third.model
    answer_of(http, third)


def test_a_context_is_shared_by_its_candidates_and_a_bad_request_spoils_no_other(http):
    context, items = (
        {"user": "u3", "price": 2.5, "history": [1, 2]},
        [{"item": 1}, {"item": "2", "price": 9}, {}],
    )
    flat = http.post("/v1/score", json={"candidates": [context | item for item in items]}).json()["score"]
    assert len(set(flat)) == 3
    bodies = [
        {"context": context, "candidates": items},
        {"candidates": [{"price": "dear"}]},
        {"candidates": [{"item": [1]}]},
    ]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda body: http.post("/v1/score", json=body), bodies * 20))
    assert [answer.status_code for answer in answers] == [200, 422, 422] * 20
    np.testing.assert_allclose([answer.json()["score"] for answer in answers[::3]], [flat] * 20, atol=1e-6)
    assert 'number "price" is "dear"' in answers[1].json()["message"]
    assert http.post("/v1/score", json={"candidates": []}).json()["score"] == []
    assert 'starloom_absent_inputs_total{input="tags"}' in http.get("/metrics").text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 422, "not JSON"),
        (b"[" * 5000, 422, "not JSON"),
        (b'{"item": 1}', 422, 'no list of "candidates"'),
        (b'{"candidates": [1]}', 422, "must be an object"),
        (b'{"contxt": {}, "candidates": []}', 422, '"contxt" is not known'),
        (b'{"candidates": [{"itme": 1}]}', 422, "none of the model's inputs"),
        (json.dumps({"candidates": [{}] * 10_001}), 413, "10,000 candidates"),
        ((b" " * 2**20 for _ in range(5)), 413, "at most 4 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_refused_with_its_reason(http, body, status, message):
    answer = http.post("/v1/score", content=body)
    assert (answer.status_code, message in answer.json()["message"]) == (status, True)


def test_it_needs_its_token_listens_on_loopback_and_refuses_a_huge_request_unread(http):
    stranger = {"Authorization": "Bearer wrong"}
    assert http.post("/v1/score", json=REQUEST, headers=stranger).status_code == 401
    assert http.get("/metrics", headers=stranger).status_code == 401
    assert http.get("/health", headers=stranger).json() == {"status": "ok"}
    assert 'starloom_requests_total{status="401"} 1.0' in http.get("/metrics").text
    assert {c.laddr.ip for c in http.process.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    connection = HTTPConnection(http.base_url.host, http.base_url.port, timeout=30)
    connection.request("POST", "/v1/score", headers={**http.headers, "Content-Length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()


def test_requests_from_kafka_are_each_answered_through_a_kill(client, home, kafka, stream, http):
    asked, scores, version = kafka.topic(), kafka.topic(), stream()
    expected = answer_of(http, version)["score"]
    bodies, keys = [{"candidates": [row]} for row in ROWS], [f"k{number}" for number in range(len(ROWS))]
    kafka.send(asked, [*bodies[:99], b"{", b"{", b"{"], keys=[*keys[:99], "", "", ""])
    job = starloom_json(
        "stream", "predict", "ctr", "--requests", asked, "--scores", scores, "--group", asked, "--detach"
    )["job"]
    eventually(lambda: (progress := running(client, job).progress) and progress.dropped == {"max_bad": 3})
    kafka.send(asked, bodies[99:], keys=keys[99:])
    launcher_of(home, job, 1).children()[0].kill()
    eventually(lambda: running(client, job) and sum(kafka.committed(asked, asked).values()) == 303)
    stop(client, job)

    answers = {message.key().decode(): json.loads(message.value()) for message in kafka.messages(scores)}
    np.testing.assert_allclose([answers[key]["score"][0] for key in keys], expected, rtol=0, atol=1e-6)
    assert answers["k4"] | {"score": None} == {
        "key": "k4",
        "source": {"topic": asked, "partition": 1, "offset": 1},
        "model": version.model,
        "revision": version.revision,
        "score": None,
    }


def test_serving_goes_on_without_the_server_and_the_store_and_then_catches_up(client, home, stream, http):
    expected = answer_of(http, stream())
    local_server.stop()
    (home / "store").rename(home / "away")
    eventually(lambda: http.get("/health").json()["trouble"])
    assert http.post("/v1/score", json=REQUEST).json() == expected
    (home / "away").rename(home / "store")
    answer_of(http, stream())
    assert http.get("/health").json()["trouble"] is None


def release(source, checkpoint, number, code=None):
    return Release(
        model="m@1", revision=number, spec=load_spec(source).spec, checkpoint=checkpoint, code=code or {}
    )


def test_no_request_sees_half_an_update_and_evicted_rows_go(tmp_path, monkeypatch):
    releases, checkpoint = [], None
    for number in range(6):
        table = clicks(640, seed=number, users=70 if number < 3 else 5, items=50 if number < 3 else 5)
        source = spec_for(write_parts(tmp_path / str(number), table), embeddings={"max_idle_steps": 12})
        checkpoint = run_inline(source, tmp_path, base=checkpoint).checkpoint
        releases.append(release(source, checkpoint, number))
    groups, read = set(), Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, part: groups.add(part.group) or read(self, part))
    request, fresh, expected = (
        json.dumps(REQUEST).encode(),
        Predictor(releases[5], STORES),
        {},
    )
    for each in reversed(releases):  # going back loads each one whole
        fresh.move_to(each)
        [expected[each.revision]] = fresh.score([request])

    answers, done = [], threading.Event()

    def ask():
        while not done.is_set():
            answers.extend(fresh.score([request]))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        for each in [*releases * 5, releases[0], releases[3], releases[5]]:
            fresh.move_to(each)
        done.set()
        asking.result()
    assert len({answer["revision"] for answer in answers}) > 2
    assert all(answer == expected[answer["revision"]] for answer in answers)
    assert groups == {"dense", "scaler", "table-4"}
    assert fresh.rows == len(state_of(checkpoint)["table-4/keys"]) < 25


def test_each_release_is_scored_with_its_own_code(client, tmp_path):
    samples, request = (
        write_parts(tmp_path / "clicks", clicks(200)),
        json.dumps(REQUEST).encode(),
    )
    predictor = None
    for factor in (1, -1):
        (tmp_path / "mine.py").write_text(
            "import keras\ndef build(inputs):\n"
            f"    return {{'click': {factor} * keras.layers.Dense(1)(inputs['item'])}}"
        )
        model = client.wait(
            client.train(write_spec(tmp_path, samples, model={"kind": "mine:build"})).id
        ).model
        predictor = predictor or Predictor(client.release_of(model), STORES)
        predictor.move_to(client.release_of(model))
        np.testing.assert_allclose(
            predictor.score([request])[0]["score"], batch_scores(client, model, tmp_path), atol=1e-6
        )


def test_a_portable_export_scores_the_same_without_starloom(client, stream, tmp_path):
    version = stream()
    folder = starloom_json("models", "export", version.model, tmp_path, "--portable")["output"]
    script = (
        "import json, sys; sys.modules['starloom'] = None; from score import Model, cross\n"
        "rows = [row | {'pair': cross(row['user'], row['item'])} for row in json.load(sys.stdin)]\n"
        "print(json.dumps(Model('.').score(rows)['score'].tolist()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=folder, input=json.dumps(ROWS), text=True
    )
    np.testing.assert_allclose(
        json.loads(printed), batch_scores(client, version.model, tmp_path), rtol=0, atol=1e-6
    )


_IDS = (
    st.integers(-(2**63), 2**63 - 1)
    | st.text(max_size=20)
    | st.from_regex(r" ?-?0?[0-9]{0,21}(\.0*)?|TRUE|fAlse", fullmatch=True)
)


@given(_IDS, _IDS, st.integers(0, 2**64 - 1))
def test_the_portable_keys_are_the_engines(first, second, salt):
    assert key_of(first, salt) == keys_of(pa.array([first]), np.uint64(salt))[0]
    assert (cross(first, second) or 0) == crossed(
        *(keys_of(pa.array([id_]), np.uint64(0)) for id_ in (first, second))
    )[0]
