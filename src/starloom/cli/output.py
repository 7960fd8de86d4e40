"""Results go to stdout and everything else to stderr. Users' text is never read as markup."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from starloom.client.connection import Paged

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def group(summary: str) -> tuple[typer.Typer, Callable[[Callable[..., None]], Callable[..., None]]]:
    """A command with subcommands, and a decorator for its `list`, which also runs when none is named."""
    app = typer.Typer(help=summary)

    def by_default(command: Callable[..., None]) -> Callable[..., None]:
        @app.callback(invoke_without_command=True)
        def run(context: typer.Context, as_json: AsJson = False) -> None:
            if context.invoked_subcommand is None:
                command(as_json=as_json)

        return app.command("list")(command)

    return app, by_default


def show(fields: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields), flush=True)
        return
    shown = {name: value for name, value in fields.items() if value not in (None, {}, [])}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        text = "\n".join(map(words, value)) if isinstance(value, list) else words(value)
        out.print(Text(f"{name:{width}}", "bold"), "", text.replace("\n", "\n" + " " * (width + 2)))


def show_record(record: BaseModel, as_json: bool) -> None:
    show(record.model_dump(mode="json" if as_json else "python"), as_json)


def show_records(name: str, records: Sequence[BaseModel], as_json: bool) -> None:
    if as_json:
        show({name: [record.model_dump(mode="json") for record in records]}, as_json)
    elif records:
        show_table(list(type(records[0]).model_fields), (list(dict(record).values()) for record in records))
    else:
        err.print("There are none.")


def show_page(
    name: str,
    records: Paged[Any],
    as_json: bool,
    table: tuple[Sequence[str], Iterable[Sequence[Any]]] | None = None,
) -> None:
    """`table` is the headers and rows to show in place of every field."""
    if as_json:
        show({name: [record.model_dump(mode="json") for record in records], "next": records.next}, as_json)
        return
    show_table(*table) if table else show_records(name, records, as_json)
    if records.next:
        err.print(f"For more, add --cursor {records.next}")


def show_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*(Column(Text(header)) for header in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(words(value)) for value in row))
    out.print(table, soft_wrap=False, width=None if out.is_terminal else 10_000, crop=False)


def words(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {words(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    # Another user may have written it, and a terminal would obey its control codes.
    return "" if value is None else re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(value))
