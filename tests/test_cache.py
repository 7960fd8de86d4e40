"""The node's cache: what is fetched, what is kept, and from whom it is kept."""

import multiprocessing
import random
from pathlib import Path

import pytest

from starloom.errors import DataError
from starloom.spec.access import Credentials
from starloom.spec.snapshot import File
from starloom.storage import cache as caching
from starloom.storage.cache import Cache, Cached
from starloom.storage.inputs import InputFiles
from starloom.storage.store import Readable
from tests.support.places import Place

SIZE, CHUNK = 30_000, 8192


class Origin(Readable):
    """Notes each fetch in a file, where other processes can count it."""

    def __init__(self, folder):
        self.log = Path(folder, "fetches")

    def read_range(self, file, start, stop):
        with self.log.open("a") as log:
            print(file.url, start, file=log)
        return content_of(file)[start:stop]

    @property
    def fetches(self):
        return self.log.read_text().splitlines()


def content_of(file):
    return random.Random(file.url + file.version).randbytes(file.size)


def file_number(number, version="1"):
    return File(url=f"s3://b/{number}", size=SIZE, version=version)


def read_at_random(folder, capacity, seed):
    caching.CHUNK_BYTES = CHUNK
    cached, chance = (
        Cached(lambda: Origin(folder), Cache(Path(folder, "cache"), capacity), "me"),
        random.Random(seed),
    )
    for _ in range(300):
        file, (start, stop) = file_number(chance.randrange(10)), sorted(chance.sample(range(SIZE + 1), 2))
        assert cached.read_range(file, start, stop) == content_of(file)[start:stop]


def bytes_held(folder):
    return sum(path.stat().st_size for path in (folder / "cache/entries").iterdir())


@pytest.mark.parametrize("capacity", [10**6, 60_000, 100])
def test_processes_share_it_within_its_cap_and_fetch_once_what_fits(tmp_path, capacity):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(read_at_random, [(tmp_path, capacity, seed) for seed in range(3)])
    fetches = Origin(tmp_path).fetches
    assert bytes_held(tmp_path) <= capacity
    assert (len(fetches) == len(set(fetches))) == (capacity > 10 * SIZE)


def test_what_was_used_last_stays_and_a_damaged_entry_or_new_version_is_fetched(tmp_path):
    origin = Origin(tmp_path)
    cached = Cached(lambda: origin, Cache(tmp_path / "cache", 4 * SIZE), "me")
    for number in (0, 1, 2, 0, 3, 0, 2):
        cached.read_range(file_number(number), 0, 10)
    assert origin.fetches == [f"s3://b/{number} 0" for number in range(4)]
    for entry in (tmp_path / "cache/entries").iterdir():
        entry.write_bytes(b"")
    for file in (file_number(0), file_number(0, version="2")):
        assert cached.read_range(file, 0, SIZE) == content_of(file)


def test_a_copy_serves_later_jobs_with_the_same_keys_and_nobody_else(bucket, s3_server):
    place = Place(bucket, s3_server.access)
    file = place.store.stat(place.put("file", b"pinned"))
    InputFiles(lambda: Credentials(user=place.access)).fetch([file])
    place.put("file", b"change")
    assert InputFiles(lambda: Credentials(user=place.access)).read_range(file, 0, 6) == b"pinned"

    other = place.access.model_copy(update={"s3": place.access.s3.model_copy(update={"key_id": "other"})})
    with pytest.raises(DataError, match="changed or removed"):
        InputFiles(lambda: Credentials(user=other)).read_range(file, 0, 6)
