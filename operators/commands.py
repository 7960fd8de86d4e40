"""Running any command or function on a job's workers: `HorovodJobOperator` and `@task.horovod`."""

import ast
import builtins
import dis
import inspect
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

from starloom.errors import SpecError
from starloom.operators import intervals
from starloom.operators.base import Location, checked_locations
from starloom.operators.hook import StarloomHook
from starloom.operators.jobs import JobOperator
from starloom.spec.api import JobView
from starloom.spec.code import bundle
from starloom.spec.command import CommandSpec
from starloom.spec.loading import LoadedSpec
from starloom.spec.schema import validate
from starloom.spec.work import Work

_SCRIPT, _ARGUMENTS = "__function__.py", "__arguments__.json"
_CALL = """

if __name__ == "__main__":
    import json as _json, pathlib as _pathlib, starloom.job as _job

    _positional, _named = _json.loads(_pathlib.Path("{arguments}").read_text())
    _value = {function}(*_positional, **_named)
    _job.finish(None if _job.rank else _value)
"""


class HorovodJobOperator(JobOperator):
    """Run a command on each worker, with the variables that Horovod and torch.distributed look for.

    :param command: a list of words, in which Jinja is filled in. Its scripts lie beside the DAG's file.
    :param name: of the model that its last checkpoint becomes a version of. By default the task's id.
    :param inputs: locations to mount, by the name that `starloom.job.mounted` finds them under.
    :param workers: how many, or a spec's whole `resources`, a name that Airflow has taken.
    :param files: as in a spec. So are `env` and `checkpoints`.
    """

    template_fields: Sequence[str] = ("command", "inputs", "env")

    def __init__(
        self,
        *,
        command: str | Sequence[str | XComArg],
        name: str | None = None,
        inputs: Mapping[str, Location | XComArg | Sequence[Location]] | None = None,
        files: str | Sequence[str] = (),
        env: Mapping[str, str | XComArg] | None = None,
        checkpoints: Mapping[str, Any] | None = None,
        workers: int | Mapping[str, Any] = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(command, str) and "{{" in command:
            raise SpecError("command: with Jinja, give a list of words, so that a value stays one word.")
        self.command: Any = command
        self.inputs: Any = {key: checked_locations(places) for key, places in (inputs or {}).items()}
        self.env: Any = dict(env or {})
        self.settings = {
            "name": name or self.task_id,
            "files": files,
            "checkpoints": checkpoints or {},
            "resources": workers if isinstance(workers, Mapping) else {"workers": workers},
        }
        words = command if isinstance(command, str) else [str(word) for word in command]
        self._spec(words, dict.fromkeys(self.inputs, "later"), dict.fromkeys(self.env, "later"))

    def written(self) -> dict[str, str]:
        """Files that go with the command, and lie in no folder."""
        return {}

    def work(self, context: Context) -> Work:
        inputs = {key: self.locate_all(places, context) for key, places in self.inputs.items()}
        spec = self._spec(self.command, inputs, self.env)
        self.code = bundle(LoadedSpec(spec, self.folder), self.written())
        run = StarloomHook(self.conn_id).get_conn().pin_inputs(spec, self.access())
        return run.model_copy(update={"data_end": intervals.interval_of(context)[1]})

    def _spec(self, command: object, inputs: object, env: object) -> CommandSpec:
        return validate(
            CommandSpec, self.settings | {"command": command, "inputs": inputs, "env": env}, self.task_id
        )


class HorovodFunctionOperator(DecoratedOperator, HorovodJobOperator):
    """Only the function's own source reaches the workers, so it must import what it uses."""

    custom_operator_name = "@task.horovod"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *HorovodJobOperator.template_fields)

    def __init__(self, *, python_callable: Callable[..., Any], python: str = "python", **kwargs: Any) -> None:
        """`python` is the workers' interpreter."""
        if outside := _names_from_outside(python_callable):
            raise SpecError(
                f'{python_callable.__name__} uses "{min(outside)}" from around it, which workers will not '
                "have. Import it within the function, or pass it as an argument."
            )
        super().__init__(python_callable=python_callable, command=[python, _SCRIPT], **kwargs)

    def written(self) -> dict[str, str]:
        try:
            arguments = json.dumps([list(self.op_args), dict(self.op_kwargs)])
        except TypeError as error:
            raise SpecError(f"{self.task_id}: a function's arguments must fit in JSON. {error}.") from None
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(self.python_callable))).body
        assert isinstance(definition, ast.FunctionDef)
        definition.decorator_list = []
        call = _CALL.format(arguments=_ARGUMENTS, function=definition.name)
        return {
            _SCRIPT: f"from __future__ import annotations\n{ast.unparse(definition)}{call}",
            _ARGUMENTS: arguments,
        }

    def conclude(self, job: JobView, context: Context) -> Any:
        """The task returns what the function did on worker 0."""
        summary = super().conclude(job, context)
        for key in ("job", "model", "metrics"):
            context["ti"].xcom_push(key, summary[key])
        return summary.get("value")


def horovod_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """Takes the arguments of `HorovodJobOperator`, with `python` in place of `command`."""
    return task_decorator_factory(
        python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=HorovodFunctionOperator,
        **kwargs,
    )


def _names_from_outside(function: Callable[..., Any]) -> set[str]:
    if (
        function.__name__ == "<lambda>"
        or inspect.iscoroutinefunction(function)
        or hasattr(function, "__wrapped__")
    ):
        raise SpecError("@task.horovod goes directly on a plain `def`.")
    codes, found = [function.__code__], set(function.__code__.co_freevars)
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        found |= {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return found - {function.__name__, *dir(builtins)}
