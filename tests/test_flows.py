"""What happens when a DAG is parsed, and one whole run of the example."""

from datetime import timedelta
from itertools import pairwise
from types import SimpleNamespace

import pendulum
import pytest

from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec.work import Progress
from tests.support.processes import starloom_json
from tests.support.samples import spec_for
from tests.support.served import TOKEN, served


@pytest.fixture(scope="module", autouse=True)
def airflow_home(isolated, tmp_path_factory):
    """Airflow reads this when it is first imported, so the tests import it late."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("airflow")))
        yield


def flow(spec=None, **arguments):
    from starloom.operators.flows import batch_offline

    start = pendulum.datetime(2026, 1, 1, tz="Asia/Shanghai")
    return batch_offline("d", spec=spec or spec_for("train", "validation"), start_date=start, **arguments)


def test_the_flow_joins_its_tasks_and_passes_airflows_arguments_on():
    dag = flow(holdout="test", export_to="out", default_args={"retries": 4}, max_active_runs=2)
    assert {task.task_id: task.upstream_task_ids for task in dag.tasks} == {
        "pin_samples": set(),
        "pin_validation": set(),
        "pin_holdout": set(),
        "train": {"pin_samples", "pin_validation"},
        "evaluate": {"train", "pin_holdout"},
        "export": {"train"},
        "publish": {"train", "evaluate", "export"},
    }
    assert ({task.retries for task in dag.tasks}, dag.max_active_runs, dag.fileloc) == ({4}, 2, __file__)


def test_the_flow_can_wait_for_its_partitions_and_stage_them():
    dag = flow(wait_for_marker=timedelta(hours=2), stage_to="cos://b-1/staged", hdfs_conn_id="w")
    chain = ["wait_for_samples", "pin_samples", "stage", "train"]
    assert all(first in dag.get_task(then).upstream_task_ids for first, then in pairwise(chain))
    assert (dag.get_task(chain[0]).timeout, {task.hdfs_conn_id for task in dag.tasks}) == (7200, {"w"})


def test_a_webhdfs_connection_names_its_namenodes_as_its_provider_does():
    from airflow.sdk import Connection

    from starloom.operators.connections import access_from

    extra = '{"use_ssl": true, "verify": "False"}'
    connection = Connection(
        conn_id="w", conn_type="webhdfs", host="a, b:1", port=9871, login="etl", extra=extra
    )
    found = access_from({"hdfs": connection}).hdfs
    assert (found.namenodes, found.user, found.verify) == (
        {"*": ["https://a:9871", "https://b:1"]},
        "etl",
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spec": spec_for("x", training={"epoch": 2})}, 'training: unknown key "epoch"'),
        ({"spec": "missing.yaml"}, "tests/missing.yaml: No such file"),
        ({"spec": spec_for(None)}, "samples: say where"),
        ({"spec": spec_for("x", training={"patience": 1})}, "training.patience"),
        ({"spec": spec_for("x", model={"kind": "nowhere:build"})}, 'no module "nowhere"'),
        ({"spec": spec_for("x"), "publish_if": {"auc": "> 0"}}, "a gate needs `validation`"),
        ({"publish_if": {"acu": "> 0"}}, 'no metric "acu"'),
        ({"publish_if": {"auc": "high"}}, "is not a condition"),
        ({"samples": "clicks/{day}"}, "{day} is not known"),
        ({"export_to": "gs://bucket"}, 'cannot open "gs://"'),
    ],
)
def test_mistakes_fail_when_the_dag_is_parsed(arguments, message):
    with pytest.raises(SpecError) as refusal:
        flow(**arguments)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("schedule", "expected"), [("@daily", "03-01 00/03-02"), (timedelta(hours=6), "03-01 19/03-02")]
)
def test_a_manual_run_gets_the_last_whole_interval_in_the_dags_zone(schedule, expected):
    from starloom.operators.intervals import fill

    run = SimpleNamespace(run_after=pendulum.datetime(2026, 3, 1, 17, tz="UTC"))
    assert fill("{start:%m-%d %H}/{end:%m-%d}", {"dag": flow(schedule=schedule), "dag_run": run}) == expected


def online(**arguments):
    from starloom.operators.flows import batch_online

    start = pendulum.datetime(2026, 1, 1, 0, 30, tz="Asia/Shanghai")
    given = {"spec": spec_for(None), "samples": "{start:%H}", "schedule": "@hourly", "start_date": start}
    return batch_online("d", **given | arguments)


def test_the_online_flow_catches_up_from_its_first_whole_interval_and_holds_rows_out_for_its_gate():
    from starloom.operators.intervals import first_start

    dag = online(publish_if={"auc": ">= served"}, if_missing="skip", default_args={"retries": 3}, tags=["a"])
    [task] = dag.tasks
    assert (dag.catchup, dag.tags, task.retries, task.if_missing) == (True, {"a"}, 3, "skip")
    assert (task.spec.data.split.share, online().tasks[0].spec.data.split) == (0.05, None)
    assert first_start({"dag": dag}) == pendulum.datetime(2026, 1, 1, 1, tz="Asia/Shanghai")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": "clicks"}, "each run needs its own"),
        ({"schedule": None}, "a lineage needs intervals"),
        ({"if_mising": "skip"}, 'Did you mean "if_missing"'),
        ({"if_broken": "ignore"}, 'neither "fail" nor "skip"'),
        ({"spec": spec_for(None, training={"parent": "a@1"})}, "the lineage chooses each parent"),
        ({"base": "daily", "base_end": pendulum.datetime(2026, 1, 1)}, "with its number"),
    ],
)
def test_mistakes_in_the_online_flow_fail_when_the_dag_is_parsed(arguments, message):
    with pytest.raises(SpecError, match=message):
        online(**arguments)


def test_a_stream_flow_needs_its_topic_and_objects_to_lag_and_poor_metrics_but_not_to_unknown_ones():
    from starloom.operators.flows import streaming_training

    with pytest.raises(SpecError, match="say which topic"):
        streaming_training("d", spec=spec_for(None))
    [task] = streaming_training(
        "d", spec=spec_for(None, stream={"topic": "t"}), max_lag=9, publish_if={"auc": "> 0.6"}
    ).tasks
    assert task.objections(Progress(phase="", lag=9)) == []
    assert task.objections(Progress(phase="", lag=10, metrics={"auc": 0.5})) == [
        "10 records are waiting, and max_lag is 9.",
        "Nothing is published: auc is 0.5, and must be > 0.6.",
    ]


def test_airflow_knows_the_connection_type_and_a_connection_reaches_its_server(client, monkeypatch):
    from airflow.sdk import Connection
    from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime

    from starloom.client import local_server
    from starloom.operators.hook import StarloomHook

    assert (
        ProvidersManagerTaskRuntime().hooks["starloom"].hook_class_name
        == "starloom.operators.hook.StarloomHook"
    )
    server = local_server.ensure()
    for token, works in ((server.token.get_secret_value(), True), ("wrong", False)):
        port = int(server.url.rpartition(":")[2])
        connection = Connection(
            conn_id="mine", conn_type="starloom", host="127.0.0.1", port=port, password=token
        )
        monkeypatch.setenv("AIRFLOW_CONN_MINE", connection.as_json())
        assert StarloomHook("mine").test_connection()[0] == works


def test_the_demo_trains_on_two_workers_and_publishes(client):
    result = starloom_json("demo")
    assert (result["model"], result["published"]) == ("demo-ctr@1", True)
    assert result["metrics"]["auc"] > 0.74
    assert client.version("demo-ctr").served
    assert "2 Horovod workers" in client.log(result["job"]).lines[0]


def test_the_supervised_flow_refuses_a_feed_spec():
    from starloom.operators.flows import supervised

    with pytest.raises(SpecError, match="use batch_offline"):
        supervised("d", spec=spec_for("train"))


def test_a_command_or_function_that_cannot_reach_the_workers_is_refused_when_parsed():
    from airflow.sdk import DAG, task

    from starloom.operators.commands import HorovodJobOperator

    @task.horovod(workers=2)
    def outside():
        return pendulum.now()

    with DAG("d"):
        with pytest.raises(SpecError, match='uses "pendulum" from around it'):
            outside()
        with pytest.raises(SpecError, match="so that a value stays one word"):
            HorovodJobOperator(task_id="a", command="python {{ params.script }}")
        with pytest.raises(SpecError, match='Did you mean "workers"'):
            HorovodJobOperator(task_id="b", command="true", workers={"worker": 2})


def test_a_trigger_form_changes_one_runs_spec_and_leaves_the_dags_own_params_alone():
    from airflow.sdk.exceptions import ParamValidationError

    from starloom.operators import forms

    dag = flow(spec_for("train", resources={"workers": 4, "min_workers": 3}), params={"epochs": "mine"})
    train = dag.get_task("train")
    given = {**dag.params.validate(), "learning_rate": 0.5, "workers": 2}
    spec = forms.applied(train.spec, forms.answers({"params": given}, train.form))
    assert (spec.training.learning_rate, spec.training.epochs, spec.resources.min_workers) == (0.5, 1, 2)
    assert forms.applied(train.spec, {"epochs": 1}) == train.spec
    for name, wrong in {"workers": 0, "priority": "urgent", "learning_rate": "fast", "publish": "no"}.items():
        with pytest.raises(ParamValidationError):
            dag.params[name] = wrong


def test_every_flow_has_a_form_a_description_and_links():
    from starloom.operators.flows import streaming_prediction, streaming_training

    streams = (
        streaming_training("s", spec=spec_for(None, stream={"topic": "t"})),
        streaming_prediction("p", model="m", requests="a", scores="b"),
    )
    for dag in (flow(), online(), *streams):
        [task] = [task for task in dag.tasks if task.task_id in ("train", "predict")]
        assert task.form
        assert all("type" in dag.params.get_param(name).schema for name in task.form)
        assert dag.description in dag.doc_md
        assert [link.name for link in task.operator_extra_links] == ["Starloom job", "Starloom model"]


def test_a_run_can_be_asked_not_to_publish_or_to_restart_its_stream(world, monkeypatch):
    from airflow.sdk.exceptions import AirflowSkipException

    from starloom.operators.flows import streaming_training

    world.succeed(world.submit("a"))
    publish = flow().get_task("publish")
    publish.model = "clicks@1"
    [train] = streaming_training("d", spec=spec_for(None, name="live", stream={"topic": "t"})).tasks
    with served(world) as url:
        for name, value in {
            "STARLOOM_URL": url,
            "STARLOOM_TOKEN": TOKEN,
            "KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1",
        }.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(AirflowSkipException, match="asked not to publish"):
            publish.execute({"params": {"publish": False}})
        assert Client().version("clicks@1").published is None
        assert [train.execute({"params": {"restart": asked}})["job"] for asked in (False, False, True)] == [
            2,
            2,
            3,
        ]
        assert Client().job(2).state == "cancelled"
    assert (
        train.operator_extra_links[1].get_link(train, ti_key=None)
        == "/plugin/starloom/starloom/models/live?space=default"
    )
