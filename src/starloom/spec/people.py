"""The bodies of requests and answers about users, their tokens and their roles."""

from datetime import datetime
from typing import Literal

from pydantic import Field, SecretStr

from starloom.spec.access import Confidential
from starloom.spec.schema import Moment, Record, Section

#: The user whom the server's own token stands for.
ADMIN = "admin"

#: What users' tokens start with, so that scanners for leaked secrets can know them.
TOKEN_PREFIX = "slm_"

#: Each may do all that those before it may.
Role = Literal["viewer", "member", "owner"]


class UserRequest(Section):
    is_admin: bool = False


class UserView(Record):
    name: str
    is_admin: bool
    roles: dict[str, Role]


class TokenRequest(Section):
    label: str = Field(default="", max_length=200)
    expires: Moment | None = None


class TokenView(Record):
    id: str
    user: str
    label: str
    created: datetime
    expires: datetime | None
    revoked: datetime | None


class NewToken(Confidential):
    id: str
    #: Shown once. The server keeps only its hash.
    token: SecretStr


class RoleRequest(Section):
    role: Role
