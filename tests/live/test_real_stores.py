"""The stores' contract against the real servers, and what only those can show."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from starloom.errors import StarloomError
from starloom.spec.access import Access
from starloom.storage.stores import Stores
from tests.test_stores import *  # noqa: F403


@pytest.fixture(params=["minio", "rgw", "cephfs", "hdfs", "cos"])
def place(request, new_place, cos, monkeypatch):
    """COS's wait for a listing is scaled down with the proxy's lag."""
    monkeypatch.setattr("starloom.storage.cos.SETTLE_SECONDS", 1.5 * cos.lag)
    return new_place(request.param)


@pytest.mark.parametrize("store", ["minio", "rgw", "cephfs", "hdfs", "cos"])
def test_a_read_and_a_write_wait_for_a_server_that_has_crashed(request, new_place, store):
    place = new_place(store)
    server = request.getfixturevalue({"rgw": "ceph", "cephfs": "ceph"}.get(store, store))
    file = place.store.stat(place.put("before", b"kept"))
    server.stop()
    with ThreadPoolExecutor() as pool:
        try:
            read, written = (
                pool.submit(place.store.read_range, file, 0, 4),
                pool.submit(place.put, "during", b"new"),
            )
            time.sleep(1)
            assert not written.done()
        finally:
            server.start()
    assert (read.result(), place.store.read(written.result())) == (b"kept", b"new")


def test_hdfs_is_found_from_hadoops_configuration_and_followed_through_a_fail_over(
    new_place, hdfs, monkeypatch
):
    url = new_place("hdfs").put("file", b"kept")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(hdfs.conf))
    stores = Stores(Access.from_environment())
    for location in (url, url.replace("//warehouse/", "///")):
        assert stores.at(location).read(location) == b"kept"
        hdfs.fail_over()
        assert stores.at(location).read(location) == b"kept"

    monkeypatch.setenv("HADOOP_USER_NAME", "nobody")
    with pytest.raises(StarloomError, match="HDFS answered: Permission denied: user=nobody"):
        Stores(Access.from_environment()).at(url).remove(url)


@pytest.mark.parametrize("store", ["rgw", "cos"])
def test_a_listing_of_several_pages_is_whole(new_place, store):
    place = new_place(store)
    with ThreadPoolExecutor(8) as pool:
        urls = set(pool.map(place.put, (f"d/part +{n}" for n in range(1005))))
    assert {file.url for file in place.store.list(place.root)} == urls


def test_cos_is_not_pinned_until_its_listing_has_caught_up(new_place, cos):
    place = new_place("cos")
    place.put("d/part-0.csv")
    time.sleep(cos.lag)
    place.put("d/part-1.csv")
    assert place.pinned("d") == ["d/part-0.csv", "d/part-1.csv"]


def test_cos_refuses_a_client_without_its_rules(new_place):
    place = new_place("cos")
    url = place.put("file").replace("cos://", "s3://")
    with pytest.raises(StarloomError, match="PathStyle"):
        Stores(Access(s3=place.access.cos)).at(url).read(url)


@pytest.mark.parametrize("store", ["minio", "rgw", "cos"])
def test_a_link_reads_one_object_and_only_for_a_while(new_place, store):
    place = new_place(store)
    place.put("other")
    link = place.store.link(place.put("shared", b"rows"), 2)
    assert httpx.get(link).content == b"rows"
    attempts = [
        httpx.get(link.replace("/shared?", "/other?")),
        httpx.put(link, content=b"x"),
        httpx.delete(link),
    ]
    time.sleep(3)
    assert [answer.status_code for answer in (*attempts, httpx.get(link))] == [403] * 4


def test_a_wrong_key_is_named_and_not_retried(new_place):
    place = new_place("minio")
    access = Access(s3=place.access.s3.model_copy(update={"key_id": "nobody"}))
    with pytest.raises(StarloomError, match="the store answered InvalidAccessKeyId"):
        Stores(access).at(place.root).read(f"{place.root}/a")
