"""The bodies of requests and answers about users, their tokens and their roles."""

import re
from datetime import datetime
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field, SecretStr, WithJsonSchema

from starloom.errors import SpecError
from starloom.spec.access import Confidential
from starloom.spec.schema import Moment, Record, Section

#: The user whom the server's own token stands for.
ADMIN = "admin"

#: What users' tokens start with, so that scanners for leaked secrets can know them.
TOKEN_PREFIX = "slm_"

#: Each may do all that those before it may.
Role = Literal["viewer", "member", "owner"]


def includes(held: Role | None, needed: Role) -> bool:
    return held is not None and get_args(Role).index(held) >= get_args(Role).index(needed)


def check_user_name(name: str) -> str:
    """It must be the user's name in Airflow, which is often an e-mail address."""
    if not re.fullmatch(r"\w[\w.@+'-]{0,253}", name):
        raise SpecError(f"\"{name}\" is not a user's name: use up to 254 letters, digits and . _ - @ + '")
    return name


UserName = Annotated[str, AfterValidator(check_user_name)]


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
    token: Annotated[SecretStr, WithJsonSchema({"type": "string"})]


class RoleRequest(Section):
    role: Role
