import pytest

from tests.support import s3 as s3_servers


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3_servers.minio(tmp_path_factory.mktemp("minio")) as server:
        yield server
