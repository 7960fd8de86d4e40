"""`starloom stream`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from starloom.cli.following import finish
from starloom.cli.options import Detach, Reference, Workers
from starloom.cli.output import AsJson
from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec.loading import anchored
from starloom.spec.resources import Resources
from starloom.spec.schema import validate
from starloom.spec.work import PredictStream

app = typer.Typer(help="Train and predict on Kafka topics, until stopped.", no_args_is_help=True)


@app.command()
def train(
    spec: Annotated[Path, typer.Argument(help="A YAML file with a `stream`.")],
    publish_if: Annotated[
        list[str] | None, typer.Option(help="Such as 'auc >= 0.7'. Repeat it for more.")
    ] = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Go on from where the model's last stream job ended. A running job whose spec differs is replaced."""
    gate: dict[str, list[str]] = {}
    for condition in publish_if or []:
        if not (found := re.fullmatch(r"\s*([^<>]*[^<>\s])\s*([<>].*)", condition)):
            raise SpecError(f'--publish-if: "{condition}" is not a condition like "auc >= 0.7".')
        gate.setdefault(found[1], []).append(found[2])
    client = Client()
    job = client.train_stream(spec, {metric: ", ".join(bounds) for metric, bounds in gate.items()})
    finish(client, job, as_json=as_json, detach=detach)


@app.command()
def predict(
    model: Reference,
    requests: Annotated[str, typer.Option(help="The topic to read.")],
    scores: Annotated[str, typer.Option(help="The topic to write.")],
    start: Annotated[
        str | None, typer.Option(help="earliest or latest, for a group without offsets.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="The consumer group.")] = None,
    dead_letter: Annotated[str | None, typer.Option(help="kafka://TOPIC, or a folder.")] = None,
    max_bad: Annotated[int | None, typer.Option(help="How many of 10,000 requests may be malformed.")] = None,
    if_gone: Annotated[
        str | None, typer.Option(help="fail or skip, when retention has removed requests.")
    ] = None,
    workers: Workers = 1,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Score the requests of one topic into another."""
    options = {
        "start": start,
        "group": group,
        "dead_letter": dead_letter,
        "max_bad": max_bad,
        "if_gone": if_gone,
    }
    subscription = {"topic": requests} | {name: value for name, value in options.items() if value is not None}
    work = validate(PredictStream, {"model": model, "requests": subscription, "scores": scores}, "Options")
    work, client = work.model_copy(update={"requests": anchored(work.requests, Path())}), Client()
    finish(client, client.start(work, Resources(workers=workers)), as_json=as_json, detach=detach)
