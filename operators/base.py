"""What all of Starloom's operators share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, BaseOperator, Context
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowFailException

from starloom.errors import StarloomError, UnavailableError
from starloom.operators import intervals
from starloom.operators.connections import access_from
from starloom.operators.hook import StarloomHook
from starloom.operators.links import JobLink, ModelLink, airflow_url, page_path
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.api import JobView
from starloom.spec.job import Spec
from starloom.spec.kinds import AnySpec
from starloom.spec.loading import LoadedSpec, SpecSource, load_spec

Location = str | os.PathLike[str]


class StarloomOperator(BaseOperator):
    """
    :param conn_id: a `starloom` connection. The default one need not exist.
    :param aws_conn_id: an `aws` connection for the s3:// locations that the task names.
    :param cos_conn_id: an `aws` connection, with COS's keys and region, for cos://.
    :param hdfs_conn_id: a `webhdfs` connection for hdfs://.
    :param kafka_conn_id: a `kafka` connection, whose extra holds librdkafka's settings.
    :param form: those of the DAG's params that are fields of a flow's trigger form.
    """

    ui_color = "#dfe3fb"

    def __init__(
        self,
        *,
        conn_id: str = StarloomHook.default_conn_name,
        aws_conn_id: str | None = None,
        cos_conn_id: str | None = None,
        hdfs_conn_id: str | None = None,
        kafka_conn_id: str | None = None,
        form: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id, self.kafka_conn_id, self.form = conn_id, kafka_conn_id, form
        #: By the name of the link that leads there.
        self.pages: dict[str, str] = {}
        self.aws_conn_id, self.cos_conn_id, self.hdfs_conn_id = aws_conn_id, cos_conn_id, hdfs_conn_id

    @property
    def store_conn_ids(self) -> dict[str, str]:
        """By the scheme that each opens."""
        given = {"s3": self.aws_conn_id, "cos": self.cos_conn_id, "hdfs": self.hdfs_conn_id}
        return {scheme: conn_id for scheme, conn_id in given.items() if conn_id}

    def access(self) -> Access:
        ids = self.store_conn_ids | ({"kafka": self.kafka_conn_id} if self.kafka_conn_id else {})
        return access_from({scheme: BaseHook.get_connection(id_) for scheme, id_ in ids.items()})

    @property
    def folder(self) -> Path:
        """Relative paths start from the DAG's file."""
        return Path(dag.fileloc).parent if (dag := self.get_dag()) else Path()

    def load(self, spec: SpecSource | LoadedSpec[AnySpec]) -> LoadedSpec[Spec]:
        """That of a feed model."""
        return load_spec(spec, self.folder)

    def link_to(self, space: str, job: int, model: str) -> None:
        model_page = page_path(f"models/{model.partition('@')[0]}", space=space)
        self.pages = {JobLink.name: page_path(f"jobs/{job}"), ModelLink.name: model_page}

    def warn_if_unwatched(self, job: JobView, missed: str) -> None:
        if not job.owner_is_watched:
            self.log.warning(
                "The server cannot ask this Airflow about its tasks, so it may miss that %s. "
                "To mend that, run: starloom server watch-airflow %s",
                missed,
                airflow_url(),
            )

    def locate(self, location: str, context: Context) -> str:
        return locations.resolve(intervals.fill(location, context), self.folder)

    def locate_all(self, given: str | Sequence[str], context: Context) -> list[str]:
        return [self.locate(location, context) for location in ([given] if isinstance(given, str) else given)]


def checked_location(location: Any) -> Any:
    """Refuse a malformed location while the DAG is parsed. Another task's output is let through."""
    if not isinstance(location, str | os.PathLike):
        return location
    text = os.fspath(location)
    intervals.check_fields(text)
    if "{{" not in text:
        locations.resolve(text, Path())
    return text


def checked_locations(given: Any) -> Any:
    return list(map(checked_location, given)) if isinstance(given, list | tuple) else checked_location(given)


def settle_seconds() -> float:
    """How long a trigger must wait before it fires.

    Airflow's supervisor may report a deferring task's exit a whole heartbeat late. If the task has
    been queued again by then, the scheduler takes that for a mismatch and fails it.
    """
    return float(conf.getfloat("workers", "min_heartbeat_interval")) + 3


@contextmanager
def no_retry_on_bad_input() -> Iterator[None]:
    try:
        yield
    except UnavailableError:
        raise
    except StarloomError as error:
        raise AirflowFailException(str(error)) from None
