"""What all of Starloom's operators share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from starloom.errors import StarloomError, UnavailableError
from starloom.operators import intervals
from starloom.operators.hook import StarloomHook
from starloom.spec import locations

Location = str | os.PathLike[str]


class StarloomOperator(BaseOperator):
    """
    :param conn_id: a `starloom` connection. The default one need not exist.
    :param aws_conn_id: an `aws` connection for the s3:// locations that the task names.
    """

    ui_color = "#dfe3fb"

    def __init__(
        self, *, conn_id: str = StarloomHook.default_conn_name, aws_conn_id: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id, self.aws_conn_id = conn_id, aws_conn_id

    @property
    def folder(self) -> Path:
        """Relative paths start from the DAG's file."""
        return Path(dag.fileloc).parent if (dag := self.get_dag()) else Path()

    def locate(self, location: str, context: Context) -> str:
        return locations.resolve(intervals.fill(location, context), self.folder)


def checked_location(location: Any) -> Any:
    """Refuse a malformed location while the DAG is parsed. Another task's output is let through."""
    if not isinstance(location, str | os.PathLike):
        return location
    text = os.fspath(location)
    intervals.check_fields(text)
    if "{{" not in text:
        locations.resolve(text, Path())
    return text


@contextmanager
def no_retry_on_bad_input() -> Iterator[None]:
    try:
        yield
    except UnavailableError:
        raise
    except StarloomError as error:
        raise AirflowFailException(str(error)) from None
