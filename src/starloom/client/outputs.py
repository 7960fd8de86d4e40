"""What a job shows: its scalars, tables and images, and the end of its log."""

from starloom.client.connection import Connection, Paged
from starloom.spec.events import ExhibitView, PointView, ScalarView, Table


class Outputs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def scalars(self, job_id: int, *, limit: int | None = None) -> Paged[ScalarView]:
        """Each is summed up for a chart."""
        return self._connection.pages(ScalarView, f"jobs/{job_id}/scalars", limit)

    def points(
        self, job_id: int, name: str, *, limit: int | None = None, cursor: str | None = None
    ) -> Paged[PointView]:
        """One scalar's, as they came."""
        return self._connection.pages(PointView, f"jobs/{job_id}/points", limit, cursor, name=name)

    def exhibits(self, job_id: int) -> Paged[ExhibitView]:
        """The names of its tables and images."""
        return self._connection.pages(ExhibitView, f"jobs/{job_id}/exhibits")

    def table(self, job_id: int, name: str) -> Table:
        return self._connection.call(Table, "GET", f"jobs/{job_id}/table", name=name)

    def image(self, job_id: int, name: str) -> bytes:
        """PNG or JPEG."""
        return self._connection.request("GET", f"jobs/{job_id}/image", name=name)

    def last_lines(self, job_id: int, lines: int = 200, *, rank: int | None = None) -> list[str]:
        return self._connection.call(list[str], "GET", f"jobs/{job_id}/log/tail", lines=lines, rank=rank)
