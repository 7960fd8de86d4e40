"""Results go to stdout and everything else to stderr. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def show(fields: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields), flush=True)
        return
    shown = {name: value for name, value in fields.items() if value not in (None, {}, [])}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        text = "\n".join(map(words, value)) if isinstance(value, list) else words(value)
        out.print(Text(f"{name:{width}}", "bold"), "", text.replace("\n", "\n" + " " * (width + 2)))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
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
    return "" if value is None else str(value)
