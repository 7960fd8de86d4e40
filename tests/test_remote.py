"""What real servers do rarely or not in our version of them, played by small ones on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from botocore.stub import Stubber

from starloom.errors import SpecError, StarloomError, UnavailableError
from starloom.spec.access import Access, Credentials, HdfsAccess, S3Access
from starloom.spec.snapshot import File
from starloom.storage.inputs import InputFiles
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores
from tests.support.processes import free_port
from tests.testbed.server import SECRET

CONTENT = b"0123456789"
STATUS = {"type": "FILE", "length": len(CONTENT), "fileId": 7, "modificationTime": 1}


@contextmanager
def serving(answer):
    """`answer(query)` gives a status, a body and headers. A longer Content-Length breaks the answer off."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = answer(dict(parse_qsl(urlsplit(self.path).query)))
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header in ({"Content-Length": len(body)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def hdfs_at(*urls, **access):
    return Stores(Access(hdfs=HdfsAccess(namenodes={"w": urls}, **access)), patience=20).at("hdfs://w/")


def java_error(name):
    return 403, {"RemoteException": {"exception": name, "message": f"{name} was thrown"}}, {}


def test_an_hdfs_listing_follows_its_pages_past_a_dead_and_a_standby_namenode():
    names = [f"part-{n}" for n in range(7)]

    def active(query):
        assert query["op"] == "LISTSTATUS_BATCH"
        rest = [{**STATUS, "pathSuffix": name} for name in names if name > query.get("startAfter", "")]
        listing = {
            "partialListing": {"FileStatuses": {"FileStatus": rest[:3]}},
            "remainingEntries": len(rest[3:]),
        }
        return 200, {"DirectoryListing": listing}, {}

    with serving(lambda _: java_error("StandbyException")) as standby, serving(active) as url:
        store = hdfs_at(f"http://127.0.0.1:{free_port()}", standby, url)
        assert [file.url for file in store.list("hdfs://w/d")] == [f"hdfs://w/d/{name}" for name in names]


def test_an_hdfs_read_that_breaks_off_goes_on_from_where_it_was():
    offsets = []

    def answer(query):
        if query["op"] == "GETFILESTATUS":
            return 200, {"FileStatus": STATUS}, {}
        offsets.append(offset := int(query["offset"]))
        return 200, CONTENT[offset:][: min(3, int(query["length"]))], {"Content-Length": query["length"]}

    with serving(answer) as url:
        store = hdfs_at(url)
        assert store.read_range(store.stat("hdfs://w/f"), 1, 9) == CONTENT[1:9]
    assert offsets == [1, 4, 7]


def test_an_hdfs_refusal_is_not_retried_and_names_the_user():
    users = []
    with (
        serving(
            lambda query: users.append(query["user.name"]) or java_error("AccessControlException")
        ) as url,
        pytest.raises(StarloomError, match="hdfs://w/f: HDFS answered: AccessControlException"),
    ):
        hdfs_at(url, user="etl").read("hdfs://w/f")
    assert users == ["etl"]


def test_hadoops_own_configuration_names_the_namenodes(tmp_path, monkeypatch):
    def write(name, **settings):
        properties = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
        (tmp_path / name).write_text(f"<configuration>{''.join(properties)}</configuration>")

    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    write("core-site.xml", **{"fs.defaultFS": "hdfs://nn:8020", "hadoop.security.authentication": "kerberos"})
    write("hdfs-site.xml", **{"dfs.http.policy": "HTTPS_ONLY", "dfs.namenode.https-address": "0.0.0.0:9871"})
    found = Access.from_environment().hdfs
    assert (found.kerberos, found.namenodes) == (True, dict.fromkeys(("nn:8020", ""), ["https://nn:9871"]))  # noqa: RUF024


def test_an_expired_link_is_replaced_and_a_broken_answer_is_asked_for_again():
    file, asked = File(url="dataset://d@1/f", size=len(CONTENT), version="v"), []

    def answer(query):
        asked.append(query["signature"])
        if query["signature"] == "old":
            return 403, b"<Code>AccessDenied</Code><Message>Request has expired</Message>", {}
        return 200, CONTENT[: 4 if len(asked) == 2 else None], {"ETag": '"v"', "Content-Length": len(CONTENT)}

    with serving(answer) as url:

        def latest():
            link = f"{url}/f?signature={'new' if asked else 'old'}"
            return Credentials(links={file.url: file.model_copy(update={"url": link})})

        assert InputFiles(latest).read_range(file, 2, 5) == b"234"
        with pytest.raises(StarloomError, match="is not mounted"):
            InputFiles(latest).read_range(file.model_copy(update={"url": "dataset://d@1/../g"}), 0, 1)
    assert asked == ["old", "new", "new"]


def test_a_cos_link_has_coss_address_and_cos_is_never_offered_aws_keys():
    keys = S3Access(key_id="a", secret_key=SECRET, region="ap-guangzhou")
    store = Stores(Access(cos=keys)).at("cos://")
    link = store.link("cos://logs-1250000000/a b", 60)
    assert link.startswith("https://logs-1250000000.cos.ap-guangzhou.myqcloud.com/a%20b?X-Amz-")
    with pytest.raises(StarloomError, match="must end in its APPID"):
        store.link("cos://logs/a", 60)
    with pytest.raises(SpecError, match="COS_SECRET_ID"):
        Stores(Access(s3=keys)).at("cos://")


def test_a_link_to_aws_is_signed_for_the_buckets_own_region():
    store = Stores(Access(s3=S3Access(key_id="a", secret_key=SECRET, region="us-east-1"))).at("s3://")
    with Stubber(store._client) as aws:  # no request leaves this process
        headers = {"x-amz-bucket-region": "eu-west-1"}
        aws.add_client_error("head_bucket", "403", response_meta={"HTTPHeaders": headers})
        assert "%2Feu-west-1%2Fs3%2F" in store.link("s3://logs/a", 60)


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(StarloomError, match="s3://no-such-bucket/a: the store answered NoSuchBucket"):
        pin(["s3://no-such-bucket/a"], Stores(s3_server.access).at)


@pytest.mark.parametrize("url", ["s3://b/k", "hdfs://w/k"])
def test_a_server_that_stays_down_is_given_up_on_as_a_passing_trouble(url):
    nobody = f"http://127.0.0.1:{free_port()}"
    s3 = S3Access(key_id="a", secret_key=SECRET, region="us-east-1", endpoint=nobody)
    store = Stores(Access(s3=s3, hdfs=HdfsAccess(namenodes={"*": [nobody]})), patience=0.2).at(url)
    with pytest.raises(UnavailableError, match="did not answer"):
        store.read_range(File(url=url, size=1, version="1"), 0, 1)
