import os
import signal
import uuid
from pathlib import Path

import hypothesis
import pytest

from starloom.client import Client, local_server
from tests.support import kafka as kafka_clusters
from tests.support import s3 as s3_servers
from tests.support.world import World

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

#: Those that take longest go first, so that neither of two test processes waits long for the other.
SLOWEST = (
    "test_recovery",
    "test_supervised",
    "test_streams",
    "test_serving",
    "test_convergence",
    "test_fit",
    "test_server",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's own home, server, Airflow or cloud."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(
                ("AWS_", "COS_", "TENCENTCLOUD_", "HADOOP_", "KAFKA_", "AIRFLOW", "STARLOOM_")
            ) and not name.startswith("STARLOOM_TEST_"):
                patch.delenv(name)
        patch.setenv("STARLOOM_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield
        local_server.stop()


@pytest.fixture(autouse=True)
def default_sigterm():
    """Training in this process takes over SIGTERM."""
    yield
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A fresh home, whose server starts on first use and deletes what expires without delay."""
    path = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STARLOOM_HOME", str(path))
        patch.setenv("STARLOOM_DELETE_AFTER", "0.1")
        yield path
        local_server.stop()


@pytest.fixture(scope="module")
def client(home):
    return Client()


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))
    return World(tmp_path)


@pytest.fixture(scope="session")
def s3_server():
    with s3_servers.moto() as server:
        yield server


@pytest.fixture(scope="module")
def kafka():
    """Clients of this module's tests reach it through the environment."""
    with kafka_clusters.cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture
def bucket(s3_server):
    return s3_server.make_bucket(f"test-{uuid.uuid4().hex[:12]}")


@pytest.fixture(scope="session")
def public_data():
    if "STARLOOM_TEST_DATA" not in os.environ:
        pytest.skip("STARLOOM_TEST_DATA does not name the folder of public data")
    return Path(os.environ["STARLOOM_TEST_DATA"])
