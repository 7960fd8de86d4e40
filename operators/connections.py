"""From ordinary Airflow connections to credentials for stores and Kafka."""

from collections.abc import Callable, Mapping

from airflow.sdk import Connection
from airflow.sdk.configuration import conf

from starloom.errors import SpecError
from starloom.spec.access import Access, HdfsAccess, KafkaAccess, S3Access


def access_from(connections: Mapping[str, Connection]) -> Access:
    """Connections by the scheme that they open. The environment serves for the other schemes."""
    readers: dict[str, Callable[[Connection], object]] = {
        "s3": _s3,
        "cos": _s3,
        "hdfs": _hdfs,
        "kafka": _kafka,
    }
    found = {scheme: readers[scheme](connection) for scheme, connection in connections.items()}
    return Access.from_environment().model_copy(update=found)


def _s3(connection: Connection) -> S3Access:
    extra = connection.extra_dejson
    if "role_arn" in extra:
        raise SpecError(
            f'The connection "{connection.conn_id}" assumes a role, which Starloom cannot do. '
            "Give it keys or a profile."
        )
    return S3Access(
        key_id=connection.login or extra.get("aws_access_key_id"),
        secret_key=connection.password or extra.get("aws_secret_access_key"),
        session_token=extra.get("aws_session_token"),
        profile=extra.get("profile_name"),
        endpoint=extra.get("endpoint_url"),
        region=extra.get("region_name"),
    )


def _kafka(connection: Connection) -> KafkaAccess:
    """As the Kafka provider reads it, which need not be installed."""
    if not connection.extra_dejson.get("bootstrap.servers"):
        raise SpecError(f'The connection "{connection.conn_id}" has no "bootstrap.servers" in its extra.')
    return KafkaAccess.of(connection.extra_dejson)


def _hdfs(connection: Connection) -> HdfsAccess:
    """The fields of the HDFS provider's `webhdfs` connection, which need not be installed."""
    if not connection.host:
        raise SpecError(
            f'The connection "{connection.conn_id}" has no host. Name the NameNodes, with commas.'
        )
    extra, urls = connection.extra_dejson, []
    scheme = "https" if str(extra.get("use_ssl")).lower() == "true" else "http"
    for host in connection.host.replace(" ", "").split(","):
        url = host if "://" in host else f"{scheme}://{host}"
        port = f":{connection.port}" if connection.port and url.count(":") == 1 else ""
        urls.append(f"{url}{port}/{connection.schema or ''}".rstrip("/"))
    verify = extra.get("verify", True)
    return HdfsAccess(
        namenodes={"*": urls},
        user=connection.login,
        kerberos=conf.get("core", "security", fallback="") == "kerberos",
        verify={"true": True, "false": False}.get(str(verify).lower(), verify),
    )
