"""A snapshot: the exact files that a job reads."""

import hashlib

from pydantic import Field

from starloom.spec import locations
from starloom.spec.schema import Record

MAX_FILES = 200_000


class File(Record):
    url: str
    size: int = Field(ge=0, lt=2**45)
    #: Changes whenever the content may have: an ETag, or a modification time.
    #: Empty for an object that only the server writes, and never twice.
    version: str


class Snapshot(Record):
    files: list[File] = Field(min_length=1, max_length=MAX_FILES)
    #: The dataset versions that these files were converted from. Only the server sets this.
    staged_from: list[str] = []

    @property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json(include={"files"}).encode()).hexdigest()[:32]

    @property
    def is_from_drive(self) -> bool:
        return any(file.url.startswith("drive://") for file in self.files)

    @property
    def datasets(self) -> set[str]:
        """The dataset versions whose rows it holds, such as "clicks@3"."""
        mounted = (file.url for file in self.files if file.url.startswith("dataset://"))
        return {*self.staged_from, *(locations.split(url)[0] for url in mounted)}
