"""`starloom server` and `starloom spaces`: what an administrator does."""

from typing import Annotated

import typer
from pydantic import SecretStr

from starloom.cli.output import AsJson, err, show, show_table
from starloom.client import Client, local_server
from starloom.spec.access import S3Access
from starloom.spec.api import AirflowLogin

app = typer.Typer(help="Run, stop and configure the server.", no_args_is_help=True)
spaces = typer.Typer(help="Show spaces, and set where their checkpoints go.")


@app.command()
def run(
    host: Annotated[str, typer.Option(help="Put TLS in front of any other than loopback.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8585,
) -> None:
    """Run this home's server in the foreground. Its token is $STARLOOM_TOKEN, or a new one."""
    from starloom.server.main import serve

    serve(host, port)


@app.command()
def stop() -> None:
    """Stop this home's server. Running jobs save their place, and go on when it next starts."""
    local_server.stop()
    err.print("The server is not running.")


@app.command()
def watch_airflow(
    url: Annotated[str, typer.Argument(help="That Airflow's base_url, from its api section.")],
    username: Annotated[str, typer.Option(prompt=True, help="A user who may read task instances.")],
    password: Annotated[
        str, typer.Option(prompt=True, hide_input=True, envvar="STARLOOM_AIRFLOW_PASSWORD", hidden=True)
    ],
) -> None:
    """Let the server ask an Airflow about its tasks, and so stop the jobs of those that have ended."""
    Client().watch_airflow(AirflowLogin(url=url, username=username, password=SecretStr(password)))
    err.print(f"The server now asks {url} about its tasks.")


@spaces.callback(invoke_without_command=True)
def by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_spaces(as_json)


@spaces.command("list")
def list_spaces(as_json: AsJson = False) -> None:
    """List spaces and their stores."""
    found = Client().spaces()
    if as_json:
        show({"spaces": [space.model_dump() for space in found]}, as_json)
    else:
        show_table(["space", "store"], ((space.name, space.store) for space in found))


@spaces.command()
def set_store(
    url: Annotated[str, typer.Argument(help="A folder, or s3://bucket/prefix.")], as_json: AsJson = False
) -> None:
    """Send new jobs' checkpoints there, with the S3 credentials that are in the environment now."""
    show(Client().set_store(url, S3Access.from_environment()).model_dump(), as_json)
