"""Credentials for stores. They travel beside a job, never inside its spec."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import SecretStr, SerializationInfo, field_serializer

from starloom.spec import hadoop
from starloom.spec.schema import Record
from starloom.spec.snapshot import File

#: The standard variables that say who a process is, by the field that each one fills.
_S3_VARIABLES = {
    "key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "profile": ("AWS_PROFILE",),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
}
_COS_VARIABLES = {
    "key_id": ("COS_SECRET_ID", "TENCENTCLOUD_SECRET_ID"),
    "secret_key": ("COS_SECRET_KEY", "TENCENTCLOUD_SECRET_KEY"),
    "session_token": ("COS_SESSION_TOKEN", "TENCENTCLOUD_SESSION_TOKEN"),
    "endpoint": ("COS_ENDPOINT",),
    "region": ("COS_REGION", "TENCENTCLOUD_REGION"),
}
_HDFS_USER = "HADOOP_USER_NAME"
_KAFKA_VARIABLES = {
    setting: "KAFKA_" + setting.upper().replace(".", "_")
    for setting in (
        *("bootstrap.servers", "security.protocol", "sasl.mechanism", "sasl.username", "sasl.password"),
        *("ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.key.password"),
    )
}
IDENTITY_VARIABLES = {_HDFS_USER}.union(
    *_S3_VARIABLES.values(), *_COS_VARIABLES.values(), _KAFKA_VARIABLES.values()
)

#: After STARLOOM_, the variables that open a shared catalog.
SERVER_SECRETS = ("DATABASE_URL", "CATALOG_KEY")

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
    """How to reach S3 or COS. For S3, what is left out falls to boto3's own search."""

    key_id: str | None = None
    secret_key: SecretStr | None = None
    session_token: SecretStr | None = None
    profile: str | None = None
    endpoint: str | None = None
    region: str | None = None

    @classmethod
    def from_variables(cls, variables: Mapping[str, tuple[str, ...]]) -> Self:
        return cls.model_validate(
            {
                field: next(filter(None, map(os.environ.get, names)), None)
                for field, names in variables.items()
            }
        )


class HdfsAccess(Record):
    #: The WebHDFS URLs of each name that may follow `hdfs://`. "*" stands for any other.
    namenodes: dict[str, list[str]] = {}
    user: str | None = None
    #: Log in with the Kerberos ticket of the process that reads.
    kerberos: bool = False
    #: Whether to check TLS certificates, or the bundle to check them against.
    verify: bool | str = True

    @classmethod
    def from_environment(cls) -> Self:
        settings = hadoop.read_settings()
        return cls(
            namenodes=hadoop.namenodes(settings),
            user=os.environ.get(_HDFS_USER),
            kerberos=settings.get("hadoop.security.authentication") == "kerberos",
        )


class KafkaAccess(Confidential):
    """librdkafka's settings for reaching and logging in to a cluster. Not for how topics are read."""

    #: As JSON, because any of them may be a secret.
    settings: SecretStr | None = None

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        kept = {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in sorted(given.items())
            if value not in (None, "")
            and name.startswith(
                ("bootstrap.", "security.", "sasl.", "ssl.", "enable.ssl.", "client.", "broker.")
            )
        }
        return cls(settings=SecretStr(json.dumps(kept)) if kept else None)

    def files(self) -> list[str]:
        """The paths of the certificates and keys that workers will open."""
        return [
            value for name, value in self.reveal().items() if name.endswith(".location") and value != "probe"
        ]

    def reveal(self) -> dict[str, str]:
        return dict(json.loads(self.settings.get_secret_value())) if self.settings else {}


class Access(Record):
    """One party's credentials, by the scheme that they open."""

    s3: S3Access = S3Access()
    cos: S3Access = S3Access()
    hdfs: HdfsAccess = HdfsAccess()
    kafka: KafkaAccess = KafkaAccess()

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            s3=S3Access.from_variables(_S3_VARIABLES),
            cos=S3Access.from_variables(_COS_VARIABLES),
            hdfs=HdfsAccess.from_environment(),
            kafka=KafkaAccess.of({name: os.environ.get(var) for name, var in _KAFKA_VARIABLES.items()}),
        )

    def only(self, *schemes: str) -> Self:
        """Without the credentials that these schemes have no use for."""
        return type(self)(**{scheme: access for scheme, access in self if scheme in schemes})


#: For each mounted file's URL, where its bytes are: a signed URL that expires, a path or an HDFS URL.
Links = dict[str, File]


class Credentials(Record):
    """Everything that one attempt may use."""

    #: For the user's own locations.
    user: Access = Access()
    #: For the stores of the job's space, by their URL.
    stores: dict[str, Access] = {}
    links: Links = {}

    def secrets(self) -> Iterator[str]:
        for access in (self.user, *self.stores.values()):
            for keys in (access.s3, access.cos):
                yield from (s.get_secret_value() for s in (keys.secret_key, keys.session_token) if s)
        for name, value in self.user.kafka.reveal().items():
            if re.search(r"password|secret|passphrase|key\.pem|oauthbearer\.config", name):
                yield value


def environment_without_secrets() -> dict[str, str]:
    """For a process that outlives its caller, and must not lend one user's keys to the next."""
    private = IDENTITY_VARIABLES | {f"STARLOOM_{name}" for name in ("TOKEN", "SERVE_TOKEN", *SERVER_SECRETS)}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in private and not name.startswith(("AIRFLOW_", "_AIRFLOW_"))
    }
