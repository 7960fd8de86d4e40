"""A snapshot: the exact files that a job reads."""

import hashlib

from pydantic import Field

from starloom.spec.schema import Record

MAX_FILES = 200_000


class File(Record):
    url: str
    size: int
    #: Changes whenever the content may have: an ETag, or a modification time.
    version: str


class Snapshot(Record):
    files: list[File] = Field(min_length=1, max_length=MAX_FILES)

    @property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]
