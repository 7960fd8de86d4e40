"""What each release stored opens whole. tests/released holds a home that the release itself wrote."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from starloom.server.catalog import Catalog
from starloom.server.tables import Space
from starloom.spec.access import Access
from starloom.spec.work import Predict
from tests.support.samples import clicks, write_parts

RELEASED = Path(__file__).with_name("released") / "0.1.0"


def test_its_catalog_keys_and_model_are_as_they_were(home, client, tmp_path):
    shutil.copytree(RELEASED, home, dirs_exist_ok=True)
    with closing(sqlite3.connect(home / "catalog.db")) as database:
        database.executescript((RELEASED / "catalog.sql").read_text())
    (attempt := home / "attempts/1-5348e574-1").mkdir(parents=True)
    (attempt / "log").write_text("[0] Training clicks.\n")
    catalog = Catalog(home)
    with catalog.transaction() as session:
        keys = catalog.unseal(Access, session.get(Space, "default").store.sealed_access).s3
    assert (keys.key_id, keys.secret_key.get_secret_value()) == ("old-key", "old-secret")

    assert [(job.kind, job.user, job.state) for job in client.jobs()] == [
        (kind, "admin", "succeeded") for kind in ("predict", "train")
    ]
    assert client.log(1).lines == ["[0] Training clicks.", "Attempt 1 of job 1 succeeded."]
    version = client.version("clicks")
    assert (version.served, version.samples, version.datasets) == (True, 500, [])
    assert [file.url for file in client.snapshot(version.train).files] == ["/data/clicks/part-0.parquet"]
    samples, output = client.pin([write_parts(tmp_path, clicks(20, seed=5))]), tmp_path / "scores.pq"
    assert client.wait(client.start(Predict(model="clicks", samples=samples, output=str(output))).id).result
    expected = json.loads((RELEASED / "scores.json").read_text())
    assert pq.read_table(output)["score"].to_pylist() == pytest.approx(expected, abs=1e-6)
