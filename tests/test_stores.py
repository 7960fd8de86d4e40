"""The contract of every store, and pinning over it. The live tests run these against MinIO too."""

import io

import pytest

from starloom.errors import DataError, NotFoundError, StarloomError, UnavailableError
from starloom.spec.access import S3Access
from starloom.storage.pinning import pin
from starloom.storage.stores import Stores
from tests.support.processes import free_port
from tests.support.s3 import SECRET


class Place:
    def __init__(self, root, access):
        self.root, self.stores = root, Stores(access)
        self.store = self.stores.at(f"{root}/")

    def put(self, name, content=b"x"):
        self.store.write(f"{self.root}/{name}", io.BytesIO(content))
        return f"{self.root}/{name}"

    def pinned(self, *patterns):
        files = pin([f"{self.root}/{pattern}" for pattern in patterns], self.stores).files
        return [file.url.removeprefix(f"{self.root}/") for file in files]


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    if request.param == "folder":
        return Place(str(tmp_path), S3Access())
    return Place(request.getfixturevalue("bucket"), request.getfixturevalue("s3_server").access)


def test_what_is_written_can_be_read_listed_and_removed(place):
    kept, url = place.put("ab/kept"), place.put("a/b/odd +%20 名", b"hello")
    assert place.store.read(url) == b"hello"
    assert list(place.store.list(f"{place.root}/a")) == [place.store.stat(url)]
    for _ in range(2):
        place.store.remove(f"{place.root}/a")
    assert [file.url for file in place.store.list(place.root)] == [kept]
    for missing in (place.store.read, place.store.stat):
        with pytest.raises(NotFoundError):
            missing(url)


def test_a_pinned_file_is_read_at_any_offset_until_it_changes(place):
    file = place.store.stat(place.put("file", b"0123456789"))
    with place.store.open(file) as source:
        source.seek(-4, io.SEEK_END)
        assert (source.read(2), source.read(100), source.read(1)) == (b"67", b"89", b"")
    for change in (lambda: place.put("file", b"9876543210"), lambda: place.store.remove(place.root)):
        change()
        with pytest.raises(DataError, match="changed or removed"), place.store.open(file) as source:
            source.read(3)


def test_pinning_takes_files_folders_and_globs_and_skips_bookkeeping(place):
    wanted = ["d/dt=1/part-2.csv", "d/dt=1/part-10.csv", "d/dt=2/deep/part-1.parquet"]
    for name in [
        *wanted,
        "d/_SUCCESS",
        "d/.part.crc",
        "d/_temporary/part-0.csv",
        "d/a.csv._COPYING_",
        "e[1]/a.csv",
    ]:
        place.put(name)
    place.put("d/empty.csv", b"")
    assert place.pinned("d") == place.pinned("d/") == place.pinned("d/dt=*") == wanted
    assert place.pinned("d/*/*.csv") == wanted[:2]
    assert place.pinned("d/**/*.parquet") == wanted[2:]
    assert place.pinned(wanted[2], "d") == [wanted[2], *wanted[:2]]
    assert place.pinned("e[1]") == ["e[1]/a.csv"]
    with pytest.raises(DataError, match=r"no samples at .*dt=3"):
        place.pinned("d", "d/dt=3")


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(StarloomError, match="s3://no-such-bucket/a: S3 answered NoSuchBucket"):
        pin(["s3://no-such-bucket/a"], Stores(s3_server.access))


def test_a_server_that_is_down_is_a_passing_trouble():
    access = S3Access(
        key_id="a", secret_key=SECRET, region="us-east-1", endpoint=f"http://127.0.0.1:{free_port()}"
    )
    with pytest.raises(UnavailableError, match="did not answer"):
        Stores(access, patient=False).at("s3://b/k").read("s3://b/k")
