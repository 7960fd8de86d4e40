"""`starloom server`."""

from typing import Annotated

import typer
from pydantic import SecretStr

from starloom.cli.output import err
from starloom.client import Client, local_server
from starloom.spec.api import AirflowLogin
from starloom.spec.schema import from_variables

app = typer.Typer(help="Run, stop and configure the server.", no_args_is_help=True)


@app.command()
def run(
    host: Annotated[str, typer.Option(help="Put TLS in front of any other than loopback.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8585,
) -> None:
    """Run this home's server in the foreground. Its token is $STARLOOM_TOKEN, or a new one."""
    from starloom.server.main import serve

    serve(host, port)


@app.command()
def migrate() -> None:
    """Create the catalog, or bring it up to date. A server also does so when it starts."""
    from starloom.server.main import Settings

    from_variables(Settings).open_catalog()
    err.print("The catalog is up to date.")


@app.command()
def stop() -> None:
    """Stop this home's server. Running jobs save their place, and go on when it next starts."""
    local_server.stop()
    err.print("The server is not running.")


@app.command()
def watch_airflow(
    url: Annotated[str, typer.Argument(help="That Airflow's base_url, from its api section.")],
    username: Annotated[str, typer.Option(prompt=True, help="A user who may read DAGs and task instances.")],
    password: Annotated[
        str, typer.Option(prompt=True, hide_input=True, envvar="STARLOOM_AIRFLOW_PASSWORD", hidden=True)
    ],
) -> None:
    """Let the server ask an Airflow about its tasks, and so stop the jobs of those that have ended."""
    Client().watch_airflow(AirflowLogin(url=url, username=username, password=SecretStr(password)))
    err.print(f"The server now asks {url} about its tasks.")
