"""The bodies of requests and answers about drives and datasets."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from starloom.errors import SpecError
from starloom.spec.access import Access
from starloom.spec.data import MAX_COLUMNS
from starloom.spec.schema import Moment, Record, Section
from starloom.spec.snapshot import MAX_FILES, File

MAX_UPLOAD_BYTES = 5 * 2**30


def check_path(path: str) -> str:
    if len(path) > 1024 or {"", ".", ".."} & set(path.split("/")) or re.search(r"[\x00-\x1f\x7f\\]", path):
        raise SpecError(
            f"{path[:100]!r}: a path is up to 1,024 characters of names between slashes. "
            'No name is empty, "." or "..", and none holds a backslash or a control character.'
        )
    return path


#: A place within a drive or a dataset.
InnerPath = Annotated[str, AfterValidator(check_path)]


class VersionRequest(Section):
    #: By their path in the dataset: files of the caller's drive, or anywhere else to be read in place.
    files: dict[InnerPath, File] = Field(min_length=1, max_length=MAX_FILES)
    #: For files that are read in place. The server signs links with it, and gives it to nobody.
    access: Access = Access()
    description: str = Field(default="", max_length=2000)
    #: Each one's type, as the client found it in the first rows.
    columns: dict[str, str] = Field(default={}, max_length=MAX_COLUMNS)


class DatasetVersionView(Record):
    #: Such as "clicks@3".
    dataset: str
    owner: str
    description: str
    created: datetime
    files: int
    size: int
    in_place: bool


class Contents(Record):
    """The files of one dataset version, by the URLs that jobs know them by."""

    dataset: str
    files: list[File]


class AccessRequest(Section):
    reason: str = Field(default="", max_length=2000)


class Approval(Section):
    expires: Moment | None = None


GrantState = Literal["requested", "approved", "denied", "revoked", "expired"]


class GrantView(Record):
    dataset: str
    user: str
    state: GrantState
    reason: str
    expires: datetime | None


class AuditView(Record):
    id: int
    at: datetime
    user: str
    action: str
    dataset: str | None
    detail: str
