"""The contract of every store, and pinning over it. The live tests run it against the real servers."""

import io
import random

import pytest

from starloom.errors import DataError, NotFoundError
from starloom.spec.access import Access
from starloom.storage.pinning import is_finished
from tests.support.places import Place


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    if request.param == "folder":
        return Place(str(tmp_path), Access())
    return Place(request.getfixturevalue("bucket"), request.getfixturevalue("s3_server").access)


def test_what_is_written_can_be_read_listed_and_removed(place):
    kept, url = place.put("ab/kept"), place.put("a/t=08%3A00+8;x/odd +%20 名#LATEST?", b"hello")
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
        "d/events.17.tmp",
        "d/dt=3_$folder$",
        "d/.spark-staging-1/dt=1/part-0.csv",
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


def test_a_file_is_replaced_whole_and_removed_alone(place):
    neighbour, url = place.put("ab"), place.put("a", b"first")
    assert (place.store.read(place.put("a", b"second")), place.store.read(place.put("a", b""))) == (
        b"second",
        b"",
    )
    assert list(place.store.list(url)) == []
    place.store.remove(url)
    assert [file.url for file in place.store.list(place.root)] == [neighbour]


def test_any_range_of_a_file_of_several_parts_is_read(place, monkeypatch):
    monkeypatch.setattr("starloom.storage.s3.ONE_REQUEST_BYTES", 2**20)
    chance = random.Random(0)
    content = chance.randbytes(17 * 2**20 + 5)
    file = place.store.stat(place.put("large", content))
    for start, stop in [
        (0, len(content)),
        *(sorted(chance.sample(range(len(content)), 2)) for _ in range(3)),
    ]:
        assert place.store.read_range(file, start, stop) == content[start:stop]


def test_many_small_files_are_read_together_and_none_that_has_changed(place):
    contents = [f"{n:03}".encode() for n in range(40)]
    # The last two differ only in what a server might unescape.
    names = [*(f"d/{n}" for n in range(38)), "d/a b", "d/a%20b"]
    files = [
        place.store.stat(place.put(name, content)) for name, content in zip(names, contents, strict=True)
    ]
    assert place.store.read_whole(files) == contents
    place.put("d/37", b"new")
    with pytest.raises(DataError, match="d/37 was changed"):
        place.store.read_whole(files)


def test_a_file_that_became_shorter_is_an_error(place):
    file = place.store.stat(place.put("file", b"0123456789"))
    place.put("file", b"01")
    with pytest.raises(DataError, match="changed or removed"):
        place.store.read_range(file, 5, 10)


def test_a_partition_is_finished_by_its_marker_or_when_nothing_is_being_written(place):
    def finished(name, **arguments):
        return is_finished(f"{place.root}/{name}", place.store, **arguments)

    place.put("d/part-0.csv")
    unfinished = place.put("d/part-1.csv._COPYING_")
    assert (finished("d"), finished("d", marker=None), finished("d/part-0.csv")) == (False, False, True)
    place.store.remove(unfinished)
    assert (finished("d"), finished("d", marker=None), finished("e", marker=None)) == (False, True, False)
    place.put("d/_SUCCESS", b"")
    assert (finished("d"), finished("d/*.csv")) == (True, True)
