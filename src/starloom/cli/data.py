"""`starloom data`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
import yaml

from starloom.cli.following import finish
from starloom.cli.options import Detach, FormatText, Samples, Workers, format_of
from starloom.cli.output import AsJson, err, out, show, show_table
from starloom.client import Client
from starloom.errors import SpecError
from starloom.spec import locations
from starloom.spec.access import Access, Credentials
from starloom.spec.data import Format
from starloom.spec.job import Spec
from starloom.spec.loading import load_spec
from starloom.spec.resources import Resources
from starloom.spec.schema import validate
from starloom.spec.work import Stage
from starloom.storage.stores import COMMAND_PATIENCE

if TYPE_CHECKING:
    from starloom.feed.profile import Profile

app = typer.Typer(help="Inspect samples, and convert them for training.", no_args_is_help=True)


@app.command()
def inspect(
    samples: Samples,
    write_spec: Annotated[Path | None, typer.Option(help="Write a starting spec to this new file.")] = None,
    label: Annotated[str | None, typer.Option(help="For --write-spec, if it cannot be guessed.")] = None,
    format_text: FormatText = None,
    as_json: AsJson = False,
) -> None:
    """Read every row, and show each column's type, null rate and distinct values."""
    if write_spec and write_spec.exists():
        raise SpecError(f"{write_spec} exists already.")
    client, access, options = Client(), Access.from_environment(), format_of(format_text) or Format()
    snapshot = client.locate(samples, access)
    try:
        from starloom.feed.profile import Profile
    except ImportError as error:
        raise SpecError(
            f'Inspecting needs {error.name}. Install Starloom with its "training" extra.'
        ) from None
    from starloom.storage.inputs import InputFiles

    files = InputFiles(lambda: Credentials(user=access, links=client.mount(snapshot)), COMMAND_PATIENCE)
    files.fetch(snapshot.files)
    profile = Profile(snapshot, files, options)
    columns = {
        name: (column.type, round(1 - column.present / profile.rows, 6), column.distinct)
        for name, column in profile.columns.items()
    }
    if as_json:
        parts = ("columns", "null_rates", "distinct")
        by_part = {part: {name: row[i] for name, row in columns.items()} for i, part in enumerate(parts)}
        show({"rows": profile.rows, "files": profile.files} | by_part, as_json)
    else:
        out.print(f"{profile.rows:,} rows in {profile.files:,} file{'s' * (profile.files > 1)}")
        rows = (
            (name, kind, f"{nulls:.1%}", distinct and f"{distinct:,}")
            for name, (kind, nulls, distinct) in columns.items()
        )
        show_table(["column", "type", "nulls", "distinct"], rows)
    if write_spec:
        _write_spec(write_spec, profile, [locations.resolve(place, Path()) for place in samples], label)


@app.command()
def stage(
    spec: Annotated[Path, typer.Argument(help="A YAML file, whose data.train or stream is converted.")],
    destination: Annotated[str, typer.Argument(help="Gets a new folder of Parquet.")],
    offsets: Annotated[
        list[str] | None, typer.Option(help="Of the stream: PARTITION:START-STOP, without STOP. Repeat it.")
    ] = None,
    workers: Workers = 1,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Convert samples to Parquet that holds the spec's columns, checking every row."""
    client, loaded = Client(), load_spec(spec).spec
    if not (loaded.data.train or loaded.stream):
        raise SpecError("data.train: say where the samples are.")
    ranges = [re.fullmatch(r"([0-9]+):([0-9]+)-([0-9]+)", text.strip()) for text in offsets or []]
    if len({found[1] for found in ranges if found}) < len(ranges):
        raise SpecError("--offsets: write each partition once, like 0:1000-2000.")
    fields = {
        "spec": loaded,
        "samples": client.pin(loaded.data.train) if loaded.data.train and not offsets else None,
        "offsets": {found[1]: (found[2], found[3]) for found in ranges if found} or None,
        "destination": locations.resolve_output(destination, Path()),
    }
    work = validate(Stage, fields, str(spec))
    finish(client, client.start(work, Resources(workers=workers)), as_json=as_json, detach=detach)


def _write_spec(path: Path, profile: "Profile", train: list[str], label: str | None) -> None:
    from starloom.feed.drafting import draft

    name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:100] or "model"
    spec, left_out = draft(profile, name, train, label)
    validate(Spec, spec, "These samples give no usable spec")
    notes = "".join(f"# Left out {column!r}: {why}.\n" for column, why in left_out.items())
    try:
        path.write_text(
            yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, allow_unicode=True) + notes,
            "utf-8",
        )
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}.") from None
    err.print(f"Wrote {path}. Its features are guesses: check that each is known when you predict.")
