"""Arguments and options that several commands take."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer
import yaml
from pydantic import Field

from starloom.errors import SpecError
from starloom.spec.data import Format
from starloom.spec.schema import Seconds, Section, validate

Samples = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...", help="Files, folders or globs: here, in a store, a dataset or your drive."
    ),
]
Reference = Annotated[
    str, typer.Argument(metavar="MODEL", help="NAME@NUMBER, NAME@latest, or NAME for the served one.")
]
ModelName = Annotated[str, typer.Argument(metavar="NAME")]
Workers = Annotated[int, typer.Option(min=1, max=1024, help="How many workers share the work.")]
Limit = Annotated[int, typer.Option(min=1, max=1000, help="How many of the newest to show.")]
Cursor = Annotated[str | None, typer.Option(help="The `next` of the page before.")]
Detach = Annotated[bool, typer.Option("--detach", help="Start the job and leave it running.")]
FormatText = Annotated[
    str | None, typer.Option("--format", help="As the spec's data.format, such as tsv or '{encoding: gbk}'.")
]
Lifetime = Annotated[
    str | None, typer.Option("--for", help="How long it holds, such as 30d. By default, until revoked.")
]


class _Span(Section):
    span: Annotated[Seconds, Field(le=100 * 365 * 86400)]


def format_of(text: str | None) -> Format | None:
    try:
        return validate(Format, yaml.safe_load(text), "--format") if text else None
    except yaml.YAMLError as error:
        raise SpecError(f"--format is not valid YAML: {error}") from None


def end_of(lifetime: str | None) -> datetime | None:
    if lifetime is None:
        return None
    return datetime.now(UTC) + timedelta(seconds=validate(_Span, {"span": lifetime}, "--for").span)
