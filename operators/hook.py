"""From Airflow connections to a Starloom client."""

from typing import ClassVar

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec.locations import is_loopback


class StarloomHook(BaseHook):
    """Reaches the server that a `starloom` connection names.

    Without a `starloom_default` connection, it reaches the same server as the command line would.
    """

    conn_name_attr: ClassVar[str] = "conn_id"
    default_conn_name: ClassVar[str] = "starloom_default"
    conn_type: ClassVar[str] = "starloom"
    hook_name: ClassVar[str] = "Starloom"

    def __init__(self, conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.conn_id = conn_id

    def find_connection(self) -> Connection | None:
        try:
            return self.get_connection(self.conn_id)
        except AirflowNotFoundException:
            if self.conn_id == self.default_conn_name:
                return None
            raise

    def get_conn(self) -> Client:
        return client_for(self.find_connection())

    def test_connection(self) -> tuple[bool, str]:
        try:
            health = self.get_conn().health()
            return True, f"Starloom {health['version']} answered. DAGs act as {health['user']}."
        except Exception as error:
            return False, str(error)


def client_for(connection: Connection | None) -> Client:
    if connection is None:
        return Client()
    if not connection.host:
        raise SpecError(f'The connection "{connection.conn_id}" has no host.')
    url = connection.host + (f":{connection.port}" if connection.port else "")
    if "://" not in url:
        url = f"{connection.schema or ('http' if is_loopback(f'//{url}') else 'https')}://{url}"
    return Client(url, connection.password, connection.extra_dejson.get("space"))
