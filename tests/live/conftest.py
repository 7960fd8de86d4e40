"""The real servers. Each starts when a test first asks for it."""

import uuid

import pytest

from starloom.spec.access import Access, HdfsAccess, S3Access
from tests.support.places import Place
from tests.support.s3 import S3Server
from tests.testbed.ceph import Ceph
from tests.testbed.cos import BUCKETS, Cos
from tests.testbed.hdfs import NAMESERVICE, Hdfs
from tests.testbed.minio import Minio


def _server(kind, name, scope, **options):
    @pytest.fixture(scope=scope, name=name)
    def fixture(tmp_path_factory):
        with kind(tmp_path_factory.mktemp(name), **options) as server:
            yield server

    return fixture


minio = _server(Minio, "minio", "session")
cos = _server(Cos, "cos", "session", lag=0.5)
# These two keep a core busy, so they end with the module that needs them.
hdfs = _server(Hdfs, "hdfs", "module")
ceph = _server(Ceph, "ceph", "module")


@pytest.fixture(scope="session")
def s3_server(minio):
    return S3Server(minio.endpoint)


@pytest.fixture(scope="module")
def new_place(request):
    """Makes an empty folder in the store of that name."""

    def make(store):
        server = request.getfixturevalue({"rgw": "ceph", "cephfs": "ceph"}.get(store, store))
        name = f"t{uuid.uuid4().hex[:12]}"
        if store == "cephfs":
            return Place(str(server.mount / name), Access())
        if store == "hdfs":
            access = HdfsAccess(namenodes={NAMESERVICE: server.namenodes}, user=server.user)
            return Place(f"hdfs://{NAMESERVICE}/{name}", Access(hdfs=access))
        if store == "cos":
            keys = S3Access(
                key_id=server.key_id, secret_key=server.secret, endpoint=server.endpoint, region=server.region
            )
            return Place(f"cos://{BUCKETS[0]}/{name}", Access(cos=keys))
        s3 = S3Server(server.endpoint)
        return Place(s3.make_bucket(name), s3.access)

    return make
