"""Credentials for stores. They travel beside a job, never inside its spec."""

import os
from collections.abc import Iterator
from typing import Self

from pydantic import SecretStr, SerializationInfo, field_serializer

from starloom.spec.schema import Record

#: The standard variables that say who a process is to S3, by the field that each one fills.
S3_VARIABLES = {
    "key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "profile": ("AWS_PROFILE",),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}

#: Pass as `context=` to a dump to get the secrets themselves, and not asterisks.
REVEAL = {"reveal": True}


class Confidential(Record):
    """A record whose `SecretStr` fields are dumped only on request."""

    @field_serializer("*", mode="wrap")
    def _reveal(self, value, default, info: SerializationInfo):  # type: ignore[no-untyped-def]
        if isinstance(value, SecretStr) and info.context == REVEAL:
            return value.get_secret_value()
        return default(value)


class S3Access(Confidential):
    """How to reach S3. What is left out falls to boto3's own search, such as an instance role."""

    key_id: str | None = None
    secret_key: SecretStr | None = None
    session_token: SecretStr | None = None
    profile: str | None = None
    endpoint: str | None = None
    region: str | None = None

    @classmethod
    def from_environment(cls) -> Self:
        found = {
            field: next(filter(None, map(os.environ.get, names)), None)
            for field, names in S3_VARIABLES.items()
        }
        return cls.model_validate(found)


class Credentials(Record):
    """Everything that one attempt may use."""

    #: For the user's own locations.
    user: S3Access = S3Access()
    #: For the stores of the job's space, by their URL.
    stores: dict[str, S3Access] = {}

    def secrets(self) -> Iterator[str]:
        for access in (self.user, *self.stores.values()):
            yield from (s.get_secret_value() for s in (access.secret_key, access.session_token) if s)


def environment_without_secrets() -> dict[str, str]:
    """For a process that outlives its caller, and must not lend one user's keys to the next."""
    private = {name for names in S3_VARIABLES.values() for name in names} | {"STARLOOM_TOKEN"}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in private and not name.startswith(("AIRFLOW_", "_AIRFLOW_"))
    }
